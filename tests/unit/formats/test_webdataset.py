import gzip
import io
import pickle
import random
import tarfile

import pytest
from feeding import order, run, sequence
from tuning import as_if_large

import raydata_feed as rf
from raydata_feed.formats.source import Block, Report
from raydata_feed.formats.webdataset.source import WebDatasetSource


def read_tars(paths, **options):
    """Small files are split as large ones are."""
    return rf.read_webdataset(as_if_large(paths), **options)


def tar(members, format=tarfile.USTAR_FORMAT):
    """Members are (name, content), with None for a directory and a str for a link."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=format) as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                info.size = len(content)
            else:
                info.type, info.linkname = (tarfile.LNKTYPE, content) if content else (tarfile.DIRTYPE, "")
            archive.addfile(info, io.BytesIO(content) if info.size else None)
    return out.getvalue()


def members(count, folder="d"):
    """Samples whose members differ in size and order. Every seventh has no text."""
    rng, found = random.Random(0), []
    for id in range(count):
        sample = [("cls", b"%d\n" % id), ("bin", rng.randbytes(rng.choice([0, 512, 700, 3000]))), ("txt", b"t%d" % id)]
        sample = sample[: 3 if id % 7 else 2]
        found += [(f"{folder}/{id:04}.{name}", content) for name, content in rng.sample(sample, len(sample))]
        found += [(f"{folder}/sub.{id}", None)] * (id % 11 == 0)
    return found


def expected(found):
    rows = {}
    for name, content in found:
        if content is not None:
            key, _, extension = name.rpartition(".")
            row = rows.setdefault(key, {"__key__": key, "txt": None})
            row[extension] = {"cls": int, "txt": bytes.decode, "bin": bytes}[extension](content)
    return list(rows.values())


def save(folder, content, name="a.tar"):
    (folder / name).write_bytes(content)
    return folder / name


def read(data):
    """All rows, and the number skipped."""
    with rf.Feed(data.batch(4096), epochs=1) as feed:
        rows = [row for batch in feed.loader(format="arrow") for row in batch.to_pylist()]
        return rows, feed.stats()["rows_skipped"]


def in_blocks(path, step, **options):
    """The rows and the number skipped, with each block read alone."""
    source, report, rows = pickle.loads(pickle.dumps(WebDatasetSource(as_if_large(path), **options))), Report(), []
    size = path.stat().st_size
    for start in range(0, size, step):
        for batch in source.read([Block(0, start, min(start + step, size))], report):
            rows += batch.select(source.schema.names).to_pylist()
    return rows, report.skipped


def test_public_files_read_as_tarfile_reads_them(samples):
    for name, count in {"sample.tgz": 90, "compressed.tar": 3, "mpdata.tar": 100}.items():
        path, wanted = samples / "webdataset" / name, {}
        with tarfile.open(path) as archive:
            for member in filter(tarfile.TarInfo.isfile, archive):
                key, _, extension = member.name.partition(".")
                convert = {"cls": int, "txt.gz": lambda data: gzip.decompress(data).decode()}.get(extension, bytes)
                wanted.setdefault(key, {"__key__": key})[extension] = convert(archive.extractfile(member).read())
        assert read(read_tars(path))[0] == list(wanted.values())
        assert len(wanted) == count


@pytest.mark.parametrize(
    ("format", "folder"),
    [(tarfile.USTAR_FORMAT, "v1.0/" + "p" * 120), (tarfile.GNU_FORMAT, "g" * 700), (tarfile.PAX_FORMAT, "é.x" * 200)],
    ids=["ustar", "gnu", "pax"],
)
@pytest.mark.parametrize("step", [700, 4096, 50_001])
def test_a_sample_belongs_to_one_block_wherever_the_cuts_fall(tmp_path, format, folder, step):
    found = members(30, folder)
    assert in_blocks(save(tmp_path, tar(found, format)), step) == (expected(found), 0)


def test_plain_and_gzip_files_shuffle_and_resume(tmp_path):
    found = members(400)
    save(tmp_path, tar(found))
    save(tmp_path, gzip.compress(tar(found), 1), "b.tgz")
    assert read(read_tars(tmp_path))[0] == expected(found) * 2
    data = read_tars(tmp_path, key_column="key").shuffle(buffer_bytes=200_000).batch(100)
    steps = run(data, "key", epochs=1)
    assert len(set(sequence(steps))) == len(sequence(steps)) == 800
    assert sequence(run(data, "key", epochs=1, readers=1, resume=steps[4][2])) == sequence(steps[5:])


def nested(folder, place, inner, name):
    found = [(f"{id:04}.bin", b"x") for id in range(1100)]
    found[place] = (found[place][0], tar([(f"inner{id}.{name}", b"y") for id in range(inner)]))
    return save(folder, tar(found)), found


@pytest.mark.parametrize(("place", "inner", "name"), [(2, 40, "bin"), (1090, 2, "bin"), (1090, 40, "jpg")])
def test_a_member_may_hold_a_tar(tmp_path, place, inner, name):
    path, found = nested(tmp_path, place, inner, name)
    rows, _ = read(read_tars(path).shuffle(buffer_bytes=8000))
    assert sorted((row["__key__"] + ".bin", row["bin"]) for row in rows) == found


def test_a_late_inner_tar_that_looks_like_the_outer_is_read_right(tmp_path):
    path, found = nested(tmp_path, 1090, 40, "bin")
    for columns in (None, ["__key__", "bin", "tar"]):
        rows, _ = read(read_tars(path, columns=columns).shuffle(buffer_bytes=8000))
        assert sorted((row["__key__"] + ".bin", row["bin"]) for row in rows) == found


def test_a_member_far_larger_than_a_block_and_joined_archives(tmp_path):
    found = [(f"{id:04}.bin", bytes(3 << 20 if id == 1050 else 5)) for id in range(1100)]
    path = save(tmp_path, tar(found[:500]) + tar([]) + tar(found[500:]))
    assert [(row["__key__"] + ".bin", row["bin"]) for row in in_blocks(path, 100_000)[0]] == found


def test_extensions_give_types(tmp_path):
    sample = {"JPG": b"\xff", "seg.cls": b" -4\r\n", "json": b'\xef\xbb\xbf{"a": 1}', "npy.gz": gzip.compress(b"n")}
    found = [("README", b"r"), ("._k.JPG", b"m"), *((f"k.{name}", content) for name, content in sample.items())]
    path = save(tmp_path, tar([*found, ("l.jpg", b"")]))
    assert read(read_tars(path))[0] == [
        {"__key__": "k", "jpg": b"\xff", "json": '{"a": 1}', "npy.gz": b"n", "seg.cls": -4},
        {"__key__": "l", "jpg": b"", "json": None, "npy.gz": None, "seg.cls": None},
    ]
    assert read(read_tars(path, columns=list(sample), raw=True))[0][0] == sample
    with pytest.raises(ValueError, match="the first samples have"):
        read_tars(path, columns=[".jpg"])


def test_an_extension_first_seen_after_the_sample_is_reported(tmp_path):
    path = save(tmp_path, tar([(f"{id}.cls", b"1") for id in range(1100)] + [("1099.png", b"p")]))
    with pytest.raises(rf.DataError, match=r"offset 1125376: '1099.png' has an extension .* columns="):
        read(read_tars(path))
    assert order(read_tars(path, columns=["cls", "png"]), column="png") == [None] * 1099 + [b"p"]


def test_zipped_members_inflate_in_bounded_batches(tmp_path):
    zipped = gzip.compress(bytes(1 << 20))
    path = save(tmp_path, tar([(f"{id}.bin.gz", zipped) for id in range(80)]))
    sizes = [
        rows.nbytes for rows in WebDatasetSource(as_if_large(path)).read([Block(0, 0, path.stat().st_size)], Report())
    ]
    assert max(sizes) < 20 << 20 and sum(sizes) > 80 << 20


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([("b.cls", b"cat")], "member 'cls' holds b'cat', which is not an integer"),
        ([("b.txt", b"\xff")], "not UTF-8 text"),
        ([("b.txt.gz", gzip.compress(b"text")[:-3])], "cannot be unzipped"),
        ([("b.cls", "0.cls")], "is a link"),
        ([("b.cls", b"1"), ("b.CLS", b"2")], "in this sample twice"),
    ],
)
def test_a_bad_member_loses_only_its_sample(tmp_path, bad, message):
    found = [(f"{id}.cls", b"%d" % id) for id in range(50)]
    path = save(tmp_path, tar([*found[:2], *bad, *found[2:]]))
    with pytest.raises(rf.DataError, match=f"a.tar, offset 2048: .*{message}"):
        read(read_tars(path))
    rows, skipped = read(read_tars(path, on_error="skip"))
    assert ([row["cls"] for row in rows], skipped) == (list(range(50)), 1)


@pytest.mark.parametrize("member", [0, 30, 31, 32, 59])
@pytest.mark.parametrize("wiped", [False, True])
def test_a_damaged_header_never_gives_part_of_a_sample(tmp_path, member, wiped):
    found = [(f"{id:02}.{name}", b"%d" % id) for id in range(20) for name in ("bin", "cls", "txt")]
    content, start = bytearray(tar(found)), member * 1024
    content[start + (0 if wiped else 140) : start + 141] = b"?" * (141 if wiped else 1)
    path = save(tmp_path, content)
    with pytest.raises(rf.DataError, match=r"header .* is damaged"):
        read(read_tars(path))
    rows, skipped = in_blocks(path, 1 << 20, on_error="skip")
    lost = [row["cls"] for row in expected(found) if row not in rows]
    assert skipped == 1 and member // 3 in lost and len(lost) == 20 - len(rows) <= 1 + wiped
    assert in_blocks(path, 2500, on_error="skip") == (rows, 1)


@pytest.mark.parametrize("size", [40 * 1024, 39 * 1024 + 100, 39 * 1024 + 513])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_truncated_tar_is_an_error(tmp_path, size, pack):
    path = save(
        tmp_path, pack(tar([(f"{id}.{name}", b"%d" % id) for id in range(30) for name in ("cls", "txt")])[:size])
    )
    with pytest.raises(rf.DataError, match=r"offset 38912: the tar file is truncated"):
        read(read_tars(path))
    rows, skipped = read(read_tars(path, on_error="skip"))
    assert ([row["cls"] for row in rows], skipped) == (list(range(19)), 1)


def test_a_sample_over_the_limit_is_refused_unread(tmp_path):
    huge = tarfile.TarInfo("huge.bin")
    huge.size = 9 << 30  # past what the octal field holds
    with open(tmp_path / "a.tar", "wb") as file:
        file.write(tar([("a.bin", b"a")])[:1024] + huge.tobuf(tarfile.GNU_FORMAT))
    with pytest.raises(rf.DataError, match="offset 1024: the sample is over the limit of 1,073,741,824"):
        read(read_tars(tmp_path))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"id,text\n" * 200, "not a tar file"),
        (b"{}", "not a tar file"),
        (tar([("a.jpg", b"j"), ("b.jpg", b"j"), ("a.cls", b"1")]), "the key 'a' comes again .*--sort=name"),
        (tar([(f"{id}.{('jpg', 'cls')[id % 2]}", b"1") for id in range(40)]), "hardly ever share .*--sort=name"),
    ],
    ids=["text", "short", "unsorted", "unsorted and large"],
)
def test_other_files_are_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(rf.DataError, match=message):
        read_tars(save(tmp_path, content))


def test_random_damage_gives_the_same_rows_in_any_blocks(tmp_path):
    rng, content = random.Random(1), tar(members(20, "é" * 60), tarfile.PAX_FORMAT)
    for _ in range(25):
        spoilt = bytearray(content)
        for _ in range(3):
            start, size = rng.randrange(10_000, len(content)), rng.choice([1, 200, 1500])
            spoilt[start : start + size] = rng.choice([bytes, rng.randbytes])(size)
        path, options = save(tmp_path, spoilt), {"on_error": "skip", "columns": ["__key__", "bin"]}
        assert in_blocks(path, 9000, **options) == in_blocks(path, 1 << 20, **options)
