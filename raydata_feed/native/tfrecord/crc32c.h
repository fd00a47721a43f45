/* CRC32C (Castagnoli). A state starts as CRC32C_START, and its complement is the checksum. */
#ifndef RAYDATA_FEED_CRC32C_H
#define RAYDATA_FEED_CRC32C_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "raydata_feed needs a little-endian processor"
#endif

#define CRC32C_START 0xFFFFFFFFu

/* By the processor's instruction where it has one, else by table. */
extern uint32_t (*crc32c_extend)(uint32_t state, const uint8_t *data, size_t size);
uint32_t crc32c_by_table(uint32_t state, const uint8_t *data, size_t size);

static inline uint64_t load64(const uint8_t *at) {
    uint64_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

static inline uint32_t load32(const uint8_t *at) {
    uint32_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

#endif
