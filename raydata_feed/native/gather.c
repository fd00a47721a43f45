/* The copy that mixes a window's wide columns, straight from its pieces. */
#include "module.h"

#include <stdint.h>
#include <string.h>

#define AHEAD 4 /* runs; each starts at a random place, which the processor cannot foresee */

/* gather_runs(pieces, which, starts, stops, out): fills `out` with each pieces[which[i]][starts[i]:stops[i]] in turn. */
static PyObject *gather_runs(PyObject *self, PyObject *args) {
    PyObject *tuple;
    Py_buffer which, starts, stops, out;
    if (!PyArg_ParseTuple(args, "O!y*y*y*w*", &PyTuple_Type, &tuple, &which, &starts, &stops, &out)) return NULL;
    Py_ssize_t total = PyTuple_Size(tuple), held = 0, count = which.len / 8, used = 0;
    Py_buffer *pieces = PyMem_Calloc(total + 1, sizeof *pieces);
    if (!pieces) PyErr_NoMemory();
    while (pieces && held < total && !PyObject_GetBuffer(PyTuple_GetItem(tuple, held), pieces + held, PyBUF_SIMPLE))
        held++;
    if (!PyErr_Occurred()) {
        const int64_t *piece = which.buf, *from = starts.buf, *to = stops.buf;
        int sound = starts.len == which.len && stops.len == which.len;
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t i = 0; sound && i < count; i++) {
            sound = 0 <= piece[i] && piece[i] < total && 0 <= from[i] && from[i] <= to[i] &&
                    to[i] <= pieces[piece[i]].len && to[i] - from[i] <= out.len - used;
            used += sound ? to[i] - from[i] : 0;
        }
        sound = sound && used == out.len;
        char *next = out.buf;
        for (Py_ssize_t i = 0; sound && i < count; i++) {
            if (i + AHEAD < count && from[i + AHEAD] < to[i + AHEAD])
                __builtin_prefetch((char *)pieces[piece[i + AHEAD]].buf + from[i + AHEAD]);
            if (from[i] == to[i]) continue;
            memcpy(next, (char *)pieces[piece[i]].buf + from[i], to[i] - from[i]);
            next += to[i] - from[i];
        }
        Py_END_ALLOW_THREADS
        if (!sound) PyErr_SetString(PyExc_ValueError, "the runs lie outside their pieces, or do not fill the output");
    }
    while (held) PyBuffer_Release(pieces + --held);
    PyMem_Free(pieces);
    Py_buffer *views[] = {&which, &starts, &stops, &out};
    for (int i = 0; i < 4; i++) PyBuffer_Release(views[i]);
    if (PyErr_Occurred()) return NULL;
    Py_RETURN_NONE;
}

PyMethodDef gather_methods[] = {{"gather_runs", gather_runs, METH_VARARGS, NULL}, {0}};
