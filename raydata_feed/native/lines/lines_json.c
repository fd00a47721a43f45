/* Parses lines of JSON into columns whose types are known. A line at fault leaves nothing behind, and costs the others
 * nothing. formats/jsonl/parser.py makes the plan, and has the same kinds and problems in the same order. */
#include "lines.h"

#include <float.h>

enum { NOTHING, FLAG, INTEGER, REAL, STRING, DIGITS, ANYTHING, LIST, OBJECT };
typedef enum {
    FINE, BLANK, SYNTAX, NOT_TEXT, TOO_DEEP, TRAILING, NOT_OBJECT, REPEATED_KEY, NEW_KEY, WRONG_KIND, OUT_OF_RANGE,
    INEXACT, WRONG_LENGTH, NO_MEMORY,
} Problem;
enum { NESTING_LIMIT = 256 };

typedef struct {
    int64_t kind, first_child, children, key, key_size;
    int64_t size;     /* a number's bits, negative for a signed integer; a list's fixed length, or -1 */
    int64_t declared; /* if so, an object passes over other keys, and a real number may round a long integer */
} Plan;

typedef struct {
    Plan plan;
    Growing valid;  /* a byte a value */
    Growing values; /* an int64 a value: the integer or flag, or where its text or items end */
    Growing text;
    int depth;
} Node;

typedef struct {
    Node *nodes;
    const uint8_t *keys, *at, *end;
    Growing key;
    const Node *faulty;
} Parser;

typedef struct {
    const uint8_t *digits; /* of the whole part */
    int64_t count, exponent;
    bool negative, finite, integer, whole; /* 3 is an integer; 3.0 is only whole */
} Number;

#define TRY(call) do { Problem problem_ = (call); if (problem_) return problem_; } while (0)
#define PUT(buffer, bytes, size) do { if (!append(buffer, bytes, size)) return NO_MEMORY; } while (0)

static inline int current(const Parser *p) { return p->at < p->end ? *p->at : -1; }
static inline bool take(Parser *p, int byte) { return current(p) == byte && (p->at++, true); }
static inline bool at_digit(const Parser *p) { return (unsigned)(current(p) - '0') < 10; }

/* The next byte that is not white space, or -1. */
static inline int peek(Parser *p) {
    int byte;
    while ((byte = current(p)) <= ' ' && (byte == ' ' || byte == '\t' || byte == '\r' || byte == '\n')) p->at++;
    return byte;
}

static inline bool take_mark(Parser *p, int byte) { return peek(p) == byte && (p->at++, true); }

static inline bool take_word(Parser *p, const char *word) {
    int64_t size = strlen(word);
    return p->end - p->at >= size && !memcmp(p->at, word, size) && (p->at += size, true);
}

static int32_t take_hex(Parser *p) {
    int32_t code = 0;
    for (int i = 0; i < 4; i++, p->at++) {
        int letter = (current(p) | 0x20) - 'a';
        if (!at_digit(p) && (letter < 0 || letter > 5)) return -1;
        code = code << 4 | (at_digit(p) ? *p->at - '0' : letter + 10);
    }
    return code;
}

/* What follows a backslash. */
static Problem read_escape(Parser *p, Growing *out) {
    static const char meanings[256] = {['"'] = '"',  ['\\'] = '\\', ['/'] = '/',  ['b'] = '\b',
                                       ['f'] = '\f', ['n'] = '\n',  ['r'] = '\r', ['t'] = '\t'};
    if (!take(p, 'u')) {
        if (p->at == p->end || !meanings[*p->at]) return SYNTAX;
        if (out) PUT(out, meanings + *p->at, 1);
        p->at++;
        return FINE;
    }
    int32_t code = take_hex(p);
    if (code < 0 || !out) return code < 0 ? SYNTAX : FINE;
    if ((code & 0xF800) == 0xD800) {
        int32_t low = code < 0xDC00 && take_word(p, "\\u") ? take_hex(p) : 0;
        if ((low & 0xFC00) != 0xDC00) return NOT_TEXT;
        code = 0x10000 + ((code & 0x3FF) << 10 | (low & 0x3FF));
    }
    int size = 1 + (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    uint8_t bytes[4];
    for (int i = size - 1; i > 0; i--, code >>= 6) bytes[i] = 0x80 | (code & 0x3F);
    bytes[0] = size == 1 ? code : 0xFF00 >> size | code;
    PUT(out, bytes, size);
    return FINE;
}

static inline bool is_plain(uint8_t byte) { return byte >= ' ' && byte != '"' && byte != '\\'; }

/* How many of the next STEP bytes come before a quote, a backslash or a control character. */
#ifdef __x86_64__
#include <emmintrin.h>
enum { STEP = 32 };

static inline uint64_t special_bits(const uint8_t *at) {
    __m128i bytes = _mm_loadu_si128((const __m128i *)at);
    __m128i marks = _mm_cmpeq_epi8(bytes, _mm_set1_epi8('"')) | _mm_cmpeq_epi8(bytes, _mm_set1_epi8('\\'));
    return _mm_movemask_epi8(marks | _mm_cmpeq_epi8(bytes, _mm_min_epu8(bytes, _mm_set1_epi8(' ' - 1))));
}

static inline int plain_bytes(const uint8_t *at) {
    uint64_t bits = special_bits(at) | special_bits(at + 16) << 16;
    return __builtin_expect(!bits, true) ? STEP : __builtin_ctzll(bits);
}
#else
enum { STEP = 8 };

static inline int plain_bytes(const uint8_t *at) {
    const uint64_t ones = 0x0101010101010101;
    uint64_t word;
    int count = 0;
    memcpy(&word, at, 8);
    if (!((((word ^ ones * '"') - ones) | ((word ^ ones * '\\') - ones) | (word - ones * ' ')) & ~word & ones * 0x80))
        return STEP;
    while (is_plain(at[count])) count++;
    return count;
}
#endif

/* Passes over text up to the next quote, backslash or control character, and appends it unless `out` is NULL. */
static inline Problem read_plain(Parser *p, Growing *out) {
    const uint8_t *at = p->at, *end = p->end;
    Growing text = out ? *out : (Growing){0}; /* a copy, which the compiler can keep in registers */
    int count = STEP;
    /* A whole step is copied before it is known how much of it counts. */
    while (end - at >= STEP && (!out || text.room - text.size > STEP)) {
        if (out) memcpy(text.data + text.size, at, STEP);
        if ((count = plain_bytes(at)) < STEP) {
            at += count, text.size += count;
            break;
        }
        at += STEP, text.size += STEP;
    }
    if (out) out->size = text.size;
    p->at = at;
    if (count < STEP) return FINE;
    while (p->at < end && is_plain(*p->at)) p->at++;
    if (out) PUT(out, at, p->at - at);
    return FINE;
}

/* Appends a string's text to `out`, unless that is NULL. */
static Problem read_string(Parser *p, Growing *out) {
    if (!take_mark(p, '"')) return SYNTAX;
    for (;;) {
        TRY(out ? read_plain(p, out) : read_plain(p, NULL));
        if (take(p, '"')) return FINE;
        if (!take(p, '\\')) return SYNTAX;
        TRY(read_escape(p, out));
    }
}

/* NaN and the infinities are no JSON, but Python writes them. */
static inline Problem read_number(Parser *p, Number *n) {
    *n = (Number){.negative = take(p, '-')};
    if (!at_digit(p)) return take_word(p, "Infinity") || (!n->negative && take_word(p, "NaN")) ? FINE : SYNTAX;
    n->digits = p->at;
    if (!take(p, '0'))
        while (at_digit(p)) p->at++;
    n->count = p->at - n->digits;
    n->finite = n->integer = n->whole = true;
    if (take(p, '.')) {
        if (!at_digit(p)) return SYNTAX;
        for (n->integer = false; at_digit(p); p->at++) n->whole &= *p->at == '0';
    }
    if (take(p, 'e') || take(p, 'E')) {
        bool negative = !take(p, '+') && take(p, '-');
        if (!at_digit(p)) return SYNTAX;
        for (n->integer = n->whole = false; at_digit(p); p->at++)
            if (n->exponent < INT32_MAX) n->exponent = n->exponent * 10 + (*p->at - '0');
        if (negative) n->exponent = -n->exponent;
    }
    return FINE;
}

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
    if (first != '{' && first != '[')
        return take_word(p, "true") || take_word(p, "false") || take_word(p, "null") ? FINE : read_number(p, &number);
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
static inline bool holds_text(const Node *node) { return node->plan.kind >= REAL && node->plan.kind <= ANYTHING; }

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
    if (kind == INTEGER || kind == REAL || kind == DIGITS) return read_numeric(p, node);
    if (first == '"' && (kind == STRING || kind == ANYTHING)) {
        TRY(read_string(p, &node->text));
        return finish(p, node, 1, 0);
    }
    if (kind == ANYTHING) {
        TRY(skip_value(p, depth));
        PUT(&node->text, start, p->at - start);
        return finish(p, node, 1, 0);
    }
    if (kind == FLAG && (take_word(p, "true") || take_word(p, "false"))) return finish(p, node, 1, first == 't');
    if (depth >= NESTING_LIMIT) return TOO_DEEP;
    if (kind == LIST && take(p, '[')) return read_list(p, node, depth);
    if (kind == OBJECT && take(p, '{')) return read_object(p, node, depth);
    return refuse(p, node, start, WRONG_KIND);
}

static Problem read_line(Parser *p) {
    if (!is_utf8(p->at, p->end)) return NOT_TEXT;
    take_word(p, "\xEF\xBB\xBF"); /* on any line, since files are often joined end to end */
    if (peek(p) < 0) return BLANK;
    Parser again = *p;
    int64_t rows = p->nodes->valid.size;
    Problem problem = *p->at == '{' ? read_value(p, p->nodes, 0) : NOT_OBJECT;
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

/* parse_json_lines(plan, keys, data, starts, stops, outcomes, rooms) -> (valid, values, text) for each node.
 * A line's outcome is three int64: its problem, the node at fault, and the position in `data`. */
PyObject *parse_json_lines(PyObject *self, PyObject *args) {
    Py_buffer plan, keys, data, from, to, out;
    PyObject *rooms;
    if (!PyArg_ParseTuple(args, "y*y*y*y*y*w*O!", &plan, &keys, &data, &from, &to, &out, &PyTuple_Type, &rooms))
        return NULL;
    Py_ssize_t count = plan.len / (Py_ssize_t)sizeof(Plan);
    Parser parser = {.nodes = calloc(count + 1, sizeof(Node)), .keys = keys.buf};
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
