/* parse_examples: arguments, buffers and results. Both passes over the records run without the GIL. */
#include "module.h"

#include "example.h"

#include <stdlib.h>

enum { CACHE_LINE = 64 };

static bool is_direct(const Column *column) { return column->single == INT64 || column->single == FLOAT; }

static bool bytes_span(PyObject *bytes, Span *span) {
    char *at;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(bytes, &at, &size) < 0) return false;
    *span = (Span){(uint8_t *)at, (uint8_t *)at + size};
    return true;
}

/* The spans point into `plan`, which is immutable and outlives the call. */
static bool read_plan(PyObject *plan, Parser *parser) {
    parser->column_count = (size_t)PyTuple_Size(plan);
    /* A sparse table, because each collision is a mispredicted branch. */
    for (parser->table_bits = 4; (size_t)1 << parser->table_bits < 16 * parser->column_count;) parser->table_bits++;
    parser->table = calloc((size_t)1 << parser->table_bits, sizeof *parser->table);
    parser->columns = calloc(parser->column_count + 1, sizeof *parser->columns);
    if (!parser->table || !parser->columns) return PyErr_NoMemory();
    for (size_t i = 0; i < parser->column_count; i++) {
        Column *column = &parser->columns[i];
        PyObject *key, *fallback;
        int kind, listed, text, nullable, direct;
        long long length;
        PyObject *item = PyTuple_GetItem(plan, (Py_ssize_t)i);
        if (!PyArg_ParseTuple(item, "SiLSpppp", &key, &kind, &length, &fallback, &listed, &text, &nullable, &direct))
            return false;
        bool takes_integers = kind == NUMBER;
        if (takes_integers) kind = FLOAT;
        bool is_number = length == 1 && !listed && kind != BYTES;
        if (kind < BYTES || kind > INT64 || (nullable && length != 1) || (direct && !is_number))
            return PyErr_Format(PyExc_ValueError, "column %zu of the plan is invalid", i);
        column->feature =
            (Feature){.kind = kind, .length = length, .listed = listed, .text = text, .nullable = nullable};
        column->feature.takes_integers = takes_integers;
        if (!bytes_span(key, &column->feature.key) || !bytes_span(fallback, &column->feature.fallback)) return false;
        if (direct || (kind == BYTES && length == 1 && !listed)) column->single = kind;
    }
    index_columns(parser);
    return true;
}

static int64_t *new_offsets(PyObject *allocate, PyObject *owners, int64_t count) {
    int64_t *offsets = new_buffer(allocate, owners, 8 * (count + 1));
    if (offsets) offsets[0] = 0;
    return offsets;
}

static uint8_t *new_validity(PyObject *allocate, PyObject *owners, int64_t count) {
    uint8_t *bits = new_buffer(allocate, owners, (count + 7) / 8);
    return bits ? memset(bits, 0xff, (size_t)(count + 7) / 8) : NULL;
}

/* An odd number of cache lines. Columns at the same offset in their pages would evict each other on every row. */
static int64_t direct_stride(const Column *column, int64_t count) {
    return ((count * (int64_t)value_width(column->single) + CACHE_LINE - 1) / CACHE_LINE | 1) * CACHE_LINE;
}

static bool allocate_direct(Parser *parser, int64_t count, PyObject *allocate, PyObject *owners, PyObject *places) {
    int64_t size = 0;
    for (size_t i = 0; i < parser->column_count; i++)
        if (is_direct(&parser->columns[i])) size += direct_stride(&parser->columns[i], count);
    uint8_t *numbers = new_buffer(allocate, owners, size);
    if (!numbers) return false;
    int64_t place = 0;
    for (size_t i = 0; i < parser->column_count; i++) {
        Column *column = &parser->columns[i];
        if (!is_direct(column)) continue;
        column->direct = numbers + place;
        PyObject *number = PyLong_FromLongLong(place);
        bool appended = number && PyList_Append(places, number) == 0;
        Py_XDECREF(number);
        if (!appended) return false;
        place += direct_stride(column, count);
        if (column->feature.nullable && !(column->sink.validity = new_validity(allocate, owners, count))) return false;
    }
    return true;
}

/* From the caller's pool, because malloc would map fresh pages, and fault on each, in every call. */
static bool allocate_entries(Parser *parser, int64_t count, PyObject *allocate, PyObject *scratch) {
    int64_t stride = (count / 8 + 1) | 1, columns = 0; /* in runs of eight entries, an odd number of cache lines */
    for (size_t i = 0; i < parser->column_count; i++) columns += !is_direct(&parser->columns[i]);
    if (!columns) return true;
    Entry *entries = new_buffer(allocate, scratch, columns * stride * 8 * (int64_t)sizeof(Entry));
    for (size_t i = 0, used = 0; entries && i < parser->column_count; i++)
        if (!is_direct(&parser->columns[i])) parser->columns[i].entries = entries + used++ * (size_t)stride * 8;
    return entries;
}

static bool allocate_column(Column *column, int64_t rows, PyObject *allocate, PyObject *owners) {
    const Feature *feature = &column->feature;
    Sink *sink = &column->sink;
    Extent total = sink->room = column->total;
    int64_t size = feature->kind == BYTES ? total.bytes : total.values * (int64_t)value_width(feature->kind);
    return (!feature->listed || (column->row_offsets = new_offsets(allocate, owners, rows))) &&
           (feature->length >= 0 || (sink->cell_offsets = new_offsets(allocate, owners, total.cells))) &&
           (!feature->nullable || (sink->validity = new_validity(allocate, owners, total.cells))) &&
           (feature->kind != BYTES || (sink->value_offsets = new_offsets(allocate, owners, total.values))) &&
           (sink->data = new_buffer(allocate, owners, size));
}

static bool fill_columns(Parser *parser, PyObject *allocate, PyObject *owners) {
    bool any = false, unchanged;
    for (size_t i = 0; i < parser->column_count; i++) {
        if (parser->columns[i].direct) continue;
        if (!allocate_column(&parser->columns[i], parser->rows, allocate, owners)) return false;
        any = true;
    }
    if (!any) return true;
    Py_BEGIN_ALLOW_THREADS
    unchanged = fill_records(parser);
    Py_END_ALLOW_THREADS
    return unchanged || PyErr_Format(PyExc_RuntimeError, "the records changed while they were being parsed");
}

static PyObject *list_faults(const Parser *parser) {
    PyObject *faults = PyList_New((Py_ssize_t)parser->fault_count);
    for (size_t i = 0; faults && i < parser->fault_count; i++) {
        const Fault *fault = &parser->faults[i];
        const char *key = fault->key.at ? (const char *)fault->key.at : "";
        PyObject *item = Py_BuildValue("Liy#iLL", (long long)fault->record, (int)fault->problem, key,
                                       (Py_ssize_t)span_size(fault->key), (int)fault->listed, (long long)fault->found,
                                       (long long)fault->element);
        if (!item || PyList_SetItem(faults, (Py_ssize_t)i, item) < 0) Py_CLEAR(faults);
    }
    return faults;
}

static PyObject *run(Parser *parser, PyObject *plan, Py_buffer *starts, Py_buffer *stops, PyObject *allocate) {
    bool aligned = !starts->len || ((uintptr_t)starts->buf | (uintptr_t)stops->buf) % 8 == 0;
    if (starts->len != stops->len || starts->len % 8 || !aligned)
        return PyErr_Format(PyExc_ValueError, "starts and stops must be aligned int64 arrays of one length");
    int64_t count = starts->len / 8;
    PyObject *owners = PyList_New(0), *scratch = PyList_New(0), *places = PyList_New(0);
    PyObject *faults = NULL, *result = NULL;
    if (owners && scratch && places && read_plan(plan, parser) && allocate_entries(parser, count, allocate, scratch) &&
        allocate_direct(parser, count, allocate, owners, places)) {
        Outcome outcome;
        Py_BEGIN_ALLOW_THREADS
        outcome = scan_records(parser, starts->buf, stops->buf, count);
        Py_END_ALLOW_THREADS
        if (outcome == OUT_OF_MEMORY) PyErr_NoMemory();
        else if (outcome == OUT_OF_RANGE) PyErr_SetString(PyExc_ValueError, "a record lies outside the data");
        else if ((parser->fault_count && !parser->skip) || fill_columns(parser, allocate, owners))
            faults = list_faults(parser);
    }
    if (faults) result = Py_BuildValue("LOON", (long long)parser->rows, owners, places, faults);
    Py_XDECREF(owners);
    Py_XDECREF(scratch);
    Py_XDECREF(places);
    return result;
}

static PyObject *parse_examples(PyObject *module, PyObject *args) {
    PyObject *plan, *allocate;
    Py_buffer data, starts, stops;
    int exhaustive, skip;
    if (!PyArg_ParseTuple(args, "O!y*y*y*ppO", &PyTuple_Type, &plan, &data, &starts, &stops, &exhaustive, &skip,
                          &allocate))
        return NULL;
    const uint8_t *bytes = data.len ? data.buf : (const void *)"";
    Parser parser = {.exhaustive = exhaustive, .skip = skip, .data = {bytes, bytes + data.len}};
    PyObject *result = run(&parser, plan, &starts, &stops, allocate);
    free(parser.columns);
    free(parser.table);
    free(parser.faults);
    PyBuffer_Release(&data);
    PyBuffer_Release(&starts);
    PyBuffer_Release(&stops);
    return result;
}

PyMethodDef example_methods[] = {
    {"parse_examples", parse_examples, METH_VARARGS, "Parses Examples or SequenceExamples into Arrow buffers."},
    {0},
};
