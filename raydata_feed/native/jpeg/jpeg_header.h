/* The header of a plain JPEG. */
#ifndef RAYDATA_FEED_JPEG_HEADER_H
#define RAYDATA_FEED_JPEG_HEADER_H

#include <stdint.h>

enum { MOST_HEADER_BYTES = 1024, DC_CODE_BITS = 4, MOST_DC_BITS = 11 };

typedef struct {
    int across, down; /* its blocks in a unit (MCU) */
    int quantisation, dc, ac; /* the slots of its tables */
} Component;

/* A plain JPEG is baseline, has one scan, and is grey or YCbCr with its colours at full or half size. */
typedef struct {
    int height, width, count, restart_interval;
    Component components[3];
    const uint8_t *quantisation[4]; /* 64 values each */
    const uint8_t *dc[2], *ac[2];   /* the number of codes of each of 16 lengths, and then their symbols */
    const uint8_t *coded;
} Header;

/* Returns 0 unless the file is a plain JPEG, as far as its header tells. */
int read_jpeg_header(const uint8_t *at, const uint8_t *end, Header *header);

/* Writes the header of a crop, whose DC codes are their own symbols in DC_CODE_BITS. Returns where it ends. */
uint8_t *write_jpeg_header(uint8_t *out, const Header *header, int height, int width);

#endif
