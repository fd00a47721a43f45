/* The CSV functions as Python calls them. Every argument is checked here; _native.pyi describes them. */
#include "framing.h"

#include "csv.h"

static int between(int64_t low, int64_t value, int64_t high) { return low <= value && value <= high; }
static PyObject *refuse(void) { return PyErr_Format(PyExc_ValueError, "an argument does not fit its buffer"); }

static int to_dialect(PyObject *object, void *out) {
    Dialect *dialect = out;
    if (!PyArg_Parse(object, "(ii)", &dialect->delimiter, &dialect->quote)) return 0;
    return (between(0, dialect->delimiter, 127) && between(-1, dialect->quote, 127)) || refuse();
}

/* The text lives as long as the tuple of arguments that holds it. */
static int to_text(PyObject *object, void *out) {
    char *at;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(object, &at, &size) < 0) return 0;
    *(Text *)out = (Text){(Place)at, size};
    return 1;
}

static int to_column(PyObject *object, void *out) {
    static const int sizes[] = {1 | 2 | 4 | 8, 1 | 2 | 4 | 8, 4 | 8, 1, 4, 8, 16, 16}; /* by kind */
    CsvColumn *c = out;
    if (!PyArg_ParseTuple(object, "iipiO&O&O&", &c->kind, &c->size, &c->inferred, &c->decimal, to_text, &c->thousands,
                          to_text, &c->format, to_text, &c->markers))
        return 0;
    return (between(0, c->kind, CSV_BYTES) && c->size > 0 && c->size & sizes[c->kind] && !(c->size & (c->size - 1))) ||
           refuse();
}

static int to_layout(PyObject *object, CsvLayout *layout, int64_t columns) {
    Text targets;
    long long width, most, body;
    if (!PyArg_ParseTuple(object, "O&LLLpO&p", to_text, &targets, &width, &most, &body, &layout->trim, to_text,
                          &layout->header, &layout->doubts_quotes))
        return 0;
    layout->targets = (const int32_t *)targets.at, layout->count = targets.size / 4;
    layout->width = width, layout->most = most, layout->body = body;
    int valid = between(0, width, layout->count);
    for (int64_t i = 0; valid && i < layout->count; i++) valid = between(-(i < width), layout->targets[i], columns - 1);
    return valid || refuse();
}

static PyObject *frame_csv(PyObject *self, PyObject *args) {
    CsvFramer framer = {0};
    Py_buffer data, table, results, starts, stops;
    long long limit;
    if (!PyArg_ParseTuple(args, "O&pLy*y*w*w*w*", to_dialect, &framer.dialect, &framer.multiline, &limit, &data, &table,
                          &results, &starts, &stops))
        return NULL;
    const Span *spans = table.buf;
    int64_t count = table.len / (int64_t)sizeof *spans;
    int valid = limit > 0 && starts.len == stops.len && results.len >= count * (int64_t)sizeof(Outcome), roomy = 1;
    framer.limit = limit, framer.starts = starts.buf, framer.stops = stops.buf, framer.room = starts.len / 8;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t i = 0; valid && roomy && i < count; i++)
        if ((valid = between(0, spans[i].begin, spans[i].end) && spans[i].end <= data.len))
            roomy = csv_frame(&framer, data.buf, spans + i, (Outcome *)results.buf + i);
    Py_END_ALLOW_THREADS
    RELEASE(&data, &table, &results, &starts, &stops);
    return valid ? PyLong_FromLongLong(roomy ? framer.count : -1) : refuse();
}

static PyObject *split_csv(PyObject *self, PyObject *args) {
    Dialect dialect;
    Text record;
    if (!PyArg_ParseTuple(args, "O&O&", to_dialect, &dialect, to_text, &record)) return NULL;
    uint8_t *text = PyMem_Malloc(record.size + 1);
    PyObject *fields = text ? PyList_New(0) : PyErr_NoMemory();
    CsvField field;
    Place end = csv_content_end(record.at, record.at + record.size);
    for (Place p = record.at; fields; p++) {
        Place start = p;
        if (csv_field(dialect, &p, end, &field) != CSV_ROW) field = (CsvField){start, p = end, 0};
        int64_t size = csv_unquote(field.start, field.stop, field.quoted ? dialect.quote : -1, text);
        PyObject *item = PyBytes_FromStringAndSize((char *)text, size);
        if (!item || PyList_Append(fields, item) < 0) Py_CLEAR(fields);
        Py_XDECREF(item);
        if (p == end) break;
    }
    PyMem_Free(text);
    return fields;
}

static PyObject *parse_csv(PyObject *self, PyObject *args) {
    CsvTable table = {0};
    PyObject *column_list, *value_list, *layout_list;
    Py_buffer data, records, missing, results;
    if (!PyArg_ParseTuple(args, "O&O!O!y*y*O!w*w*", to_dialect, &table.dialect, &PyTuple_Type, &column_list,
                          &PyTuple_Type, &layout_list, &data, &records, &PyTuple_Type, &value_list, &missing, &results))
        return NULL;
    int64_t width = PyTuple_Size(column_list), kinds = PyTuple_Size(layout_list), count = records.len / 32, opened = 0;
    CsvColumn *columns = PyMem_Calloc(width + 1, sizeof *columns);
    CsvLayout *layouts = PyMem_Calloc(kinds + 1, sizeof *layouts);
    Py_buffer *values = PyMem_Calloc(width + 1, sizeof *values);
    int valid = (columns && layouts && values) || PyErr_NoMemory();
    valid = valid && width && PyTuple_Size(value_list) == width && results.len >= count * 8;
    table.data = data.buf, table.data_end = table.data + data.len;
    table.columns = columns, table.column_count = width;
    table.missing = missing.buf, table.room = valid ? missing.len / width : 0;
    for (int64_t i = 0; valid && i < width; i++) {
        valid = to_column(PyTuple_GetItem(column_list, i), columns + i) &&
                PyObject_GetBuffer(PyTuple_GetItem(value_list, i), values + i, PyBUF_WRITABLE) == 0;
        opened += valid;
        columns[i].values = values[i].buf;
        valid = valid && values[i].len >= table.room * columns[i].size;
    }
    for (int64_t i = 0; valid && i < kinds; i++) valid = to_layout(PyTuple_GetItem(layout_list, i), layouts + i, width);

    const int64_t *starts = records.buf, *stops = starts + count, *offsets = stops + count, *which = offsets + count;
    int32_t *outcomes = results.buf;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t i = 0; valid && i < count; i++) {
        valid = between(0, starts[i], stops[i]) && stops[i] <= data.len && between(0, which[i], kinds - 1) &&
                table.rows < table.room;
        if (valid)
            outcomes[i] = csv_row(&table, layouts + which[i], table.data + starts[i], table.data + stops[i], offsets[i],
                                  outcomes + count + i);
    }
    Py_END_ALLOW_THREADS
    while (opened--) PyBuffer_Release(values + opened);
    PyMem_Free(columns), PyMem_Free(layouts), PyMem_Free(values);
    RELEASE(&data, &records, &missing, &results);
    return valid ? PyLong_FromLongLong(table.rows) : PyErr_Occurred() ? NULL : refuse();
}

static PyObject *join_csv_text(PyObject *self, PyObject *args) {
    Dialect dialect;
    Py_buffer data, table, ends, out;
    if (!PyArg_ParseTuple(args, "O&y*y*w*w*", to_dialect, &dialect, &data, &table, &ends, &out)) return NULL;
    const int64_t *places = table.buf;
    int64_t count = table.len / 16, *offsets = ends.buf;
    int valid = ends.len >= (count + 1) * 8;
    Py_BEGIN_ALLOW_THREADS
    if (valid) offsets[0] = 0;
    for (int64_t i = 0, at = 0; valid && i < count; i++) {
        int quoted = places[2 * i] < 0;
        int64_t start = quoted ? ~places[2 * i] : places[2 * i], size = places[2 * i + 1];
        if (!(valid = between(0, size, out.len - at) && start <= data.len - size)) break;
        Place p = (Place)data.buf + start;
        if (size) at += csv_unquote(p, p + size, quoted ? dialect.quote : -1, (uint8_t *)out.buf + at);
        offsets[i + 1] = at;
    }
    Py_END_ALLOW_THREADS
    RELEASE(&data, &table, &ends, &out);
    return valid ? Py_NewRef(Py_None) : refuse();
}

static PyObject *count_csv_values(PyObject *self, PyObject *args) {
    CsvColumn column;
    Py_buffer data, table;
    if (!PyArg_ParseTuple(args, "O&y*y*", to_column, &column, &data, &table)) return NULL;
    const int64_t *offsets = table.buf;
    int64_t found = 0;
    int valid = 1;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t i = 0; found >= 0 && i + 1 < table.len / 8; i++) {
        if (!(valid = between(0, offsets[i], offsets[i + 1]) && offsets[i + 1] <= data.len)) break;
        Place p = (Place)data.buf + offsets[i], end = (Place)data.buf + offsets[i + 1];
        while (p < end && (*p == ' ' || *p == '\t')) p++;
        while (p < end && (end[-1] == ' ' || end[-1] == '\t')) end--;
        union { int64_t whole; double real; } out;
        if (!csv_is_missing(&column, p, end)) found = csv_convert(&column, p, end, &out) ? found + 1 : -1;
    }
    Py_END_ALLOW_THREADS
    RELEASE(&data, &table);
    return valid ? PyLong_FromLongLong(found) : refuse();
}

PyMethodDef csv_methods[] = {
    {"count_csv_values", count_csv_values, METH_VARARGS, NULL},
    {"frame_csv", frame_csv, METH_VARARGS, NULL},
    {"join_csv_text", join_csv_text, METH_VARARGS, NULL},
    {"parse_csv", parse_csv, METH_VARARGS, NULL},
    {"split_csv", split_csv, METH_VARARGS, NULL},
    {0},
};
