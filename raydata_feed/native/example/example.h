/* tf.train.Example and SequenceExample to Arrow buffers.
 *
 * An entry is one key of a record with its value. A cell is one Feature: a row's value, or one element of a feature
 * list. Parsing takes two passes. The scan checks every byte of every record and writes the direct columns, which hold
 * one number a row. For any other column it notes each row's entry and adds up sizes, so that the fill can write into
 * buffers of the exact size. The scan addresses all it writes by row: a repeated key replaces the earlier one, and the
 * next record replaces a bad one.
 */
#ifndef RAYDATA_FEED_EXAMPLE_H
#define RAYDATA_FEED_EXAMPLE_H

#include "example_wire.h"
#include "utf8.h"

/* Kinds are Feature's field numbers. Kinds and problems have the same values in formats/tfrecord/example.py. */
typedef enum { UNSET, BYTES, FLOAT, INT64 } Kind;
enum { NUMBER = INT64 + 1 }; /* in a plan: FLOAT that takes integers */
typedef enum { FINE, MALFORMED, FOREIGN, UNEXPECTED, MISSING, WRONG_KIND, WRONG_SIZE, NOT_UTF8 } Problem;

typedef struct {
    Problem problem;
    int64_t record;
    int64_t found;   /* the kind or the number of values */
    int64_t element; /* its index in the feature list, or -1 */
    bool listed;     /* whether the key is a feature list's */
    Span key;
} Fault;

typedef struct {
    int64_t cells, values, bytes;
} Extent;

/* Where cells go. What lies beyond `room` is counted but not written, so a zeroed sink measures. */
typedef struct {
    Extent at, room;
    uint8_t *validity;      /* a bit a cell, if nullable */
    int64_t *cell_offsets;  /* if the length varies */
    int64_t *value_offsets; /* for bytes */
    uint8_t *data;
} Sink;

typedef struct {
    Span key;
    Kind kind;
    int64_t length; /* values a cell, or -1 for any number */
    Span fallback;  /* the default, as a Feature; empty if there is none */
    bool listed, text, nullable;
    bool takes_integers; /* for FLOAT: whether integers are read too, where a float holds them exactly */
} Feature;

typedef struct {
    Span span;
    bool bare; /* if so, the span is the entry's one bytes value alone */
} Entry;

typedef struct Column {
    /* What the scan needs for most entries comes first. */
    uint64_t head, tail;   /* the key's first and last eight bytes */
    struct Column *next;   /* the column whose key followed this one's last time */
    int64_t seen;          /* the last record that had the key */
    uint8_t *direct;       /* the values of a direct column, else NULL */
    size_t key_size;
    Kind single;           /* the kind if each row has one value, else UNSET */

    Feature feature;
    Fault fault;           /* of the key's latest entry that was not in the usual encoding */
    Extent latest, total;  /* the sizes of this row and of all before it */
    Entry *entries;        /* one a row, unless direct */
    int64_t *row_offsets;  /* for a feature list */
    Sink sink;
} Column;

typedef struct {
    Column *columns, **table; /* the table is open-addressed, with 2 ** table_bits slots */
    size_t column_count;
    int table_bits;
    bool exhaustive, skip;
    Span data;
    int64_t rows;
    Fault *faults; /* from malloc */
    size_t fault_count;
} Parser;

INLINE size_t value_width(Kind kind) { return kind == INT64 ? 8 : kind == FLOAT ? 4 : 1; }

INLINE bool fits(const Sink *sink, int64_t values) { return values && values <= sink->room.values - sink->at.values; }

INLINE void put_bytes(Sink *sink, Span value) {
    int64_t size = (int64_t)span_size(value);
    if (fits(sink, 1) && size <= sink->room.bytes - sink->at.bytes) {
        if (size) memcpy(sink->data + sink->at.bytes, value.at, (size_t)size);
        sink->value_offsets[sink->at.values + 1] = sink->at.bytes + size;
    }
    sink->at.values++;
    sink->at.bytes += size;
}

/* example_cells.c: appends an entry's value to the sink. An entry whose `at` is NULL stands for an absent key.
 * A feature of kind UNSET only has its encoding checked. On a problem, sets the fault's `found` and `element`. */
Problem read_entry(const Feature *feature, Span entry, Sink *sink, Fault *fault);

/* example_scan.c */
void index_columns(Parser *parser);
typedef enum { SCANNED, OUT_OF_RANGE, OUT_OF_MEMORY } Outcome;
Outcome scan_records(Parser *parser, const int64_t *starts, const int64_t *stops, int64_t count);
/* False if the records are no longer what the scan saw. */
bool fill_records(Parser *parser);

#endif
