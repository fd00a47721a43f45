/* What the readers of lines and of JSON share. */
#ifndef RAYDATA_FEED_LINES_H
#define RAYDATA_FEED_LINES_H

#include "framing.h"
#include "utf8.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

PyObject *parse_json_lines(PyObject *self, PyObject *args);

/* The position after the end of the line that holds `at`, or -1 if the bytes at hand do not show it. */
int64_t line_end(const uint8_t *data, int64_t at, const Span *span, int split_on_cr);

/* The same for the record that starts at `at`, where a file may be one JSON array; or NO_RECORD if none can. */
int64_t element_end(const uint8_t *data, int64_t at, const Span *span);
enum { NO_RECORD = -2 };

/* A buffer that grows without the GIL. It may start in borrowed memory. Its owner calls `discard`. */
typedef struct {
    uint8_t *data;
    int64_t size, room;
    bool borrowed;
} Growing;

/* Makes room for `size` more bytes. False if memory has run out. */
static inline bool reserve(Growing *buffer, int64_t size) {
    if (__builtin_expect(size < buffer->room - buffer->size, true)) return true;
    int64_t room = 2 * buffer->room + size + 256;
    uint8_t *data = realloc(buffer->borrowed ? NULL : buffer->data, room);
    if (!data) return false;
    if (buffer->borrowed) memcpy(data, buffer->data, buffer->size);
    *buffer = (Growing){data, buffer->size, room, false};
    return true;
}

static inline bool append(Growing *buffer, const void *bytes, int64_t size) {
    if (!reserve(buffer, size)) return false;
    memcpy(buffer->data + buffer->size, bytes, size);
    buffer->size += size;
    return true;
}

static inline void discard(const Growing *buffer) {
    if (!buffer->borrowed) free(buffer->data);
}

static inline PyObject *copy_out(const Growing *buffer) {
    return PyBytes_FromStringAndSize((const char *)buffer->data, buffer->size);
}

#endif
