#include "utf8.h"

#include <string.h>

#define HIGH_BITS 0x8080808080808080

/* The end of the character of several bytes that starts at `p`, or NULL if there is none. */
static inline const uint8_t *past_character(const uint8_t *p, const uint8_t *end) {
    int lead = *p++, more = 1 + (lead >= 0xe0) + (lead >= 0xf0);
    if (lead < 0xc2 || lead > 0xf4 || end - p < more) return NULL;
    if (*p < (lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80)) return NULL; /* a longer form than needed */
    if (*p > (lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf)) return NULL; /* a surrogate, or past the last */
    while (more--)
        if ((*p++ & 0xc0) != 0x80) return NULL;
    return p;
}

bool is_utf8(const uint8_t *p, const uint8_t *end) {
    while (p < end) {
        uint64_t eight, words[8];
        for (; end - p >= 64; p += 64) {
            memcpy(words, p, 64);
            eight = words[0] | words[1] | words[2] | words[3] | words[4] | words[5] | words[6] | words[7];
            if (eight & HIGH_BITS) break;
        }
        while (end - p >= 8 && (memcpy(&eight, p, 8), !(eight & HIGH_BITS))) p += 8;
        while (p < end && *p < 0x80) p++;
        while (p < end && *p >= 0x80)
            if (!(p = past_character(p, end))) return false;
    }
    return true;
}
