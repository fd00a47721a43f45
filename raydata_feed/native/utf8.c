#include "utf8.h"

#include <string.h>

bool is_utf8(const uint8_t *p, const uint8_t *end) {
    while (p < end) {
        uint64_t eight;
        if (end - p >= 8 && (memcpy(&eight, p, 8), !(eight & 0x8080808080808080))) {
            p += 8;
            continue;
        }
        int lead = *p++;
        if (lead < 0x80) continue;
        int more = 1 + (lead >= 0xe0) + (lead >= 0xf0);
        if (lead < 0xc2 || lead > 0xf4 || end - p < more) return false;
        if (*p < (lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80)) return false; /* a longer form than needed */
        if (*p > (lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf)) return false; /* a surrogate, or past the last */
        while (more--)
            if ((*p++ & 0xc0) != 0x80) return false;
    }
    return true;
}
