/* Reads the strings, numbers and marks of JSON. formats/jsonl/parser.py has the same problems in the same order. */
#ifndef RAYDATA_FEED_JSON_TOKENS_H
#define RAYDATA_FEED_JSON_TOKENS_H

#include "lines.h"

typedef enum {
    FINE, BLANK, SYNTAX, NOT_TEXT, TOO_DEEP, TRAILING, NOT_OBJECT, REPEATED_KEY, NEW_KEY, WRONG_KIND, OUT_OF_RANGE,
    INEXACT, WRONG_LENGTH, NO_MEMORY,
} Problem;
enum { NESTING_LIMIT = 256 };

typedef struct {
    const uint8_t *at, *end;
    Growing key; /* room for one string */
    /* The rest is for lines_json.c. */
    struct Node *nodes;
    const struct Node *faulty;
    const uint8_t *keys;
    int64_t most_digits; /* in an integer that was passed over */
    bool in_arrays;      /* whether records are framed by lines_json_array.c */
} Parser;

typedef struct {
    const uint8_t *digits; /* of the whole part */
    int64_t count, exponent;
    bool negative, finite, integer, whole; /* 3 is an integer; 3.0 is only whole */
} Number;

#define TRY(call) do { Problem problem_ = (call); if (problem_) return problem_; } while (0)
#define PUT(buffer, bytes, size) do { if (!append(buffer, bytes, size)) return NO_MEMORY; } while (0)

static inline int current(const Parser *p) { return p->at < p->end ? *p->at : -1; }
static inline bool take(Parser *p, int byte) { return current(p) == byte && (p->at++, true); }
static inline bool at_digit(const Parser *p) { return (unsigned)(current(p) - '0') < 10; }
static inline bool is_space(int byte) { return byte == ' ' || byte == '\t' || byte == '\r' || byte == '\n'; }

/* The next byte that is not white space, or -1. */
static inline int peek(Parser *p) {
    int byte;
    while ((byte = current(p)) <= ' ' && is_space(byte)) p->at++;
    return byte;
}

static inline bool take_mark(Parser *p, int byte) { return peek(p) == byte && (p->at++, true); }

static inline bool take_word(Parser *p, const char *word) {
    int64_t size = strlen(word);
    return p->end - p->at >= size && !memcmp(p->at, word, size) && (p->at += size, true);
}

static inline int32_t take_hex(Parser *p) {
    int32_t code = 0;
    for (int i = 0; i < 4; i++, p->at++) {
        int letter = (current(p) | 0x20) - 'a';
        if (!at_digit(p) && (letter < 0 || letter > 5)) return -1;
        code = code << 4 | (at_digit(p) ? *p->at - '0' : letter + 10);
    }
    return code;
}

/* What follows a backslash. */
static inline Problem read_escape(Parser *p, Growing *out) {
    static const char meanings[256] = {['"'] = '"',  ['\\'] = '\\', ['/'] = '/',  ['b'] = '\b',
                                       ['f'] = '\f', ['n'] = '\n',  ['r'] = '\r', ['t'] = '\t'};
    if (!take(p, 'u')) {
        if (p->at == p->end || !meanings[*p->at]) return SYNTAX;
        if (out) PUT(out, meanings + *p->at, 1);
        p->at++;
        return FINE;
    }
    int32_t code = take_hex(p);
    if (code < 0 || !out) return code < 0 ? SYNTAX : FINE;
    if ((code & 0xF800) == 0xD800) {
        int32_t low = code < 0xDC00 && take_word(p, "\\u") ? take_hex(p) : 0;
        if ((low & 0xFC00) != 0xDC00) return NOT_TEXT;
        code = 0x10000 + ((code & 0x3FF) << 10 | (low & 0x3FF));
    }
    int size = 1 + (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    uint8_t bytes[4];
    for (int i = size - 1; i > 0; i--, code >>= 6) bytes[i] = 0x80 | (code & 0x3F);
    bytes[0] = size == 1 ? code : 0xFF00 >> size | code;
    PUT(out, bytes, size);
    return FINE;
}

static inline bool is_plain(uint8_t byte) { return byte >= ' ' && byte != '"' && byte != '\\'; }

/* How many of the next STEP bytes come before a quote, a backslash or a control character. */
#ifdef __x86_64__
#include <emmintrin.h>
enum { STEP = 32 };

static inline uint64_t special_bits(const uint8_t *at) {
    __m128i bytes = _mm_loadu_si128((const __m128i *)at);
    __m128i marks = _mm_cmpeq_epi8(bytes, _mm_set1_epi8('"')) | _mm_cmpeq_epi8(bytes, _mm_set1_epi8('\\'));
    return _mm_movemask_epi8(marks | _mm_cmpeq_epi8(bytes, _mm_min_epu8(bytes, _mm_set1_epi8(' ' - 1))));
}

static inline int plain_bytes(const uint8_t *at) {
    uint64_t bits = special_bits(at) | special_bits(at + 16) << 16;
    return __builtin_expect(!bits, true) ? STEP : __builtin_ctzll(bits);
}
#else
enum { STEP = 8 };

static inline int plain_bytes(const uint8_t *at) {
    const uint64_t ones = 0x0101010101010101;
    uint64_t word;
    int count = 0;
    memcpy(&word, at, 8);
    if (!((((word ^ ones * '"') - ones) | ((word ^ ones * '\\') - ones) | (word - ones * ' ')) & ~word & ones * 0x80))
        return STEP;
    while (is_plain(at[count])) count++;
    return count;
}
#endif

/* Passes over text up to the next quote, backslash or control character, and appends it unless `out` is NULL. */
static inline Problem read_plain(Parser *p, Growing *out) {
    const uint8_t *at = p->at, *end = p->end;
    Growing text = out ? *out : (Growing){0}; /* a copy, which the compiler can keep in registers */
    int count = STEP;
    /* A whole step is copied before it is known how much of it counts. */
    while (end - at >= STEP && (!out || text.room - text.size > STEP)) {
        if (out) memcpy(text.data + text.size, at, STEP);
        if ((count = plain_bytes(at)) < STEP) {
            at += count, text.size += count;
            break;
        }
        at += STEP, text.size += STEP;
    }
    if (out) out->size = text.size;
    p->at = at;
    if (count < STEP) return FINE;
    while (p->at < end && is_plain(*p->at)) p->at++;
    if (out) PUT(out, at, p->at - at);
    return FINE;
}

/* Appends a string's text to `out`, unless that is NULL. */
static inline Problem read_string(Parser *p, Growing *out) {
    if (!take_mark(p, '"')) return SYNTAX;
    for (;;) {
        TRY(out ? read_plain(p, out) : read_plain(p, NULL));
        if (take(p, '"')) return FINE;
        if (!take(p, '\\')) return SYNTAX;
        TRY(read_escape(p, out));
    }
}

/* NaN and the infinities are no JSON, but Python writes them. */
static inline Problem read_number(Parser *p, Number *n) {
    *n = (Number){.negative = take(p, '-')};
    if (!at_digit(p)) return take_word(p, "Infinity") || (!n->negative && take_word(p, "NaN")) ? FINE : SYNTAX;
    n->digits = p->at;
    if (!take(p, '0'))
        while (at_digit(p)) p->at++;
    n->count = p->at - n->digits;
    n->finite = n->integer = n->whole = true;
    if (take(p, '.')) {
        if (!at_digit(p)) return SYNTAX;
        for (n->integer = false; at_digit(p); p->at++) n->whole &= *p->at == '0';
    }
    if (take(p, 'e') || take(p, 'E')) {
        bool negative = !take(p, '+') && take(p, '-');
        if (!at_digit(p)) return SYNTAX;
        for (n->integer = n->whole = false; at_digit(p); p->at++)
            if (n->exponent < INT32_MAX) n->exponent = n->exponent * 10 + (*p->at - '0');
        if (negative) n->exponent = -n->exponent;
    }
    return FINE;
}

#endif
