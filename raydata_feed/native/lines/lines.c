/* Finds where lines lie, and which of them are not UTF-8. */
#include "lines.h"

enum { SEARCH_STEP = 4096 };

int64_t line_end(const uint8_t *data, int64_t at, const Span *span, int split_on_cr) {
    /* In steps, so that a file with only one kind of line end is not searched to its end for the other. */
    for (; at < span->end; at += SEARCH_STEP) {
        size_t size = span->end - at < SEARCH_STEP ? span->end - at : SEARCH_STEP;
        const uint8_t *lf = memchr(data + at, '\n', size);
        const uint8_t *cr = split_on_cr ? memchr(data + at, '\r', lf ? (size_t)(lf - data - at) : size) : NULL;
        if (cr) {
            int64_t after = cr - data + 1;
            if (after < span->end) return after + (data[after] == '\n');
            break;
        }
        if (lf) return lf - data + 1;
    }
    return span->end >= span->file_end ? span->end : -1;
}

static bool frame_span(const uint8_t *data, const Span *span, int split_on_cr, int in_arrays, int64_t limit,
                       Outcome *outcome, Growing *starts, Growing *stops) {
    /* The byte before a cut shows whether a line starts right at it. Nothing shows that of an array's element. */
    int64_t at = !span->guess ? span->begin : in_arrays ? -1 : line_end(data, span->begin - 1, span, split_on_cr);
    if (at < 0) {
        *outcome = (Outcome){.first = -1, .next = span->begin, .state = BROKEN};
        return true;
    }
    *outcome = (Outcome){.first = at, .next = at, .state = DONE};
    while (at < span->file_end) {
        int64_t end = in_arrays ? element_end(data, at, span) : line_end(data, at, span, split_on_cr);
        if (end == NO_RECORD || (end < 0 ? span->end : end) - at > limit) outcome->state = BROKEN;
        else if (end < 0) outcome->state = SHORT;
        /* The line past `stop` is measured too: if it is over the limit, that is this block's to report. */
        if (outcome->state != DONE || at >= span->stop || end == at) break;
        if (!append(starts, &at, 8) || !append(stops, &end, 8)) return false;
        outcome->count++;
        outcome->next = at = end;
    }
    return true;
}

/* frame_lines(data, spans, outcomes, split_on_cr, limit, in_arrays=False) -> (starts, stops), as bytes of int64. */
static PyObject *frame_lines(PyObject *self, PyObject *args) {
    Py_buffer data, table, out;
    int split_on_cr, in_arrays = false;
    long long limit;
    if (!PyArg_ParseTuple(args, "y*y*w*pL|p", &data, &table, &out, &split_on_cr, &limit, &in_arrays)) return NULL;
    const Span *spans = table.buf;
    Py_ssize_t count = table.len / (Py_ssize_t)sizeof *spans;
    Growing starts = {0}, stops = {0};
    bool valid = out.len == count * (Py_ssize_t)sizeof(Outcome), room = true;
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t i = 0; valid && room && i < count; i++) {
        Span span = spans[i];
        valid = within(span.begin, span.end, data.len) && span.begin >= (span.guess != 0);
        if (valid)
            room = frame_span(data.buf, &span, split_on_cr, in_arrays, limit, (Outcome *)out.buf + i, &starts, &stops);
    }
    Py_END_ALLOW_THREADS
    PyObject *result = !valid  ? PyErr_Format(PyExc_ValueError, "a span lies outside its buffer")
                       : !room ? PyErr_NoMemory()
                               : Py_BuildValue("NN", copy_out(&starts), copy_out(&stops));
    discard(&starts);
    discard(&stops);
    RELEASE(&data, &table, &out);
    return result;
}

/* check_utf8(data, starts, stops, out): sets out[i] to whether data[starts[i]:stops[i]] is UTF-8. */
static PyObject *check_utf8(PyObject *self, PyObject *args) {
    Py_buffer data, from, to, out;
    if (!PyArg_ParseTuple(args, "y*y*y*w*", &data, &from, &to, &out)) return NULL;
    const int64_t *starts = from.buf, *stops = to.buf;
    const uint8_t *bytes = data.buf;
    bool valid = from.len == to.len && from.len == 8 * out.len;
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t i = 0; valid && i < out.len; i++) {
        int64_t start = starts[i], stop = stops[i];
        if ((valid = within(start, stop, data.len))) ((uint8_t *)out.buf)[i] = is_utf8(bytes + start, bytes + stop);
    }
    Py_END_ALLOW_THREADS
    RELEASE(&data, &from, &to, &out);
    if (!valid) return PyErr_Format(PyExc_ValueError, "a range lies outside its buffer");
    Py_RETURN_NONE;
}

PyMethodDef lines_methods[] = {
    {"frame_lines", frame_lines, METH_VARARGS, NULL},
    {"check_utf8", check_utf8, METH_VARARGS, NULL},
    {"parse_json_lines", parse_json_lines, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
