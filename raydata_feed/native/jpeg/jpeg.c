/* Follows the Huffman codes of a JPEG scan, to find where its blocks end. It makes no pixels. */

#include "module.h"

#include <stdint.h>

enum { TABLE = 1 << 16, LAST = 63 };

typedef struct {
    const uint8_t *data;
    int64_t size, bit;
    int first, last;    /* the band of coefficients that the scan holds */
    int64_t empty_run;  /* the blocks to come that have no new coefficient in the band */
} Walk;

/* The next 16 bits, with zeros past the end. */
static inline unsigned peek(const Walk *walk) {
    int64_t at = walk->bit >> 3;
    uint32_t word = 0;
    if (at + 4 <= walk->size) {
        const uint8_t *next = walk->data + at;
        word = (uint32_t)next[0] << 24 | (uint32_t)next[1] << 16 | (uint32_t)next[2] << 8 | next[3];
    } else
        for (int i = 0; i < 4; i++) word = word << 8 | (at + i < walk->size ? walk->data[at + i] : 0);
    return word << (walk->bit & 7) >> 16;
}

static inline unsigned take(Walk *walk, int count) {
    unsigned value = peek(walk) >> (16 - count);
    walk->bit += count;
    return value;
}

/* The next symbol, or -1 if no code starts here. */
static inline int symbol(Walk *walk, const uint16_t *table) {
    unsigned entry = table[peek(walk)];
    walk->bit += entry >> 8;
    return entry ? (int)(entry & 255) : -1;
}

/* Each of these passes over one block's share of a scan, and returns 0 if no encoder could have written it. */

static inline int dc(Walk *walk, const uint16_t *table) {
    int size = symbol(walk, table);
    if (size < 0 || size > 15) return 0;
    walk->bit += size;
    return 1;
}

static inline int sequential_ac(Walk *walk, const uint16_t *table) {
    for (int at = 1; at <= LAST; at++) {
        int code = symbol(walk, table), zeros = code >> 4, size = code & 15;
        if (code < 0) return 0;
        if (!size && zeros < 15) break;
        if ((at += zeros) > LAST && size) return 0;
        walk->bit += size;
    }
    return 1;
}

static int first_ac(Walk *walk, const uint16_t *table, uint64_t *nonzero) {
    for (int at = walk->first; !walk->empty_run && at <= walk->last; at++) {
        int code = symbol(walk, table), zeros = code >> 4, size = code & 15;
        if (code < 0) return 0;
        if (!size && zeros < 15) walk->empty_run = (1 << zeros) + take(walk, zeros);
        else if ((at += zeros) > walk->last && size) return 0;
        else if (size) *nonzero |= UINT64_C(1) << at;
        walk->bit += size;
    }
    walk->empty_run -= walk->empty_run > 0;
    return 1;
}

/* A coefficient that an earlier scan made nonzero takes one bit wherever it is passed. */
static int refining_ac(Walk *walk, const uint16_t *table, uint64_t *nonzero) {
    int at = walk->first;
    for (; !walk->empty_run && at <= walk->last; at++) {
        int code = symbol(walk, table), zeros = code >> 4, size = code & 15;
        if (code < 0 || size > 1) return 0;
        if (!size && zeros < 15) {
            walk->empty_run = (1 << zeros) + take(walk, zeros);
            break;
        }
        walk->bit += size;
        for (; at <= walk->last; at++)
            if (*nonzero >> at & 1) walk->bit++;
            else if (!zeros--) break;
        if (size && at > walk->last) return 0;
        if (size) *nonzero |= UINT64_C(1) << at;
    }
    if (at <= walk->last) walk->bit += __builtin_popcountll(*nonzero << (LAST - walk->last) >> (LAST - walk->last + at));
    walk->empty_run -= walk->empty_run > 0;
    return 1;
}

static inline int block(Walk *walk, const uint16_t *tables, const uint8_t *slots, int refining, uint64_t *nonzero) {
    const uint16_t *dc_table = tables + slots[0] * TABLE, *ac_table = tables + slots[1] * TABLE;
    if (walk->first) return (refining ? refining_ac : first_ac)(walk, ac_table, nonzero);
    if (refining) {
        walk->bit++;
        return 1;
    }
    return dc(walk, dc_table) && (!walk->last || sequential_ac(walk, ac_table));
}

/* walk_jpeg_scan(data, bit, count, tables, slots, first, last, refining, nonzero) -> (units, bit) */
static PyObject *walk_jpeg_scan(PyObject *self, PyObject *args) {
    Py_buffer data, tables, slots, nonzero;
    long long start, count, done = 0;
    int first, last, refining;
    if (!PyArg_ParseTuple(args, "y*LLy*y*iipw*", &data, &start, &count, &tables, &slots, &first, &last, &refining,
                          &nonzero))
        return NULL;
    const uint8_t *slot = slots.buf;
    int valid = 0 <= start && start <= 8 * (long long)data.len && 0 <= first && first <= last && last <= LAST &&
                slots.len > 0 && slots.len % 2 == 0 && (!first || count <= nonzero.len / 8) &&
                (uintptr_t)tables.buf % 2 == 0 && (!nonzero.len || (uintptr_t)nonzero.buf % 8 == 0);
    for (Py_ssize_t i = 0; i < slots.len; i++) valid &= slot[i] < tables.len / (2 * TABLE);
    Walk walk = {data.buf, data.len, start, first, last, 0};
    long long end = start;
    Py_BEGIN_ALLOW_THREADS
    for (int sound = valid; sound && done < count;) {
        uint64_t *known = first ? (uint64_t *)nonzero.buf + done : NULL;
        for (Py_ssize_t i = 0; sound && i < slots.len; i += 2) sound = block(&walk, tables.buf, slot + i, refining, known);
        sound = sound && walk.bit <= 8 * walk.size && walk.empty_run < count - done;
        if (sound) done++, end = walk.bit;
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&data);
    PyBuffer_Release(&tables);
    PyBuffer_Release(&slots);
    PyBuffer_Release(&nonzero);
    if (!valid) return PyErr_Format(PyExc_ValueError, "the scan does not fit its buffers");
    return Py_BuildValue("LL", done, end);
}

PyMethodDef jpeg_methods[] = {{"walk_jpeg_scan", walk_jpeg_scan, METH_VARARGS, NULL}, {0}};
