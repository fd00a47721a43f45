/* Finds where each row group is described in a Parquet footer, which is in Thrift's compact protocol. */
#include "framing.h"

#include <stdbool.h>

#define ROW_GROUPS_FIELD 4 /* of FileMetaData */
#define DEPTH_LIMIT 32

enum { STOP, YES, NO, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, SET, MAP, STRUCT };

/* Once `failed` is set, every read gives 0, which ends every loop. */
typedef struct {
    const uint8_t *at, *end;
    bool failed;
} Cursor;

static uint8_t byte(Cursor *in) {
    in->failed |= in->at == in->end;
    return in->failed ? 0 : *in->at++;
}

static uint64_t varint(Cursor *in) {
    uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
        uint8_t next = byte(in);
        value |= (uint64_t)(next & 127) << shift;
        if (next < 128) return value;
    }
    in->failed = true;
    return 0;
}

static void skip_bytes(Cursor *in, uint64_t count) {
    in->failed |= count > (uint64_t)(in->end - in->at);
    if (!in->failed) in->at += count;
}

/* Returns the next field's type, and moves `id` on to its number. */
static int field(Cursor *in, uint64_t *id) {
    uint8_t header = byte(in);
    if (header & 15) *id = header >> 4 ? *id + (header >> 4) : varint(in) >> 1;
    return header & 15;
}

/* Returns a list's length, and sets the type of its items. */
static uint64_t list(Cursor *in, int *type) {
    uint8_t header = byte(in);
    *type = (header & 15) == YES || (header & 15) == NO ? BYTE : header & 15;
    return header >> 4 == 15 ? varint(in) : header >> 4;
}

static void skip(Cursor *in, int type, int depth) {
    uint64_t id = 0;
    in->failed |= depth > DEPTH_LIMIT;
    if (type == BYTE || type == DOUBLE) skip_bytes(in, type == BYTE ? 1 : 8);
    else if (type == I16 || type == I32 || type == I64) varint(in);
    else if (type == BINARY) skip_bytes(in, varint(in));
    else if (type == LIST || type == SET)
        for (uint64_t left = list(in, &type); left && !in->failed; left--) skip(in, type, depth + 1);
    else if (type == STRUCT)
        while ((type = field(in, &id)) != STOP) skip(in, type, depth + 1);
    else in->failed |= type != YES && type != NO; /* Parquet has no maps */
}

static PyObject *find_row_groups(PyObject *self, PyObject *args) {
    Py_buffer data, found;
    if (!PyArg_ParseTuple(args, "y*w*", &data, &found)) return NULL;
    const uint8_t *start = data.buf;
    int64_t *places = found.buf, room = found.len / 8, count = 0;
    Cursor in = {start, start + data.len, room < 2};
    Py_BEGIN_ALLOW_THREADS
    uint64_t id = 0;
    int type;
    while ((type = field(&in, &id)) != STOP && id != ROW_GROUPS_FIELD) skip(&in, type, 0);
    in.failed |= type != LIST;
    if (!in.failed) {
        places[count++] = in.at - start;
        uint64_t left = list(&in, &type);
        in.failed |= type != STRUCT || left > (uint64_t)room - 2;
        for (places[count++] = in.at - start; left && !in.failed; left--) {
            skip(&in, STRUCT, 0);
            places[count++] = in.at - start;
        }
    }
    Py_END_ALLOW_THREADS
    RELEASE(&data, &found);
    return PyLong_FromLongLong(in.failed ? 0 : count);
}

PyMethodDef parquet_methods[] = {
    {"find_row_groups", find_row_groups, METH_VARARGS, "Finds the row groups in a Parquet footer."},
    {NULL, NULL, 0, NULL},
};
