/* Cuts a part out of a JPEG, as a smaller JPEG with the same coefficients, and proves on the way that the file is whole.
 *
 * Most of a decoder's time goes into the Huffman codes, and a library that decodes a region still decodes the codes of
 * all rows above it, and never sees damage below it. Here several codes are passed over in one step, with no values
 * taken, and the bits of the blocks within the part are copied.
 */

#include "module.h"

#include "jpeg_crop.h"

#include <stdlib.h>
#include <string.h>

enum {
    CODE_BITS = 9,   /* longer codes are searched for */
    LEAP_BITS = 12,  /* that one step looks at */
    MOST_AC_BITS = 10,
    END_OF_BLOCK = 0x00,
    SIXTEEN_ZEROS = 0xF0,
    SLACK = 512, /* more than a block can have, since the end of the data is looked for only between blocks */
    MARGIN = 4,  /* pixels around the part, from which the decoder blends colours into it */
};

/* A leap is the bits that it passes, plus 64 times the coefficients. Two high bits mark those that need a closer look. */
enum { LEAP_SHIFT = 6, ENDS_BLOCK = 256, UNKNOWN = 512 };

typedef struct {
    const uint8_t *counts;
    uint16_t codes[1 << CODE_BITS]; /* a code's length, times 256, plus its symbol */
    uint16_t leaps[2 << LEAP_BITS]; /* from index 2^n on, the leap for any n bits */
} Table;

typedef struct {
    const uint8_t *next;
    uint64_t bits; /* from the top */
    int count;
} Reader;

typedef struct {
    uint8_t *next;
    uint64_t bits; /* the lowest `count`, which is under 8 */
    int count;
} Writer;

typedef struct {
    int top, left, bottom, right; /* in units */
} Part;

static void find_codes(Table *table, const uint8_t *counts) {
    const uint8_t *symbol = counts + 16;
    int at = 0;
    table->counts = counts;
    for (int length = 1; length <= CODE_BITS; length++)
        for (int i = 0; i < counts[length - 1]; i++, symbol++)
            for (int stop = at + (1 << (CODE_BITS - length)); at < stop; at++) table->codes[at] = length << 8 | *symbol;
    while (at < 1 << CODE_BITS) table->codes[at++] = 0;
}

static inline int is_coefficient(int symbol) {
    return symbol == SIXTEEN_ZEROS || ((symbol & 15) && (symbol & 15) <= MOST_AC_BITS);
}

/* The leap for n bits is their first code, with its value, and then the leap for the bits that are left. */
static void find_leaps(Table *table) {
    for (int bits = 0; bits <= LEAP_BITS; bits++) {
        const uint8_t *symbol = table->counts + 16;
        uint16_t *leap = table->leaps + (1 << bits), *end = leap + (1 << bits);
        int unknown = bits == LEAP_BITS ? UNKNOWN << LEAP_SHIFT : 0;
        for (int length = 1; length <= bits; length++)
            for (int i = 0; i < table->counts[length - 1]; i++, symbol++) {
                int used = length + (*symbol & 15), own = used | ((*symbol >> 4) + 1) << LEAP_SHIFT;
                int span = 1 << (bits - length), rest = is_coefficient(*symbol) && used < bits ? 1 << (bits - used) : 0;
                if (!is_coefficient(*symbol)) own = *symbol == END_OF_BLOCK ? used | ENDS_BLOCK << LEAP_SHIFT : unknown;
                if (!rest)
                    for (int at = 0; at < span; at++) leap[at] = own;
                else
                    for (int first = 0; first < span; first += rest)
                        for (int at = 0; at < rest; at++) leap[first + at] = own + table->leaps[rest + at];
                leap += span;
            }
        while (leap < end) *leap++ = unknown;
    }
}

static inline uint64_t load(const uint8_t *at) {
    uint64_t word;
    memcpy(&word, at, 8);
    return __builtin_bswap64(word);
}

/* Then it has at least 56 bits. */
static inline void refill(Reader *reader) {
    reader->bits |= load(reader->next) >> reader->count;
    reader->next += (63 - reader->count) >> 3;
    reader->count |= 56;
}

static inline void pass(Reader *reader, int count) { reader->bits <<= count, reader->count -= count; }

static inline int64_t position(const Reader *reader, const uint8_t *start) {
    return 8 * (reader->next - start) - reader->count;
}

/* As an entry of `codes`, for a code of any length. 0 if there is none. */
static int search(const uint8_t *counts, int next_16_bits) {
    for (int length = 1, code = 0, index = 16; length <= 16; length++) {
        int place = (next_16_bits >> (16 - length)) - code;
        if (place < counts[length - 1]) return length << 8 | counts[index + place];
        index += counts[length - 1];
        code = (code + counts[length - 1]) << 1;
    }
    return 0;
}

/* The next symbol, or -1 if no code starts here. */
static inline int take_symbol(Reader *reader, const Table *table) {
    int entry = table->codes[reader->bits >> (64 - CODE_BITS)];
    if (!entry && !(entry = search(table->counts, reader->bits >> 48))) return -1;
    pass(reader, entry >> 8);
    return entry & 255;
}

/* Adds a block's difference to `value`. This and the next return 0 if no encoder could have written the block. */
static inline int take_dc(Reader *reader, const Table *table, int *value) {
    refill(reader);
    int size = take_symbol(reader, table);
    if (size < 0 || size > MOST_DC_BITS) return 0;
    int bits = reader->bits >> 1 >> (63 - size), positive = reader->bits >> 63;
    *value += bits - (((1 << size) - 1) & (positive - 1));
    pass(reader, size);
    return -1024 <= *value && *value < 1024;
}

static inline int pass_ac(Reader *reader, const Table *table) {
    for (int at = 1;;) {
        /* No step takes over 26 bits, so the next leap need not wait for the refill. */
        int leap = table->leaps[(1 << LEAP_BITS) + (reader->bits >> (64 - LEAP_BITS))], after = at + (leap >> LEAP_SHIFT);
        refill(reader);
        if (__builtin_expect(after < 64, 1)) {
            pass(reader, leap & 63);
            at = after;
        } else if (after == 64 || (after > ENDS_BLOCK && after < ENDS_BLOCK + 64)) {
            pass(reader, leap & 63);
            return 1;
        } else { /* a long code, or a leap into the next block */
            int symbol = take_symbol(reader, table);
            if (symbol <= END_OF_BLOCK || !is_coefficient(symbol)) return symbol == END_OF_BLOCK;
            pass(reader, symbol & 15);
            if ((at += (symbol >> 4) + 1) >= 64) return at == 64;
        }
    }
}

/* Takes 1 to 56 bits. */
static inline void put(Writer *writer, uint64_t bits, int count) {
    writer->bits = writer->bits << count | bits;
    writer->count += count;
    uint64_t word = __builtin_bswap64(writer->bits << (64 - writer->count));
    memcpy(writer->next, &word, 8);
    writer->next += writer->count >> 3;
    writer->count &= 7;
}

/* A block whose DC differs by this much from the last one written, and whose other codes are the bits given. */
static inline void put_block(Writer *writer, int difference, const uint8_t *data, int64_t start, int64_t stop) {
    int size = 31 - __builtin_clz(2 * abs(difference) + 1);
    put(writer, size << size | ((difference - (difference < 0)) & ((1 << size) - 1)), DC_CODE_BITS + size);
    for (; start < stop; start += 56) {
        int count = stop - start < 56 ? stop - start : 56;
        put(writer, load(data + (start >> 3)) << (start & 7) >> (64 - count), count);
    }
}

/* Copies the coded data up to the next marker, less the zero after each 0xFF. Returns that marker, or -1. */
static int unstuff(const uint8_t **coded, const uint8_t *end, uint8_t *out, int64_t *size) {
    *size = 0;
    for (const uint8_t *found; (found = memchr(*coded, 0xFF, end - *coded)) && end - found >= 2; ++*size) {
        memcpy(out + *size, *coded, found - *coded + 1);
        *size += found - *coded;
        *coded = found + 2;
        if (found[1]) return found[1];
    }
    return -1;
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

/* Writes the part's blocks to `out`, and returns where they end. NULL unless the scan has just the image's blocks.
 *
 * On x86, a shift by a variable count takes twice as long without BMI2.
 */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_ADDRESS__)
__attribute__((target_clones("bmi2", "default")))
#endif
static uint8_t *copy_blocks(const Header *header, const uint8_t *end, Part all, Part part, uint8_t *data, uint8_t *out) {
    Table dc[2], ac[2];
    for (int slot = 0; slot < 2; slot++) {
        if (header->dc[slot]) find_codes(dc + slot, header->dc[slot]);
        if (header->ac[slot]) find_codes(ac + slot, header->ac[slot]), find_leaps(ac + slot);
    }
    const uint8_t *coded = header->coded;
    Writer writer = {out, 0, 0};
    int written[3] = {0}, row = 0, column = 0;
    int units = all.bottom * all.right, interval = header->restart_interval ? header->restart_interval : units;
    for (int first = 0; first < units; first += interval) {
        int64_t size;
        int last = units - first <= interval, values[3] = {0};
        if (unstuff(&coded, end, data, &size) != (last ? 0xD9 : 0xD0 + first / interval % 8)) return NULL;
        Reader reader = {data, 0, 0};
        for (int left = last ? units - first : interval; left; left--) {
            int kept = part.top <= row && row < part.bottom && part.left <= column && column < part.right;
            for (int i = 0; i < header->count; i++) {
                const Component *own = header->components + i;
                for (int blocks = own->across * own->down; blocks; blocks--) {
                    if (!take_dc(&reader, dc + own->dc, values + i)) return NULL;
                    int64_t start = position(&reader, data);
                    if (!pass_ac(&reader, ac + own->ac) || position(&reader, data) > 8 * size) return NULL;
                    if (!kept) continue;
                    put_block(&writer, values[i] - written[i], data, start, position(&reader, data));
                    written[i] = values[i];
                }
            }
            if (++column == all.right) column = 0, row++;
        }
        if (8 * size - position(&reader, data) >= 8) return NULL;
    }
    put(&writer, 0x7F, 7); /* ones fill the last byte */
    return writer.next;
}

static int clamped(int64_t value, int most) { return value < 0 ? 0 : value > most ? most : value; }

static PyObject *cropped(const Header *header, const uint8_t *end, int top, int left, int bottom, int right) {
    int tall = 8 * header->components[0].down, wide = 8 * header->components[0].across;
    Part all = {0, 0, (header->height + tall - 1) / tall, (header->width + wide - 1) / wide};
    Part part = {top / tall, left / wide, (bottom + tall - 1) / tall, (right + wide - 1) / wide};
    int64_t size = end - header->coded, blocks = (int64_t)all.bottom * all.right * (tall * wide / 64 + header->count - 1);
    if (blocks > 4 * size) Py_RETURN_NONE; /* each has at least 2 bits */
    /* A new DC code makes a block up to 2 bytes longer, and stuffing may double that. The file is written over the data. */
    int64_t copied_size = size + 2 * blocks + SLACK;
    uint8_t *copied = malloc(copied_size + MOST_HEADER_BYTES + 2 * copied_size), *stop;
    if (!copied) return PyErr_NoMemory();
    uint8_t *file = copied + copied_size, *out = NULL;
    top = part.top * tall, left = part.left * wide;
    int height = clamped(part.bottom * tall, header->height) - top, width = clamped(part.right * wide, header->width) - left;
    Py_BEGIN_ALLOW_THREADS
    if ((stop = copy_blocks(header, end, all, part, file, copied))) {
        out = stuff(copied, stop, write_jpeg_header(file, header, height, width));
        *out++ = 0xFF, *out++ = 0xD9;
    }
    Py_END_ALLOW_THREADS
    PyObject *result = out ? Py_BuildValue("y#iiii", file, out - file, top, left, height, width) : Py_NewRef(Py_None);
    free(copied);
    return result;
}

/* crop_jpeg(data, top, left, height, width) -> (file, top, left, height, width) | None */
static PyObject *crop_jpeg(PyObject *self, PyObject *args) {
    Py_buffer data;
    int top, left, height, width;
    if (!PyArg_ParseTuple(args, "y*iiii", &data, &top, &left, &height, &width)) return NULL;
    const uint8_t *end = (const uint8_t *)data.buf + data.len;
    Header header;
    PyObject *result;
    if (!read_jpeg_header(data.buf, end, &header)) result = Py_NewRef(Py_None);
    else if (top < 0 || left < 0 || height < 1 || width < 1 || height > header.height - top || width > header.width - left)
        result = PyErr_Format(PyExc_ValueError, "the part does not lie within the image");
    else
        result = cropped(&header, end, clamped(top - MARGIN, header.height), clamped(left - MARGIN, header.width),
                         clamped(top + height + MARGIN, header.height), clamped(left + width + MARGIN, header.width));
    PyBuffer_Release(&data);
    return result;
}

PyMethodDef jpeg_crop_methods[] = {{"crop_jpeg", crop_jpeg, METH_VARARGS, NULL}, {0}};
