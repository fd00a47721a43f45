"""Records in every legal encoding, and what the protobuf library makes of them."""

import functools
import random

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

from raydata_feed.formats.tfrecord.example import FOREIGN_MESSAGE
from raydata_feed.formats.tfrecord.features import FixedLen, VarLen

KINDS = {"bytes": "bytes_list", "str": "bytes_list", "float32": "float_list", "int64": "int64_list"}
FEATURES = {
    "id": FixedLen("int64"),
    "x": FixedLen("float32"),
    "exactly8": FixedLen("int64", default=-7),
    "a key of 16 byte": FixedLen("float32", nullable=True),
    "long/key/that/differs/in/A/the/middle/only": FixedLen("int64", nullable=True),
    "long/key/that/differs/in/B/the/middle/only": FixedLen("int64", default=1),
    "größe": FixedLen("int64", (2, 2), default=[[1, 2], [3, 4]]),
    "k" * 130: FixedLen("float32", (1,), default=0.5),
    "": FixedLen("bytes", default=b"?"),
    "name": FixedLen("str", nullable=True),
    "pair": FixedLen("bytes", 2),
    "tokens": VarLen("int64"),
    "weights": VarLen("float32"),
    "words": VarLen("str"),
}
LISTS = {
    "tokens": VarLen("int64"),
    "frames": FixedLen("float32", 2, default=0),
    "labels": FixedLen("int64", nullable=True),
    "notes": VarLen("bytes"),
    "tags": FixedLen("str"),
}


@functools.cache
def reference_class(maps):
    """SequenceExample. With maps, the library drops an entry that holds an unknown field; with lists it keeps it."""

    def message(name, *fields, rest=""):
        lines = [f"field {{ number: {number} {field} }}" for number, field in enumerate(fields, 1)]
        return f'{{ name: "{name}" {" ".join(lines)} {rest} }}'

    def mapping(name, value):
        key, options = 'name: "key" type: TYPE_STRING', f"options {{ map_entry: {maps} }}"
        entry = message("ItemsEntry", key, f'name: "value" type_name: "{value}"', rest=options)
        return message(name, 'name: "items" label: LABEL_REPEATED type_name: "ItemsEntry"', rest=f"nested_type {entry}")

    kinds = ("bytes", "float", "int64")
    members = [f'name: "{kind}_list" type_name: "List_{kind}" oneof_index: 0' for kind in kinds]
    messages = [
        *(message(f"List_{kind}", f'name: "value" label: LABEL_REPEATED type: TYPE_{kind.upper()}') for kind in kinds),
        message("Feature", *members, rest='oneof_decl { name: "kind" }'),
        message("FeatureList", 'name: "feature" label: LABEL_REPEATED type_name: "Feature"'),
        mapping("Features", "Feature"),
        mapping("FeatureLists", "FeatureList"),
        message("Record", 'name: "context" type_name: "Features"', 'name: "lists" type_name: "FeatureLists"'),
    ]
    text = 'name: "reference.proto" syntax: "proto3" ' + " ".join(f"message_type {item}" for item in messages)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(text, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Record"))


def reference_cell(stored, feature):
    kind = None if stored is None else stored.WhichOneof("kind")
    if kind not in (None, KINDS[feature.dtype]):
        raise ValueError("wrong type")
    values = list(getattr(stored, kind).value) if kind else []
    if feature.dtype == "str":
        values = [value.decode() for value in values]
    if isinstance(feature, VarLen):
        return values
    if kind:
        return np.array(values, object).reshape(feature.shape).tolist()
    if feature.default is None and not feature.nullable:
        raise ValueError("missing")
    return np.broadcast_to(np.array(feature.default, object), feature.shape).tolist()


def reference_row(payload, parser, maps=False):
    """The row's values by the protobuf library, or None if the record is bad."""
    try:
        record = reference_class(maps).FromString(payload)
        context, lists = (
            dict(part.items) if maps else {entry.key: entry.value for entry in part.items}
            for part in (record.context, record.lists)
        )
        row = [reference_cell(context.get(key), feature) for key, feature in parser.features.items()]
        for key, feature in parser.sequence_features.items():
            if key not in lists:
                reference_cell(None, feature)
            row.append([reference_cell(stored, feature) for stored in lists[key].feature] if key in lists else [])
        return row
    except (DecodeError, ValueError):
        return None


def is_foreign(payload):
    """Whether the payload is malformed, or has the marks of another message that happens to parse as an Example."""
    try:
        record = reference_class(False).FromString(payload)
    except DecodeError:
        return True
    entries = [*record.context.items, *record.lists.items]
    nested = any(entry.key.startswith("\n") and not entry.HasField("value") for entry in entries)
    return nested or not (record.HasField("context") or record.HasField("lists"))


def parse(parser, payloads, **options):
    sizes = np.array([len(payload) for payload in payloads], np.int64)
    data = np.frombuffer(b"".join(payloads), np.uint8).copy()  # no spare byte, so that a sanitizer sees any overrun
    rows, errors = parser.parse(data, sizes.cumsum() - sizes, sizes.cumsum(), **options)
    data[:] = 0xFF
    rows.validate(full=True)
    assert rows.schema == parser.schema
    return rows, errors


def assert_agrees(parser, payloads, maps=False, mutated=False):
    """Returns the number of bad records. Rows are compared as text, so that NaN equals NaN."""
    rows, errors = parse(parser, payloads, skip=True)
    expected = [reference_row(payload, parser, maps) for payload in payloads]
    for error in errors:
        if mutated and error.cause == FOREIGN_MESSAGE:
            assert is_foreign(payloads[error.index])
            expected[error.index] = None
    assert [error.index for error in errors] == [index for index, row in enumerate(expected) if row is None]
    assert [repr(list(row.values())) for row in rows.to_pylist()] == [repr(row) for row in expected if row is not None]
    return len(errors)


def varint(value):
    value %= 2**64
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number, body):
    return varint(number << 3 | 2) + varint(len(body)) + body


class Writer:
    """Writes random records by hand, in the usual encoding but for its `quirks`."""

    QUIRKS = ("unpacked", "split", "concatenated", "repeated", "value first", "unknown", "oneof", "shuffled", "extra")

    def __init__(self, seed, quirks):
        self.random, self.quirks = random.Random(seed), quirks
        self.bits = 0  # if set, integers are no longer

    def does(self, quirk):
        return quirk in self.quirks and self.random.random() < 0.4

    def join(self, parts, quirk="unknown"):
        unknown = [b"\x48\x96\x01", b"\x51" + bytes(8), field(900, b"\xff"), b"\x5d" + bytes(4), b"\x10\x01"]
        unknown.append(b"\x63" + field(1, b"x") + b"\x6b\x08\x01\x6c" + b"\x64")  # nested groups
        return b"".join(part + (self.random.choice(unknown) if self.does(quirk) else b"") for part in parts)

    def cut(self, items, quirk):
        at = self.random.randint(0, len(items))
        return [items[:at], items[at:]] if self.does(quirk) else [items]

    def value(self, dtype):
        if dtype == "int64":
            if self.bits:
                return varint(self.random.getrandbits(self.random.randint(1, self.bits)))
            edge = self.random.choice([0, -1, 127, 128, 2**56 - 1, 2**56, 2**63 - 1, -(2**63)])
            return varint(self.random.choice([edge, self.random.getrandbits(self.random.randint(1, 64))]))
        if dtype == "str":
            return "".join(self.random.choices("abcdefgé€😀\0", k=self.random.randint(0, 12))).encode()
        return self.random.randbytes(4 if dtype == "float32" else self.random.choice([0, 1, 5, 200]))

    def values(self, dtype, values):
        if dtype in ("bytes", "str"):
            return field(1, self.join(field(1, value) for value in values))
        tag, parts = b"\x08" if dtype == "int64" else b"\x0d", []
        for run in self.cut(values, "split"):
            parts += [tag + value for value in run] if self.does("unpacked") else [field(1, b"".join(run))]
        return field(3 if dtype == "int64" else 2, self.join(parts))

    def feature(self, feature):
        """The fields of a Feature message."""
        if self.optional(feature) and self.random.random() < 0.15:
            return []
        count = feature.size if isinstance(feature, FixedLen) else self.random.choice([0, 1, 2, 3, 40])
        values = [self.value(feature.dtype) for _ in range(count)]
        parts = [self.values(feature.dtype, run) for run in self.cut(values, "split")]
        if self.does("oneof"):
            other = self.random.choice([dtype for dtype in KINDS if KINDS[dtype] != KINDS[feature.dtype]])
            parts[:0] = [self.values(dtype, [self.value(dtype)] * 3) for dtype in (feature.dtype, other)]
        return parts

    def optional(self, feature):
        return isinstance(feature, VarLen) or feature.nullable or feature.default is not None

    def entry(self, key, feature, listed):
        if listed:
            parts = [field(1, self.join(self.feature(feature))) for _ in range(self.random.randint(0, 3))]
        else:
            parts = self.feature(feature)
        values = [field(2, self.join(run)) for run in self.cut(parts, "split")]
        keys = [field(1, b"id")] * self.does("repeated") + [field(1, key.encode())]
        return field(1, self.join(values + keys if self.does("value first") else keys + values, "unknown in entries"))

    def part(self, number, features):
        items = [item for item in features.items() if not self.optional(item[1]) or self.random.random() < 0.85]
        others = list(FEATURES.values())
        items += [(key, self.random.choice(others)) for key in ("i", "idx", "ünused" * 4) if self.does("extra")]
        if self.does("shuffled"):
            self.random.shuffle(items)
        replaced = [(key, self.random.choice([feature, *others])) for key, feature in items if self.does("repeated")]
        entries = [self.entry(key, feature, number == 2) for key, feature in replaced + items]
        return [field(number, self.join(run)) for run in self.cut(entries, "concatenated")]

    def record(self, lists=None):
        self.bits = self.random.choice([0, 0, 21, 22])
        return self.join(self.part(1, FEATURES) + (self.part(2, lists) if lists else []))
