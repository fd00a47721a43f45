/* Feature and FeatureList messages in any legal encoding. One routine both measures and writes, so the two agree. */
#include "example.h"

typedef struct {
    Extent start;
    Kind kind;
    bool not_utf8, inexact;
} Cell;

/* Appends varints, which have been checked, as floats. */
static void put_as_floats(Span body, Cell *cell, Sink *sink) {
    while (body.at < body.end) {
        uint64_t bits = 0;
        for (int shift = 0, more = 1; more && body.at < body.end; shift += 7) {
            if (shift < 64) bits |= (uint64_t)(*body.at & 127) << shift;
            more = *body.at++ >> 7;
        }
        float value = (float)(int64_t)bits;
        cell->inexact |= value >= 0x1p63f || (int64_t)value != (int64_t)bits;
        if (fits(sink, 1)) memcpy(sink->data + 4 * sink->at.values, &value, 4);
        sink->at.values++;
    }
}

/* Values of a kind that the feature does not have are checked, and nothing else. */
INLINE bool read_list(const Feature *feature, Span list, Cell *cell, Sink *sink) {
    bool wanted = cell->kind == feature->kind;
    for (Span body; list.at < list.end;) {
        uint32_t tag = take_field(&list, &body);
        if (!tag) return false;
        bool delimited = tag == TAG(1, DELIMITED);
        if (cell->kind == INT64 && (delimited || tag == TAG(1, VARINT))) {
            int64_t count = count_varints(body);
            if (count < 0) return false;
            if (feature->takes_integers) {
                put_as_floats(body, cell, sink);
                continue;
            }
            if (wanted && fits(sink, count)) decode_varints(body, (int64_t *)sink->data + sink->at.values, count);
            sink->at.values += count;
        } else if (cell->kind == FLOAT && (delimited || tag == TAG(1, FIXED32))) {
            int64_t count = (int64_t)(span_size(body) / 4);
            if (span_size(body) % 4) return false;
            if (wanted && fits(sink, count)) memcpy(sink->data + 4 * sink->at.values, body.at, span_size(body));
            sink->at.values += count;
        } else if (cell->kind == BYTES && delimited && wanted) {
            cell->not_utf8 |= feature->text && !is_utf8(body.at, body.end);
            put_bytes(sink, body);
        }
    }
    return true;
}

/* Lists of one kind add up, and a list of another kind replaces them, as in any protobuf oneof. */
static bool merge_feature(const Feature *feature, Span message, Cell *cell, Sink *sink) {
    for (Span list; message.at < message.end;) {
        uint32_t tag = take_field(&message, &list);
        if (!tag) return false;
        if ((tag & 7) != DELIMITED || tag >> 3 > INT64) continue;
        if (tag >> 3 != cell->kind) {
            sink->at = cell->start;
            cell->kind = (Kind)(tag >> 3);
            cell->not_utf8 = cell->inexact = false;
        }
        if (!read_list(feature, list, cell, sink)) return false;
    }
    return true;
}

INLINE void put_placeholder(Kind kind, Sink *sink) {
    if (kind == BYTES) {
        put_bytes(sink, (Span){0});
        return;
    }
    if (fits(sink, 1)) memset(sink->data + value_width(kind) * sink->at.values, 0, value_width(kind));
    sink->at.values++;
}

INLINE Problem finish_cell(const Feature *feature, Cell *cell, Sink *sink, Fault *fault) {
    if (feature->kind == UNSET) return FINE;
    if (cell->kind == UNSET && !merge_feature(feature, feature->fallback, cell, sink)) return MALFORMED;
    if (cell->kind == UNSET) {
        if (feature->nullable) put_placeholder(feature->kind, sink);
        else if (feature->length >= 0) return MISSING;
    } else if (cell->kind != feature->kind && !(cell->kind == INT64 && feature->takes_integers && !cell->inexact)) {
        fault->found = cell->kind;
        return WRONG_KIND;
    } else if (feature->length >= 0 && sink->at.values - cell->start.values != feature->length) {
        fault->found = sink->at.values - cell->start.values;
        return WRONG_SIZE;
    } else if (cell->not_utf8) {
        return NOT_UTF8;
    }
    int64_t index = sink->at.cells++;
    if (index < sink->room.cells) {
        if (sink->cell_offsets) sink->cell_offsets[index + 1] = sink->at.values;
        if (sink->validity) {
            uint8_t bit = (uint8_t)(1 << index % 8), *byte = &sink->validity[index / 8];
            *byte = cell->kind == UNSET ? *byte & ~bit : *byte | bit;
        }
    }
    return FINE;
}

static Problem read_feature_list(const Feature *feature, Span entry, Sink *sink, Fault *fault) {
    if (!entry.at) return feature->length < 0 || feature->nullable || span_size(feature->fallback) ? FINE : MISSING;
    /* Reads on after a problem: a later entry may replace this one, but only if this one is well formed. */
    Problem first = FINE;
    Fault unused;
    int64_t element = 0;
    for (Span list, message; entry.at < entry.end;) {
        uint32_t tag = take_field(&entry, &list);
        if (!tag) return MALFORMED;
        if (tag != TAG(2, DELIMITED)) continue;
        while (list.at < list.end) {
            if (!(tag = take_field(&list, &message))) return MALFORMED;
            if (tag != TAG(1, DELIMITED)) continue;
            Cell cell = {.start = sink->at};
            if (!merge_feature(feature, message, &cell, sink)) return MALFORMED;
            Problem problem = finish_cell(feature, &cell, sink, first ? &unused : fault);
            if (problem && !first) first = problem, fault->element = element;
            element++;
        }
    }
    return first;
}

Problem read_entry(const Feature *feature, Span entry, Sink *sink, Fault *fault) {
    fault->element = -1;
    if (feature->listed) return read_feature_list(feature, entry, sink, fault);
    Cell cell = {.start = sink->at};
    for (Span message; entry.at != entry.end;) {
        uint32_t tag = take_field(&entry, &message);
        if (!tag || (tag == TAG(2, DELIMITED) && !merge_feature(feature, message, &cell, sink))) return MALFORMED;
    }
    return finish_cell(feature, &cell, sink, fault);
}
