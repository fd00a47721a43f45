/* What lines.c and lines_json.c share. */
#ifndef RAYDATA_FEED_LINES_H
#define RAYDATA_FEED_LINES_H

#include "framing.h"
#include "utf8.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

PyObject *parse_json_lines(PyObject *self, PyObject *args);

/* A buffer that grows without the GIL. Its owner frees `data`. */
typedef struct {
    uint8_t *data;
    int64_t size, room;
} Growing;

/* False if memory has run out. */
static inline bool append(Growing *buffer, const void *bytes, int64_t size) {
    if (size >= buffer->room - buffer->size) {
        int64_t room = 2 * buffer->room + size + 256;
        uint8_t *data = realloc(buffer->data, room);
        if (!data) return false;
        buffer->data = data;
        buffer->room = room;
    }
    memcpy(buffer->data + buffer->size, bytes, size);
    buffer->size += size;
    return true;
}

static inline PyObject *copy_out(const Growing *buffer) {
    return PyBytes_FromStringAndSize((const char *)buffer->data, buffer->size);
}

#endif
