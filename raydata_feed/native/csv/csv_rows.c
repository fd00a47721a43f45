/* Cuts a CSV record into fields and stores them in columns. */
#include "csv_plain.h"

Place csv_content_end(Place p, Place end) {
    if (end > p && end[-1] == '\n') end--;
    return end > p && end[-1] == '\r' ? end - 1 : end;
}

int csv_field(Dialect dialect, Place *at, Place end, CsvField *field) {
    Place p = *at;
    while (p < end && (is_blank(dialect, *p) || *p == ' ')) p++; /* where a space is the delimiter, a run is one */
    if (p == end || *p != dialect.quote) {
        Place start = dialect.delimiter == ' ' ? p : *at, stop = memchr(p, dialect.delimiter, end - p);
        *field = (CsvField){start, *at = stop ? stop : end, 0};
        return CSV_ROW;
    }
    Place close = closing_quote(p + 1, end, dialect.quote);
    if (!close) return CSV_UNCLOSED;
    *field = (CsvField){p + 1, close, 1};
    for (p = close + 1; p < end && is_blank(dialect, *p);) p++;
    *at = p;
    return p == end || *p == dialect.delimiter ? CSV_ROW : CSV_AFTER_QUOTE;
}

int64_t csv_unquote(Place p, Place end, int quote, uint8_t *out) {
    int64_t size = 0;
    while (p < end) {
        Place found = quote < 0 ? NULL : memchr(p, quote, end - p), stop = found ? found + 1 : end;
        memcpy(out + size, p, stop - p);
        size += stop - p;
        p = stop + (stop < end);
    }
    return size;
}

static void trim(Dialect dialect, CsvField *field) {
    while (field->start < field->stop && is_blank(dialect, *field->start)) field->start++;
    while (field->start < field->stop && is_blank(dialect, field->stop[-1])) field->stop--;
}

static void leave_missing(CsvTable *table, int32_t target) {
    const CsvColumn *column = table->columns + target;
    table->missing[target * table->room + table->rows] = 1;
    memset(column->values + table->rows * column->size, 0, column->size);
}

/* Stores 17.0 or 17.00 in a column that was inferred as integers. Three zeros may be a thousand. */
static int store_whole(const CsvColumn *column, Place p, Place end, void *out) {
    Place point = column->inferred && column->kind == CSV_INT ? memchr(p, column->decimal, end - p) : NULL;
    return point && end - point <= 3 && point[end - point > 1] == '0' && end[-1] == '0' &&
           csv_convert(column, p, point, out);
}

static int store(CsvTable *table, const CsvLayout *layout, int32_t target, CsvField field) {
    const CsvColumn *column = table->columns + target;
    void *out = column->values + table->rows * column->size;
    if (column->kind < CSV_UTF8 || (layout->trim && !field.quoted)) trim(table->dialect, &field);
    if (csv_is_missing(column, field.start, field.stop)) return leave_missing(table, target), 1;
    if (column->kind >= CSV_UTF8) { /* a start below zero marks quoted text */
        int64_t start = field.start - table->data, place[] = {field.quoted ? ~start : start, field.stop - field.start};
        memcpy(out, place, sizeof place);
    }
    return csv_convert(column, field.start, field.stop, out) || store_whole(column, field.start, field.stop, out);
}

/* Whether a line would be a row if quotes were plain text: it has a row's fields, and no word where a number goes. */
static int passes_for_row(const CsvTable *table, const CsvLayout *layout, Place p, Place end) {
    const int delimiter = table->dialect.delimiter;
    for (int64_t i = 0; i < layout->most; i++) {
        Place stop = memchr(p, delimiter, end - p);
        CsvField field = {p, stop ? stop : end, 0};
        if (i && delimiter == ',' && !layout->trim && p < end && *p == ' ') return 0; /* a comma in prose */
        trim(table->dialect, &field);
        if (!i && delimiter == ',' && field.start == field.stop) return 0; /* text that goes on after a line end */
        int32_t target = i < layout->width ? layout->targets[i] : -1;
        const CsvColumn *column = target < 0 ? NULL : table->columns + target;
        if (column && column->kind <= CSV_FLOAT && !csv_is_missing(column, field.start, field.stop) &&
            (field.start == field.stop || (unsigned)(field.stop[-1] - '0') > 9))
            return 0;
        if (!stop) return i + 1 >= layout->width;
        p = stop + 1;
    }
    return 0;
}

/* Whether a record with this quoted field may as well be several rows, two of which have a stray quote. */
static int holds_rows(const CsvTable *table, const CsvLayout *layout, CsvField field, Place p, Place end) {
    int64_t size = field.stop - field.start;
    if (!memchr(field.start, table->dialect.delimiter, size)) return 0;
    if (!memchr(field.start, '\n', size) && !memchr(field.start, '\r', size)) return 0;
    /* A quote within the value was doubled, as by a writer that quotes. Only TSV is likelier to have "" as text. */
    if (table->dialect.delimiter != '\t' && memchr(field.start, table->dialect.quote, size)) return 0;
    for (Place stop; p < end; p = stop + 1) {
        for (stop = p; stop < end && !is_newline(*stop);) stop++;
        if (stop > p && !passes_for_row(table, layout, p, stop)) return 0;
    }
    return 1;
}

/* Stores plain numbers from field `*index` on, and returns where the first other field starts, or `end` + 1. */
CSV_INLINE Place store_plain(const CsvTable *table, const CsvLayout *layout, Place p, Place end, int64_t *index) {
    const CsvColumn *columns = table->columns;
    const int32_t *targets = layout->targets;
    const int64_t row = table->rows, width = layout->width;
    const int delimiter = table->dialect.delimiter;
    int64_t i = *index;
    for (Place stop; i < width && p < end && targets[i] >= 0; p = stop + 1, i++) {
        const CsvColumn *column = columns + targets[i];
        if (!(stop = read_plain(column, delimiter, p, end, column->values + row * column->size))) break;
    }
    return *index = i, p;
}

static int store_fields(CsvTable *table, const CsvLayout *layout, Place p, Place end, int32_t *index) {
    const Dialect dialect = table->dialect;
    const int64_t row = table->rows, width = layout->width;
    int32_t misfit = -1; /* it is told last, since a wrong number of fields would be its cause */
    const int roomy = p - table->data >= PLAIN_REACH && table->data_end - end >= PLAIN_REACH;
    const Place record = p;
    int64_t i = 0;
    for (;; p++) {
        if (roomy) p = store_plain(table, layout, p, end, &i);
        if (p > end) break;
        int32_t target = i < width ? layout->targets[i] : -1;
        Place stop = NULL;
        if (target >= 0 && p < end) { /* a bare number needs no search for the field's end */
            const CsvColumn *column = table->columns + target;
            void *out = column->values + row * column->size;
            if (column->kind <= CSV_UINT) stop = read_integer(column, p, end, out);
            else if (column->kind == CSV_FLOAT && column->decimal != dialect.delimiter)
                stop = read_float(column, p, end, out);
        }
        if (stop && (stop == end || *stop == dialect.delimiter)) p = stop;
        else {
            CsvField field;
            Place at = p;
            int fault = csv_field(dialect, &at, end, &field);
            if (!fault && field.quoted && layout->doubts_quotes && holds_rows(table, layout, field, record, end))
                fault = CSV_HOLDS_ROWS;
            if (fault) return *index = (int32_t)i, fault;
            p = at;
            if (i >= width) {
                trim(dialect, &field);
                if (field.start < field.stop || (i >= layout->most && dialect.delimiter != ' ')) return CSV_FIELD_COUNT;
            } else if (target >= 0 && misfit < 0 && !store(table, layout, target, field)) misfit = (int32_t)i;
        }
        i++;
        if (p == end) break;
    }
    if (i < width) return CSV_FIELD_COUNT;
    return misfit < 0 ? CSV_ROW : (*index = misfit, CSV_MISFIT);
}

int csv_row(CsvTable *table, const CsvLayout *layout, Place p, Place end, int64_t offset, int32_t *index) {
    if (offset < layout->body) return CSV_NO_ROW;
    end = csv_content_end(p, end);
    Place first = past_mark(p, end), filled = first; /* files joined by `cat` have a mark before each header */
    while (filled < end && (*filled == table->dialect.delimiter || is_blank(table->dialect, *filled))) filled++;
    if (filled == end || (*filled == 0x1a && filled + 1 == end)) return CSV_NO_ROW; /* DOS ends a file with Ctrl-Z */
    if (end - first == layout->header.size && !memcmp(first, layout->header.at, end - first)) return CSV_NO_ROW;

    int outcome = store_fields(table, layout, offset ? p : first, end, index);
    if (outcome != CSV_ROW) {
        for (int64_t i = 0; i < table->column_count; i++) table->missing[i * table->room + table->rows] = 0;
        return outcome;
    }
    for (int64_t i = layout->width; i < layout->count; i++) leave_missing(table, layout->targets[i]);
    table->rows++;
    return CSV_ROW;
}
