/* The copy that mixes a window. It reads the pieces through Arrow's C data interface, so none is joined in Python. */
#include "module.h"

#include "copying.h"

#include <stdbool.h>
#include <stdlib.h>

/* The leading members of the interface's two structures. */
typedef struct Type {
    const char *format, *name, *metadata;
    int64_t flags, child_count;
    struct Type **children, *dictionary;
} Type;

typedef struct Array {
    int64_t length, nulls, offset, buffer_count, child_count;
    const char **buffers;
    struct Array **children;
} Array;

enum {
    NARROW = 64,   /* bytes a value; a narrower column is joined first, and so brought into the processor's cache */
    MARK_BITS = 8, /* the piece of every 256th row is noted */
    AHEAD = 8,     /* rows; each lies at a random place, which the processor cannot foresee */
};

typedef struct {
    int64_t first, stop;    /* its rows among the column's */
    const int64_t *offsets; /* where each row's items start, or NULL if a row is one item */
    const char *items;
} Piece;

typedef struct {
    Piece *pieces;
    const Piece **marks;
    int64_t piece_count, rows, width; /* the width is an item's */
    bool ragged;
} Column;

typedef struct {
    const uint32_t *order;
    int64_t rows, size;
    int64_t *offsets;
    char *items;
} Chunk;

static int64_t number_width(const char *format) {
    if (!format[0] || format[1]) return 0;
    static const char *letters[] = {"cC", "sSe", "iIf", "lLg"};
    for (int power = 0; power < 4; power++)
        if (strchr(letters[power], *format)) return 1 << power;
    return 0;
}

/* Returns the width of an item, or 0 unless each value is one run of bytes and none is missing. */
static int64_t find_items(const Type *type, const Array *array, int64_t start, Piece *piece) {
    for (int64_t depth = 0, count = 1; !array->nulls && !type->dictionary; depth++) {
        const char *format = type->format;
        int64_t width = number_width(format);
        bool bytes = !strcmp(format, "Z") || !strcmp(format, "U");
        start += array->offset;
        if (width) {
            piece->items = (const char *)((uintptr_t)array->buffers[1] + (uintptr_t)(start * width));
            return count * width;
        }
        if (!strncmp(format, "+w:", 3)) {
            start *= atoll(format + 3), count *= atoll(format + 3);
        } else if (!depth && (bytes || !strcmp(format, "+L"))) {
            piece->offsets = (const int64_t *)array->buffers[1] + start, start = 0;
            if (bytes) return piece->items = array->buffers[2], 1;
        } else {
            break;
        }
        type = type->children[0], array = array->children[0];
    }
    return 0;
}

/* Leaves the width 0 where the column is not for this file. */
static bool open_column(PyObject *batches, Py_ssize_t index, Column *column) {
    if (!(column->pieces = PyMem_Calloc(PyTuple_Size(batches) + 1, sizeof(Piece)))) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < PyTuple_Size(batches); i++) {
        PyObject *first, *second;
        if (!PyArg_Parse(PyTuple_GetItem(batches, i), "(OO)", &first, &second)) return false;
        const Type *type = PyCapsule_GetPointer(first, "arrow_schema");
        const Array *array = type ? PyCapsule_GetPointer(second, "arrow_array") : NULL;
        if (!array) return false;
        if (strcmp(type->format, "+s") || index < 0 || index >= type->child_count || index >= array->child_count)
            return PyErr_Format(PyExc_ValueError, "the column lies outside its batch");
        if (!array->length) continue;
        Piece piece = {column->rows, column->rows + array->length};
        int64_t width = find_items(type->children[index], array->children[index], array->offset, &piece);
        bool ragged = piece.offsets;
        if (!width || (column->piece_count && (width != column->width || ragged != column->ragged)))
            return column->width = 0, true;
        column->pieces[column->piece_count++] = piece;
        column->rows = piece.stop, column->width = width, column->ragged = ragged;
    }
    if (!(column->marks = PyMem_Calloc((column->rows >> MARK_BITS) + 1, sizeof(Piece *)))) return PyErr_NoMemory();
    const Piece *piece = column->pieces;
    for (int64_t row = 0; row < column->rows; row += 1 << MARK_BITS) {
        while (row >= piece->stop) piece++;
        column->marks[row >> MARK_BITS] = piece;
    }
    return true;
}

static inline const Piece *piece_of(const Column *column, int64_t row) {
    const Piece *piece = column->marks[row >> MARK_BITS];
    while (row >= piece->stop) piece++;
    return piece;
}

static inline const char *value_of(const Column *column, int64_t row) {
    const Piece *piece = piece_of(column, row);
    int64_t item = column->ragged ? piece->offsets[row - piece->first] : row - piece->first;
    return (const char *)((uintptr_t)piece->items + (uintptr_t)(item * column->width));
}

static void add_up(const Column *column, Chunk *chunk) {
    int64_t items = chunk->offsets[0] = 0;
    for (int64_t i = 0; i < chunk->rows; i++) {
        const Piece *piece = piece_of(column, chunk->order[i]);
        const int64_t *offsets = piece->offsets + (chunk->order[i] - piece->first);
        chunk->offsets[i + 1] = items += offsets[1] - offsets[0];
    }
    chunk->size = items * column->width;
}

static void copy_wide(const Column *column, const Chunk *chunk, bool past_cache) {
    char *out = chunk->items;
    for (int64_t i = 0; i < chunk->rows; i++) {
        size_t size = (column->ragged ? chunk->offsets[i + 1] - chunk->offsets[i] : 1) * column->width;
        const char *from = value_of(column, chunk->order[i]);
        if (i + AHEAD < chunk->rows) __builtin_prefetch(value_of(column, chunk->order[i + AHEAD]));
        if (past_cache && i + 1 < chunk->rows) copy_past_cache(out, from, size, value_of(column, chunk->order[i + 1]));
        else if (size) memcpy(out, from, size);
        out += size;
    }
}

/* Inlined for each constant width, so that a value is one load and one store. */
static inline __attribute__((always_inline)) void
take(const char *joined, const Chunk *chunk, int64_t width, bool lines) {
    const uint32_t *order = chunk->order, *end = order + chunk->rows;
    char *out = chunk->items;
    for (; lines && (uintptr_t)out % LINE == 0 && end - order >= LINE / width; out += LINE) {
        char line[LINE];
        for (int64_t at = 0; at < LINE; at += width) memcpy(line + at, joined + *order++ * width, width);
        put_line(out, line);
    }
    for (; order < end; out += width) memcpy(out, joined + *order++ * width, width);
}

static void copy_chunks(const Column *column, const Chunk *chunks, int64_t count, char *joined, bool past_cache) {
    int64_t width = column->width;
    for (const Piece *piece = column->pieces; joined && piece < column->pieces + column->piece_count; piece++)
        memcpy(joined + piece->first * width, piece->items, (piece->stop - piece->first) * width);
    for (const Chunk *chunk = chunks; chunk < chunks + count; chunk++) {
        if (!joined) copy_wide(column, chunk, past_cache);
        else if (width == 8) take(joined, chunk, 8, past_cache);
        else if (width == 4) take(joined, chunk, 4, past_cache);
        else if (width == 2) take(joined, chunk, 2, false);
        else if (width == 1) take(joined, chunk, 1, false);
        else take(joined, chunk, width, false);
    }
    settle_lines();
}

/* Appends the chunks' buffers to `owners`: all their offsets, if the column is ragged, and then all their items. */
static bool fill(const Column *column, Chunk *chunks, int64_t count, bool past_cache, PyObject *allocate,
                 PyObject *owners) {
    for (int64_t i = 0; column->ragged && i < count; i++)
        if (!(chunks[i].offsets = new_buffer(allocate, owners, 8 * (chunks[i].rows + 1)))) return false;
    if (column->ragged) {
        Py_BEGIN_ALLOW_THREADS
        for (int64_t i = 0; i < count; i++) add_up(column, chunks + i);
        Py_END_ALLOW_THREADS
    }
    for (int64_t i = 0; i < count; i++)
        if (!(chunks[i].items = new_buffer(allocate, owners, chunks[i].size))) return false;
    bool narrow = !column->ragged && column->width < NARROW;
    char *joined = narrow ? new_buffer(allocate, owners, column->rows * column->width) : NULL;
    if (narrow && !joined) return false;
    Py_BEGIN_ALLOW_THREADS
    copy_chunks(column, chunks, count, joined, past_cache);
    Py_END_ALLOW_THREADS
    return !narrow || PySequence_DelItem(owners, -1) == 0;
}

static bool lies_within(const uint32_t *order, int64_t count, int64_t rows) {
    uint32_t last = rows > UINT32_MAX ? UINT32_MAX : (uint32_t)(rows - 1), beyond = 0;
    for (int64_t i = 0; i < count; i++) beyond |= order[i] > last;
    return !beyond;
}

static PyObject *cut(const Column *column, const Py_buffer *order, int64_t chunk_rows, bool past_cache,
                     PyObject *allocate) {
    int64_t rows = order->len / 4, count = rows && chunk_rows > 0 ? (rows - 1) / chunk_rows + 1 : 0;
    if (chunk_rows < 1 || (uintptr_t)order->buf % 4 || !lies_within(order->buf, rows, column->rows))
        return PyErr_Format(PyExc_ValueError, "a row lies outside the pieces, or a chunk has no rows");
    Chunk *chunks = PyMem_Calloc(count + 1, sizeof *chunks);
    PyObject *owners = chunks ? PyList_New(0) : PyErr_NoMemory();
    for (int64_t i = 0; owners && i < count; i++) {
        int64_t own = i + 1 < count ? chunk_rows : rows - i * chunk_rows;
        chunks[i] = (Chunk){(const uint32_t *)order->buf + i * chunk_rows, own, own * column->width};
    }
    if (owners && !fill(column, chunks, count, past_cache, allocate, owners)) Py_CLEAR(owners);
    PyMem_Free(chunks);
    return owners;
}

static PyObject *gather_column(PyObject *self, PyObject *args) {
    PyObject *batches, *allocate, *result = NULL;
    Py_ssize_t index, chunk_rows;
    Py_buffer order;
    int past_cache;
    if (!PyArg_ParseTuple(args, "O!ny*npO", &PyTuple_Type, &batches, &index, &order, &chunk_rows, &past_cache,
                          &allocate))
        return NULL;
    Column column = {0};
    if (open_column(batches, index, &column))
        result = column.width ? cut(&column, &order, chunk_rows, past_cache, allocate) : Py_NewRef(Py_None);
    PyMem_Free(column.pieces);
    PyMem_Free(column.marks);
    PyBuffer_Release(&order);
    return result;
}

PyMethodDef gather_methods[] = {{"gather_column", gather_column, METH_VARARGS, NULL}, {0}};
