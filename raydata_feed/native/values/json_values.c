/* Between a column of JSON and Python's values. It holds the GIL. columns/json_values.py is its caller. */
#include "lines/json_tokens.h"

#include <math.h>
#include <stdio.h>

enum { SHORT_TEXT = 24, RECENT = 256, SHORT_NUMBER = 18, LONG_NUMBER = 63 };

typedef struct {
    Parser parser;
    /* Short strings, such as keys and a chat's roles, are made and hashed once. */
    struct { const uint8_t *text; int64_t size; PyObject *made; } recent[RECENT];
} Loader;

static PyObject *load_string(Loader *loader) {
    Parser *p = &loader->parser;
    if (!take_mark(p, '"')) return NULL;
    const uint8_t *text = p->at;
    read_plain(p, NULL);
    int64_t size = p->at - text;
    if (!take(p, '"')) {
        p->key.size = 0;
        if (!append(&p->key, text, size)) return NULL;
        do
            if (!take(p, '\\') || read_escape(p, &p->key) || read_plain(p, &p->key)) return NULL;
        while (!take(p, '"'));
        return PyUnicode_DecodeUTF8((char *)p->key.data, p->key.size, NULL);
    }
    if (!size || size > SHORT_TEXT) return PyUnicode_DecodeUTF8((const char *)text, size, NULL);
    __auto_type slot = loader->recent + (size * 31 + text[0] * 7 + text[size / 2] * 3 + text[size - 1]) % RECENT;
    if (!slot->made || slot->size != size || memcmp(slot->text, text, size)) {
        Py_XDECREF(slot->made);
        slot->text = text, slot->size = size, slot->made = PyUnicode_DecodeUTF8((const char *)text, size, NULL);
    }
    return Py_XNewRef(slot->made);
}

static PyObject *load_number(Parser *p) {
    const uint8_t *start = p->at;
    Number n;
    if (read_number(p, &n) || p->at - start > LONG_NUMBER) return NULL;
    if (n.integer && n.count <= SHORT_NUMBER) {
        long long value = 0;
        for (int64_t i = 0; i < n.count; i++) value = value * 10 + (n.digits[i] - '0');
        return PyLong_FromLongLong(n.negative ? -value : value);
    }
    char text[LONG_NUMBER + 1] = {0};
    memcpy(text, start, p->at - start);
    if (n.integer) return PyLong_FromString(text, NULL, 10);
    double value = PyOS_string_to_double(text, NULL, NULL);
    return value == -1 && PyErr_Occurred() ? NULL : PyFloat_FromDouble(value);
}

/* NULL, with or without an exception, for whatever is unusual. */
static PyObject *load(Loader *loader, int depth) {
    Parser *p = &loader->parser;
    int first = peek(p), last = first == '{' ? '}' : ']';
    if (first == '"') return load_string(loader);
    if (first != '{' && first != '[') {
        if (first == 't' && take_word(p, "true")) Py_RETURN_TRUE;
        if (first == 'f' && take_word(p, "false")) Py_RETURN_FALSE;
        if (first == 'n' && take_word(p, "null")) Py_RETURN_NONE;
        return load_number(p);
    }
    p->at++;
    PyObject *made = depth >= NESTING_LIMIT ? NULL : first == '{' ? PyDict_New() : PyList_New(0);
    if (!made || take_mark(p, last)) return made;
    bool sound;
    do {
        PyObject *key = first == '{' ? load_string(loader) : NULL;
        PyObject *value = first == '[' || (key && take_mark(p, ':')) ? load(loader, depth + 1) : NULL;
        sound = value && (key ? PyDict_SetItem(made, key, value) : PyList_Append(made, value)) == 0;
        Py_XDECREF(key);
        Py_XDECREF(value);
    } while (sound && take_mark(p, ','));
    if (!sound || !take_mark(p, last)) Py_CLEAR(made);
    return made;
}

static PyObject *load_run(Loader *loader, const uint8_t *text, int64_t size, PyObject *loads) {
    if (!size) Py_RETURN_NONE;
    loader->parser.at = text, loader->parser.end = text + size;
    PyObject *made = load(loader, 0);
    if (made && peek(&loader->parser) < 0) return made;
    Py_XDECREF(made);
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_ValueError)) return NULL;
    PyErr_Clear();
    return PyObject_CallFunction(loads, "y#", text, (Py_ssize_t)size);
}

/* load_json(data, offsets, loads) -> a value for each run. */
static PyObject *load_json(PyObject *self, PyObject *args) {
    Py_buffer data, bounds;
    PyObject *loads;
    if (!PyArg_ParseTuple(args, "y*y*O", &data, &bounds, &loads)) return NULL;
    const int64_t *offsets = bounds.buf;
    Py_ssize_t count = bounds.len / 8 - 1;
    Loader loader = {0};
    PyObject *list = count < 0 ? PyErr_Format(PyExc_ValueError, "there are no offsets") : PyList_New(count);
    for (Py_ssize_t i = 0; list && i < count; i++) {
        int64_t start = offsets[i], stop = offsets[i + 1];
        PyObject *made = within(start, stop, data.len)
                             ? load_run(&loader, (const uint8_t *)data.buf + start, stop - start, loads)
                             : PyErr_Format(PyExc_ValueError, "a run lies outside its buffer");
        if (!made || PyList_SetItem(list, i, made) < 0) Py_CLEAR(list);
    }
    for (int i = 0; i < RECENT; i++) Py_XDECREF(loader.recent[i].made);
    discard(&loader.parser.key);
    RELEASE(&data, &bounds);
    return list;
}

static bool put(Growing *out, const void *text, int64_t size) { return append(out, text, size) || PyErr_NoMemory(); }
static bool put_word(Growing *out, const char *word) { return put(out, word, strlen(word)); }

static bool put_escape(Growing *out, Py_UCS4 code) {
    char text[8] = {'\\', code == '\n' ? 'n' : code};
    if (code != '\n' && code != '"' && code != '\\') snprintf(text, sizeof text, "\\u%04x", code & 0xFFFF);
    return put_word(out, text);
}

static bool dump_string(Growing *out, PyObject *value) {
    /* Half of a surrogate pair, which json.loads may give, has three bytes here and is written as an escape. */
    Py_ssize_t size;
    PyObject *halves = NULL;
    const char *text = PyUnicode_AsUTF8AndSize(value, &size);
    if (!text) {
        PyErr_Clear();
        if (!(halves = PyUnicode_AsEncodedString(value, "utf-8", "surrogatepass"))) return false;
        text = PyBytes_AsString(halves), size = PyBytes_Size(halves);
    }
    Parser p = {.at = (const uint8_t *)text, .end = (const uint8_t *)text + size};
    bool sound = put_word(out, "\"");
    while (sound && p.at < p.end) {
        const uint8_t *at = p.at;
        if (!is_plain(*at)) sound = put_escape(out, *p.at++);
        else if (!halves) sound = !read_plain(&p, out) || PyErr_NoMemory();
        else if (*at != 0xED) sound = put(out, p.at++, 1);
        else sound = put_escape(out, 0xD000 | (at[1] & 0x3F) << 6 | (at[2] & 0x3F)), p.at += 3;
    }
    Py_XDECREF(halves);
    return sound && put_word(out, "\"");
}

static bool dump_number(Growing *out, PyObject *value) {
    double real = PyFloat_CheckExact(value) ? PyFloat_AsDouble(value) : 0;
    if (!isfinite(real)) return put_word(out, isnan(real) ? "NaN" : real > 0 ? "Infinity" : "-Infinity");
    PyObject *shown = PyObject_Repr(value);
    const char *text = shown ? PyUnicode_AsUTF8AndSize(shown, NULL) : NULL;
    bool sound = text && put_word(out, text);
    Py_XDECREF(shown);
    return sound;
}

/* False, with no exception, for a value that JSON cannot hold. */
static bool dump(Growing *out, PyObject *value, PyObject *plain, int depth) {
    if (PyUnicode_Check(value)) return dump_string(out, value);
    if (value == Py_None) return put_word(out, "null");
    if (PyBool_Check(value)) return put_word(out, value == Py_True ? "true" : "false");
    if (PyLong_CheckExact(value) || PyFloat_CheckExact(value)) return dump_number(out, value);
    if (depth >= NESTING_LIMIT) return false;
    bool object = PyDict_CheckExact(value), listed = PyList_CheckExact(value), sound;
    if (!object && !listed && !PyTuple_CheckExact(value)) {
        PyObject *other = PyObject_CallFunctionObjArgs(plain, value, NULL);
        sound = other && other != Py_None && dump(out, other, plain, depth + 1);
        Py_XDECREF(other);
        return sound;
    }
    PyObject *key = NULL, *item;
    sound = put_word(out, object ? "{" : "[");
    for (Py_ssize_t count = 0, place = 0; sound; count++) {
        if (object ? !PyDict_Next(value, &place, &key, &item) : count >= PyObject_Size(value)) break;
        item = Py_NewRef(object ? item : listed ? PyList_GetItem(value, count) : PyTuple_GetItem(value, count));
        sound = (!count || put_word(out, ",")) &&
                (!key || (PyUnicode_Check(key) && dump_string(out, key) && put_word(out, ":"))) &&
                dump(out, item, plain, depth + 1);
        Py_DECREF(item);
    }
    return sound && put_word(out, object ? "}" : "]");
}

/* dump_json(values, plain) -> (offsets, text), or None. */
static PyObject *dump_json(PyObject *self, PyObject *args) {
    PyObject *values, *plain;
    if (!PyArg_ParseTuple(args, "O!O", &PyList_Type, &values, &plain)) return NULL;
    Growing offsets = {0}, text = {0};
    bool sound = put(&offsets, &text.size, 8);
    for (Py_ssize_t i = 0; sound && i < PyList_Size(values); i++) {
        PyObject *value = Py_NewRef(PyList_GetItem(values, i));
        sound = (value == Py_None || dump(&text, value, plain, 0)) && put(&offsets, &text.size, 8);
        Py_DECREF(value);
    }
    PyObject *result = sound ? Py_BuildValue("NN", copy_out(&offsets), copy_out(&text)) : NULL;
    discard(&offsets);
    discard(&text);
    return result || PyErr_Occurred() ? result : Py_NewRef(Py_None);
}

PyMethodDef json_values_methods[] = {
    {"load_json", load_json, METH_VARARGS, NULL},
    {"dump_json", dump_json, METH_VARARGS, NULL},
    {0},
};
