/* Reads and writes the header of a plain JPEG. Whatever libjpeg might warn of, or read otherwise, is not plain. */

#include "jpeg_header.h"

#include <string.h>

enum { BASELINE = 0xC0, HUFFMAN = 0xC4, SCAN = 0xDA, QUANTISATION = 0xDB, RESTARTS = 0xDD };
enum { JFIF = 0xE0, ADOBE = 0xEE, LAST_APPLICATION = 0xEF, COMMENT = 0xFE };

static int word(const uint8_t *at) { return at[0] << 8 | at[1]; }

static int table_size(const uint8_t *counts) {
    int size = 16;
    for (int i = 0; i < 16; i++) size += counts[i];
    return size;
}

static int read_huffman(const uint8_t *at, const uint8_t *end, Header *header) {
    while (at < end) {
        if (end - at < 17 || at[0] & 0xEE) return 0;
        const uint8_t *counts = at + 1;
        int size = table_size(counts), unused = 1 << 16, is_ac = at[0] >> 4;
        for (int length = 1; length <= 16; length++) unused -= counts[length - 1] << (16 - length);
        if (size > 16 + 256 || size > end - counts || unused <= 0) return 0;
        for (int i = 16; i < size; i++)
            if (!is_ac && counts[i] > 15) return 0;
        (is_ac ? header->ac : header->dc)[at[0] & 1] = counts;
        at = counts + size;
    }
    return 1;
}

static int read_quantisation(const uint8_t *at, const uint8_t *end, Header *header) {
    for (; at < end; at += 65) {
        if (end - at < 65 || at[0] > 3) return 0;
        header->quantisation[at[0]] = at + 1;
    }
    return 1;
}

static int read_components(const uint8_t *frame, const uint8_t *scan, int scan_size, Header *header) {
    int count = header->count = frame[5];
    header->height = word(frame + 1), header->width = word(frame + 3);
    if (frame[0] != 8 || !header->height || !header->width || header->height > 65500 || header->width > 65500) return 0;
    if (scan_size != 4 + 2 * count || scan[0] != count || memcmp(scan + 1 + 2 * count, "\0\77\0", 3)) return 0;
    for (int i = 0; i < count; i++) {
        const uint8_t *entry = frame + 6 + 3 * i, *tables = scan + 1 + 2 * i;
        Component own = {entry[1] >> 4, entry[1] & 15, entry[2], tables[1] >> 4, tables[1] & 15};
        int most = i ? 1 : 2;
        /* Components that are named otherwise, as R, G and B are, may not be YCbCr. */
        if (frame[6] > 1 || entry[0] != frame[6] + i || tables[0] != entry[0]) return 0;
        if (own.across < 1 || own.across > most || own.down < 1 || own.down > most) return 0;
        if (own.quantisation > 3 || own.dc > 1 || own.ac > 1) return 0;
        if (!header->quantisation[own.quantisation] || !header->dc[own.dc] || !header->ac[own.ac]) return 0;
        if (count == 1) own.across = own.down = 1;
        header->components[i] = own;
    }
    return 1;
}

int read_jpeg_header(const uint8_t *at, const uint8_t *end, Header *header) {
    const uint8_t *frame = NULL;
    *header = (Header){0};
    if (end - at < 2 || word(at) != 0xFFD8) return 0;
    for (at += 2; end - at >= 4 && at[0] == 0xFF;) {
        int marker = at[1], size = word(at + 2) - 2, plain;
        const uint8_t *body = at + 4;
        if (size < 0 || size > end - body) return 0;
        at = body + size;
        if (marker == SCAN) {
            header->coded = at;
            return frame && read_components(frame, body, size, header);
        } else if (marker == BASELINE) {
            plain = !frame && (size == 9 || size == 15) && size == 6 + 3 * body[5];
            frame = body;
        } else if (marker == HUFFMAN) plain = read_huffman(body, at, header);
        else if (marker == QUANTISATION) plain = read_quantisation(body, at, header);
        else if (marker == RESTARTS) {
            if ((plain = size == 2)) header->restart_interval = word(body);
        } else if (marker == JFIF && size >= 14 && !memcmp(body, "JFIF", 5)) plain = body[5] == 1;
        else if (marker == ADOBE && size >= 12 && !memcmp(body, "Adobe", 5)) plain = body[11] == 1; /* YCbCr */
        else plain = (JFIF <= marker && marker <= LAST_APPLICATION) || marker == COMMENT;
        if (!plain) return 0;
    }
    return 0;
}

static uint8_t *append(uint8_t *out, const uint8_t *bytes, int size) {
    return (uint8_t *)memcpy(out, bytes, size) + size;
}

/* A segment whose body is the byte `first` and then `rest`. */
static uint8_t *segment(uint8_t *out, int marker, int first, const uint8_t *rest, int size) {
    const uint8_t start[] = {0xFF, marker, (size + 3) >> 8, size + 3, first};
    return append(append(out, start, sizeof start), rest, size);
}

uint8_t *write_jpeg_header(uint8_t *out, const Header *header, int height, int width) {
    static const uint8_t start[] = {0xFF, 0xD8, 0xFF, JFIF, 0, 16, 'J', 'F', 'I', 'F', 0, 1, 1, 0, 0, 1, 0, 1, 0, 0};
    static const uint8_t dc[] = {[DC_CODE_BITS - 1] = MOST_DC_BITS + 1, [16] = 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
    uint8_t frame[14] = {height >> 8, height, width >> 8, width, header->count}, scan[9] = {0};
    for (int i = 0; i < header->count; i++) {
        const Component *own = header->components + i;
        append(frame + 5 + 3 * i, (uint8_t[]){i + 1, own->across << 4 | own->down, own->quantisation}, 3);
        append(scan + 2 * i, (uint8_t[]){i + 1, own->ac << 4 | own->ac}, 2);
    }
    scan[2 * header->count + 1] = 63;
    out = append(out, start, sizeof start);
    for (int slot = 0; slot < 4; slot++)
        if (header->quantisation[slot]) out = segment(out, QUANTISATION, slot, header->quantisation[slot], 64);
    out = segment(out, BASELINE, 8, frame, 5 + 3 * header->count);
    for (int slot = 0; slot < 2; slot++)
        if (header->ac[slot]) {
            out = segment(out, HUFFMAN, slot, dc, sizeof dc);
            out = segment(out, HUFFMAN, 0x10 | slot, header->ac[slot], table_size(header->ac[slot]));
        }
    return segment(out, SCAN, header->count, scan, 2 * header->count + 3);
}
