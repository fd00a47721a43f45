/* Decodes a part of a plain JPEG. Its arithmetic is that of libjpeg's defaults, so that the pixels are the same. */

#include "jpeg_scan.h"

enum { STEP_BITS = 11 };

typedef uint32_t Row __attribute__((vector_size(32))); /* unsigned, so that a damaged file's sums may wrap */
typedef int32_t SignedRow __attribute__((vector_size(32)));

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Row){__VA_ARGS__})
#endif

/* Where each coefficient, in the order of the file, lies in its block. */
static const uint8_t ZIGZAG[64] = {
    0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,
    12, 19, 26, 33, 40, 48, 41, 34, 27, 20, 13, 6,  7,  14, 21, 28,
    35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23, 30, 37, 44, 51,
    58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63,
};

/* One coefficient: all its bits, those of its value, and how far on it lies. That is 64 if the code is another kind. */
typedef struct {
    uint8_t bits, size, advance, unused;
} Step;

/* One component of the part's units. */
typedef struct {
    uint8_t *samples;
    int64_t pitch;
    uint16_t quantisation[64];
    Step steps[1 << STEP_BITS];
} Plane;

static void find_steps(Step *step, const uint8_t *counts) {
    const uint8_t *symbol = counts + 16;
    Step *end = step + (1 << STEP_BITS), other = {.advance = 64};
    for (int length = 1; length <= STEP_BITS; length++)
        for (int i = 0; i < counts[length - 1]; i++, symbol++) {
            int size = *symbol & 15;
            Step own = is_coefficient(*symbol) ? (Step){length + size, size, (*symbol >> 4) + 1} : other;
            for (Step *stop = step + (1 << (STEP_BITS - length)); step < stop;) *step++ = own;
        }
    while (step < end) *step++ = other;
}

/* The inverse DCT of Loeffler, Ligtenberg and Moschytz down each column, with its factors times 2^13. */
INLINE void transform_columns(Row *r, int shift) {
    Row rotated = (r[2] + r[6]) * 4433, low = rotated - r[6] * 15137, high = rotated + r[2] * 6270;
    Row sum = ((r[0] + r[4]) << 13) + (1 << (shift - 1)), difference = ((r[0] - r[4]) << 13) + (1 << (shift - 1));
    Row even[4] = {sum + high, difference + low, difference - low, sum - high};
    Row all = (r[1] + r[3] + r[5] + r[7]) * 9633;
    Row with_7 = all - (r[3] + r[7]) * 16069, with_1 = all - (r[1] + r[5]) * 3196;
    Row outer = (r[1] + r[7]) * 7373, inner = (r[3] + r[5]) * 20995;
    Row odd[4] = {r[1] * 12299 - outer + with_1, r[3] * 25172 - inner + with_7, r[5] * 16819 - inner + with_1,
                  r[7] * 2446 - outer + with_7};
    for (int i = 0; i < 4; i++) {
        r[i] = (Row)((SignedRow)(even[i] + odd[i]) >> shift);
        r[7 - i] = (Row)((SignedRow)(even[i] - odd[i]) >> shift);
    }
}

/* Swaps single values, then pairs, then halves. */
INLINE void transpose(Row *r) {
    Row s[8], t[8];
    for (int i = 0; i < 8; i += 2) {
        s[i] = SHUFFLE(r[i], r[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        s[i + 1] = SHUFFLE(r[i], r[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
    for (int i = 0; i < 4; i++) {
        int from = i / 2 * 4 + i % 2;
        t[2 * i] = SHUFFLE(s[from], s[from + 2], 0, 1, 8, 9, 4, 5, 12, 13);
        t[2 * i + 1] = SHUFFLE(s[from], s[from + 2], 2, 3, 10, 11, 6, 7, 14, 15);
    }
    for (int i = 0; i < 4; i++) {
        r[i] = SHUFFLE(t[i], t[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        r[i + 4] = SHUFFLE(t[i], t[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
}

INLINE uint8_t level(int16_t value) {
    value = value < 0 ? 0 : value;
    return value > 255 ? 255 : value;
}

/* Makes a block's samples, and clears its coefficients for the next. */
ALSO_FOR("avx2") static void transform_block(int16_t *restrict coefficients, const Plane *plane, uint8_t *out) {
    union {
        Row rows[8];
        int32_t values[64];
    } block;
    uint8_t samples[64];
    for (int i = 0; i < 64; i++) block.values[i] = (int16_t)(coefficients[i] * plane->quantisation[i]);
    for (int i = 0; i < 64; i += 16) memset(coefficients + i, 0, 32);
    transform_columns(block.rows, 11), transpose(block.rows);
    transform_columns(block.rows, 18), transpose(block.rows);
    for (int i = 0; i < 64; i++) samples[i] = level(block.values[i] + 128);
    for (int row = 0; row < 8; row++) memcpy(out + row * plane->pitch, samples + 8 * row, 8);
}

typedef struct {
    Plane planes[3];
    int16_t coefficients[64];
} Decoder;

/* It accepts just the blocks that `pass_ac` does. */
INLINE int decode_block(void *taker, Block block, Reader *reader, const Table *table) {
    Decoder *decoder = taker;
    const Plane *plane = decoder->planes + block.component;
    decoder->coefficients[0] = block.dc;
    for (int at = 0; at < 63;) {
        Step step = plane->steps[reader->bits >> (64 - STEP_BITS)];
        refill(reader);
        if (__builtin_expect(at + step.advance > 63, 0)) {
            int symbol = take_symbol(reader, table);
            if (symbol == END_OF_BLOCK) break;
            if (symbol < 0 || !is_coefficient(symbol) || at + (symbol >> 4) + 1 > 63) return 0;
            step = (Step){symbol & 15, symbol & 15, (symbol >> 4) + 1};
        }
        at += step.advance;
        decoder->coefficients[ZIGZAG[at]] = value_of(reader->bits << (step.bits - step.size), step.size);
        pass(reader, step.bits);
    }
    transform_block(decoder->coefficients, plane, plane->samples + 8 * (block.row * plane->pitch + block.column));
    return 1;
}

ALSO_FOR("bmi2") static int decode_blocks(const Part *part, uint8_t *data, Decoder *decoder) {
    return follow_scan(part, data, decode_block, decoder);
}

/* Doubles a row of `count` colour samples: each new one is 3/4 of the nearest and 1/4 of the next, in each direction.
 *
 * `far` is `near` unless the rows are doubled too. Halves are rounded up and down in turn.
 */
ALSO_FOR("avx2")
static void widen(const uint8_t *near, const uint8_t *far, int count, int tall,
                  uint16_t *restrict sums, uint8_t *restrict out) {
    uint16_t even = tall ? 8 : 4, odd = tall ? 7 : 8;
    for (int64_t i = 0; i < count; i++) sums[i + 1] = 3 * near[i] + far[i];
    sums[0] = sums[1], sums[count + 1] = sums[count];
    for (int64_t i = 0; i < count; i++) {
        out[2 * i] = (uint16_t)(3 * sums[i + 1] + sums[i] + even) >> 4;
        out[2 * i + 1] = (uint16_t)(3 * sums[i + 1] + sums[i + 2] + odd) >> 4;
    }
}

/* JFIF's formula, with its factors times 2^16. */
ALSO_FOR("avx2")
static void to_rgb(const uint8_t *y, const uint8_t *cb, const uint8_t *cr, int count, uint8_t *restrict out) {
    for (int64_t i = 0; i < count; i++) {
        int16_t blue = cb[i] - 128, red = cr[i] - 128;
        out[3 * i] = level(y[i] + red + (int16_t)((26345 * red + 32768) >> 16));
        out[3 * i + 1] = level(y[i] - red + (int16_t)((18734 * red - 22554 * blue + 32768) >> 16));
        out[3 * i + 2] = level(y[i] + 2 * blue + (int16_t)((-14942 * blue + 32768) >> 16));
    }
}

/* `room` has 4 bytes for each sample in a row of the first plane, and 4 more. */
static void write_pixels(const Part *part, const Plane *planes, uint8_t *room, uint8_t *out) {
    int top = part->units.top * part->tall, left = part->units.left * part->wide, tall = part->tall > 8;
    int skipped = part->pixels.left - left, width = part->pixels.right - part->pixels.left;
    /* The colour samples that lie within the image. */
    int last_row = (part->header.height - top - 1) >> tall;
    int count = clamped((part->header.width - left + 1) / 2, planes[1].pitch);
    uint16_t *sums = (uint16_t *)room + planes[0].pitch;
    for (int row = part->pixels.top - top; row < part->pixels.bottom - top; row++, out += part->header.count * width) {
        const uint8_t *lines[3] = {planes[0].samples + row * planes[0].pitch};
        for (int i = 1; i < part->header.count; i++) {
            int near = row >> tall, far = tall ? clamped(row % 2 ? near + 1 : near - 1, last_row) : near;
            lines[i] = planes[i].samples + near * planes[i].pitch;
            if (part->wide == 8) continue;
            uint8_t *widened = room + (i - 1) * planes[0].pitch;
            widen(lines[i], planes[i].samples + far * planes[i].pitch, count, tall, sums, widened);
            lines[i] = widened;
        }
        if (part->header.count == 1) memcpy(out, lines[0] + skipped, width);
        else to_rgb(lines[0] + skipped, lines[1] + skipped, lines[2] + skipped, width, out);
    }
}

/* Without AVX2, libjpeg decodes the whole image sooner than this does a part. */
static int is_quick(void) {
#if defined(__x86_64__) && defined(__GLIBC__)
    return __builtin_cpu_supports("avx2");
#else
    return 0;
#endif
}

static PyObject *decoded(const Part *part) {
    const Header *header = &part->header;
    if (!is_quick()) Py_RETURN_NONE;
    /* libjpeg widens the colours of these in other ways. */
    if (part->tall > part->wide || header->width <= 4) Py_RETURN_NONE;
    int64_t rows = part->units.bottom - part->units.top, columns = part->units.right - part->units.left;
    int64_t samples = rows * columns * (part->tall * part->wide + 64 * (header->count - 1));
    int64_t room = 4 * columns * part->wide + 4;
    int64_t height = part->pixels.bottom - part->pixels.top, width = part->pixels.right - part->pixels.left;
    PyObject *pixels = PyBytes_FromStringAndSize(NULL, height * width * header->count);
    uint8_t *memory = pixels ? malloc(samples + room + part->size + SLACK) : NULL, *next = memory;
    if (!memory) {
        Py_XDECREF(pixels);
        return PyErr_NoMemory();
    }
    uint8_t *out = (uint8_t *)PyBytes_AsString(pixels);
    int whole;
    Py_BEGIN_ALLOW_THREADS
    Decoder decoder = {0};
    for (int i = 0; i < header->count; i++) {
        const Component *own = header->components + i;
        Plane *plane = decoder.planes + i;
        plane->samples = next, plane->pitch = 8 * columns * own->across;
        next += plane->pitch * 8 * rows * own->down;
        for (int at = 0; at < 64; at++) plane->quantisation[ZIGZAG[at]] = header->quantisation[own->quantisation][at];
        find_steps(plane->steps, header->ac[own->ac]);
    }
    if ((whole = decode_blocks(part, next + room, &decoder))) write_pixels(part, decoder.planes, next, out);
    Py_END_ALLOW_THREADS
    free(memory);
    if (whole) return pixels;
    Py_DECREF(pixels);
    Py_RETURN_NONE;
}

static PyObject *decode_jpeg_part(PyObject *self, PyObject *args) { return with_part(args, decoded); }

PyMethodDef jpeg_pixels_methods[] = {{"decode_jpeg_part", decode_jpeg_part, METH_VARARGS, NULL}, {0}};
