/* Cuts a part out of a plain JPEG, as a smaller JPEG with the same coefficients, for a GPU to decode. */

#include "jpeg_scan.h"

typedef struct {
    uint8_t *next;
    uint64_t bits; /* the lowest `count`, which is under 8 */
    int count;
    int dc[3];           /* of the last block of each component */
    const uint8_t *data; /* that is being read */
} Writer;

/* Takes 1 to 56 bits. */
static inline void put(Writer *writer, uint64_t bits, int count) {
    writer->bits = writer->bits << count | bits;
    writer->count += count;
    uint64_t word = __builtin_bswap64(writer->bits << (64 - writer->count));
    memcpy(writer->next, &word, 8);
    writer->next += writer->count >> 3;
    writer->count &= 7;
}

/* Its DC is coded anew, since another block may come before it now. The other codes are copied. */
INLINE int copy_block(void *taker, Block block, Reader *reader, const Table *table) {
    Writer *writer = taker;
    int64_t start = position(reader, writer->data);
    if (!pass_ac(reader, table)) return 0;
    int difference = block.dc - writer->dc[block.component], size = 31 - __builtin_clz(2 * abs(difference) + 1);
    writer->dc[block.component] = block.dc;
    put(writer, size << size | ((difference - (difference < 0)) & ((1 << size) - 1)), DC_CODE_BITS + size);
    for (int64_t stop = position(reader, writer->data); start < stop; start += 56) {
        int count = stop - start < 56 ? stop - start : 56;
        put(writer, load(writer->data + (start >> 3)) << (start & 7) >> (64 - count), count);
    }
    return 1;
}

/* Returns where the blocks end in `out`, or NULL. */
ALSO_FOR("bmi2") static uint8_t *copy_blocks(const Part *part, uint8_t *data, uint8_t *out) {
    Writer writer = {.next = out, .data = data};
    if (!follow_scan(part, data, copy_block, &writer)) return NULL;
    put(&writer, 0x7F, 7); /* ones fill the last byte */
    return writer.next;
}

static uint8_t *stuff(const uint8_t *at, const uint8_t *end, uint8_t *out) {
    while (at < end) {
        const uint8_t *found = memchr(at, 0xFF, end - at), *stop = found ? found + 1 : end;
        memcpy(out, at, stop - at);
        out += stop - at, at = stop;
        if (found) *out++ = 0;
    }
    return out;
}

static PyObject *cropped(const Part *part) {
    /* A new DC code makes a block up to 2 bytes longer, and stuffing may double all. The file overwrites the data. */
    int64_t copied_size = part->size + 2 * part->blocks + SLACK;
    uint8_t *copied = malloc(copied_size + MOST_HEADER_BYTES + 2 * copied_size), *stop;
    if (!copied) return PyErr_NoMemory();
    uint8_t *file = copied + copied_size, *out = NULL;
    int top = part->units.top * part->tall, left = part->units.left * part->wide;
    int height = clamped(part->units.bottom * part->tall, part->header.height) - top;
    int width = clamped(part->units.right * part->wide, part->header.width) - left;
    Py_BEGIN_ALLOW_THREADS
    if ((stop = copy_blocks(part, file, copied))) {
        out = stuff(copied, stop, write_jpeg_header(file, &part->header, height, width));
        *out++ = 0xFF, *out++ = 0xD9;
    }
    Py_END_ALLOW_THREADS
    PyObject *result = out ? Py_BuildValue("y#iiii", file, out - file, top, left, height, width) : Py_NewRef(Py_None);
    free(copied);
    return result;
}

static PyObject *crop_jpeg(PyObject *self, PyObject *args) { return with_part(args, cropped); }

PyMethodDef jpeg_crop_methods[] = {{"crop_jpeg", crop_jpeg, METH_VARARGS, NULL}, {0}};
