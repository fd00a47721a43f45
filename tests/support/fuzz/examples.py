"""Examples and SequenceExamples beside the protobuf library, and TFRecord framing beside a plain reading of it."""

import functools
import gzip
import struct

from example_reference import FEATURES, LISTS, Writer, field, is_foreign, parse, reference_class, reference_row, varint
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

import raydata_feed as rf
from fuzz.cases import exact, pieces
from raydata_feed import _native
from raydata_feed.formats.tfrecord.example import FOREIGN_MESSAGE, ExampleParser
from raydata_feed.formats.tfrecord.framing import TFRecordFraming, frame_payload

WORDS = (b"\0", b"\x0a", b"\x12", b"\x1a", b"\x08", b"\x0d", b"\x0b", b"\x0c", b"\x0b\x0c", b"\x7f", b"\x80", b"\xff")
WORDS += (b"\x80" * 9, b"\xff" * 9 + b"\x01", b"\xff" * 10, b"\xff\xff\xff\xff\x0f", b"\xed\xa0\x80", b"\xf4\x8f\xbf")


def delimited_fields(message):
    """Where each field of a message starts and stops, with its tag and body, for as long as they have a length."""

    def number(at):
        stop = next(index for index in range(at, at + 5) if message[index] < 128) + 1
        return sum((byte & 127) << 7 * place for place, byte in enumerate(message[at:stop])), stop

    found, start = [], 0
    try:
        while message[start] & 7 == 2:
            tag, at = number(start)
            size, at = number(at)
            found.append((start, at + size, varint(tag), message[at : at + size]))
            start = at + size
    except (IndexError, StopIteration):
        pass
    return found


def mutate_message(case, message):
    """Changes a field at any depth and mends the lengths around it, so that the parser gets as far as the change."""
    fields = delimited_fields(message)
    if not fields or case.one_in(12):
        return case.mutate(message, WORDS)
    start, stop, tag, body = case.choice(fields)
    old, size = message[start:stop], varint(len(body))
    if case.one_in(5):
        new = case.choice(
            [
                b"",
                old * 2,
                field(case.randint(1, 4), old),
                field(case.randint(1, 4), body),
                field(1, case.choice(fields)[3]) + old,
                varint(case.randrange(40)) + size + body,
                tag + varint(len(body) + case.choice([-1, 1, 8, 128, 2**31, 2**32])) + body,
                tag + size[:-1] + bytes([size[-1] | 128]) + b"\0" + body,
            ]
        )
    else:
        body = mutate_message(case, body)
        new = tag + varint(len(body)) + body
    return message[:start] + new + message[stop:]


def make_records(case, count):
    """A parser of some features, and records of those and others, most of them mutated."""
    writer = Writer(case.random(), case.sample(Writer.QUIRKS, case.choice([0, 0, 1, 3, len(Writer.QUIRKS)])))
    writer.bits = case.choice([0, 0, 7, 21, 22])
    written = dict(case.sample(list(FEATURES.items()), case.choice([1, 2, 4, len(FEATURES)])))
    lists = dict(case.sample(list(LISTS.items()), case.choice([0, 0, 1, 3])))
    originals = [writer.join(writer.part(1, written) + (writer.part(2, lists) if lists else [])) for _ in range(4)]
    payloads = []
    for payload in case.choices(originals, k=count):
        for _ in range(case.choice([0, 1, 1, 1, 2, 5])):
            payload = mutate_message(case, payload)
        payloads.append(payload)
    features = dict(case.sample(list(written.items()), case.choice([len(written), case.randint(1, len(written))])))
    return ExampleParser(features, {} if case.one_in(5) else lists, exhaustive=case.one_in(5)), payloads


def as_read(payload, parser):
    """The payload, less the field for feature lists if none is read: to an Example that is an unknown field."""
    if parser.sequence_features or parser.exhaustive:
        return payload
    try:
        fields = UnknownFieldSet(Empty.FromString(payload))
    except DecodeError:
        return payload
    return b"".join(field(1, item.data) for item in fields if (item.field_number, item.wire_type) == (1, 2))


def expected_row(payload, parser):
    row = reference_row(as_read(payload, parser), parser)
    if row is not None and parser.exhaustive:
        record = reference_class(False).FromString(payload)
        for part, known in ((record.context, parser.features), (record.lists, parser.sequence_features)):
            if any(entry.key not in known for entry in part.items):
                return None
    return row


def check_examples(case):
    parser, payloads = make_records(case, 100)
    case.save(b"".join(map(frame_payload, payloads)))
    rows, errors = parse(parser, payloads, skip=True)
    causes, found = {error.index: error.cause for error in errors}, iter(rows.to_pylist())
    for index, payload in enumerate(payloads):
        expected = expected_row(payload, parser)
        if index not in causes:
            assert repr(list(next(found).values())) == repr(expected), payload  # as text, so that NaN equals NaN
        elif expected is not None:
            assert causes[index] == FOREIGN_MESSAGE, (payload, causes[index])
            assert is_foreign(as_read(payload, parser)), payload
        # Only a record that ends its buffer shows a read past its end.
        alone, _ = parser.parse(exact(payload), [0], [len(payload)], skip=True)
        assert alone.num_rows == (index not in causes), payload
    assert next(found, None) is None
    case.counts.update(records=len(payloads), refused=len(errors))


@functools.cache
def crc_of_byte(value):
    for _ in range(8):
        value = value >> 1 ^ 0x82F63B78 * (value & 1)
    return value


@functools.lru_cache(256)
def checksum(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = crc >> 8 ^ crc_of_byte(crc & 255 ^ byte)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def header(length):
    packed = struct.pack("<Q", length % 2**64)
    return packed + checksum(packed)


def seal(payload):
    return header(len(payload)) + payload + checksum(payload)


def plain_reading(data):
    """The records up to the first break, and whether there is none."""
    records = []
    while (
        len(data) >= 16
        and data[:12] == header(length := int.from_bytes(data[:8], "little"))
        and length + 16 <= len(data)
    ):
        records.append(data[: length + 16])
        data = data[length + 16 :]
    return records, not data


def damage_file(case, records):
    records, at = list(records), case.randrange(len(records))
    length = len(records[at]) - 16
    match case.randrange(4):
        case 0:  # a false length with a true checksum
            claimed = case.choice([0, length - 1, length + 1, length + 16, 2**30, 2**30 + 1, 2**32, 2**63 - 8, -1, -16])
            records[at] = header(claimed) + records[at][12:]
        case 1:
            records[at] = case.mutate(records[at][:12]) + records[at][12:]
        case _:
            records[at] = case.mutate(records[at], [bytes(12), header(0), seal(b""), case.choice(records)])
    return records


def check_tfrecord(case):
    parser, payloads = make_records(case, 6)
    payloads += [case.randbytes(case.choice([0, 1, 7, 8, 9, 800, 25_000 * case.one_in(20)]))] * case.one_in(3)
    payloads += [seal(payloads[0]) * 2] * case.one_in(4)
    case.shuffle(payloads)
    for _ in range(20):
        parts = list(map(seal, payloads))
        for _ in range(case.choice([0, 1, 1, 2, 4])):
            parts = damage_file(case, parts)
        case.save(data := b"".join(parts))
        expected, unbroken = plain_reading(data)
        records, done = case.frame(TFRecordFraming(), data)
        assert (pieces(records), done) == (expected, unbroken)
        assert records.damaged.tolist() == [record != seal(record[12:-4]) for record in expected]
        end = _native.find_tfrecord_end(exact(data), len(data))
        assert end == -1 or checksum(data[12 : end - 4]) == data[end - 4 : end]
        case.counts.update({"files framed": 1, "refused": int(not done or records.damaged.any())})

    sound = [record[12:-4] for record in expected if record == seal(record[12:-4])]
    clean = unbroken and len(sound) == len(expected)
    case.save(gzip.compress(data, mtime=0) if case.one_in(4) else data)
    assert case.read(rf.read_tfrecord, raw=True) == (([{"record": item} for item in sound], 0) if clean else None)
    if result := case.read(rf.read_tfrecord, raw=True, on_error="skip"):
        found = [row["record"] for row in result[0]]
        assert found[: len(sound)] == sound
        assert all(seal(payload) in data for payload in found)
        assert bool(result[1]) != clean
    if case.one_in(2):
        case.read(rf.read_tfrecord, on_error="skip")
    elif result := case.read(rf.read_tfrecord, features=parser.features, sequence_features=parser.sequence_features):
        parser = ExampleParser(parser.features, parser.sequence_features)
        assert repr([list(row.values()) for row in result[0]]) == repr([expected_row(item, parser) for item in sound])
