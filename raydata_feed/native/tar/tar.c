/* Tar entries, and the samples that they form: runs of members whose paths agree up to the base name's first dot.
 *
 * A record is one sample, with whatever lies between it and the next: directories, end markers and damage.
 * A run of zeros where a header should be is a gap. formats/webdataset/tar_gaps.py tells an end marker from lost members.
 */
#include "framing.h"

#include <stdbool.h>
#include <string.h>

#define BLOCK 512
#define LIMIT ((int64_t)1 << 30) /* SAMPLE_LIMIT in formats/webdataset/tar.py */
#define NAME_LIMIT 4096
#define EXTENDED_LIMIT (1 << 20) /* all of one entry's pax and long-name headers */
#define ZEROS_LIMIT (1 << 20)    /* in one record; longer padding goes on in records that have no members */
#define USUAL_PADDING (20 * BLOCK) /* most writers pad an archive to a multiple of this */

/* These have the same values in formats/webdataset/tar.py. */
enum { SEARCHING, IN_STEP, KEYED, FOUND };
enum { FINE, BAD_HEADER, TOO_LARGE };
enum { FILE_DATA, HOLDS_TAR, NO_DATA, GAP };

typedef enum { ENTRY, ZEROS, BAD, CUT } Found;

typedef struct {
    int64_t header, data, size, next;
    int64_t name_size, key_size; /* key_size is 0 for an entry that is no member of a sample */
    bool stored;                 /* false for a link or a sparse file */
    uint8_t name[NAME_LIMIT];
} Entry;

typedef struct {
    const uint8_t *data;
    int64_t end, file_end;
} View;

static bool is_zero(const uint8_t *at, int64_t size) { return !at[0] && !memcmp(at, at + 1, (size_t)size - 1); }

/* An octal or base-256 field; -1 if it is neither. */
static int64_t number(const uint8_t *at, int size) {
    int64_t value = 0;
    int i = 0;
    if (at[0] == 0x80) {
        for (i = 1; i < size; i++) {
            if (value >> 52) return -1;
            value = value << 8 | at[i];
        }
        return value;
    }
    while (i < size && at[i] == ' ') i++;
    for (; i < size && at[i] >= '0' && at[i] <= '7'; i++) value = value * 8 + at[i] - '0';
    return i == size || !at[i] || at[i] == ' ' ? value : -1;
}

static bool is_header(const uint8_t *at) {
    int64_t claimed = number(at + 148, 8);
    if (claimed <= 0) return false;
    int32_t sum = 8 * ' ', high = 0;
    for (int i = 0; i < BLOCK; i++) sum += at[i], high += at[i] >> 7;
    for (int i = 148; i < 156; i++) sum -= at[i], high -= at[i] >> 7;
    return (claimed == sum || claimed == sum - 256 * high) && number(at + 124, 12) >= 0; /* old writers sum signed */
}

static int64_t padded(int64_t size) { return (size + BLOCK - 1) / BLOCK * BLOCK; }

static bool add_name(Entry *entry, const uint8_t *at, int64_t room) {
    const uint8_t *zero = memchr(at, 0, (size_t)room);
    int64_t size = zero ? zero - at : room;
    if (size > NAME_LIMIT - entry->name_size) return false;
    memcpy(entry->name + entry->name_size, at, (size_t)size);
    entry->name_size += size;
    return true;
}

static int64_t decimal(const uint8_t **at, const uint8_t *end) {
    int64_t value = 0;
    for (; *at < end && **at >= '0' && **at <= '9' && value < (int64_t)1 << 56; ++*at) value = value * 10 + **at - '0';
    return value;
}

static bool take_prefix(const uint8_t **at, const uint8_t *end, const char *text) {
    size_t size = strlen(text);
    if ((size_t)(end - *at) < size || memcmp(*at, text, size)) return false;
    *at += size;
    return true;
}

/* Whether a long name is wiped or has a hole, which would leave its member with part of a name. Zeros may follow it. */
static bool has_hole(const uint8_t *at, int64_t size) {
    const uint8_t *zero = memchr(at, 0, (size_t)size);
    return zero && (zero == at || !is_zero(zero, at + size - zero));
}

/* Lines of the form "length key=value\n". */
static bool read_pax(const uint8_t *line, const uint8_t *end, Entry *entry) {
    if (line < end && !*line) return false;
    while (line < end && *line) {
        const uint8_t *at = line;
        int64_t length = decimal(&at, end);
        if (length > end - line || length < at - line + 2 || *at++ != ' ' || line[length - 1] != '\n') return false;
        const uint8_t *last = line + length - 1;
        if (take_prefix(&at, last, "path=") || take_prefix(&at, last, "GNU.sparse.name=")) {
            entry->name_size = 0;
            if (memchr(at, 0, (size_t)(last - at)) || !add_name(entry, at, last - at)) return false;
        } else if (take_prefix(&at, last, "size=")) {
            entry->size = decimal(&at, last);
            if (at != last) return false;
        } else if (take_prefix(&at, last, "GNU.sparse.")) {
            entry->stored = false;
        }
        line += length;
    }
    return line == end || is_zero(line, end - line);
}

/* Whether a path starts with a name such as __meta__, which WebDataset keeps for what is no sample. */
static bool is_metadata(const uint8_t *name, int64_t size) {
    if (size > 2 && !memcmp(name, "./", 2)) name += 2, size -= 2;
    if (size < 4 || memcmp(name, "__", 2)) return false;
    const uint8_t *slash = memchr(name, '/', (size_t)size);
    if (slash) size = slash - name;
    return size >= 4 && !memcmp(name + size - 2, "__", 2);
}

/* Fills in what extended headers have left open. It is also run on a damaged header, for a hint. */
static void read_header(const uint8_t *at, Entry *entry) {
    uint8_t type = at[156];
    if (!entry->name_size) {
        if (!memcmp(at + 257, "ustar", 6) && at[345]) {
            add_name(entry, at + 345, 155);
            add_name(entry, (const uint8_t *)"/", 1);
        }
        add_name(entry, at, 100);
    }
    if (entry->size < 0) entry->size = number(at + 124, 12);
    if (entry->size < 0 || (type >= '1' && type <= '6')) entry->size = 0;
    entry->data = entry->header + BLOCK;
    entry->next = entry->data + padded(entry->size);
    if (type == '1' || type == '2' || type == 'S') entry->stored = false;
    else if (type && type != '0' && type != '7') return;
    if (is_metadata(entry->name, entry->name_size)) return;
    int64_t base = entry->name_size;
    while (base && entry->name[base - 1] != '/') base--;
    const uint8_t *dot = memchr(entry->name + base, '.', (size_t)(entry->name_size - base));
    if (dot && dot > entry->name + base && dot + 1 < entry->name + entry->name_size)
        entry->key_size = dot - entry->name;
}

/* The entry at `start`. Its headers lie within the view, but its data may not. CUT if more bytes are needed. */
static Found read_entry(View view, int64_t start, bool after_zeros, Entry *entry) {
    entry->name_size = entry->key_size = 0;
    entry->size = entry->next = -1;
    entry->stored = true;
    for (int64_t at = start;;) {
        entry->header = at;
        int64_t left = view.end - at;
        bool whole = view.end == view.file_end;
        if (at == start && left > 0 && is_zero(view.data + at, left < BLOCK ? left : BLOCK)) {
            if (!after_zeros) { /* an end marker is two blocks, so one alone is a header that was wiped */
                if (left < BLOCK || (left < 2 * BLOCK && !whole)) return CUT;
                if (left >= 2 * BLOCK && !is_zero(view.data + at + BLOCK, BLOCK)) return BAD;
            } else if (left < BLOCK && !whole) {
                return CUT;
            }
            entry->next = left < BLOCK ? view.end : at + BLOCK;
            return ZEROS;
        }
        if (left < BLOCK) return CUT;
        const uint8_t *header = view.data + at;
        bool sound = is_header(header);
        uint8_t type = header[156];
        if (!sound || (type != 'x' && type != 'X' && type != 'L' && type != 'K')) {
            read_header(header, entry);
            return sound ? ENTRY : BAD;
        }
        int64_t size = number(header + 124, 12);
        if (at - start + size > EXTENDED_LIMIT) return BAD;
        if (size > left - BLOCK) return CUT;
        if (type == 'L') {
            entry->name_size = 0;
            if (has_hole(header + BLOCK, size) || !add_name(entry, header + BLOCK, size)) return BAD;
        } else if (type != 'K' && !read_pax(header + BLOCK, header + BLOCK + size, entry)) {
            return BAD;
        }
        at += BLOCK + padded(size);
    }
}

/* The first header at or past `at`, or else the first place with no whole block in view. */
static int64_t search(View view, int64_t at) {
    while (at + BLOCK <= view.end && !is_header(view.data + at)) at += BLOCK;
    return at;
}

static bool has_key(const Entry *entry, const uint8_t *key, int64_t size) {
    return size && entry->key_size == size && !memcmp(entry->name, key, (size_t)size);
}

typedef struct {
    int state; /* DONE if there is a record; BROKEN if there is one before an entry that is too large */
    int64_t stop, next, need;
    bool truncated, odd; /* odd: it holds what a wrong guess would run into, damage or the end of an inner tar */
} Record;

/* Whether `zeros` bytes that stop at `offset` of a file are an end marker alone, or one with the usual padding. */
static bool is_usual_end(int64_t zeros, int64_t offset) {
    return zeros == 2 * BLOCK || (zeros < 2 * BLOCK + USUAL_PADDING && offset % USUAL_PADDING == 0);
}

/* `offset` is that of `start` in the file. */
static Record read_record(View view, int64_t start, int64_t offset) {
    Entry entry, following;
    uint8_t key[NAME_LIMIT];
    int64_t key_size = 0, at = start, entries = 0, zeros = 0;
    bool ended = false, odd = false;
    for (;; entries++) {
        if (ended && at == view.file_end) return (Record){DONE, at, at, 0, false, odd};
        if (zeros >= ZEROS_LIMIT) {
            Found afresh = read_entry(view, at, false, &entry);
            if (afresh == ZEROS) return (Record){DONE, at, at, 0, false, true};
            if (afresh == CUT && view.end < view.file_end) break;
        }
        Found found = read_entry(view, at, ended, &entry);
        if (found == CUT) break;
        odd |= found == BAD || (ended && found == ENTRY);
        if (found == BAD) {
            /* If just this header is lost and its name fits a neighbour's, only that sample goes. Else both do. */
            int64_t next = search(view, entry.header + BLOCK);
            Found after = read_entry(view, next, false, &following);
            if (after == CUT) {
                if (view.end < view.file_end) return (Record){.state = SHORT, .odd = true};
                return (Record){DONE, view.end, view.end, 0, false, true};
            }
            bool alone = next == entry.next && after == ENTRY;
            if (!alone || !has_key(&entry, key, key_size)) {
                if (alone && key_size && has_key(&entry, following.name, following.key_size))
                    return (Record){DONE, at, at, 0, false, true};
                key_size = 0;
            }
            /* The damage may have taken the next entry's long name, and left a stand-in, cut or with '?' in it. */
            const uint8_t *name = view.data + next;
            bool stand_in = after == ENTRY && following.header == next && (name[99] || memchr(name, '?', 100));
            if (stand_in && following.next - start <= LIMIT) next = following.next, key_size = 0;
            entry.next = next;
        } else if (found == ENTRY) {
            if (entry.key_size && key_size && !has_key(&entry, key, key_size)) {
                /* Both neighbours of an unusual gap may have lost members, so each record gets a part of it to show. */
                if (ended && !is_usual_end(zeros, offset + (at - start))) at -= zeros - BLOCK;
                return (Record){DONE, at, at, 0, false, odd};
            }
            if (entry.next - start > LIMIT) return (Record){BROKEN, entry.data, at, 0, false, odd};
            if (entry.key_size && !key_size) memcpy(key, entry.name, (size_t)(key_size = entry.key_size));
        }
        ended = found == ZEROS;
        zeros = ended ? zeros + BLOCK : 0;
        at = entry.next;
    }
    if (view.end == view.file_end) return (Record){DONE, view.end, view.end, 0, true, odd};
    /* Asking for one more header at a time would go over a sample of very many members again and again. */
    int64_t need = at + BLOCK > view.end && (entries < 64 || at > 2 * view.end - start) ? at + BLOCK : 0;
    return (Record){.state = SHORT, .need = need < view.file_end ? need : view.file_end, .odd = odd};
}

static bool view_of(const Py_buffer *data, int64_t begin, int64_t end, int64_t file_end, View *view) {
    *view = (View){data->buf, end < file_end ? end : file_end, file_end};
    return 0 <= begin && begin <= view->end && end <= data->len;
}

static PyObject *finish(bool valid, int64_t result) {
    return valid ? PyLong_FromLongLong(result) : PyErr_Format(PyExc_ValueError, "a range lies outside its buffer");
}

/* A record is (start, stop, truncated). The only guess made is that a sample starts at `begin`. */
static PyObject *frame_tar(PyObject *self, PyObject *args) {
    Py_buffer data, table, outcomes, records;
    if (!PyArg_ParseTuple(args, "y*y*w*w*", &data, &table, &outcomes, &records)) return NULL;
    int64_t spans = table.len / (int64_t)sizeof(Span), room = records.len / 24, count = 0;
    bool valid = outcomes.len / (int64_t)sizeof(Outcome) >= spans;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t i = 0; valid && i < spans; i++) {
        Span span = ((const Span *)table.buf)[i];
        int64_t at = span.begin, before = count, need = 0, state = DONE, first = at;
        View view;
        Entry entry;
        if (!(valid = view_of(&data, at, span.end, span.file_end, &view))) break;
        while (at < view.file_end) {
            Found found = read_entry(view, at, false, &entry);
            bool opening = at == span.begin, cut = found == CUT && view.end < view.file_end;
            if (opening && span.guess && (found != ENTRY || span.offset % BLOCK)) {
                state = BROKEN, first = -1;
                break;
            }
            bool foreign = opening && !span.offset && !cut && found != ENTRY && found != ZEROS &&
                           (view.end - at < BLOCK || memcmp(view.data + at + 257, "ustar", 5));
            if (foreign || (found == ENTRY && entry.next - at > LIMIT)) state = BROKEN;
            if (state == BROKEN || (at >= span.stop && !cut)) break;
            Record record = read_record(view, at, span.offset + (at - span.begin));
            state = span.guess && record.odd ? BROKEN : record.state, need = record.need;
            if (record.state == SHORT || !(valid = count < room)) break;
            int64_t row[] = {at, record.stop, record.truncated};
            memcpy((int64_t *)records.buf + 3 * count++, row, sizeof row);
            at = record.next;
            if (state != DONE) break;
        }
        ((Outcome *)outcomes.buf)[i] = (Outcome){count - before, first, at, need, state};
    }
    Py_END_ALLOW_THREADS
    RELEASE(&data, &table, &outcomes, &records);
    return finish(valid, count);
}

/* Moves each walk, a (position, end, phase, hash of the key), towards a place where the key changes. */
static PyObject *seek_tar_samples(PyObject *self, PyObject *args) {
    Py_buffer data, walks;
    if (!PyArg_ParseTuple(args, "y*w*", &data, &walks)) return NULL;
    bool valid = true;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t i = 0; valid && i < walks.len / 32; i++) {
        int64_t *walk = (int64_t *)walks.buf + 4 * i, at = walk[0], phase = walk[2];
        View view;
        Entry entry;
        if (!(valid = view_of(&data, at, walk[1], INT64_MAX, &view))) break;
        while (phase != FOUND) {
            if (phase == SEARCHING) at = search(view, at);
            Found found = read_entry(view, at, true, &entry);
            if (found == CUT) break;
            if (found != ENTRY) {
                at += BLOCK, phase = SEARCHING;
                continue;
            }
            if (phase == SEARCHING) { /* its true name may be in an extended header before the cut */
                phase = IN_STEP;
            } else if (entry.key_size) {
                uint64_t hash = 0xCBF29CE484222325u;
                for (int64_t k = 0; k < entry.key_size; k++) hash = (hash ^ entry.name[k]) * 0x100000001B3u;
                phase = phase == KEYED && (int64_t)hash != walk[3] ? FOUND : KEYED;
                walk[3] = (int64_t)hash;
            }
            if (phase != FOUND) at = entry.next;
        }
        walk[0] = at, walk[2] = phase;
    }
    Py_END_ALLOW_THREADS
    RELEASE(&data, &walks);
    return finish(valid, 0);
}

/* A member is (record, data start, data stop, name start, key stop, name stop, kind), with its name in `names`.
 * A gap is listed like a member with no name. */
static PyObject *list_tar_members(PyObject *self, PyObject *args) {
    Py_buffer data, from, to, members, text, results;
    if (!PyArg_ParseTuple(args, "y*y*y*w*w*w*", &data, &from, &to, &members, &text, &results)) return NULL;
    const int64_t *starts = from.buf, *stops = to.buf;
    uint8_t *names = text.buf, *problems = results.buf;
    int64_t records = from.len / 8, room = members.len / 56, count = 0, used = 0;
    bool valid = to.len == from.len && results.len >= records;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t i = 0; valid && i < records; i++) {
        View view;
        Entry entry;
        bool ended = false;
        valid = view_of(&data, starts[i], stops[i], stops[i], &view);
        problems[i] = FINE;
        for (int64_t at = starts[i]; valid && at < view.end; at = entry.next) {
            Found found = read_entry(view, at, ended, &entry);
            if (found == BAD || found == CUT || entry.next > view.end) {
                problems[i] = found == ENTRY ? TOO_LARGE : BAD_HEADER;
                break;
            }
            if (found == ZEROS && ended) {
                ((int64_t *)members.buf)[7 * (count - 1) + 2] = entry.next;
            } else if (found == ZEROS && (valid = count < room)) {
                int64_t row[] = {i, at, entry.next, used, used, used, GAP};
                memcpy((int64_t *)members.buf + 7 * count++, row, sizeof row);
            }
            ended = found == ZEROS;
            if (!entry.key_size || !(valid = count < room && entry.name_size <= text.len - used)) continue;
            int64_t kind = !entry.stored ? NO_DATA : entry.size >= BLOCK && is_header(view.data + entry.data);
            int64_t row[] = {i, entry.data, entry.data + entry.size,
                             used, used + entry.key_size, used + entry.name_size, kind};
            memcpy((int64_t *)members.buf + 7 * count++, row, sizeof row);
            memcpy(names + used, entry.name, (size_t)entry.name_size);
            used += entry.name_size;
        }
    }
    Py_END_ALLOW_THREADS
    RELEASE(&data, &from, &to, &members, &text, &results);
    return finish(valid, count);
}

PyMethodDef tar_methods[] = {
    {"frame_tar", frame_tar, METH_VARARGS, "Finds the samples of tar spans, and returns their number."},
    {"seek_tar_samples", seek_tar_samples, METH_VARARGS, "Moves walks towards the start of a sample."},
    {"list_tar_members", list_tar_members, METH_VARARGS, "Lists the members of samples, and returns their number."},
    {NULL, NULL, 0, NULL},
};
