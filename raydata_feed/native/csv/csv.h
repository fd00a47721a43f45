/* CSV: where records and fields lie, and what a field's text is worth. Only csv.c touches Python.
 *
 * A quote opens a value only at the start of a field, blanks aside; elsewhere it is text. Inside, two quotes stand for
 * one. A record ends at LF, CRLF or CR outside quotes. No function reads at or past the `end` that it is given,
 * except within a table's data. */
#ifndef RAYDATA_FEED_CSV_H
#define RAYDATA_FEED_CSV_H

#include <stdint.h>
#include <string.h>

#include "spans.h"

typedef const uint8_t *Place;

typedef struct {
    int delimiter, quote; /* a quote of -1 means that there is none */
} Dialect;

typedef struct {
    Place at;
    int64_t size;
} Text;

static inline int is_blank(Dialect dialect, int c) { return (c == ' ' || c == '\t') && c != dialect.delimiter; }
static inline int is_newline(int c) { return c == '\n' || c == '\r'; }
static inline Place past_mark(Place p, Place end) { return end - p >= 3 && !memcmp(p, "\xef\xbb\xbf", 3) ? p + 3 : p; }

/* The quote that closes a value whose text starts at `p`, or NULL. */
static inline Place closing_quote(Place p, Place end, int quote) {
    while ((p = memchr(p, quote, end - p)) && p + 1 < end && p[1] == quote) p += 2;
    return p;
}

/* csv_framing.c */

typedef struct {
    Dialect dialect;
    int multiline; /* whether the file is known to quote its line ends */
    int64_t limit;
    int64_t *starts, *stops, room, count;
} CsvFramer;

/* Returns 0 if the records outnumber the room. */
int csv_frame(CsvFramer *framer, Place data, const Span *span, Outcome *outcome);

/* csv_values.c */

enum { CSV_INT, CSV_UINT, CSV_FLOAT, CSV_BOOL, CSV_DATE, CSV_TIME, CSV_UTF8, CSV_BYTES };

typedef struct {
    int kind, size; /* `size` bytes a value; text is a pair of positions */
    int inferred;   /* if so, text that a number would not give back, such as 007, is no number */
    int decimal;
    Text thousands;
    Text format;  /* of a date or time; for CSV_BYTES, the bytes that are refused */
    Text markers; /* of a missing value, each ended by a zero byte */
    uint8_t *values;
} CsvColumn;

int csv_is_missing(const CsvColumn *column, Place p, Place end);
/* Whether all of the text is a value of the column. Any but text is then stored at `out`. */
int csv_convert(const CsvColumn *column, Place p, Place end, void *out);

/* csv_rows.c */

enum { CSV_ROW, CSV_NO_ROW, CSV_UNCLOSED, CSV_AFTER_QUOTE, CSV_FIELD_COUNT, CSV_MISFIT, CSV_HOLDS_ROWS };

typedef struct {
    Place start, stop;
    int quoted;
} CsvField;

typedef struct {
    const int32_t *targets; /* each field's column, or -1; past `width`, the columns that the file lacks */
    int64_t count, width;
    int64_t most; /* fields in a record; those past `width` must be empty */
    int64_t body; /* the offset of the first record that can be a row */
    int trim;
    Text header;       /* which is no row where it comes again */
    int doubts_quotes; /* whether a record is a fault if its lines would be rows with quotes as plain text */
} CsvLayout;

typedef struct {
    Dialect dialect;
    Place data, data_end;
    const CsvColumn *columns;
    int64_t column_count, room, rows;
    uint8_t *missing; /* `room` flags a column, all zero at first */
} CsvTable;

/* A record's end, less its line end. */
Place csv_content_end(Place p, Place end);
/* Reads one field and moves `*at` to the delimiter or `end` after it. Returns CSV_ROW or a fault. */
int csv_field(Dialect dialect, Place *at, Place end, CsvField *field);
/* Copies text, making one quote of two if `quote` is not -1, and returns its size. */
int64_t csv_unquote(Place p, Place end, int quote, uint8_t *out);
/* Adds a record to a table that has room for it. Returns what it was; for a fault, `*index` is the field's. */
int csv_row(CsvTable *table, const CsvLayout *layout, Place p, Place end, int64_t offset, int32_t *index);

#endif
