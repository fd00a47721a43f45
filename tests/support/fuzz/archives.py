"""WebDataset samples beside Python's tarfile."""

import io
import itertools
import re
import tarfile

import raydata_feed as rf
from fuzz.cases import pieces
from raydata_feed.formats.webdataset.tar import Kind, Members, TarFraming

WORDS = (b"\0", b" ", b"7", b"/", b".", b"x", b"L", b"K", b"g", b"\x80", b"\xff" * 12, b"7" * 11, b"9" * 20, b"\n")
WORDS += (b"12 size=513\n", b"12 path=a.b\n", bytes(512))
FIELDS = [(0, 16), (90, 100), (124, 136), (156, 157), (257, 265), (345, 500)]  # name, size, type, magic and prefix


def make_tar(case):
    """The archive, and where its entries' headers lie."""
    file, form = io.BytesIO(), case.choice([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
    with tarfile.open(fileobj=file, mode="w", format=form) as tar:
        for key in range(case.randint(1, 5)):
            stem = case.choice(["", "./", "a.b/", "größe/", "d" * 120 + "/"]) + str(key)
            for suffix in case.sample([".a", ".b.c", ""], case.randint(1, 3)):
                member = tarfile.TarInfo(stem + suffix)
                member.size = case.choice([0, 1, 511, 512, 700])
                tar.addfile(member, io.BytesIO(case.randbytes(member.size)))
        size = file.tell()
    padding = 2**20 + 512 * case.randrange(4) if case.one_in(100) else 1024
    data = file.getvalue()[:size] + bytes(padding)
    return data, [at for at in range(0, size, 512) if data[at + 257 : at + 262] == b"ustar"]


def mutate_tar(case, data, headers):
    """Mostly changes a header or the block after it, and gives the header a true checksum again."""
    at = case.choice(headers)
    block = bytearray(data[at : at + 1024])
    if len(block) < 1024 or case.one_in(5):
        return case.mutate(data, WORDS)
    start, stop = case.choice([*FIELDS, (512, 540), (512, 680)])
    block[start:stop] = case.mutate(bytes(block[start:stop]), WORDS).ljust(stop - start, b"\0")[: stop - start]
    if case.one_in(6):
        size = case.choice([0, 1, 512, 513, 4096, 2**20, 2**30, 2**33 - 1, 2**59, 2**63])
        block[124:136] = b"%011o\0" % size if size < 2**33 else b"\x80" + size.to_bytes(11, "big")
    if case.one_in(8):
        block[156] = case.choice(b"\x000125xXLKgS7")
    if not case.one_in(5):
        block[148:156] = b" " * 8
        block[148:155] = b"%06o\0" % sum(block[:512])
    return data[:at] + bytes(block) + data[at + 1024 :]


def members_of(data):
    """(name, content) of each file that has a key and an extension, by tarfile."""
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:", ignore_zeros=True, encoding="utf-8") as tar:
        files = [(item.name, item.offset_data, item.size) for item in tar if item.isreg()]
    named = ((name.encode(errors="surrogateescape"), data[start:][:size]) for name, start, size in files)
    return [(name, content) for name, content in named if re.fullmatch(rb"(?s)(.*/)?[^./]+\.[^/]+", name)]


def is_ambiguous(data, headers):
    """Whether the archive has something that the standard leaves open, and that tar programs read in different ways."""
    for at in headers:
        header, body = data[at : at + 512], data[at + 512 : at + 1024].rstrip(b"\0")
        if not re.fullmatch(rb"(?s) *[0-7]+[ \0]*|\x80.*", header[124:136]) or header[156:157] == b"g":
            return True
        try:
            entry = tarfile.TarInfo.frombuf(header, "utf-8", "surrogateescape")
        except tarfile.HeaderError:  # as for a mode or a time that is no number, which a reader of samples never needs
            return True
        extended = entry.type in b"xXLK"
        if extended != header.startswith(b"././@") or (extended and entry.size < len(body)):
            return True
        if header[345] and header[257:263] != b"ustar\0":
            return True
    return False


def check_tar(case):
    original, headers = make_tar(case)
    for _ in range(20):
        data = original
        for _ in range(case.choice([0, 1, 1, 1, 2, 4])):
            data = mutate_tar(case, data, headers)
        case.save(data)
        records, done = case.frame(TarFraming(holds_tars=False), data)
        members = Members.of(records)
        refused = not done or records.damaged.any() or members.problems.any() or (members.kinds == Kind.NO_DATA).any()
        case.counts.update({"files framed": 1, "refused": int(refused)})
        assert not (refused and data == original)
        if refused or is_ambiguous(data, headers):
            continue
        case.counts["compared"] += 1
        assert b"".join(pieces(records)) == data
        names = [members.names[a:b].tobytes() for a, b in zip(members.name_starts, members.name_stops, strict=True)]
        found = [(name, data[a:b]) for name, a, b in zip(names, members.starts, members.stops, strict=True)]
        assert found == members_of(data), [(n, len(c)) for n, c in set(found) ^ set(members_of(data))]
        keys = (re.match(rb"(?s)(.*/)?[^.]+", name)[0] for name in names)
        assert len(set(members.records)) == len(list(itertools.groupby(keys)))
    case.read(rf.read_webdataset, on_error=case.choice(["raise", "skip"]))
