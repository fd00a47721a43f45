/* Numbers from text. It is a header so that the loop over fields has them inline. Floats are correctly rounded. */
#ifndef RAYDATA_FEED_CSV_NUMBERS_H
#define RAYDATA_FEED_CSV_NUMBERS_H

#include "csv.h"

#define CSV_INLINE static inline __attribute__((always_inline))

/* The digits in `p` to `end`, with or without a decimal mark among them, times ten to the `exponent`. */
double csv_long_float(Place p, Place end, int64_t exponent, int single);

/* Appends the run of digits at `p` to `*value`, which may wrap, and returns the run's end. */
CSV_INLINE Place read_digits(Place p, Place end, uint64_t *value) {
    uint64_t sum = *value;
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    /* Eight at a time: a loop over digits of varying number costs a mispredicted branch a field. */
    static const uint32_t scales[] = {1, 10, 100, 1000, 10000, 100000, 1000000, 10000000, 100000000};
    while (end - p >= 8) {
        uint64_t word;
        memcpy(&word, p, 8);
        word ^= 0x3030303030303030;
        uint64_t others = ((word + 0x7676767676767676) | word) & 0x8080808080808080;
        int count = others ? __builtin_ctzll(others) >> 3 : 8;
        word = word << (32 - 4 * count) << (32 - 4 * count);
        word = (word * (10 * 256 + 1) >> 8) & 0x00ff00ff00ff00ff;
        word = (word * (100 * 65536 + 1) >> 16) & 0x0000ffff0000ffff;
        sum = sum * scales[count] + (word * (10000 * 4294967296 + 1) >> 32);
        p += count;
        if (others) return *value = sum, p;
    }
#endif
    for (; p < end && (unsigned)(*p - '0') < 10; p++) sum = sum * 10 + (*p - '0');
    return *value = sum, p;
}

/* Whether `count` digits are a code and no quantity: 007, or a telephone number after a plus. */
CSV_INLINE int is_code(Place sign, Place digits, int64_t count) {
    return ((count > 1) & (*digits == '0')) | ((*sign == '+') & (count > 6));
}

/* Each of these stores the number that starts at `p`, which lies before `end`, and returns its end, or NULL. */

CSV_INLINE Place read_integer(const CsvColumn *column, Place p, Place end, void *out) {
    uint64_t negative = *p == '-', value = 0;
    Place digits = p + (negative | (*p == '+')), stop = read_digits(digits, end, &value);
    if (stop == digits || (column->inferred && is_code(p, digits, stop - digits))) return NULL;
    if (stop - digits > 19) {
        for (value = 0; digits < stop; digits++)
            if (__builtin_mul_overflow(value, 10, &value) || __builtin_add_overflow(value, *digits - '0', &value))
                return NULL;
    }
    uint64_t most = UINT64_MAX >> (64 - 8 * column->size);
    if (value > (column->kind == CSV_INT ? most / 2 + negative : negative ? 0 : most)) return NULL;
    value = (value ^ -negative) + negative;
    if (column->size == 8) *(uint64_t *)out = value;
    else if (column->size == 4) *(uint32_t *)out = (uint32_t)value;
    else if (column->size == 2) *(uint16_t *)out = (uint16_t)value;
    else *(uint8_t *)out = (uint8_t)value;
    return stop;
}

/* digits / 10^places, for digits > 0 and up to 27 places, by one exact division. */
static inline double divide_exactly(uint64_t digits, int places) {
    uint64_t divisor = 1;
    for (uint64_t power = 5, left = places; left; left >>= 1, power *= power) divisor *= left & 1 ? power : 1;
    int up = __builtin_clzll(digits), down = __builtin_clzll(divisor);
    unsigned __int128 dividend = (unsigned __int128)(digits << up) << 62;
    divisor <<= down;
    uint64_t quotient = (uint64_t)(dividend / divisor); /* 62 or 63 bits, so the last can stand for the remainder */
    quotient |= (unsigned __int128)quotient * divisor != dividend;
    uint64_t bits = (uint64_t)(1023 + down - up - 62 - places) << 52;
    double scale;
    memcpy(&scale, &bits, 8);
    return (double)(int64_t)quotient * scale;
}

static const double csv_tens[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,  1e8,  1e9,  1e10, 1e11,
                                  1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};

/* Whether a double lies midway between two floats, so that rounding twice may err. */
CSV_INLINE int is_between_floats(uint64_t bits) { return (bits & 0x1fffffff) == 0x10000000; }

CSV_INLINE void store_float(const CsvColumn *column, uint64_t bits, void *out) {
    double value;
    memcpy(&value, &bits, 8);
    if (column->size == 4) *(float *)out = (float)value;
    else *(double *)out = value;
}

CSV_INLINE Place read_float(const CsvColumn *column, Place p, Place end, void *out) {
    uint64_t negative = *p == '-', digits = 0, bits;
    Place first = p + (negative | (*p == '+')), point = first;
    for (; point < end && (unsigned)(*point - '0') < 10; point++) digits = digits * 10 + (*point - '0');
    Place last = point;
    int64_t count = point - first, exponent = 0;
    if (point < end && *point == column->decimal) {
        last = read_digits(point + 1, end, &digits);
        exponent = point + 1 - last;
        count -= exponent;
    }
    if (!count) return NULL;
    Place stop = last;
    if (end - stop > 1 && (*stop | 32) == 'e') {
        Place sign = stop + 1, from = sign + (*sign == '-' || *sign == '+');
        int64_t power = 0;
        for (stop = from; stop < end && (unsigned)(*stop - '0') < 10; stop++)
            if (power < 1000000000000) power = power * 10 + (*stop - '0');
        if (stop == from) return NULL;
        exponent += *sign == '-' ? -power : power;
    }
    if (column->inferred) {
        if (is_code(stop == point ? p : first, first, point - first)) return NULL;
        if (stop == point && (count > 19 || digits > 1ull << 53)) return NULL; /* an id, which would lose digits */
    }
    if (count > 19)
        for (Place zero = first; zero < last && (*zero == '0' || zero == point); zero++) count -= *zero == '0';

    double value;
    if (count <= 19 && digits <= 1ull << 53 && exponent >= -22 && exponent <= 22)
        value = exponent <= 0 ? (int64_t)digits / csv_tens[-exponent] : (int64_t)digits * csv_tens[exponent];
    else if (count <= 19 && digits && exponent >= -27 && exponent <= 0) value = divide_exactly(digits, (int)-exponent);
    else value = csv_long_float(first, last, exponent, column->size == 4);
    memcpy(&bits, &value, 8);
    if (column->size == 4 && is_between_floats(bits)) {
        value = csv_long_float(first, last, exponent, 1);
        memcpy(&bits, &value, 8);
    }
    if (value >= (column->size == 4 ? 0x1.ffffffp127 : __builtin_inf())) return NULL;
    store_float(column, bits | negative << 63, out);
    return stop;
}

#endif
