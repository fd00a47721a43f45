/* What the framers share on the side of Python, and the functions of framing_ranges.c, which framing.c exports. */
#ifndef RAYDATA_FEED_FRAMING_H
#define RAYDATA_FEED_FRAMING_H

#include "module.h"

#include "spans.h"

#define RELEASE(...)                                                                       \
    do {                                                                                   \
        Py_buffer *held[] = {__VA_ARGS__};                                                 \
        for (size_t i = 0; i < sizeof held / sizeof *held; i++) PyBuffer_Release(held[i]); \
    } while (0)

PyObject *read_ranges(PyObject *self, PyObject *args);
PyObject *join_ranges(PyObject *self, PyObject *args);

/* Whether [start, stop) lies within `size` bytes. */
static inline int within(int64_t start, int64_t stop, int64_t size) {
    return 0 <= start && start <= stop && stop <= size;
}

#endif
