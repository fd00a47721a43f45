/* Undoes PNG's line filters. Each byte depends on the one to its left, so numpy cannot do it. */
#include "module.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { NONE, SUB, UP, AVERAGE, PAETH };
enum { LARGEST_PIXEL = 8 }; /* bytes */

static inline int paeth(int left, int up, int corner) {
    int to_left = abs(up - corner), to_up = abs(left - corner), to_corner = abs(left + up - 2 * corner);
    int nearer = to_up < to_left ? up : left, distance = to_up < to_left ? to_up : to_left;
    return to_corner < distance ? corner : nearer;
}

/* `pixel` is a constant at each call, so that the last pixel's bytes stay in registers. */
static inline __attribute__((always_inline)) void
unfilter(int filter, const uint8_t *restrict in, const uint8_t *restrict above, uint8_t *restrict out, Py_ssize_t size,
         int pixel) {
    uint8_t left[LARGEST_PIXEL] = {0}, corner[LARGEST_PIXEL] = {0};
    for (Py_ssize_t at = 0; at < size; at += pixel)
        for (int i = 0; i < pixel; i++) {
            uint8_t up = above[at + i];
            int guess = filter == SUB ? left[i] : filter == AVERAGE ? (left[i] + up) / 2 : paeth(left[i], up, corner[i]);
            out[at + i] = left[i] = (uint8_t)(in[at + i] + guess);
            corner[i] = up;
        }
}

static void unfilter_line(int filter, const uint8_t *in, const uint8_t *above, uint8_t *out, Py_ssize_t size, int pixel) {
    if (filter == NONE) memcpy(out, in, (size_t)size);
    else if (filter == UP)
        for (Py_ssize_t at = 0; at < size; at++) out[at] = (uint8_t)(in[at] + above[at]);
    else if (pixel == 1) unfilter(filter, in, above, out, size, 1);
    else if (pixel == 3) unfilter(filter, in, above, out, size, 3);
    else if (pixel == 4) unfilter(filter, in, above, out, size, 4);
    else unfilter(filter, in, above, out, size, pixel);
}

/* unfilter_png(lines, size, pixel, out) -> bool: each line is the number of its filter, and then `size` bytes. */
static PyObject *unfilter_png(PyObject *self, PyObject *args) {
    Py_buffer lines, out;
    Py_ssize_t size;
    int pixel, known = 1;
    if (!PyArg_ParseTuple(args, "y*niw*", &lines, &size, &pixel, &out)) return NULL;
    int valid = 0 < pixel && pixel <= LARGEST_PIXEL && 0 < size && size < lines.len && size % pixel == 0 &&
                lines.len % (size + 1) == 0 && lines.len / (size + 1) * size == out.len;
    uint8_t *zeros = valid ? calloc((size_t)size, 1) : NULL;
    Py_BEGIN_ALLOW_THREADS
    const uint8_t *line = lines.buf, *above = zeros;
    for (Py_ssize_t at = 0; zeros && at < out.len && (known = *line <= PAETH); at += size, line += size + 1) {
        unfilter_line(*line, line + 1, above, (uint8_t *)out.buf + at, size, pixel);
        above = (uint8_t *)out.buf + at;
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&lines);
    PyBuffer_Release(&out);
    if (!valid) return PyErr_Format(PyExc_ValueError, "the lines do not fit their buffer");
    if (!zeros) return PyErr_NoMemory();
    free(zeros);
    return PyBool_FromLong(known);
}

PyMethodDef png_methods[] = {{"unfilter_png", unfilter_png, METH_VARARGS, NULL}, {0}};
