/* The buckets of categories. Trained models index their embeddings by these: never change them. */
#include "module.h"

#include <stdint.h>
#include <string.h>

static inline uint32_t rotated(uint32_t word, int bits) { return word << bits | word >> (32 - bits); }
static inline uint32_t mixed(uint32_t word) { return rotated(word * 0xCC9E2D51u, 15) * 0x1B873593u; }

/* MurmurHash3 in its 32-bit form, with the seed 0. */
static inline uint32_t murmur3(const uint8_t *data, int64_t size) {
    uint32_t state = 0, word;
    int64_t whole = size & ~3LL;
    for (int64_t at = 0; at < whole; at += 4) {
        memcpy(&word, data + at, 4); /* the module is built for little-endian processors only */
        state = rotated(state ^ mixed(word), 13) * 5 + 0xE6546B64u;
    }
    word = 0;
    for (int64_t at = size - 1; at >= whole; at--) word = word << 8 | data[at];
    state ^= mixed(word) ^ (uint32_t)size;
    state = (state ^ state >> 16) * 0x85EBCA6Bu;
    state = (state ^ state >> 13) * 0xC2B2AE35u;
    return state ^ state >> 16;
}

static inline int64_t bucket(const uint8_t *data, int64_t size, int64_t buckets) {
    return 1 + (int64_t)(murmur3(data, size) % (uint32_t)(buckets - 1));
}

static const char MISUSE[] = "the values do not fit their buffers, or the buckets are not from 2 to 2**32";
static int sound_count(long long buckets) { return 2 <= buckets && buckets <= 1LL << 32; }

/* bucket_bytes(data, offsets, buckets, out): out[i] is the bucket of data[offsets[i]:offsets[i + 1]], from 1 up,
 * or 0 if that is empty. */
static PyObject *bucket_bytes(PyObject *self, PyObject *args) {
    Py_buffer data, offsets, out;
    long long buckets;
    if (!PyArg_ParseTuple(args, "y*y*Lw*", &data, &offsets, &buckets, &out)) return NULL;
    const int64_t *edge = offsets.buf;
    int64_t *found = out.buf, count = out.len / 8;
    int sound = sound_count(buckets) && offsets.len / 8 == count + 1;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t i = 0; sound && i < count; i++) {
        int64_t start = edge[i], stop = edge[i + 1];
        if (!(sound = 0 <= start && start <= stop && stop <= data.len)) break;
        found[i] = start == stop ? 0 : bucket((const uint8_t *)data.buf + start, stop - start, buckets);
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&data);
    PyBuffer_Release(&offsets);
    PyBuffer_Release(&out);
    if (!sound) return PyErr_Format(PyExc_ValueError, MISUSE);
    Py_RETURN_NONE;
}

/* bucket_integers(values, signed, buckets, out): the same for the decimal digits of 64-bit integers. */
static PyObject *bucket_integers(PyObject *self, PyObject *args) {
    Py_buffer values, out;
    int is_signed;
    long long buckets;
    if (!PyArg_ParseTuple(args, "y*pLw*", &values, &is_signed, &buckets, &out)) return NULL;
    int64_t *found = out.buf;
    int sound = sound_count(buckets) && values.len == out.len;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t i = 0; sound && i < out.len / 8; i++) {
        uint64_t value;
        memcpy(&value, (const char *)values.buf + 8 * i, 8);
        int negative = is_signed && value >> 63;
        if (negative) value = -value;
        uint8_t text[24], *end = text + sizeof text, *start = end;
        do *--start = '0' + value % 10;
        while (value /= 10);
        if (negative) *--start = '-';
        found[i] = bucket(start, end - start, buckets);
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&values);
    PyBuffer_Release(&out);
    if (!sound) return PyErr_Format(PyExc_ValueError, MISUSE);
    Py_RETURN_NONE;
}

PyMethodDef categories_methods[] = {
    {"bucket_bytes", bucket_bytes, METH_VARARGS, NULL},
    {"bucket_integers", bucket_integers, METH_VARARGS, NULL},
    {0},
};
