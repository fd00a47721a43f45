#ifndef RAYDATA_FEED_UTF8_H
#define RAYDATA_FEED_UTF8_H

#include <stdbool.h>
#include <stdint.h>

/* Whether the bytes from `p` to `end` are what Python and Arrow accept as UTF-8. */
bool is_utf8(const uint8_t *p, const uint8_t *end);

#endif
