/* The protobuf wire format. Nothing here reads outside the span or the byte count that it is given. */
#ifndef RAYDATA_FEED_EXAMPLE_WIRE_H
#define RAYDATA_FEED_EXAMPLE_WIRE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "raydata_feed needs a little-endian processor"
#endif

#define INLINE static inline __attribute__((always_inline))
#define LIKELY(x) __builtin_expect(!!(x), 1)
#define HIGH_BITS 0x8080808080808080u

enum { VARINT, FIXED64, DELIMITED, GROUP_START, GROUP_END, FIXED32 };
#define TAG(number, type) ((number) << 3 | (type))

typedef struct {
    const uint8_t *at, *end;
} Span;

INLINE size_t span_size(Span span) { return (size_t)(span.end - span.at); }

INLINE uint64_t load64(const uint8_t *at) {
    uint64_t word;
    memcpy(&word, at, 8);
    return word;
}

/* A mask of the first `count` bytes of a word, for a count of 1 to 8. */
INLINE uint64_t first_bytes(size_t count) { return ~(uint64_t)0 >> (64 - 8 * count); }

/* Joins the low seven bits of each byte. */
INLINE uint64_t join_septets(uint64_t word) {
    word = (word & 0x007f007f007f007f) | (word & 0x7f007f007f007f00) >> 1;
    word = (word & 0x00003fff00003fff) | (word & 0x3fff00003fff0000) >> 2;
    return (word & 0x000000000fffffff) | (word & 0x0fffffff00000000) >> 4;
}

/* The value of a varint that is known to take `size` bytes. Reads at least eight. */
INLINE uint64_t varint_of_size(const uint8_t *at, size_t size) {
    if (LIKELY(size <= 8)) return join_septets(load64(at) & first_bytes(size));
    return join_septets(load64(at)) | (uint64_t)(at[8] & 0x7f) << 56 | (uint64_t)(at[size - 1] & (size > 9)) << 63;
}

INLINE bool take_varint(Span *from, int most_bytes, uint64_t *value) {
    if (LIKELY(from->at < from->end && *from->at < 0x80)) {
        *value = *from->at++;
        return true;
    }
    *value = 0;
    for (int i = 0; i < most_bytes && from->at < from->end; i++) {
        uint8_t byte = *from->at++;
        *value |= (uint64_t)(byte & 0x7f) << 7 * i;
        if (byte < 0x80) return true;
    }
    return false;
}

/* Returns the end of the body of a field that is not delimited, or NULL if it is malformed. */
const uint8_t *skip_body(Span from, uint64_t tag, int depth);

/* Takes the next field and returns its tag, or 0 if it is malformed. */
INLINE uint32_t take_field(Span *from, Span *body) {
    uint64_t tag, size;
    if (!take_varint(from, 5, &tag) || tag > UINT32_MAX || tag < 8) return 0;
    if (LIKELY((tag & 7) == DELIMITED)) {
        if (!take_varint(from, 5, &size) || size > span_size(*from)) return 0;
        *body = (Span){from->at, from->at + size};
    } else {
        *body = (Span){from->at, skip_body(*from, tag, 0)};
        if (!body->end) return 0;
    }
    from->at = body->end;
    return (uint32_t)tag;
}

/* The number of varints in a packed list, or -1 if it is malformed. */
int64_t count_varints(Span packed);

/* Decodes at most `count` varints of a list that count_varints accepted. */
void decode_varints(Span packed, int64_t *out, int64_t count);

#endif
