/* Where CSV records lie. */
#include "csv.h"

/* The next LF, CR and quote. Each is sought again only once it is passed, so a file with none costs one search. */
typedef struct {
    Place end, lf, cr, quote;
} Sights;

static inline Place next_of(Place *seen, int c, Place p, Place end) {
    if (!*seen || *seen < p) {
        Place found = c < 0 ? NULL : memchr(p, c, end - p);
        *seen = found ? found : end;
    }
    return *seen;
}

static inline Place next_newline(Sights *sights, Place p) {
    Place lf = next_of(&sights->lf, '\n', p, sights->end), cr = next_of(&sights->cr, '\r', p, sights->end);
    return lf < cr ? lf : cr;
}

static int starts_field(Dialect dialect, Place line, Place p) {
    while (p > line && is_blank(dialect, p[-1])) p--;
    return p == line || p[-1] == dialect.delimiter || is_newline(p[-1]);
}

/* The end of the record that holds `p`, or NULL if the bytes before `end` do not tell. `p` is the record's start, or
 * lies in a value that is `inside` quotes. A value that is never closed well ends with its first line, so that one
 * stray quote does not take the rows after it along. `last`: the file ends at `end`. `full`: no record may pass it. */
static Place record_end(Dialect dialect, Sights *sights, Place p, Place end, int inside, int last, int full) {
    for (Place start = p;; inside = 0) {
        Place newline = next_newline(sights, p);
        if (!inside) {
            Place quote = next_of(&sights->quote, dialect.quote, p, sights->end);
            if (quote < newline && quote < end) {
                p = quote + 1;
                if (!(inside = starts_field(dialect, start, quote))) continue;
            }
        }
        if (inside) {
            Place close = closing_quote(p, end, dialect.quote), after = close ? close + 1 : end;
            while (after < end && is_blank(dialect, *after)) after++;
            if (after == end && !last && !full) return NULL;
            int sound = after == end ? close && last : *after == dialect.delimiter || is_newline(*after);
            if (sound || (close && close < newline)) {
                p = after;
                continue;
            }
        }
        if (newline >= end) return last ? end : NULL;
        if (*newline == '\n') return newline + 1;
        if (newline + 1 == end) return last ? end : NULL;
        return newline + 1 + (newline[1] == '\n');
    }
}

/* Whether the line start `line` lies inside quotes: 1, 0, or -1 if the bytes do not tell. It is told by the first run
 * of quotes that can only open a value, only close one, or only lie in one. */
static int inside_quotes(const CsvFramer *framer, Place line, Place end) {
    Dialect dialect = framer->dialect;
    int flipped = 0, unsure = framer->multiline;
    if (dialect.quote < 0) return 0;
    for (Place p = line; (p = memchr(p, dialect.quote, end - p));) {
        Place run = p;
        while (p < end && *p == dialect.quote) p++;
        int odd = (p - run) & 1, first = starts_field(dialect, line, run);
        while (p < end && is_blank(dialect, *p)) p++;
        if (p == end) return -1;
        if (odd && *p != dialect.delimiter && !is_newline(*p)) return flipped;
        if (!first) return flipped ? -1 : 1;
        flipped ^= odd;
        unsure |= odd;
    }
    return unsure ? -1 : 0;
}

/* The first likely boundary at or past `cut`, or NULL. The byte before `cut` is at hand. */
static Place guess(const CsvFramer *framer, Sights *sights, Place cut) {
    Place end = sights->end, line = next_newline(sights, cut - 1);
    if (end - line < 2) return NULL;
    line += 1 + (line[0] == '\r' && line[1] == '\n');
    int inside = inside_quotes(framer, line, end);
    if (!inside) return line;
    /* A closing quote looks just like an inch mark, which only a writer that quotes properly is known not to leave. */
    return inside > 0 && framer->multiline ? record_end(framer->dialect, sights, line, end, 1, 0, 0) : NULL;
}

int csv_frame(CsvFramer *framer, Place data, const Span *span, Outcome *outcome) {
    Sights sights = {.end = data + span->end};
    int64_t at = span->begin;
    *outcome = (Outcome){0, -1, at, 0, BROKEN};
    if (span->guess && span->offset) {
        Place found = at ? guess(framer, &sights, data + at) : NULL;
        if (!found) return 1;
        at = found - data;
    }
    outcome->first = at;
    outcome->state = DONE;
    while (at < span->stop && at < span->file_end) {
        int full = span->end - at >= framer->limit;
        int64_t reach = full ? at + framer->limit : span->end;
        Place start = at == span->begin && !span->offset ? past_mark(data + at, data + reach) : data + at;
        Place stop = record_end(framer->dialect, &sights, start, data + reach, 0, reach >= span->file_end, full);
        if (!stop || stop == data + at) {
            outcome->state = full ? BROKEN : SHORT;
            break;
        }
        if (framer->count == framer->room) return 0;
        framer->starts[framer->count] = at;
        framer->stops[framer->count++] = at = stop - data;
        outcome->count++;
    }
    outcome->next = at;
    return 1;
}
