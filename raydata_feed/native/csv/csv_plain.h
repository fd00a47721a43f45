/* A short cut through the usual numbers: an optional minus, up to 15 bytes in all, and no exponent.
 *
 * The field's end is found before its digits are read, so the processor works on several fields at once, and no branch
 * depends on a number's length. What this leaves, wrong or only unusual, is for csv_numbers.h to judge. */
#ifndef RAYDATA_FEED_CSV_PLAIN_H
#define RAYDATA_FEED_CSV_PLAIN_H

#include "csv_numbers.h"

enum { PLAIN_REACH = 17 }; /* bytes that must be readable before a record and after it */

#ifdef __SSE2__
#include <emmintrin.h>

CSV_INLINE __m128i load16(const void *at) { return _mm_loadu_si128((const __m128i *)at); }

/* The place of the first `c` among 16 bytes, or 16. */
CSV_INLINE int64_t find16(__m128i bytes, int c) {
    return __builtin_ctz(_mm_movemask_epi8(_mm_cmpeq_epi8(bytes, _mm_set1_epi8((char)c))) | 1 << 16);
}

/* All bits of the last `count` of 16 bytes. */
CSV_INLINE __m128i last_bytes(int64_t count) {
    static const int64_t halves[] = {0, 0, -1, -1};
    return load16((const char *)halves + count);
}

/* Whether the last `count` bytes are digits, and if so their value. */
CSV_INLINE int digits16(__m128i bytes, int64_t count, uint64_t *value) {
    __m128i digits = _mm_and_si128(_mm_sub_epi8(bytes, _mm_set1_epi8('0')), last_bytes(count));
    __m128i pairs = _mm_srli_epi16(_mm_mullo_epi16(digits, _mm_set1_epi16(10 * 256 + 1)), 8);
    __m128i fours = _mm_madd_epi16(pairs, _mm_set1_epi32(100 | 1 << 16));
    __m128i eights = _mm_madd_epi16(_mm_packs_epi32(fours, fours), _mm_set1_epi32(10000 | 1 << 16));
    uint64_t halves;
    memcpy(&halves, &eights, 8);
    *value = (halves & UINT32_MAX) * 100000000 + (halves >> 32);
    return !_mm_movemask_epi8(_mm_adds_epu8(digits, _mm_set1_epi8(128 - 10)));
}

/* Stores the field at `p`, which lies before `end`, and returns its end; or NULL. */
CSV_INLINE Place read_plain(const CsvColumn *column, int delimiter, Place p, Place end, void *out) {
    __m128i head = load16(p);
    int64_t size = find16(head, delimiter), negative = *p == '-';
    if (size > end - p) size = end - p;
    Place stop = p + size;
    int64_t count = size - negative;
    uint64_t value;
    if (count < 1 || size == 16) return NULL;
    if (column->kind == CSV_INT && column->size == 8) {
        if (!digits16(load16(stop - 16), count, &value)) return NULL;
        if (column->inferred && is_code(p, p + negative, count)) return NULL;
        *(uint64_t *)out = (value ^ -negative) + negative;
        return stop;
    }
    if (column->kind != CSV_FLOAT) return NULL;
    /* The digits before the decimal mark move up by one byte, over it. */
    int64_t point = find16(head, column->decimal), marked = point < size, places = marked ? size - point - 1 : 0;
    __m128i kept = last_bytes(marked ? places : 16);
    __m128i bytes = _mm_or_si128(_mm_and_si128(kept, load16(stop - 16)), _mm_andnot_si128(kept, load16(stop - 17)));
    if ((count -= marked) < 1 || !digits16(bytes, count, &value)) return NULL;
    if (column->inferred && is_code(p, p + negative, count - places)) return NULL;
    double real = (double)(int64_t)value / csv_tens[places];
    uint64_t bits;
    memcpy(&bits, &real, 8);
    if (column->size == 4 && is_between_floats(bits)) return NULL;
    store_float(column, bits | (uint64_t)negative << 63, out);
    return stop;
}
#else
CSV_INLINE Place read_plain(const CsvColumn *column, int delimiter, Place p, Place end, void *out) { return NULL; }
#endif

#endif
