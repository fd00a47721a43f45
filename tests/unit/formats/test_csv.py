"""read_csv: the meaning of files, options and errors. test_csv_blocks.py has the cutting of files into blocks."""

import csv
import datetime as dt
import gzip
import json
import random
import struct
from decimal import Decimal, localcontext
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
from csv_files import columns, read_contents, table
from fuzz.texts import nearest_float32

import raydata_feed as rf


@pytest.fixture
def read(tmp_path):
    return partial(read_contents, tmp_path)


def test_adult(samples):
    paths, names = sorted((samples / "csv/adult").glob("adult.*")), [f"c{index}" for index in range(15)]
    lines = [line.split(", ") for path in paths for line in path.read_text().splitlines() if ", " in line]
    expected = [[None if cell == "?" else int(cell) if cell.isdigit() else cell for cell in line] for line in lines]
    found = columns(rf.read_csv(paths, names=names, na_values=["?"]))
    assert len(expected) == 48_842
    assert list(map(list, zip(*found.values(), strict=True))) == expected


def test_air_quality(samples):
    path = samples / "csv/AirQualityUCI.csv"
    header, *lines = (line.split(";")[:15] for line in path.read_text().splitlines() if line.strip(";"))
    found = columns(rf.read_csv(path))
    assert list(found) == header
    expected = [[*line[:2], *(float(cell.replace(",", ".")) for cell in line[2:])] for line in lines]
    assert list(map(list, zip(*found.values(), strict=True))) == expected
    marked = columns(rf.read_csv(path, na_values=-200, types={"Date": "%d/%m/%Y"}))
    assert marked["Date"][0] == dt.date(2004, 3, 10)
    assert marked["C6H6(GT)"] == [None if value == -200 else value for value in found["C6H6(GT)"]]


def test_other_samples(samples):
    cases = sorted((samples / "csv/csv-spectrum/csvs").iterdir())
    assert len(cases) == 11
    for path in cases:
        expected = json.loads((path.parent.parent / "json" / f"{path.stem}.json").read_text())
        assert list(rf.read_csv(path, types=dict.fromkeys(expected[0], "str"))) == expected
        inferred = [{name: str("" if v is None else v) for name, v in row.items()} for row in rf.read_csv(path)]
        assert inferred == expected
    assert columns(rf.read_csv(samples / "csv/frictionless_bom.csv")) == {"id": [1, 2], "name": ["english", "中国人"]}
    assert columns(rf.read_csv(samples / "csv/frictionless_latin1.csv", encoding="latin-1"))["name"] == ["english", "©"]
    path = samples / "parquet/delta_encoding_optional_column_expect.csv"
    with path.open(newline="") as file:
        expected = list(csv.reader(file))[1:]
    assert [[str("" if v is None else v) for v in row.values()] for row in rf.read_csv(path)] == expected


CLEAN = "id,name,price,ok\n1,Ann Lee,1.5,true\n2,Bo,1234.25,false\n3,Cy,-3,true\n"
VALUES = {"id": [1, 2, 3], "name": ["Ann Lee", "Bo", "Cy"], "price": [1.5, 1234.25, -3.0], "ok": [True, False, True]}
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "declared": "\ufeffsep=^\r\n" + CLEAN.replace(",", "^"),
    "cr": CLEAN.replace("\n", "\r"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr-crlf": CLEAN.replace("\n", "\r\r\n"),
    "no-final-newline": CLEAN.rstrip(),
    "mark-and-quote": '\ufeff"id"' + CLEAN[2:],
    "title": "Sales\n" + CLEAN,
    "titles-with-commas": "Sales, by item\nExported: 1 May, 2024\n\n" + CLEAN,
    "padded-titles": "Sales,,,\nYear,2024,,\n,,,\n" + CLEAN,
    "remarks": "# a, b, c, d\n# more\n" + CLEAN,
    "empty-rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n") + "\x1a",
    "spaces": CLEAN.replace(",", ", "),
    "aligned": CLEAN.replace(",", "  ,  "),
    "all-quoted": '"' + CLEAN.replace(",", '", "').replace("\n", '"\n"')[:-1],
    "trailing-delimiters": CLEAN.replace("\n", ",,\n"),
    "trailing-in-rows": CLEAN.replace("e\n", "e,\n"),
    "joined": "\ufeff" + CLEAN.replace("3,Cy", "\ufeffid,name,price,ok\n3,Cy"),
    "decimal-commas": EUROPEAN,
    "quoted-decimal-commas": CLEAN.replace("1.5", '"1,5"').replace("1234.25", '"1234,25"'),
    "thousands": CLEAN.replace("1234.25", '"1,234.25"'),
    "thousands-dots": EUROPEAN.replace("1234", "1.234"),
    "thousands-spaces": EUROPEAN.replace("1234", "1\u202f234"),
    "thousands-apostrophes": CLEAN.replace("1234", "1'234"),
    "minus-sign": CLEAN.replace("-", "\u2212"),
    "letter-case": CLEAN.replace("true", "TRUE").replace("false", "False"),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("way", SAVED)
def test_files_as_people_save_them(read, way):
    assert columns(read(SAVED[way])) == VALUES


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("a\n1\n\n2", {}, {"a": [1, 2]}),
        ('a\nx y\n""\na\n', {}, {"a": ["x y", "", "a"]}),
        ("a,a,,a_2\n1,2,3,4\n", {}, {"a": [1], "a_3": [2], "column_3": [3], "a_2": [4]}),
        (",v\n0,5\n1,6\n", {}, {"column_1": [0, 1], "v": [5, 6]}),
        ("a,b\n x ,y\nz,w\n", {}, {"a": [" x ", "z"], "b": ["y", "w"]}),
        ('a,b\n5" disk,6"\n', {}, {"a": ['5" disk'], "b": ['6"']}),
        ('a\tb\n"Hi" I said\t1\n', {"quote": None}, {"a": ['"Hi" I said'], "b": [1]}),
        ("  a   b\n  1  2.5 \n", {"delimiter": " "}, {"a": [1], "b": [2.5]}),
        ("1,2\n3,4\n", {"header": False}, {"column_1": [1, 3], "column_2": [2, 4]}),
        ("\ufeff1,2\n", {"names": ["a", "b"]}, {"a": [1], "b": [2]}),
        ("B,A\n1,2\n", {"names": ["a", "b"]}, {"b": [1], "a": [2]}),
        ("x,y\n1,2\n", {"names": ["a", "b"], "header": True}, {"a": [1], "b": [2]}),
        ("x,y\nm,s\n1,2\n", {"names": ["a", "b"], "skip_rows": 2}, {"a": [1], "b": [2]}),
        ("land,2019\nNA,5\n", {"header": True}, {"land": ["NA"], "2019": [5]}),
        ("a,b,c\n1,x,3\n", {"columns": ["c", "a"]}, {"c": [3], "a": [1]}),
        ("a,b\n1,\nNA,NA\n,x\n", {}, {"a": [1, None, None], "b": ["", "NA", "x"]}),
        ("a,b\n1,?\n?,\n", {"na_values": ["?"], "defaults": {"a": 7, "b": "z"}}, {"a": [1, 7], "b": ["z", "z"]}),
        ("a,b,c\n,,1\n", {"defaults": [[0.5], [True], []]}, {"a": [0.5], "b": [True], "c": [1]}),
        ("zip,tel\n00123,+4915112345\n4,5\n", {}, {"zip": ["00123", "4"], "tel": ["+4915112345", "5"]}),
        (
            "a,b\n9223372036854775808,9007199254740993\n1,.5\n",
            {},
            {"a": [str(2**63), "1"], "b": [str(2**53 + 1), ".5"]},
        ),
        ("a,b\n007,18446744073709551615\n", {"types": ["int8", np.uint64]}, {"a": [7], "b": [2**64 - 1]}),
        ("d,e\n01/02/2024,2024-02-01\n", {}, {"d": ["01/02/2024"], "e": ["2024-02-01"]}),
        ("a,b\n101 202,192.168.100.200\n", {}, {"a": ["101 202"], "b": ["192.168.100.200"]}),
        ('a,b\n"1,234",0.5\n', {}, {"a": [1234], "b": [0.5]}),
        ("a;b\n1.234;0,5\n", {}, {"a": [1234], "b": [0.5]}),
        ("a;b\n1,234;x\n", {"decimal": ","}, {"a": [1.234], "b": ["x"]}),
        ('a,b\n"1,2",0.5\n', {"decimal": "."}, {"a": ["1,2"], "b": [0.5]}),
    ],
)
def test_meaning(read, content, options, expected):
    found = columns(read(content, **options))
    assert found == expected
    assert list(map(repr, found.items())) == list(map(repr, expected.items()))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("1,x\n2,y\n", {}, r"line 1.*names="),
        ("red,cat\nred,dog\nblue,cat\n", {}, r"names="),
        ("x,y\n1,2\n", {"names": ["a", "b"]}, r"header=True"),
        ("t,v\ns,m\n1,2\n3,4\n5,6\n", {}, r"line 2.*second header"),
        ("a,b\n,kg\nx,2\ny,4\nz,6\n", {}, r"line 2.*second header"),
        ("Places,\nname,city\nAnn,Rome\n", {}, r"line 1.*skip_rows="),
        ("a,b\n1,2\n3,4\nTotal,6\n", {}, r"line 4.*'Total'.*on_error="),
        ("a,b\n1,2\n3,?\n", {}, r"line 3.*na_values="),
        ("a,b\n1,2.5\n3,#DIV/0!\n", {}, r"line 3.*#DIV/0!"),
        ("a,b\n1,2.5\n3,(4.5)\n", {}, r"line 3.*'b'"),
        ("price\n1,5\n2,5\n", {}, r"delimiter="),
        ("names\nSmith, John\nDoe, Jane\n", {}, r"delimiter="),
        ("a b\n1 2\n", {}, r"delimiter=' '"),
        ('a,b\nx,5\ny,"1,234"\n', {}, r"line 3.*'1,234'.*decimal="),
        ("a;b\nx;1.234\n", {}, r"decimal="),
        ('a,b\n"1,2",0.5\n', {}, r"decimal="),
        ("a,b\r1,2\r3\r", {}, r"line 3.*1 fields.*2 columns"),
        ("a,b\n1,2\n3,4\n5,6,\n", {}, r"line 4.*3 fields"),
        ("a,b\nr1,1,2\nr2,3,4\n", {}, r"line 2"),
        ('a,b\n1,"x\n2,y\n', {}, r"line 2.*'b'.*never closed"),
        ('a,b\n1,"x" y\n', {}, r"quote=None"),
        ("a,b\n128,1\n", {"types": {"a": "int8"}}, r"'128'.*int8"),
        ("a,b\n1e39,1\n", {"types": {"a": "float32"}}, r"float32"),
        ("a,b\nx,1\n", {"defaults": {"a": 0}}, r"'x'.*int64"),
        ("a,b\n,1\n", {"defaults": [[], 0]}, r"line 2.*'a' is missing"),
        ("a,b\n30/02/2024,1\n", {"types": {"a": "%d/%m/%Y"}}, r"no date"),
        ("a,b\n01/02/2024,1\n", {"types": {"a": "date"}}, r"%d/%m/%Y"),
        ("", {}, r"empty.*names="),
        (b"a,b\n1,caf\xe9\n", {}, r"line 2.*'b'.*encoding="),
        (b"a,\xe9\n1,2\n", {}, r"line 1.*encoding="),
        (b"a,b\n1,\x81\n", {"encoding": "cp1252"}, r"line 2.*encoding="),
        ("a,b\n1,2\n".encode("utf-16"), {}, r"encoding='utf-16'"),
        ("a,b\n1,2\n".encode("utf-16-be"), {}, r"encoding="),
        ("a,b\n1,2\n", {"encoding": "utf-16"}, r"encoding="),
        ("\ufeffa,b\n1,2\n", {"encoding": "latin-1"}, r"mark of UTF-8"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-4], {}, r"truncated"),
    ],
)
def test_bad_or_ambiguous_files_name_the_cause(read, content, options, message):
    with pytest.raises(rf.DataError, match=r"0\.csv.*" + message):
        table(read(content, **options))


@pytest.mark.parametrize(
    "options",
    [
        {"names": "ab"},
        {"names": ["a", "a"]},
        {"header": 0},
        {"columns": ["z"]},
        {"types": {"z": "str"}},
        {"types": {"a": "complex64"}},
        {"types": {"a": "%d/%m"}},
        {"defaults": [1]},
        {"defaults": {"a": 0.5}, "types": {"a": "int64"}},
        {"delimiter": "::"},
        {"decimal": ";"},
        {"encoding": "hex"},
        {"skip_rows": -1},
    ],
)
def test_wrong_arguments(read, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options)).rstrip("s")):
        read("a,b\n1,2\n", **options)


@pytest.mark.parametrize("encoding", ["latin-1", "cp1252", "utf-16", "utf-16-be", "utf-32", "shift_jis", "utf-8-sig"])
def test_encodings(read, encoding):
    word = "ポ|表" if encoding == "shift_jis" else "caf\xe9|"
    text = f"{word[0]}|b\r\n" + "".join(f'"{word}\n{index}"|{index}\r\n' for index in range(3000))
    for content in (text.encode(encoding), gzip.compress(text.encode(encoding))):
        found = columns(read(content, encoding=encoding).shuffle(buffer_bytes=40_000))
        assert sorted(found["b"]) == list(range(3000))
        assert found[word[0]] == [f"{word}\n{index}" for index in found["b"]]


@pytest.mark.parametrize(
    ("type", "expected"), [("%Y%m%d", dt.date(2024, 1, 31)), ("timestamp", dt.datetime(2024, 1, 31))]
)
def test_the_default_of_a_date_is_a_real_one(read, type, expected):
    for default in ("20240131", "2024-01-31", expected):
        assert columns(read("a,b\n,1\n", types={"a": type}, defaults={"a": default}))["a"] == [expected]
    for default in ("", "31.01.2024", np.datetime64("NaT", "s")):
        with pytest.raises(ValueError, match=r"default of column 'a'.*ISO 8601"):
            read("a,b\n,1\n", types={"a": type}, defaults={"a": default})


def test_a_sampled_file_may_lack_a_text_column_that_has_a_default(read):
    data = read("id,name\n1,ann\n", "id\n2\n", defaults={"name": "?"})
    assert columns(data) == {"id": [1, 2], "name": ["ann", "?"]}
    assert columns(read("id,a\n1,5\n2,x\n", "id\n3\n", defaults={"a": ""}))["a"] == ["5", "x", ""]


def test_dates(read):
    content = "a,b,c\n2024-02-29,1969-12-31T23:00:00.25-02:00,3 Feb 24 12:05 AM\n0001-01-01,2100-03-01 04:05,\n"
    assert columns(read(content, types=["date", "timestamp", "%d %b %y %I:%M %p"])) == {
        "a": [dt.date(2024, 2, 29), dt.date(1, 1, 1)],
        "b": [dt.datetime(1970, 1, 1, 1, 0, 0, 250_000), dt.datetime(2100, 3, 1, 4, 5)],
        "c": [dt.datetime(2024, 2, 3, 0, 5), None],
    }


def test_files_share_one_schema(read):
    files = ["", "a,b\n1,x\n", "a,b\n", "Title\n\nb,a\ny,2.5\n", gzip.compress(b"b,a\r\nz,3")]
    assert columns(read(*files)) == {"a": [1.0, 2.5, 3.0], "b": ["x", "y", "z"]}
    assert columns(read("a,b\n1,2\n", "c,a\n9,3\n", columns=["a", "b"], defaults={"b": 0})) == {
        "a": [1, 3],
        "b": [2, 0],
    }
    for other, fault in [("a,c\n1,3\n", r"lacks.*'b'.*new.*'c'"), ("a;b\n1;2\n", "delimiter")]:
        with pytest.raises(rf.DataError, match=r"1\.csv.*" + fault):
            read("a,b\n1,2\n", other, on_error="skip")


def test_files_outside_the_sample_are_matched_by_name(tmp_path):
    for index in range(300):
        content = f"a,b\n{index},{-index}\n" if index % 7 else f"Title\nb,a\n{-index},{index}\n"
        (tmp_path / f"{index:03}.csv").write_text(content)
    assert columns(rf.read_csv(tmp_path)) == {"a": list(range(300)), "b": list(range(0, -300, -1))}


def test_files_with_no_rows(read):
    assert list(read("a,b\n")) == list(read("", names=["a"])) == list(read("\n\n", names=["a"])) == []


@pytest.mark.parametrize(
    ("usual", "late", "fix"),
    [
        ("17", "1.5", "'float64'"),
        ("17", "00123", "'str'"),
        ("17", "9" * 20, "'str'"),
        ("1.5", str(2**53 + 1), "'str'"),
        ("1.5", "007", "'str'"),
        ("17", "?", "na_values="),
        ("17", '"1,234"', "thousands="),
    ],
)
def test_a_late_value_that_breaks_the_type_of_large_data(read, usual, late, fix):
    data = read("text,n\n" + f'"two\r\nlines {"." * 100}",{usual}\n' * 12_000 + f"x,{late}\n", large=True)
    with pytest.raises(rf.DataError, match=r"0\.csv, line 24002.*column 'n'") as caught:
        table(data)
    assert late.strip('"') in caught.value.cause
    assert fix in caught.value.cause


def test_floats_are_correctly_rounded(read):
    rng, texts = (
        random.Random(0),
        ["0", "-0.0", "1e-400", "4.9e-324", "2.4703282292062328e-324", "1." + "0" * 900 + "1"],
    )
    with localcontext(prec=1200):
        for _ in range(3000):
            value = rng.gauss(0, 1) * 10.0 ** rng.randint(-44, 30) if rng.random() < 0.5 else rng.random()
            texts += [repr(value), f"{value:.{rng.randint(0, 20)}e}", f"{value:.{rng.randint(0, 27)}f}"]
            for type in (np.float32, np.float64):  # at and beside the midpoint of two floats
                middle = (Decimal(float(type(value))) + Decimal(float(np.nextafter(type(value), type(1))))) / 2
                texts += [f"{middle:e}", f"{middle:.18e}", f"{middle * (1 + Decimal('1e-900')):e}"[:1000]][
                    : 2 + (_ < 50)
                ]
    texts = [text for text in texts if len(text) < 1000]
    found = table(read("".join(f"{t},{t}\n" for t in texts), names=["a", "b"], types=["float64", "float32"]))
    assert [struct.pack("d", v) for v in found["a"].to_pylist()] == [struct.pack("d", float(t)) for t in texts]
    assert found["b"].equals(pa.chunked_array([pa.array(texts).cast(pa.float32())]))


def test_integers_of_every_length(read):
    values = [sign * (2**bits + step) for bits in range(63) for step in (-1, 0) for sign in (1, -1)]
    values += [2**63 - 1, -(2**63)]
    assert columns(read("a,b\n" + "".join(f"{v},{v}\n" for v in values))) == {"a": values, "b": values}


@pytest.mark.parametrize(("delimiter", "decimal"), [(",", "."), (";", ","), ("\t", "."), (" ", ".")])
def test_numbers_of_every_length_are_exact(tmp_path, delimiter, decimal):
    """Those of up to 15 bytes take a path of their own."""
    draw = random.Random(0)

    def digits(most):
        return "".join(draw.choices("0123456789", k=draw.randint(0, most)))

    def row():
        whole, signs = digits(18) or "0", draw.choices(["", "-", "-", "+"], k=3)
        reals = [digits(8) + "." + (digits(10) or "5"), (digits(15) or "0") + draw.choice(["", "."])]
        return [sign + text for sign, text in zip(signs, [whole, *draw.sample(reals, 2)], strict=True)]

    rows = [row() for _ in range(5000)]
    lines = (delimiter.join(fields).replace(".", decimal) for fields in [["whole", "double", "single"], *rows])
    (tmp_path / "a.csv").write_text("\n".join(lines))
    types = {"whole": "int64", "double": "float64", "single": "float32"}
    (batch,) = rf.read_csv(tmp_path, types=types, delimiter=delimiter, decimal=decimal).batch(5000)
    for name, texts, read in zip(types, zip(*rows, strict=True), (int, float, nearest_float32), strict=True):
        assert list(map(repr, batch[name].tolist())) == [repr(read(text)) for text in texts]
