/* The permutation of a window's rows. Every checkpoint points into this order: do not change it. */
#include "module.h"

#include <stdint.h>

static inline uint64_t splitmix64(uint64_t *state) {
    uint64_t z = (*state += 0x9E3779B97F4A7C15u);
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9u;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBu;
    return z ^ (z >> 31);
}

/* permute(key, out): fills a uint32 array with a Fisher-Yates permutation of its indices. */
static PyObject *permute(PyObject *self, PyObject *args) {
    unsigned long long key;
    Py_buffer out;
    if (!PyArg_ParseTuple(args, "Kw*", &key, &out)) return NULL;
    uint32_t *order = out.buf;
    uint64_t count = (uint64_t)out.len / sizeof *order, state = key;
    if (count > UINT32_MAX) {
        PyBuffer_Release(&out);
        return PyErr_Format(PyExc_ValueError, "a window holds at most 2**32 - 1 rows");
    }
    Py_BEGIN_ALLOW_THREADS
    for (uint64_t i = 0; i < count; i++) {
        uint64_t j = (uint64_t)(((unsigned __int128)splitmix64(&state) * (i + 1)) >> 64);
        order[i] = order[j];
        order[j] = (uint32_t)i;
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&out);
    Py_RETURN_NONE;
}

PyMethodDef shuffle_methods[] = {{"permute", permute, METH_VARARGS, NULL}, {0}};
