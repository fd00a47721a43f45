/* Parses lines of JSON into columns whose types are known. A line at fault leaves nothing behind, and costs the others
 * nothing. formats/jsonl/parser.py makes the plan, and has the same kinds in the same order. */
#include "json_tokens.h"

#include <float.h>

enum { NOTHING, FLAG, INTEGER, REAL, STRING, DIGITS, ANYTHING, JSON, LIST, OBJECT };
enum { MOST_DIGITS = 4300 }; /* that Python makes an integer of */

typedef struct {
    int64_t kind, first_child, children, key, key_size;
    int64_t size;     /* a number's bits, negative for a signed integer; a list's fixed length, or -1 */
    int64_t declared; /* if so, an object passes over other keys, and a real number may round a long integer */
} Plan;

typedef struct Node {
    Plan plan;
    Growing valid;  /* a byte a value */
    Growing values; /* an int64 a value: the integer or flag, or where its text or items end */
    Growing text;
    int depth;
} Node;

/* Whether the whole part, without its sign, is at most `most`. */
static inline bool magnitude(const Number *n, uint64_t most, uint64_t *value) {
    *value = 0;
    for (int64_t i = 0; i < n->count; i++)
        if (__builtin_mul_overflow(*value, 10, value) || __builtin_add_overflow(*value, n->digits[i] - '0', value))
            return false;
    return *value <= most;
}

/* Whether a finite number would become infinite. The margin is for this estimate's own rounding. */
static bool overflows(const Number *n, const uint8_t *end, int64_t bits) {
    int64_t power = n->count + n->exponent - 1, top = bits == 32 ? FLT_MAX_10_EXP : DBL_MAX_10_EXP;
    if (!n->finite || power < top) return false;
    double leading = 0, place = 1;
    for (const uint8_t *at = n->digits; at < end && (*at | 0x20) != 'e'; at++) {
        if (*at == '.') continue;
        if (!leading && *at == '0') power--;
        else leading += (*at - '0') * place, place /= 10;
    }
    return leading && (power > top || (power == top && leading > (bits == 32 ? 3.40282356 : 1.79769313486232)));
}

static Problem skip_value(Parser *p, int depth) {
    int first = peek(p);
    Number number;
    if (first == '"') return read_string(p, NULL);
    if (first != '{' && first != '[') {
        if (take_word(p, "true") || take_word(p, "false") || take_word(p, "null")) return FINE;
        TRY(read_number(p, &number));
        if (number.integer && number.count > p->most_digits) p->most_digits = number.count;
        return FINE;
    }
    if (depth >= NESTING_LIMIT) return TOO_DEEP;
    int last = first == '{' ? '}' : ']';
    p->at++;
    if (take_mark(p, last)) return FINE;
    do {
        if (first == '{') {
            TRY(read_string(p, NULL));
            if (!take_mark(p, ':')) return SYNTAX;
        }
        TRY(skip_value(p, depth + 1));
    } while (take_mark(p, ','));
    return take_mark(p, last) ? FINE : SYNTAX;
}

static inline Node *children(const Parser *p, const Node *node) { return p->nodes + node->plan.first_child; }
static inline bool holds_text(const Node *node) { return node->plan.kind >= REAL && node->plan.kind <= JSON; }

static inline Problem finish(Parser *p, Node *node, uint8_t valid, uint64_t value) {
    if (holds_text(node)) value = node->text.size;
    else if (node->plan.kind == LIST) value = children(p, node)->valid.size;
    PUT(&node->values, &value, 8);
    PUT(&node->valid, &valid, 1);
    return FINE;
}

static Problem put_null(Parser *p, Node *node) {
    for (int64_t i = 0; i < node->plan.children; i++)
        for (int64_t n = node->plan.kind == LIST ? node->plan.size : 1; n > 0; n--)
            TRY(put_null(p, children(p, node) + i));
    return finish(p, node, 0, 0);
}

/* Forgets all but the first `count` values. */
static void cut_back(Parser *p, Node *node, int64_t count) {
    int64_t end = count ? ((int64_t *)node->values.data)[count - 1] : 0;
    node->valid.size = count;
    node->values.size = 8 * count;
    if (holds_text(node)) node->text.size = end;
    for (int64_t i = 0; i < node->plan.children; i++)
        cut_back(p, children(p, node) + i, node->plan.kind == LIST ? end : count);
}

static Problem refuse(Parser *p, const Node *node, const uint8_t *at, Problem problem) {
    p->faulty = node;
    p->at = at;
    return problem;
}

static Problem read_value(Parser *p, Node *node, int depth);

static Problem read_object(Parser *p, Node *node, int depth) {
    Node *fields = children(p, node);
    int64_t count = node->plan.children, row = node->valid.size, next = 0;
    if (!take_mark(p, '}')) {
        do {
            peek(p);
            const uint8_t *start = p->at;
            p->key.size = 0;
            TRY(read_string(p, &p->key));
            if (!take_mark(p, ':')) return SYNTAX;
            Node *field = NULL;
            /* Keys mostly keep their order, so the search starts after the last one found. */
            for (int64_t tried = 0; !field && tried < count; tried++, next = next + 1 < count ? next + 1 : 0) {
                const Plan *plan = &fields[next].plan;
                if (plan->key_size == p->key.size && !memcmp(p->keys + plan->key, p->key.data, p->key.size))
                    field = fields + next;
            }
            if (!field && !node->plan.declared) return refuse(p, node, start, NEW_KEY);
            if (field && field->valid.size > row) return refuse(p, field, start, REPEATED_KEY);
            TRY(field ? read_value(p, field, depth + 1) : skip_value(p, depth + 1));
        } while (take_mark(p, ','));
        if (!take_mark(p, '}')) return SYNTAX;
    }
    for (int64_t i = 0; i < count; i++)
        if (fields[i].valid.size == row) TRY(put_null(p, fields + i));
    return finish(p, node, 1, 0);
}

static Problem read_list(Parser *p, Node *node, int depth) {
    const uint8_t *start = p->at - 1;
    int64_t length = 0;
    if (!take_mark(p, ']')) {
        do TRY(read_value(p, children(p, node), depth + 1));
        while (length++, take_mark(p, ','));
        if (!take_mark(p, ']')) return SYNTAX;
    }
    if (node->plan.size >= 0 && length != node->plan.size) return refuse(p, node, start, WRONG_LENGTH);
    return finish(p, node, 1, 0);
}

static Problem read_numeric(Parser *p, Node *node) {
    const uint8_t *start = p->at;
    int64_t kind = node->plan.kind, size = node->plan.size;
    uint64_t value = 0;
    Number n;
    if (read_number(p, &n) || (kind == INTEGER && !n.whole) || (kind == DIGITS && !n.integer))
        return refuse(p, node, start, WRONG_KIND);
    if (kind == INTEGER) {
        uint64_t most = size < 0 ? (1ull << (-size - 1)) - !n.negative : n.negative ? 0 : UINT64_MAX >> (64 - size);
        if (!magnitude(&n, most, &value)) return refuse(p, node, start, OUT_OF_RANGE);
        return finish(p, node, 1, n.negative ? -value : value);
    }
    if (kind == REAL && n.integer && !node->plan.declared && !magnitude(&n, 1ull << DBL_MANT_DIG, &value))
        return refuse(p, node, start, INEXACT);
    if (kind == REAL && overflows(&n, p->at, size)) return refuse(p, node, start, OUT_OF_RANGE);
    PUT(&node->text, start, p->at - start); /* Arrow converts real numbers, correctly rounded and in any locale */
    return finish(p, node, 1, 0);
}

static Problem read_value(Parser *p, Node *node, int depth) {
    int first = peek(p);
    const uint8_t *start = p->at;
    int64_t kind = node->plan.kind;
    if (first == 'n' && take_word(p, "null")) return put_null(p, node);
    /* pandas writes NaN for a missing value of any column. */
    if (first == 'N' && depth == 1 && kind != REAL && kind != NOTHING && take_word(p, "NaN")) return put_null(p, node);
    if (kind == INTEGER || kind == REAL || kind == DIGITS) return read_numeric(p, node);
    if (first == '"' && (kind == STRING || kind == ANYTHING)) {
        TRY(read_string(p, &node->text));
        return finish(p, node, 1, 0);
    }
    if (kind == ANYTHING || kind == JSON) {
        p->most_digits = 0;
        TRY(skip_value(p, depth));
        if (kind == JSON && p->most_digits > MOST_DIGITS) return refuse(p, node, start, OUT_OF_RANGE);
        PUT(&node->text, start, p->at - start);
        return finish(p, node, 1, 0);
    }
    if (kind == FLAG && (take_word(p, "true") || take_word(p, "false"))) return finish(p, node, 1, first == 't');
    if (depth >= NESTING_LIMIT) return TOO_DEEP;
    if (kind == LIST && take(p, '[')) return read_list(p, node, depth);
    if (kind == OBJECT && take(p, '{')) return read_object(p, node, depth);
    return refuse(p, node, start, WRONG_KIND);
}

/* Leaves out the marks around an element of an array. False for the one record of an empty array. */
static bool unwrap(Parser *p) {
    bool first = take(p, '[');
    if (!first && !take(p, ',')) return true;
    while (p->end > p->at && is_space(p->end[-1])) p->end--;
    if (p->end > p->at && p->end[-1] == ']') {
        /* The bracket may be the element's own. */
        Parser element = *p;
        if (peek(&element) != '[' || skip_value(&element, 0) || element.at < p->end) p->end--;
    }
    return peek(p) >= 0 || !first;
}

static Problem read_line(Parser *p) {
    if (!is_utf8(p->at, p->end)) return NOT_TEXT;
    take_word(p, "\xEF\xBB\xBF"); /* on any line, since files are often joined end to end */
    if (peek(p) < 0 || (p->in_arrays && !unwrap(p))) return BLANK;
    Parser again = *p;
    int64_t rows = p->nodes->valid.size;
    Problem problem = current(p) == '{' ? read_value(p, p->nodes, 0) : NOT_OBJECT;
    if (!problem && peek(p) < 0) return FINE;
    cut_back(p, p->nodes, rows);
    /* That a line is no JSON at all says more than the first value of it that did not fit. */
    Problem malformed = skip_value(&again, 0);
    if (!malformed && peek(&again) >= 0) malformed = TRAILING;
    return malformed && problem != NO_MEMORY ? refuse(p, p->nodes, again.at, malformed) : problem;
}

/* A tree in breadth-first order, so that each node has one parent. */
static bool adopt(Node *nodes, const Plan *plans, int64_t count, int64_t key_bytes) {
    int64_t next = 1;
    for (int64_t i = 0; i < count; i++) {
        Plan plan = nodes[i].plan = plans[i];
        bool valid = i < next && within(0, plan.kind, OBJECT) && plan.first_child == next &&
                     within(0, plan.children, count - next) && within(0, plan.key_size, key_bytes) &&
                     within(0, plan.key, key_bytes - plan.key_size) && nodes[i].depth <= NESTING_LIMIT &&
                     (plan.kind == OBJECT || plan.children == (plan.kind == LIST)) &&
                     (plan.kind != INTEGER || (plan.size && plan.size >= -64 && plan.size <= 64));
        if (!valid) return false;
        for (int64_t n = 0; n < plan.children; n++) nodes[next++].depth = nodes[i].depth + 1;
    }
    return count > 0 && nodes->plan.kind == OBJECT;
}

/* Has each node's text start in its room, unless that is None. The tuple keeps the rooms alive. */
static bool borrow(Node *nodes, PyObject *rooms) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(rooms); i++) {
        Py_buffer room;
        if (PyTuple_GetItem(rooms, i) == Py_None) continue;
        if (PyObject_GetBuffer(PyTuple_GetItem(rooms, i), &room, PyBUF_WRITABLE) < 0) return false;
        if (room.len) nodes[i].text = (Growing){room.buf, 0, room.len, true};
        PyBuffer_Release(&room);
    }
    return true;
}

static PyObject *columns_of(const Node *nodes, Py_ssize_t count) {
    PyObject *list = PyList_New(count);
    for (Py_ssize_t i = 0; list && i < count; i++) {
        const Node *node = nodes + i;
        PyObject *text = node->text.borrowed ? PyLong_FromLongLong(node->text.size) : copy_out(&node->text);
        PyObject *item = Py_BuildValue("NNN", copy_out(&node->valid), copy_out(&node->values), text);
        if (!item || PyList_SetItem(list, i, item) < 0) Py_CLEAR(list);
    }
    return list;
}

/* parse_json_lines(plan, keys, data, starts, stops, outcomes, rooms, in_arrays) -> (valid, values, text) for each node.
 * A line's outcome is three int64: its problem, the node at fault, and the position in `data`. */
PyObject *parse_json_lines(PyObject *self, PyObject *args) {
    Py_buffer plan, keys, data, from, to, out;
    PyObject *rooms;
    int in_arrays;
    if (!PyArg_ParseTuple(args, "y*y*y*y*y*w*O!p", &plan, &keys, &data, &from, &to, &out, &PyTuple_Type, &rooms,
                          &in_arrays))
        return NULL;
    Py_ssize_t count = plan.len / (Py_ssize_t)sizeof(Plan);
    Parser parser = {.nodes = calloc(count + 1, sizeof(Node)), .keys = keys.buf, .in_arrays = in_arrays};
    const int64_t *starts = from.buf, *stops = to.buf;
    const uint8_t *bytes = data.buf;
    bool room = parser.nodes;
    bool valid = room && from.len == to.len && out.len == 3 * from.len && PyTuple_Size(rooms) == count &&
                 adopt(parser.nodes, plan.buf, count, keys.len) && borrow(parser.nodes, rooms);
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t i = 0; valid && room && i < from.len / 8; i++) {
        int64_t start = starts[i], stop = stops[i], *outcome = (int64_t *)out.buf + 3 * i;
        if (!(valid = within(start, stop, data.len))) break;
        parser.at = bytes + start;
        parser.end = bytes + stop;
        parser.faulty = parser.nodes;
        room = (outcome[0] = read_line(&parser)) != NO_MEMORY;
        outcome[1] = parser.faulty - parser.nodes;
        outcome[2] = parser.at - bytes;
    }
    Py_END_ALLOW_THREADS
    PyObject *result = !room    ? PyErr_NoMemory()
                       : !valid ? PyErr_Format(PyExc_ValueError, "the plan, a room or a line's bounds are unsound")
                                : columns_of(parser.nodes, count);
    for (Py_ssize_t i = 0; parser.nodes && i < count; i++) {
        discard(&parser.nodes[i].valid);
        discard(&parser.nodes[i].values);
        discard(&parser.nodes[i].text);
    }
    free(parser.nodes);
    discard(&parser.key);
    RELEASE(&plan, &keys, &data, &from, &to, &out);
    return result;
}
