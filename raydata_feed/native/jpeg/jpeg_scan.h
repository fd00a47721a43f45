/* Follows the Huffman codes of a plain JPEG to its end, and so proves that it is whole, while a part of it is taken.
 *
 * Most of a decoder's time goes into these codes. A library that decodes a region still decodes the codes of all rows
 * above it, and never sees damage below it. Here the blocks outside the part are passed over, several codes in a step.
 */
#ifndef RAYDATA_FEED_JPEG_SCAN_H
#define RAYDATA_FEED_JPEG_SCAN_H

#include "module.h"

#include "jpeg_header.h"

#include <stdlib.h>
#include <string.h>

/* On x86, a function is also compiled for processors with this feature, and the loader picks one of the two. */
#if defined(__x86_64__) && defined(__GLIBC__)
#define ALSO_FOR(feature) __attribute__((target_clones(feature, "default")))
#else
#define ALSO_FOR(feature)
#endif
#define INLINE static inline __attribute__((always_inline))

enum {
    CODE_BITS = 9,   /* longer codes are searched for */
    LEAP_BITS = 12,  /* that one step looks at */
    MOST_AC_BITS = 10,
    END_OF_BLOCK = 0x00,
    SIXTEEN_ZEROS = 0xF0,
    SLACK = 512, /* more than a block can have, since the end of the data is looked for only between blocks */
    MARGIN = 4,  /* pixels around the part, from which the decoder blends colours into it */
};

/* A leap is the bits that it passes, plus 64 times the coefficients. Two high bits mark the unusual ones. */
enum { LEAP_SHIFT = 6, ENDS_BLOCK = 256, UNKNOWN = 512 };

typedef struct {
    const uint8_t *counts;
    uint16_t codes[1 << CODE_BITS]; /* a code's length, times 256, plus its symbol */
    uint16_t leaps[2 << LEAP_BITS]; /* from index 2^n on, the leap for any n bits */
} Table;

typedef struct {
    const uint8_t *next;
    uint64_t bits; /* from the top */
    int count;
} Reader;

typedef struct {
    int top, left, bottom, right;
} Box;

/* What a call asks for. */
typedef struct {
    Header header;
    const uint8_t *end;
    Box pixels;
    int tall, wide;  /* the pixels of a unit (MCU) */
    Box all, units;  /* the image's units, and those that the pixels are made of */
    int64_t size, blocks; /* of the whole scan */
} Part;

/* A block within the part's units. Its reader stands at its AC codes. */
typedef struct {
    int component, dc;
    int row, column; /* among that component's blocks in the part */
} Block;

static inline void find_codes(Table *table, const uint8_t *counts) {
    const uint8_t *symbol = counts + 16;
    int at = 0;
    table->counts = counts;
    for (int length = 1; length <= CODE_BITS; length++)
        for (int i = 0; i < counts[length - 1]; i++, symbol++)
            for (int stop = at + (1 << (CODE_BITS - length)); at < stop; at++) table->codes[at] = length << 8 | *symbol;
    while (at < 1 << CODE_BITS) table->codes[at++] = 0;
}

static inline int is_coefficient(int symbol) {
    return symbol == SIXTEEN_ZEROS || ((symbol & 15) && (symbol & 15) <= MOST_AC_BITS);
}

/* The leap for n bits is their first code, with its value, and then the leap for the bits that are left. */
static inline void find_leaps(Table *table) {
    for (int bits = 0; bits <= LEAP_BITS; bits++) {
        const uint8_t *symbol = table->counts + 16;
        uint16_t *leap = table->leaps + (1 << bits), *end = leap + (1 << bits);
        int unknown = bits == LEAP_BITS ? UNKNOWN << LEAP_SHIFT : 0;
        for (int length = 1; length <= bits; length++)
            for (int i = 0; i < table->counts[length - 1]; i++, symbol++) {
                int used = length + (*symbol & 15), own = used | ((*symbol >> 4) + 1) << LEAP_SHIFT;
                int span = 1 << (bits - length), rest = is_coefficient(*symbol) && used < bits ? 1 << (bits - used) : 0;
                if (!is_coefficient(*symbol)) own = *symbol == END_OF_BLOCK ? used | ENDS_BLOCK << LEAP_SHIFT : unknown;
                if (!rest)
                    for (int at = 0; at < span; at++) leap[at] = own;
                else
                    for (int first = 0; first < span; first += rest)
                        for (int at = 0; at < rest; at++) leap[first + at] = own + table->leaps[rest + at];
                leap += span;
            }
        while (leap < end) *leap++ = unknown;
    }
}

static inline uint64_t load(const uint8_t *at) {
    uint64_t word;
    memcpy(&word, at, 8);
    return __builtin_bswap64(word);
}

/* Then it has at least 56 bits. */
static inline void refill(Reader *reader) {
    reader->bits |= load(reader->next) >> reader->count;
    reader->next += (63 - reader->count) >> 3;
    reader->count |= 56;
}

static inline void pass(Reader *reader, int count) { reader->bits <<= count, reader->count -= count; }

static inline int64_t position(const Reader *reader, const uint8_t *start) {
    return 8 * (reader->next - start) - reader->count;
}

/* As an entry of `codes`, for a code of any length. 0 if there is none. */
static inline int search(const uint8_t *counts, int next_16_bits) {
    for (int length = 1, code = 0, index = 16; length <= 16; length++) {
        int place = (next_16_bits >> (16 - length)) - code;
        if (place < counts[length - 1]) return length << 8 | counts[index + place];
        index += counts[length - 1];
        code = (code + counts[length - 1]) << 1;
    }
    return 0;
}

/* The next symbol, or -1 if no code starts here. */
INLINE int take_symbol(Reader *reader, const Table *table) {
    int entry = table->codes[reader->bits >> (64 - CODE_BITS)];
    if (!entry && !(entry = search(table->counts, reader->bits >> 48))) return -1;
    pass(reader, entry >> 8);
    return entry & 255;
}

/* The number in the top `size` bits, which is negative if the first of them is 0. */
INLINE int value_of(uint64_t bits, int size) {
    int64_t negative = ~(int64_t)bits >> 63;
    return ((int64_t)((bits ^ negative) >> 1 >> (63 - size)) ^ negative) - negative;
}

/* Adds a block's difference to `value`. This and the next return 0 if no encoder could have written the block. */
INLINE int take_dc(Reader *reader, const Table *table, int *value) {
    refill(reader);
    int size = take_symbol(reader, table);
    if (size < 0 || size > MOST_DC_BITS) return 0;
    *value += value_of(reader->bits, size);
    pass(reader, size);
    return -1024 <= *value && *value < 1024;
}

INLINE int pass_ac(Reader *reader, const Table *table) {
    for (int at = 1;;) {
        /* No step takes over 26 bits, so the next leap need not wait for the refill. */
        int leap = table->leaps[(1 << LEAP_BITS) + (reader->bits >> (64 - LEAP_BITS))];
        int after = at + (leap >> LEAP_SHIFT);
        refill(reader);
        if (__builtin_expect(after < 64, 1)) {
            pass(reader, leap & 63);
            at = after;
        } else if (after == 64 || (after > ENDS_BLOCK && after < ENDS_BLOCK + 64)) {
            pass(reader, leap & 63);
            return 1;
        } else { /* a long code, or a leap into the next block */
            int symbol = take_symbol(reader, table);
            if (symbol <= END_OF_BLOCK || !is_coefficient(symbol)) return symbol == END_OF_BLOCK;
            pass(reader, symbol & 15);
            if ((at += (symbol >> 4) + 1) >= 64) return at == 64;
        }
    }
}

/* Copies the coded data up to the next marker, less the zero after each 0xFF. Returns that marker, or -1. */
static inline int unstuff(const uint8_t **coded, const uint8_t *end, uint8_t *out, int64_t *size) {
    *size = 0;
    for (const uint8_t *found; (found = memchr(*coded, 0xFF, end - *coded)) && end - found >= 2; ++*size) {
        memcpy(out + *size, *coded, found - *coded + 1);
        *size += found - *coded;
        *coded = found + 2;
        if (found[1]) return found[1];
    }
    return -1;
}

/* Has `take` read each block of the part. Returns 0 unless the scan has just the image's blocks.
 *
 * `data` has room for the scan and SLACK. The readers that `take` is given are within it.
 */
INLINE int follow_scan(const Part *part, uint8_t *data, int take(void *, Block, Reader *, const Table *), void *taker) {
    const Header *header = &part->header;
    const uint8_t *coded = header->coded;
    Table dc[2], ac[2];
    for (int slot = 0; slot < 2; slot++) {
        if (header->dc[slot]) find_codes(dc + slot, header->dc[slot]);
        if (header->ac[slot]) find_codes(ac + slot, header->ac[slot]), find_leaps(ac + slot);
    }
    Box kept = part->units;
    int units = part->all.bottom * part->all.right, row = 0, column = 0;
    int interval = header->restart_interval ? header->restart_interval : units;
    for (int first = 0; first < units; first += interval) {
        int64_t size;
        int last = units - first <= interval, values[3] = {0};
        if (unstuff(&coded, part->end, data, &size) != (last ? 0xD9 : 0xD0 + first / interval % 8)) return 0;
        Reader reader = {data, 0, 0};
        for (int left = last ? units - first : interval; left; left--) {
            int within = kept.top <= row && row < kept.bottom && kept.left <= column && column < kept.right;
            for (int i = 0; i < header->count; i++) {
                const Component *own = header->components + i;
                for (int down = 0; down < own->down; down++)
                    for (int across = 0; across < own->across; across++) {
                        if (!take_dc(&reader, dc + own->dc, values + i)) return 0;
                        Block block = {i, values[i], (row - kept.top) * own->down + down,
                                       (column - kept.left) * own->across + across};
                        int sound = within ? take(taker, block, &reader, ac + own->ac) : pass_ac(&reader, ac + own->ac);
                        if (!sound || position(&reader, data) > 8 * size) return 0;
                    }
            }
            if (++column == part->all.right) column = 0, row++;
        }
        if (8 * size - position(&reader, data) >= 8) return 0;
    }
    return 1;
}

static inline int clamped(int value, int most) { return value < 0 ? 0 : value > most ? most : value; }

/* For a function of (data, top, left, height, width): what `make` gives, or None if the file is not plain. */
static inline PyObject *with_part(PyObject *args, PyObject *make(const Part *)) {
    Py_buffer data;
    int top, left, height, width;
    if (!PyArg_ParseTuple(args, "y*iiii", &data, &top, &left, &height, &width)) return NULL;
    Part part = {.end = (const uint8_t *)data.buf + data.len};
    const Header *header = &part.header;
    PyObject *result;
    if (!read_jpeg_header(data.buf, part.end, &part.header)) result = Py_NewRef(Py_None);
    else if (top < 0 || left < 0 || height < 1 || width < 1 || height > header->height - top ||
             width > header->width - left)
        result = PyErr_Format(PyExc_ValueError, "the part does not lie within the image");
    else {
        int tall = part.tall = 8 * header->components[0].down, wide = part.wide = 8 * header->components[0].across;
        part.pixels = (Box){top, left, top + height, left + width};
        part.all = (Box){0, 0, (header->height + tall - 1) / tall, (header->width + wide - 1) / wide};
        part.units = (Box){clamped(top - MARGIN, top) / tall, clamped(left - MARGIN, left) / wide,
                           clamped((top + height + MARGIN + tall - 1) / tall, part.all.bottom),
                           clamped((left + width + MARGIN + wide - 1) / wide, part.all.right)};
        part.size = part.end - header->coded;
        part.blocks = (int64_t)part.all.bottom * part.all.right * (tall * wide / 64 + header->count - 1);
        result = part.blocks > 4 * part.size ? Py_NewRef(Py_None) : make(&part); /* each has at least 2 bits */
    }
    PyBuffer_Release(&data);
    return result;
}

#endif
