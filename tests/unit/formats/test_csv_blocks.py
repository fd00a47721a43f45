"""read_csv on files cut into many blocks, where record boundaries are scanned for or guessed."""

import csv
import gzip
import io
import random

import pytest
from feeding import order, run, sequence
from tuning import as_if_large, tuned

import raydata_feed as rf

PIECES = ["a", "word ", ",", '"', "\n", "\r\n", "\r", "é", "7,x,y\n", '""', ',"', '",', " "]


@pytest.fixture(params=["scanned", "guessed"])
def boundaries(request):
    """Small files are always scanned; "guessed" treats them as large ones."""
    return as_if_large if request.param == "guessed" else tuned


def written(rows, **options):
    text = io.StringIO(newline="")
    csv.writer(text, **options).writerows([["id", "a", "b"], *rows])
    return text.getvalue().encode()


def tangled(count, seed=0, first=0):
    rng = random.Random(seed)
    texts = ("".join(rng.choices(PIECES, k=rng.choice([0, 1, 2, 5, 30]))) for _ in range(2 * count))
    return [[first + index, next(texts), next(texts)] for index in range(count)]


def rows_of(data):
    batches = list(data.batch(100_000))
    return [list(row) for batch in batches for row in zip(*(column.tolist() for column in batch.values()), strict=True)]


@pytest.mark.parametrize("options", [{}, {"quoting": csv.QUOTE_ALL, "lineterminator": "\r"}, {"delimiter": "\t"}])
def test_quoted_line_ends_equal_the_csv_module(tmp_path, boundaries, options):
    (tmp_path / "a.csv").write_bytes(written(tangled(4000), **options))
    with (tmp_path / "a.csv").open(newline="", encoding="utf-8") as file:
        expected = [[int(id), a, b] for id, a, b in list(csv.reader(file, **options))[1:]]
    assert rows_of(rf.read_csv(boundaries(tmp_path))) == expected
    assert sorted(rows_of(rf.read_csv(boundaries(tmp_path)).shuffle(buffer_bytes=60_000))) == expected


def test_quoted_line_ends_that_start_after_the_sample(tmp_path, boundaries):
    rows = [[index, "x" * 500, "y"] for index in range(2500)] + tangled(8000, first=2500)
    (tmp_path / "a.csv").write_bytes(written(rows))
    assert sorted(rows_of(rf.read_csv(boundaries(tmp_path)).shuffle(buffer_bytes=400_000))) == rows


@pytest.mark.parametrize("late", [False, True])
def test_a_value_that_holds_many_blocks_of_rows(tmp_path, boundaries, late):
    rows = [[index, "x" * 500, "y"] for index in range(3000)]
    rows[2500 if late else 5][1] = "7,x,y\n" * 30_000
    (tmp_path / "a.csv").write_bytes(written(rows))
    assert sorted(rows_of(rf.read_csv(boundaries(tmp_path)).shuffle(buffer_bytes=400_000))) == rows


def test_inch_marks_are_not_taken_for_closing_quotes(tmp_path, boundaries):
    rows = [
        [index, f'{index}"' if index % 9 == 0 else "x", 'a 5" disk' if index % 13 else "y"] for index in range(5000)
    ]
    (tmp_path / "a.csv").write_text("id,a,b\n" + "".join(f"{id},{a},{b}\n" for id, a, b in rows))
    assert sorted(rows_of(rf.read_csv(boundaries(tmp_path)).shuffle(buffer_bytes=60_000))) == rows


def test_resume_and_the_order_do_not_depend_on_guesses(tmp_path):
    (tmp_path / "a.csv").write_bytes(written(tangled(600)))
    (tmp_path / "b.csv.gz").write_bytes(gzip.compress(written(tangled(600, 1, 600))))

    def data(paths):
        return rf.read_csv(paths).shuffle(buffer_bytes=30_000).batch(100)

    steps = run(data(tmp_path), epochs=1)
    assert sorted(id for _, id in sequence(steps)) == list(range(1200))
    for step in (0, 6):
        assert sequence(run(data(as_if_large(tmp_path)), epochs=1, resume=steps[step][2], readers=3)) == sequence(
            steps[step + 1 :]
        )


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_skip_loses_only_the_damaged_rows(tmp_path, boundaries, caplog, pack):
    lines = [b'%d,"x",y\n' % index for index in range(3000)]
    damage = {10: b"10,x\n", 700: b'700,"x,y\n', 1400: b"oops,x,y\n", 2000: b"2000,\xff,y\n", 2999: b'2999,x,"y'}
    for index, line in damage.items():
        lines[index] = line
    (tmp_path / "a.csv").write_bytes(pack(b"id,a,b\n" + b"".join(lines)))
    data = rf.read_csv(boundaries(tmp_path), types={"id": "int64"}, on_error="skip").shuffle(buffer_bytes=40_000)
    with rf.Feed(data.batch(5000), epochs=1) as feed:
        ids = [id for batch in feed.loader() for id in batch["id"].tolist()]
        assert feed.stats()["rows_skipped"] == len(damage)
    assert sorted(ids) == [index for index in range(3000) if index not in damage]
    assert [caplog.text.count(f"line {index + 2},") for index in damage] == [1] * len(damage)


def test_keys_are_offsets(tmp_path):
    (tmp_path / "a.csv").write_bytes(b"id\n1\n\n22\n")
    assert order(rf.read_csv(tmp_path, key_column="key"), column="key") == ["a.csv:3", "a.csv:6"]


def test_a_line_past_the_limit(tmp_path, boundaries):
    rows = b"".join(b"%d,x\r\n" % index for index in range(1000))
    (tmp_path / "a.csv").write_bytes(b"id,a\n" + rows + b"5," + b"x" * (3 << 20) + b"\r\n" + rows)
    with pytest.raises(rf.DataError, match=r"line 1002.*limit of 1 MiB"):
        order(rf.read_csv(boundaries(tmp_path, csv_record_limit=1 << 20)))
    assert order(rf.read_csv(boundaries(tmp_path, csv_record_limit=1 << 20), on_error="skip")) == [*range(1000)] * 2


@pytest.mark.parametrize("quote", ['"', None])
def test_a_line_past_the_limit_in_a_stream(tmp_path, quote):
    (tmp_path / "a.csv").write_bytes(gzip.compress(b"id,a\n" + b"1,x\n" * 20 + b"5," + b"x" * (2 << 20) + b"\n6,x\n"))
    with pytest.raises(rf.DataError, match=r"line 22.*limit of 1 MiB"):
        order(rf.read_csv(tuned(tmp_path, csv_record_limit=1 << 20), quote=quote))


def test_mangled_files_give_rows_or_a_data_error(tmp_path):
    rng, outcomes = random.Random(0), set()
    for _ in range(150):
        content = bytearray(b'id,a,b\n1,"x""y",2.5e3\r\n-2,"1,234",true\n3,\xc3\xa9,\n' * 2)
        for _ in range(rng.randint(1, 8)):
            at = rng.randrange(len(content))
            content[at : at + rng.randint(0, 3)] = bytes(rng.choices(b'",;\t\r\n 0.e-\xef\0', k=rng.randint(0, 3)))
        (tmp_path / "a.csv").write_bytes(content)
        try:
            outcomes.add(bool(list(rf.read_csv(tmp_path))))
        except rf.DataError:
            outcomes.add("error")
    assert outcomes >= {True, "error"}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_rows_of_only_separators_and_repeated_headers_are_counted(tmp_path, boundaries, pack):
    lines = [b"%d,x,y\n" % index for index in range(3000)]
    extra = {0: b",,\n", 700: b"id,a,b\n", 701: b" , ,\r\n", 1500: b"\n", 2000: b"oops\n", 2001: b",,\n"}
    for index, line in extra.items():
        lines[index] += line
    (tmp_path / "a.csv").write_bytes(pack(b"id,a,b\n" + b"".join(lines) + b"\n\n"))
    source = rf.read_csv(boundaries(tmp_path), on_error="skip")
    for data in (source, source.shuffle(buffer_bytes=40_000), source.cache().shuffle(buffer_bytes=40_000)):
        with rf.Feed(data.batch(5000), epochs=2) as feed:
            assert [len(batch["id"]) for batch in feed.loader().steps(2)] == [3000] * 2
            assert (feed.stats()["rows_ignored"], feed.stats()["rows_skipped"]) == (2 * 4, 2 * 1)
