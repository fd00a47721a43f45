/* Finds the elements of a file that is one JSON array. formats/jsonl/arrays.py says what a record is. */
#include "json_tokens.h"

/* Moves past the quote that ends a string, or to the end of the bytes. False at a line end, which no string holds. */
static bool pass_string(Parser *p) {
    for (;;) {
        read_plain(p, NULL);
        if (p->at == p->end) return true;
        int byte = *p->at++;
        if (byte == '"' || byte == '\n') return byte == '"';
        if (byte == '\\' && p->at < p->end) p->at++;
    }
}

int64_t element_end(const uint8_t *data, int64_t at, const Span *span) {
    Parser p = {.at = data + at, .end = data + span->end};
    bool first = span->offset + (at - span->begin) == 0, whole = span->end >= span->file_end;
    if (first && !whole && span->end - at < 3) return -1;
    if (first) take_word(&p, "\xEF\xBB\xBF");
    if (first && peek(&p) < 0 && !whole) return -1;
    if (!take(&p, first ? '[' : ',')) return peek(&p) == '[' ? NO_RECORD : line_end(data, at, span, true);
    for (int64_t depth = 0; p.at < p.end;) {
        int byte = *p.at++;
        if (byte == '"' && !pass_string(&p)) return NO_RECORD;
        if (byte == '{' || byte == '[') depth++;
        else if (depth) depth -= byte == '}' || byte == ']';
        else if (byte == ',') return p.at - 1 - data;
        else if (byte == ']') return peek(&p) >= 0 ? NO_RECORD : whole ? span->end : -1;
    }
    return whole ? NO_RECORD : -1;
}
