/* The loop over records: matches keys to columns, and takes a short cut through entries that hold one short value. */
#include "example.h"

#include <stdlib.h>

typedef struct {
    Parser *parser;
    int64_t record;
    size_t matched;   /* columns whose key this record has */
    bool doubtful;    /* whether one of them had a problem, which a later entry may yet replace */
    Column *previous; /* whose `next` predicts the coming key */
    Fault fault;
} Scan;

typedef struct {
    const uint8_t *at;
    size_t size;
    uint64_t head, tail; /* the tail is 0 where the head holds the whole key */
} Key;

/* For a key that is not empty and has at least eight readable bytes. */
INLINE Key load_key(const uint8_t *at, size_t size) {
    if (size <= 8) return (Key){at, size, load64(at) & first_bytes(size), 0};
    return (Key){at, size, load64(at), load64(at + size - 8)};
}

INLINE Key make_key(Span span) {
    Key key = {span.at, span_size(span), 0, 0};
    if (key.size >= 8) return load_key(key.at, key.size);
    for (size_t i = 0; i < key.size; i++) key.head |= (uint64_t)key.at[i] << 8 * i;
    return key;
}

INLINE bool has_key(const Column *column, Key key) {
    if ((column->head ^ key.head) | (column->tail ^ key.tail) | (column->key_size ^ key.size)) return false;
    for (size_t i = 8; i + 8 < key.size; i += 8)
        if (load64(column->feature.key.at + i) != load64(key.at + i)) return false;
    return true;
}

/* The key's slot in the table, or the empty one where it would go. */
INLINE Column **find_slot(const Parser *parser, Key key, bool listed) {
    const uint64_t odd = 0x9e3779b97f4a7c15;
    uint64_t hash = key.head * odd + key.tail;
    for (size_t i = 8; i + 8 < key.size; i += 8) hash = (hash ^ hash >> 32) * odd + load64(key.at + i);
    size_t slot = (hash ^ hash >> 32) * odd >> (64 - parser->table_bits);
    for (Column *column; (column = parser->table[slot]); slot = (slot + 1) & (((size_t)1 << parser->table_bits) - 1))
        if (LIKELY(has_key(column, key) && column->feature.listed == listed)) break;
    return &parser->table[slot];
}

void index_columns(Parser *parser) {
    for (size_t i = 0; i < parser->column_count; i++) {
        Column *column = &parser->columns[i];
        Key key = make_key(column->feature.key);
        column->head = key.head;
        column->tail = key.tail;
        column->key_size = key.size;
        column->next = column;
        column->seen = -1;
        *find_slot(parser, key, column->feature.listed) = column;
    }
}

/* Whether `size` bytes are exactly one varint. Reads at least eight. */
INLINE bool is_one_varint(const uint8_t *at, size_t size) {
    uint64_t ends = ~load64(at) & HIGH_BITS;
    if (LIKELY(size - 1 < 8)) return ends << (64 - 8 * size) == (uint64_t)1 << 63;
    if (size - 1 >= 10) return false;
    return !ends & (at[size - 2] >= 0x80) & (at[size - 1] < 0x80);
}

/* Protobuf libraries write an entry of under 128 bytes that holds one value, of n bytes, as
 *
 *     0a size 0a key_size key 12 n+4 kind n+2 0a n value
 *
 * Whether the six bytes after the key are those. Reads eight. */
INLINE bool is_framed(const uint8_t *at, Kind kind, size_t n) {
    return (load64(at) & 0xffffffffffff) - n * 0x010001000100 == (0x0a02000412 | TAG(kind, DELIMITED) << 16);
}

/* Takes such entries for as long as they come, and returns where it stopped. What it leaves, wrong or only unusual,
 * is for take_entry to judge. */
static const uint8_t *take_singles(Scan *scan, Span entries) {
    const Parser *parser = scan->parser;
    const int64_t record = scan->record, row = parser->rows;
    const uint8_t *at = entries.at;
    /* Loads are a word wide and may pass the entry's end, though never the buffer's. */
    if (span_size(parser->data) < 8) return at;
    const uint8_t *end = entries.end < parser->data.end - 8 ? entries.end : parser->data.end - 8;
    Column *previous = scan->previous;
    size_t matched = 0;
    while (end - at > 4) {
        uint64_t header = load64(at);
        size_t size = at[1], key_size = at[3], n = size - key_size - 8;
        if ((header & 0x80ff80ff) != 0x000a000a || size < key_size + 8 || !key_size || (ptrdiff_t)size + 2 > end - at)
            break;
        const uint8_t *frame = at + 4 + key_size, *value = frame + 6;
        Key key = load_key(at + 4, key_size);

        Column *column = previous->next;
        if (!LIKELY(has_key(column, key))) {
            column = *find_slot(parser, key, false);
            if (column) previous->next = column;
        }
        if (LIKELY(column)) {
            if (column->seen == record) break;
            if (column->single == INT64) {
                if (!is_framed(frame, INT64, n) || !is_one_varint(value, n)) break;
                ((uint64_t *)column->direct)[row] = varint_of_size(value, n);
            } else if (column->single == FLOAT) {
                if (!is_framed(frame, FLOAT, 4) || n != 4) break;
                memcpy(column->direct + 4 * row, value, 4);
            } else {
                if (column->single != BYTES || !is_framed(frame, BYTES, n)) break;
                if (column->feature.text && !is_utf8(value, value + n)) break;
                column->entries[row] = (Entry){{value, value + n}, .bare = true};
                column->latest = (Extent){1, 1, (int64_t)n};
            }
            column->seen = record;
            previous = column;
            matched++;
        } else {
            bool is_text = (key_size <= 16 && !((key.head | key.tail) & HIGH_BITS)) || is_utf8(key.at, frame);
            bool is_single = is_framed(frame, INT64, n)   ? is_one_varint(value, n)
                             : is_framed(frame, FLOAT, n) ? n == 4
                                                          : is_framed(frame, BYTES, n);
            if (parser->exhaustive || !is_text || !is_single) break;
        }
        at += size + 2;
    }
    scan->previous = previous;
    scan->matched += matched;
    return at;
}

static void read_column(Scan *scan, Column *column, Span entry) {
    int64_t row = scan->parser->rows;
    Sink sink = {0};
    if (column->direct) {
        sink.at = (Extent){row, row, 0};
        sink.room = (Extent){row + 1, row + 1, 0};
        sink.validity = column->sink.validity;
        sink.data = column->direct;
    } else {
        column->entries[row] = (Entry){entry, .bare = false};
    }
    column->fault.problem = read_entry(&column->feature, entry, &sink, &column->fault);
    column->fault.record = scan->record;
    column->latest = sink.at;
}

static Problem take_entry(Scan *scan, Span entry, bool listed) {
    Span key = {entry.at, entry.at}, body;
    bool has_value = false;
    for (Span rest = entry; rest.at < rest.end;) {
        uint32_t tag = take_field(&rest, &body);
        if (!tag) return MALFORMED;
        has_value |= tag == TAG(2, DELIMITED);
        if (tag != TAG(1, DELIMITED)) continue;
        if (!is_utf8(key.at, key.end)) return MALFORMED;
        key = body;
    }
    Column *column = *find_slot(scan->parser, make_key(key), listed);
    if (column) {
        scan->matched += column->seen != scan->record;
        column->seen = scan->record;
        if (!listed) scan->previous = scan->previous->next = column;
        read_column(scan, column, entry);
        scan->doubtful |= column->fault.problem != FINE;
        return column->fault.problem == MALFORMED ? MALFORMED : FINE;
    }
    Sink nowhere = {0};
    if (!is_utf8(key.at, key.end) || read_entry(&(Feature){.listed = listed}, entry, &nowhere, &scan->fault))
        return MALFORMED;
    /* A message that holds Examples parses as one, with keys that are messages themselves and have no value. */
    if (!has_value && span_size(key) && *key.at == TAG(1, DELIMITED)) return FOREIGN;
    if (!scan->parser->exhaustive) return FINE;
    scan->fault.key = key;
    scan->fault.listed = listed;
    return UNEXPECTED;
}

static Problem settle_columns(Scan *scan) {
    for (size_t i = 0; i < scan->parser->column_count; i++) {
        Column *column = &scan->parser->columns[i];
        if (column->seen != scan->record) read_column(scan, column, (Span){0});
        if (column->fault.record == scan->record && column->fault.problem) {
            scan->fault = column->fault;
            scan->fault.key = column->feature.key;
            scan->fault.listed = column->feature.listed;
            return scan->fault.problem;
        }
    }
    return FINE;
}

static Problem scan_record(Scan *scan, Span record, bool reads_lists) {
    bool recognised = record.at == record.end;
    for (Span entries, entry; record.at < record.end;) {
        uint32_t tag = take_field(&record, &entries);
        if (!tag) return MALFORMED;
        bool listed = tag == TAG(2, DELIMITED);
        if (!listed && tag != TAG(1, DELIMITED)) continue;
        recognised = true;
        if (listed && !reads_lists) continue;
        while ((entries.at = listed ? entries.at : take_singles(scan, entries)) < entries.end) {
            if (!(tag = take_field(&entries, &entry))) return MALFORMED;
            Problem problem = tag == TAG(1, DELIMITED) ? take_entry(scan, entry, listed) : FINE;
            if (problem) return problem;
        }
    }
    if (!recognised) return FOREIGN;
    return scan->doubtful || scan->matched < scan->parser->column_count ? settle_columns(scan) : FINE;
}

static void keep_row(Parser *parser) {
    for (size_t i = 0; i < parser->column_count; i++) {
        Column *column = &parser->columns[i];
        if (column->direct) continue;
        column->total.cells += column->latest.cells;
        column->total.values += column->latest.values;
        column->total.bytes += column->latest.bytes;
    }
}

static bool drop_row(Parser *parser, Fault fault) {
    /* take_singles relies on a row's validity bits being set. */
    for (size_t i = 0; i < parser->column_count; i++) {
        uint8_t *validity = parser->columns[i].sink.validity;
        if (validity) validity[parser->rows / 8] |= 1 << parser->rows % 8;
    }
    size_t count = parser->fault_count;
    if (!(count & (count - 1))) {
        Fault *faults = realloc(parser->faults, (count ? 2 * count : 1) * sizeof *faults);
        if (!faults) return false;
        parser->faults = faults;
    }
    parser->faults[parser->fault_count++] = fault;
    return true;
}

Outcome scan_records(Parser *parser, const int64_t *starts, const int64_t *stops, int64_t count) {
    bool reads_lists = parser->exhaustive, all_direct = true;
    for (size_t i = 0; i < parser->column_count; i++) {
        reads_lists |= parser->columns[i].feature.listed;
        all_direct &= parser->columns[i].direct != NULL;
    }
    Column first = {.next = &first}; /* stands before each record's first key, and matches none */
    for (int64_t i = 0; i < count; i++) {
        int64_t start = starts[i], stop = stops[i];
        if (start < 0 || start > stop || (uint64_t)stop > span_size(parser->data)) return OUT_OF_RANGE;
        Scan scan = {.parser = parser, .record = i, .previous = &first};
        Problem problem = scan_record(&scan, (Span){parser->data.at + start, parser->data.at + stop}, reads_lists);
        if (LIKELY(!problem)) {
            if (!all_direct) keep_row(parser);
            parser->rows++;
            continue;
        }
        scan.fault.problem = problem;
        scan.fault.record = i;
        if (!drop_row(parser, scan.fault)) return OUT_OF_MEMORY;
        if (!parser->skip) break;
    }
    return SCANNED;
}

static bool fill_rows(Column *column, int64_t start, int64_t stop) {
    Sink *sink = &column->sink;
    Feature feature = column->feature;
    feature.text = false; /* the scan has checked it */
    Fault unused;
    for (int64_t row = start; row < stop; row++) {
        Entry entry = column->entries[row];
        if (entry.bare) {
            put_bytes(sink, entry.span);
            sink->at.cells++;
        } else if (read_entry(&feature, entry.span, sink, &unused)) {
            return false;
        }
        if (column->row_offsets) column->row_offsets[row + 1] = sink->at.cells;
    }
    return true;
}

bool fill_records(Parser *parser) {
    enum { ROWS_IN_CACHE = 64 }; /* all columns take their turn at a few records, so that each is fetched once */
    Column *end = parser->columns + parser->column_count;
    for (int64_t start = 0; start < parser->rows; start += ROWS_IN_CACHE) {
        int64_t stop = parser->rows - start > ROWS_IN_CACHE ? start + ROWS_IN_CACHE : parser->rows;
        for (Column *column = parser->columns; column < end; column++)
            if (!column->direct && !fill_rows(column, start, stop)) return false;
    }
    for (Column *column = parser->columns; column < end; column++)
        if (memcmp(&column->sink.at, &column->sink.room, sizeof(Extent))) return false;
    return true;
}
