/* What the text of one field is worth. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "csv_numbers.h"
#include "utf8.h"

enum { DECIDING_DIGITS = 800, GROUPED_BYTES = 128 }; /* no tie between two doubles has more than 768 digits */

double csv_long_float(Place p, Place end, int64_t exponent, int single) {
    char text[DECIDING_DIGITS + 32]; /* with no decimal mark, so that the locale has no say */
    int count = 0, rest = 0;
    for (; p < end; p++) {
        if ((unsigned)(*p - '0') > 9 || (*p == '0' && !count)) continue;
        if (count < DECIDING_DIGITS) text[count++] = (char)*p;
        else rest |= *p != '0', exponent++;
    }
    snprintf(text + count, 32, "%de%lld", rest, (long long)exponent - 1);
    return single ? strtof(text, NULL) : strtod(text, NULL);
}

static int is_digit(Place p, Place end) { return p < end && (unsigned)(*p - '0') < 10; }

/* Whether the text is this lower-case word, in any case. */
static int spells(Place p, Place end, const char *word) {
    for (; p < end && *word; p++, word++)
        if ((*p >= 'A' && *p <= 'Z' ? *p + 32 : *p) != *word) return 0;
    return p == end && !*word;
}

static int plain_number(const CsvColumn *column, Place p, Place end, void *out) {
    return (column->kind == CSV_FLOAT ? read_float(column, p, end, out) : read_integer(column, p, end, out)) == end;
}

static int grouped_number(const CsvColumn *column, Place p, Place end, void *out) {
    uint8_t text[GROUPED_BYTES], *next = text;
    Text mark = column->thousands;
    if (!mark.size || end - p > GROUPED_BYTES) return 0;
    if (*p == '-' || *p == '+') *next++ = *p++;
    if (!is_digit(p, end) || *p == '0') return 0;
    for (int count = 0; count < 3 && is_digit(p, end); count++) *next++ = *p++;
    while (end - p > mark.size && !memcmp(p, mark.at, mark.size)) {
        p += mark.size;
        for (int count = 0; count < 3; count++) {
            if (!is_digit(p, end)) return 0;
            *next++ = *p++;
        }
    }
    if (p < end && *p != column->decimal) return 0;
    memcpy(next, p, end - p);
    return plain_number(column, text, next + (end - p), out);
}

static int named_float(const CsvColumn *column, Place p, Place end, void *out) {
    Place name = p + (*p == '-' || *p == '+');
    double value = *p == '-' ? -INFINITY : INFINITY;
    if (spells(name, end, "nan")) value = NAN;
    else if (!spells(name, end, "inf") && !spells(name, end, "infinity")) return 0;
    if (column->size == 4) *(float *)out = (float)value;
    else *(double *)out = value;
    return 1;
}

static int boolean(const CsvColumn *column, Place p, Place end, uint8_t *out) {
    static const char *words[] = {"false", "true", "0", "1", "no", "yes", "f", "t", "n", "y"};
    for (int i = 0; i < (column->inferred ? 2 : 10); i++)
        if (spells(p, end, words[i])) return *out = i & 1, 1;
    return 0;
}

typedef struct {
    Place p, end;
    int failed, year, month, day, hour, minute, second, microsecond, east, half; /* half: 1 for AM, 2 for PM */
} Moment;

static int take(Moment *m, int c) { return m->p < m->end && *m->p == c ? m->p++, 1 : 0; }
static void expect(Moment *m, int c) { m->failed |= !take(m, c); }

static int number(Moment *m, int least, int most) {
    int value = 0, count = 0;
    for (; count < most && is_digit(m->p, m->end); count++) value = value * 10 + (*m->p++ - '0');
    m->failed |= count < least;
    return value;
}

static void fraction(Moment *m) {
    Place first = m->p;
    m->microsecond = number(m, 1, 6);
    for (int64_t count = m->p - first; count < 6; count++) m->microsecond *= 10;
    while (take(m, '0')) continue;
}

static void zone(Moment *m) {
    if (take(m, 'Z')) return;
    int west = take(m, '-');
    if (!west) expect(m, '+');
    int hours = number(m, 2, 2), minutes = take(m, ':') || is_digit(m->p, m->end) ? number(m, 2, 2) : 0;
    m->failed |= hours > 23 || minutes > 59;
    m->east = (west ? -60 : 60) * (hours * 60 + minutes);
}

/* The number, from 1, of the word that comes next, whole or cut to three letters. */
static int word(Moment *m, const char *const *words, int count) {
    Place first = m->p;
    while (m->p < m->end && (unsigned)((*m->p | 32) - 'a') < 26) m->p++;
    for (int i = 0; i < count; i++) {
        char brief[4] = {words[i][0], words[i][1], words[i][2], 0};
        if (spells(first, m->p, words[i]) || spells(first, m->p, brief)) return i + 1;
    }
    return m->failed = 1;
}

static void iso_moment(Moment *m, int timed) {
    m->year = number(m, 4, 4), expect(m, '-');
    m->month = number(m, 2, 2), expect(m, '-');
    m->day = number(m, 2, 2);
    if (!timed || !(take(m, 'T') || take(m, ' '))) return;
    m->hour = number(m, 2, 2), expect(m, ':');
    m->minute = number(m, 2, 2);
    if (take(m, ':')) m->second = number(m, 2, 2);
    if (take(m, '.')) fraction(m);
    if (m->p < m->end) zone(m);
}

static void formatted_moment(Moment *m, Text format) {
    static const char *const halves[] = {"am", "pm"};
    static const char *const months[] = {"january", "february", "march",     "april",   "may",      "june",
                                         "july",    "august",   "september", "october", "november", "december"};
    for (Place f = format.at, end = f + format.size; f < end && !m->failed; f++) {
        if (*f != '%' || f + 1 == end) {
            expect(m, *f);
            continue;
        }
        switch (*++f) {
        case 'Y': m->year = number(m, 4, 4); break;
        case 'y': m->year = number(m, 2, 2), m->year += m->year < 69 ? 2000 : 1900; break;
        case 'm': m->month = number(m, 1, 2); break;
        case 'b':
        case 'B': m->month = word(m, months, 12); break;
        case 'd': m->day = number(m, 1, 2); break;
        case 'H':
        case 'I': m->hour = number(m, 1, 2); break;
        case 'p': m->half = word(m, halves, 2); break;
        case 'M': m->minute = number(m, 1, 2); break;
        case 'S': m->second = number(m, 1, 2); break;
        case 'f': fraction(m); break;
        case 'z': zone(m); break;
        default: expect(m, *f);
        }
    }
}

static int moment(const CsvColumn *column, Place p, Place end, void *out) {
    static const int before[] = {0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334, 365};
    Moment m = {.p = p, .end = end, .month = 1, .day = 1};
    if (column->format.size) formatted_moment(&m, column->format);
    else iso_moment(&m, column->kind == CSV_TIME);
    if (m.failed || m.p != end || m.year < 1 || m.month < 1 || m.month > 12) return 0;
    if (m.hour > (m.half ? 12 : 23) || m.minute > 59 || m.second > 59) return 0;
    int leap = m.year % 4 == 0 && (m.year % 100 || m.year % 400 == 0), years = m.year - 1;
    if (m.day < 1 || m.day > before[m.month] - before[m.month - 1] + (leap && m.month == 2)) return 0;
    int64_t days = years * 365 + years / 4 - years / 100 + years / 400 - 719162; /* from year 1 to 1970 */
    days += before[m.month - 1] + (leap && m.month > 2) + m.day - 1;
    if (m.half) m.hour = m.hour % 12 + 12 * (m.half - 1);
    int64_t seconds = ((days * 24 + m.hour) * 60 + m.minute) * 60 + m.second - m.east;
    if (column->kind == CSV_DATE) *(int32_t *)out = (int32_t)days;
    else *(int64_t *)out = seconds * 1000000 + m.microsecond;
    return 1;
}

int csv_is_missing(const CsvColumn *column, Place p, Place end) {
    Place marker = column->markers.at, last = marker + column->markers.size;
    for (Place stop = marker; stop < last; stop++) {
        if (*stop) continue;
        if (stop - marker == end - p && !memcmp(marker, p, end - p)) return 1;
        marker = stop + 1;
    }
    return 0;
}

int csv_convert(const CsvColumn *column, Place p, Place end, void *out) {
    if (column->kind == CSV_UTF8) return is_utf8(p, end);
    if (column->kind == CSV_BYTES) {
        for (int64_t i = 0; i < column->format.size; i++)
            if (memchr(p, column->format.at[i], end - p)) return 0;
        return 1;
    }
    if (p == end) return 0;
    if (column->kind <= CSV_FLOAT && end - p > 3 && end - p < GROUPED_BYTES && !memcmp(p, "\xe2\x88\x92", 3)) {
        uint8_t text[GROUPED_BYTES] = {'-'}; /* for the minus sign of typesetters */
        memcpy(text + 1, p + 3, end - p - 3);
        return csv_convert(column, text, text + (end - p - 2), out);
    }
    if (column->kind == CSV_BOOL) return boolean(column, p, end, out);
    if (column->kind == CSV_DATE || column->kind == CSV_TIME) return moment(column, p, end, out);
    return plain_number(column, p, end, out) || grouped_number(column, p, end, out) ||
           (column->kind == CSV_FLOAT && named_float(column, p, end, out));
}
