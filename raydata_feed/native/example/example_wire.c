#include "example_wire.h"

enum { MOST_NESTED_GROUPS = 64, LONGEST_VARINT = 10 };

const uint8_t *skip_body(Span from, uint64_t tag, int depth) {
    uint64_t value;
    switch (tag & 7) {
    case VARINT:
        return take_varint(&from, LONGEST_VARINT, &value) ? from.at : NULL;
    case FIXED64:
        return span_size(from) >= 8 ? from.at + 8 : NULL;
    case FIXED32:
        return span_size(from) >= 4 ? from.at + 4 : NULL;
    case DELIMITED:
        return take_varint(&from, 5, &value) && value <= span_size(from) ? from.at + value : NULL;
    case GROUP_START:
        while (depth < MOST_NESTED_GROUPS && take_varint(&from, 5, &value) && value >= 8 && value <= UINT32_MAX) {
            if (value == tag - GROUP_START + GROUP_END) return from.at;
            if (!(from.at = skip_body(from, value, depth + 1))) break;
        }
    }
    return NULL;
}

int64_t count_varints(Span packed) {
    size_t size = span_size(packed), quads = size / 4, continued = 0;
    if (size && packed.end[-1] >= 0x80) return -1;
    /* Shaped for the compiler's vectoriser: four byte-wide counters a word, emptied before they can overflow. */
    uint32_t has_long = 0;
    for (size_t i = 0; i < quads;) {
        uint32_t counters = 0;
        for (size_t stop = quads - i > 240 ? i + 240 : quads; i < stop; i++) {
            uint32_t quad;
            memcpy(&quad, packed.at + 4 * i, 4);
            quad = quad >> 7 & 0x01010101;
            counters += quad;
            has_long |= quad == 0x01010101;
        }
        continued += (counters & 0xff) + (counters >> 8 & 0xff) + (counters >> 16 & 0xff) + (counters >> 24);
    }
    for (size_t i = 4 * quads; i < size; i++) continued += packed.at[i] >> 7;
    /* A varint that is too long fills one of those words, so lists of small numbers need no second look. */
    for (size_t i = 0, run = 0; has_long && i < size; i++) {
        run = (run + 1) & -(size_t)(packed.at[i] >> 7);
        if (run >= LONGEST_VARINT) return -1;
    }
    return (int64_t)(size - continued);
}

void decode_varints(Span packed, int64_t *out, int64_t count) {
    /* Finding the ends in 64 bytes at once leaves no branch, and no chain of loads, that depends on a value's size. */
    uint8_t padded[64 + 8];
    for (int64_t *stop = out + count; out < stop;) {
        const uint8_t *bytes = packed.at;
        if (span_size(packed) < sizeof padded) {
            memset(padded, 0x80, sizeof padded);
            bytes = memcpy(padded, packed.at, span_size(packed));
        }
        uint64_t ends = 0;
        for (int i = 0; i < 8; i++) ends |= (~load64(bytes + 8 * i) & HIGH_BITS) * 0x0002040810204081 >> 56 << 8 * i;
        if (!ends) return;
        size_t start = 0;
        /* Token ids and the like take at most three bytes each, which are quicker to join. */
        uint64_t continued = ~ends & ~(uint64_t)0 >> __builtin_clzll(ends);
        if (!(continued & continued >> 1 & continued >> 2)) {
            static const uint32_t masks[] = {0x7f, 0x7f7f, 0x7f7f7f};
            for (; ends && out < stop; ends &= ends - 1) {
                size_t last = (size_t)__builtin_ctzll(ends);
                uint32_t word = (uint32_t)load64(bytes + start) & masks[last - start];
                *out++ = (word & 0x7f) | (word & 0x7f00) >> 1 | (word & 0x7f0000) >> 2;
                start = last + 1;
            }
        }
        for (; ends && out < stop; ends &= ends - 1) {
            size_t next = (size_t)__builtin_ctzll(ends) + 1;
            *out++ = (int64_t)varint_of_size(bytes + start, next - start);
            start = next;
        }
        packed.at += start;
    }
}
