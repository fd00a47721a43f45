/* TFRecord framing: uint64 length, masked CRC of the length, payload, masked CRC of the payload. */
#include "framing.h"

#include "crc32c.h"

enum { HEADER = 12, TRAILER = 4, LIMIT = 1 << 30 };

typedef struct {
    int64_t *starts, *stops, count;
    uint8_t *damaged;
} Found;

static inline uint32_t mask(uint32_t state) {
    uint32_t crc = ~state;
    return ((crc >> 15) | (crc << 17)) + 0xA282EAD8u;
}

/* Whether the `size` bytes at `at` are followed by their checksum. */
static inline int checks_out(const uint8_t *at, size_t size) {
    return mask(crc32c_extend(CRC32C_START, at, size)) == load32(at + size);
}

/* Whether the header at `at` is whole and its record within both the limit and the file. */
static inline int is_sound(const uint8_t *data, int64_t at, int64_t file_end) {
    uint64_t length = load64(data + at);
    return length <= LIMIT && (int64_t)length + HEADER + TRAILER <= file_end - at && checks_out(data + at, 8);
}

/* The first sound header that starts in [at, stop) and ends by `end`, or -1. */
static int64_t find_header(const uint8_t *data, int64_t at, int64_t stop, int64_t end, int64_t file_end) {
    if (stop > end - HEADER + 1) stop = end - HEADER + 1;
    while (at < stop) {
        /* Bytes 4 to 7 of a length within the limit are zero, so one that is not rules out four places. */
        if (data[at + 7]) at += 4;
        else if (is_sound(data, at, file_end)) return at;
        else at++;
    }
    return -1;
}

static Outcome frame_span(const uint8_t *data, Span span, Found *found) {
    int64_t at = span.guess ? find_header(data, span.begin, span.stop, span.end, span.file_end) : span.begin;
    Outcome outcome = {.first = at, .next = span.begin, .state = BROKEN};
    while (at >= 0) {
        outcome.next = at;
        if (at == span.file_end) return outcome.state = DONE, outcome;
        if (span.file_end - at < HEADER) break;
        if (span.end - at < HEADER) return outcome.state = SHORT, outcome.need = at + HEADER, outcome;
        if (!is_sound(data, at, span.file_end)) break;
        if (at >= span.stop) return outcome.state = DONE, outcome;
        int64_t length = (int64_t)load64(data + at), stop = at + HEADER + length + TRAILER;
        if (stop > span.end) return outcome.state = SHORT, outcome.need = stop, outcome;
        found->starts[found->count] = at;
        found->stops[found->count] = stop;
        found->damaged[found->count++] = !checks_out(data + at + HEADER, length);
        outcome.count++;
        at = stop;
    }
    return outcome;
}

/* frame_tfrecords(data, spans, outcomes, starts, stops, damaged) -> the number of records.
 * The last three need room for one record in each 16 bytes of each span. */
static PyObject *frame_tfrecords(PyObject *self, PyObject *args) {
    Py_buffer data, table, results, starts, stops, damaged;
    if (!PyArg_ParseTuple(args, "y*y*w*w*w*w*", &data, &table, &results, &starts, &stops, &damaged)) return NULL;
    const Span *spans = table.buf;
    Outcome *outcomes = results.buf;
    Found found = {.starts = starts.buf, .stops = stops.buf, .damaged = damaged.buf};
    Py_ssize_t count = table.len / (Py_ssize_t)sizeof *spans;
    int valid = results.len / (Py_ssize_t)sizeof *outcomes >= count && starts.len / 8 >= damaged.len &&
                stops.len / 8 >= damaged.len;
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t i = 0; valid && i < count; i++) {
        Span span = spans[i];
        valid = within(span.begin, span.end, data.len) && span.end <= span.file_end &&
                (span.end - span.begin) / (HEADER + TRAILER) <= damaged.len - found.count;
        if (valid) outcomes[i] = frame_span(data.buf, span, &found);
    }
    Py_END_ALLOW_THREADS
    RELEASE(&data, &table, &results, &starts, &stops, &damaged);
    if (!valid) return PyErr_Format(PyExc_ValueError, "a span lies outside its buffer, or the results have no room");
    return PyLong_FromLongLong(found.count);
}

/* find_tfrecord_end(data, file_end) -> where the record that starts `data` ends, without a look at its header, or -1:
 * the first sound header, or the file's end, that comes after the checksum of all since that header. */
static PyObject *find_tfrecord_end(PyObject *self, PyObject *args) {
    Py_buffer buffer;
    long long file_end;
    if (!PyArg_ParseTuple(args, "y*L", &buffer, &file_end)) return NULL;
    const uint8_t *data = buffer.buf;
    int64_t found = -1, summed = HEADER;
    uint32_t state = CRC32C_START;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t at = HEADER + TRAILER; found < 0 && at <= buffer.len && buffer.len <= file_end; at++) {
        at = find_header(data, at, buffer.len, buffer.len, file_end);
        if (at < 0 && buffer.len < file_end) break;
        if (at < 0) at = buffer.len;
        state = crc32c_extend(state, data + summed, at - TRAILER - summed);
        summed = at - TRAILER;
        if (mask(state) == load32(data + summed)) found = at;
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&buffer);
    return PyLong_FromLongLong(found);
}

/* masked_crc32c(data, by_table=False) -> the checksum as a TFRecord stores it. */
static PyObject *masked_crc32c(PyObject *self, PyObject *args) {
    Py_buffer data;
    int by_table = 0;
    uint32_t state;
    if (!PyArg_ParseTuple(args, "y*|p", &data, &by_table)) return NULL;
    /* Taking the GIL back from a busy thread costs far more than a short checksum. */
    PyThreadState *thread = data.len > 1 << 16 ? PyEval_SaveThread() : NULL;
    state = (by_table ? crc32c_by_table : crc32c_extend)(CRC32C_START, data.buf, data.len);
    if (thread) PyEval_RestoreThread(thread);
    PyBuffer_Release(&data);
    return PyLong_FromUnsignedLong(mask(state));
}

PyMethodDef framing_methods[] = {
    {"find_tfrecord_end", find_tfrecord_end, METH_VARARGS, NULL},
    {"frame_tfrecords", frame_tfrecords, METH_VARARGS, NULL},
    {"join_ranges", join_ranges, METH_VARARGS, NULL},
    {"masked_crc32c", masked_crc32c, METH_VARARGS, NULL},
    {"read_ranges", read_ranges, METH_VARARGS, NULL},
    {0},
};
