/* Brings many ranges of bytes together in one buffer, with one release of the GIL. */
#include "framing.h"

#include "copying.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

typedef struct {
    int64_t path, size, modified; /* the file: where its path starts, and what it was when listed */
    int64_t offset, length, at;   /* the range, and its place in the buffer */
} Range;

enum { CHANGED = -1, LARGEST_READ = 1 << 30, CACHE_BYTES = 4 << 20 };

static int read_range(int file, const Range *range, char *out) {
    for (int64_t done = 0; done < range->length;) {
        int64_t left = range->length - done;
        ssize_t got = pread(file, out + range->at + done, left < LARGEST_READ ? left : LARGEST_READ,
                            range->offset + done);
        if (got > 0) done += got;
        else if (got == 0) return CHANGED;
        else if (errno != EINTR) return errno;
    }
    return 0;
}

/* Reads `count` ranges of one file. The file is compared afterwards, so that a change during the reads is seen. */
static int read_file(const char *path, const Range *ranges, Py_ssize_t count, char *out) {
    int file, failure = 0;
    struct stat now;
    while ((file = open(path, O_RDONLY | O_CLOEXEC)) < 0)
        if (errno != EINTR) return errno;
    for (Py_ssize_t i = 0; i < count && !failure; i++) failure = read_range(file, ranges + i, out);
    if (!failure && fstat(file, &now) < 0) failure = errno;
    if (!failure && (now.st_size != ranges->size ||
                     (int64_t)now.st_mtim.tv_sec * 1000000000 + now.st_mtim.tv_nsec != ranges->modified))
        failure = CHANGED;
    close(file);
    return failure;
}

/* read_ranges(paths, ranges, out) -> (index, failure): failure is 0, or CHANGED or an errno for the range at index.
 * `paths` holds paths that each end in a zero byte. */
PyObject *read_ranges(PyObject *self, PyObject *args) {
    Py_buffer paths, table, out;
    if (!PyArg_ParseTuple(args, "y*y*w*", &paths, &table, &out)) return NULL;
    const Range *ranges = table.buf;
    const char *text = paths.buf;
    Py_ssize_t count = table.len / (Py_ssize_t)sizeof *ranges, first = 0;
    int valid = paths.len > 0 && text[paths.len - 1] == 0, failure = 0;
    for (const Range *r = ranges; valid && r < ranges + count; r++)
        valid = within(0, r->path, paths.len - 1) && within(0, r->length, out.len) &&
                within(0, r->at, out.len - r->length) && within(0, r->offset, INT64_MAX - r->length);
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t next = 0; valid && !failure && next < count;) {
        for (first = next; next < count && ranges[next].path == ranges[first].path;) next++;
        failure = read_file(text + ranges[first].path, ranges + first, next - first, out.buf);
    }
    Py_END_ALLOW_THREADS
    RELEASE(&paths, &table, &out);
    if (!valid) return PyErr_Format(PyExc_ValueError, "a range lies outside its buffer");
    return Py_BuildValue("ni", first, failure);
}

/* join_ranges(data, starts, stops, out): copies each data[starts[i]:stops[i]] to out, one after another. */
PyObject *join_ranges(PyObject *self, PyObject *args) {
    Py_buffer data, from, to, out;
    if (!PyArg_ParseTuple(args, "y*y*y*w*", &data, &from, &to, &out)) return NULL;
    const int64_t *starts = from.buf, *stops = to.buf;
    int valid = from.len == to.len;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t i = 0, at = 0; valid && i < from.len / 8; i++) {
        int64_t start = starts[i], stop = stops[i];
        valid = within(start, stop, data.len) && stop - start <= out.len - at;
        if (!valid || start == stop) continue;
        const char *from = (const char *)data.buf + start;
        if (out.len > CACHE_BYTES) copy_past_cache((char *)out.buf + at, from, stop - start, from + (stop - start));
        else memcpy((char *)out.buf + at, from, stop - start);
        at += stop - start;
    }
    settle_lines();
    Py_END_ALLOW_THREADS
    RELEASE(&data, &from, &to, &out);
    if (!valid) return PyErr_Format(PyExc_ValueError, "a range lies outside its buffer");
    Py_RETURN_NONE;
}
