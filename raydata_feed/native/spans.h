/* What every framer is given and gives back. formats/records/framing.py says what the fields mean. */
#ifndef RAYDATA_FEED_SPANS_H
#define RAYDATA_FEED_SPANS_H

#include <stdint.h>

typedef struct {
    int64_t begin, stop, end, file_end, guess, offset;
} Span;

enum { DONE, SHORT, BROKEN };

typedef struct {
    int64_t count, first, next, need, state;
} Outcome;

#endif
