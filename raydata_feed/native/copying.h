/* Copies too large for the processor's cache. Writing past it saves reading each line before it is filled. */
#ifndef RAYDATA_FEED_COPYING_H
#define RAYDATA_FEED_COPYING_H

#include <stdint.h>
#include <string.h>

enum { LINE = 64 };

#ifdef __x86_64__
#include <emmintrin.h>

static inline void put_line(char *out, const char *from) {
    for (int i = 0; i < LINE; i += 16)
        _mm_stream_si128((__m128i *)(out + i), _mm_loadu_si128((const __m128i *)(from + i)));
}

/* Must follow the last put_line, before another thread reads. */
static inline void settle_lines(void) { _mm_sfence(); }
#else
static inline void put_line(char *out, const char *from) { memcpy(out, from, LINE); }
static inline void settle_lines(void) {}
#endif

/* Also fetches as much from `next`, where the following copy starts. A prefetch of any address is harmless. */
static inline void copy_past_cache(char *out, const char *from, size_t size, const char *next) {
    size_t done = -(uintptr_t)out % LINE;
    __builtin_prefetch(next);
    if (size < 4 * LINE) done = size;
    if (done) memcpy(out, from, done);
    for (; size - done >= LINE; done += LINE) {
        __builtin_prefetch((const void *)((uintptr_t)next + done));
        put_line(out + done, from + done);
    }
    if (done < size) memcpy(out + done, from + done, size - done);
}

#endif
