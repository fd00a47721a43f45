/* The schedule of a mixture, and the packing of sequences. Checkpoints point into both orders: do not change them. */
#include "module.h"

#include <stdint.h>
#include <stdlib.h>

#define MOST_SOURCES 4096 /* with it, and counts below 2**48, no product overflows */

/* schedule(weights, counts, out): Tijdeman's chairman assignment. Fills `out` with the source of each next row, and
 * counts it in `counts`. The weights add up to 2**62. With k sources and d = 1 / (2k - 2), a source may be picked once
 * it is d of a row behind its share, and the pick is the one that would soonest be more than 1 - d behind. */
static PyObject *schedule(PyObject *self, PyObject *args) {
    Py_buffer weights, counts, out;
    if (!PyArg_ParseTuple(args, "y*w*w*", &weights, &counts, &out)) return NULL;
    const int64_t *weight = weights.buf;
    int64_t *count = counts.buf, rows = 0, sources = weights.len / 8;
    int32_t *picks = out.buf;
    int sound = counts.len == weights.len && 0 < sources && sources <= MOST_SOURCES;
    for (int64_t i = 0; sound && i < sources; i++) {
        sound = weight[i] > 0 && weight[i] <= 1LL << 62 && 0 <= count[i] && count[i] < 1LL << 48;
        rows += sound ? count[i] : 0;
    }
    sound = sound && rows < 1LL << 48;
    Py_BEGIN_ALLOW_THREADS
    const __int128 whole = 1LL << 62;
    const int64_t parts = sources > 1 ? 2 * sources - 2 : 1;
    for (Py_ssize_t row = 0; sound && row < out.len / 4; row++) {
        int64_t best = -1, best_due = 0;
        rows++;
        for (int64_t i = 0; i < sources; i++) {
            if (((__int128)rows * weight[i] - count[i] * whole) * parts < whole) continue;
            int64_t due = (count[i] + 1) * parts - 1;
            if (best < 0 || (__int128)due * weight[best] < (__int128)best_due * weight[i]) best = i, best_due = due;
        }
        if ((sound = best >= 0)) count[picks[row] = (int32_t)best]++;
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&weights);
    PyBuffer_Release(&counts);
    PyBuffer_Release(&out);
    if (!sound) return PyErr_Format(PyExc_ValueError, "these are not the weights and counts of a mixture");
    Py_RETURN_NONE;
}

/* first_fit(sizes, room, out): puts each size in turn into the first row that has room for it, and notes that row in
 * `out`. A tree over the rows holds the most room below each node. */
static PyObject *first_fit(PyObject *self, PyObject *args) {
    Py_buffer sizes, out;
    long long room;
    if (!PyArg_ParseTuple(args, "y*Lw*", &sizes, &room, &out)) return NULL;
    const int64_t *size = sizes.buf;
    int64_t *rows = out.buf, count = sizes.len / 8, leaves = 1;
    while (leaves < count) leaves *= 2;
    int64_t *tree = malloc(2 * leaves * sizeof *tree);
    int sound = tree && out.len == sizes.len;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t node = 0; sound && node < 2 * leaves; node++) tree[node] = room;
    for (int64_t i = 0; sound && i < count && (sound = 0 <= size[i] && size[i] <= room); i++) {
        int64_t node = 1;
        while (node < leaves) node = 2 * node + (tree[2 * node] < size[i]);
        rows[i] = node - leaves;
        for (tree[node] -= size[i]; node /= 2;)
            tree[node] = tree[2 * node] > tree[2 * node + 1] ? tree[2 * node] : tree[2 * node + 1];
    }
    Py_END_ALLOW_THREADS
    if (!tree) PyErr_NoMemory();
    else if (!sound) PyErr_SetString(PyExc_ValueError, "a size does not fit a row");
    free(tree);
    PyBuffer_Release(&sizes);
    PyBuffer_Release(&out);
    if (!sound) return NULL;
    Py_RETURN_NONE;
}

PyMethodDef mixing_methods[] = {
    {"schedule", schedule, METH_VARARGS, NULL},
    {"first_fit", first_fit, METH_VARARGS, NULL},
    {0},
};
