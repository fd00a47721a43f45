/* The functions of framing_ranges.c, which framing.c exports with its own. */
#ifndef RAYDATA_FEED_FRAMING_H
#define RAYDATA_FEED_FRAMING_H

#include "module.h"

#include <stdint.h>

PyObject *read_ranges(PyObject *self, PyObject *args);
PyObject *join_ranges(PyObject *self, PyObject *args);

/* Whether [start, stop) lies within `size` bytes. */
static inline int within(int64_t start, int64_t stop, int64_t size) {
    return 0 <= start && start <= stop && stop <= size;
}

#endif
