import gzip
import importlib.metadata
import inspect
import io
import json
import os
import pty
import shlex
import signal
import struct
import subprocess
import sys
import tarfile
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydata_feed as rf
from raydata_feed.cli import main
from raydata_feed.cli.call import Call
from raydata_feed.cli.flags import OPTIONS, READERS

COMMAND = [sys.executable, "-m", "raydata_feed"]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command line in an empty folder, and gives its status, its output and its remarks as lines."""
    monkeypatch.chdir(tmp_path)

    def run(line, *more):
        status = main([*shlex.split(line), *map(str, more)])
        out, err = capsys.readouterr()
        assert all(line.isprintable() for line in (out + err).split("\n"))
        return status, out.splitlines(), err.splitlines()

    return run


def head(cli, line, *more):
    status, out, err = cli(f"head {line}", *more)
    assert status == 0, err
    return [json.loads(line, parse_constant=pytest.fail) for line in out]


def pasted(cli, line, *more):
    status, out, err = cli(f"inspect {line}", *more)
    assert status == 0, err
    names = {}
    exec("\n".join(out[out.index("") :]), names)
    return out, names["data"]


def records(path, rows):
    with rf.TFRecordWriter(path) as writer:
        for row in rows:
            writer.write(row)
    return Path(path).read_bytes()


def tar():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        member = tarfile.TarInfo("a.cls")
        member.size = 1
        archive.addfile(member, io.BytesIO(b"7"))
    return file.getvalue()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_formats_are_told_by_content(cli, pack):
    for format, content, first in [
        ("tfrecord", records("x", [{"a": 7}]), {"a": 7}),
        ("tfrecord", records("y", [b"hello world"]), {"record": "hello world"}),
        ("csv", b"a;b\n7;x\n8;y\n", {"a": 7, "b": "x"}),
        ("jsonl", b'\xef\xbb\xbf{"a": 7, "b": 1}\n{"a": 8, "b": 2}\n', {"a": 7, "b": 1}),
        ("text", b"Well, then.\nIt ends.\n", {"text": "Well, then."}),
        ("webdataset", tar(), {"__key__": "a", "cls": 7}),
        ("fixed-length", struct.pack(">4I2h", 0xB03, 1, 1, 2, 7, -2), {"image": [[7, -2]]}),
    ]:
        name = 'it\'s "a"\\\n\x1b[2J é'
        Path(name).write_bytes(pack(content))
        out, data = pasted(cli, "", name)
        assert out[0].split() == ["format", format] and out[3].split() == ["rows", str(data.count())]
        assert head(cli, "-n 1", name) == [first] and data.schema.names == list(first)


def test_every_reader_option_has_a_flag():
    options = {name for reader in READERS.values() for name in list(inspect.signature(reader).parameters)[1:]}
    assert options - {"filesystem"} == set(OPTIONS)  # a Python object; the command takes URIs


def test_flags_reach_the_reader_and_the_pasted_call(cli):
    Path("a.csv").write_bytes("title\n1|é|?\n2|x|2,5\n".encode("cp1252"))
    Path("a.jsonl").write_text('{"at": {"xs": [1], "other": 2}}\n')
    Path("a.bin").write_bytes(b"HEAD\1\2\3")
    records("a.tfrecord", [{"a=b": 1, "ids": [2]}])
    for line, first in [
        (
            "a.csv --encoding cp1252 --delimiter '|' --skip-rows 1 --no-header --names 'n,\"a,b\"' --names x "
            "--na-values ? --types n=str --defaults x=0.5 --decimal ,",
            {"n": "1", "a,b": "é", "x": 0.5},
        ),
        ("a.jsonl --types \"{'at': {'xs': ['int32']}}\"", {"at": {"xs": [1]}}),
        ("a.bin --header-bytes 4 --dtype \"[('y', 'u1'), ('x', 'u1', 2)]\"", {"y": 1, "x": [2, 3]}),
        (
            "a.tfrecord --features a=b=int64 --features 'ids=VarLen(\"int64\")' "
            "--features 'w=FixedLen(\"float32\", default=0.5)'",
            {"a=b": 1, "ids": [2], "w": 0.5},
        ),
    ]:
        assert head(cli, f"-n 1 {line}") == [first]
        assert next(iter(rf.load(pasted(cli, line)[1].batch(1), epochs=1, format="arrow"))).to_pylist() == [first]


def test_a_default_of_nan_keeps_a_column_of_floats(cli):
    Path("a.csv").write_text("a,b\n1,\n2,3.5\n")
    assert [row["b"] for row in head(cli, "a.csv --defaults b=nan")] == ["NaN", 3.5]


def test_the_fix_that_an_error_names_can_be_typed(cli):
    Path("a.csv").write_text("1,2\n3,4\n")
    assert "--no-header" in cli("head a.csv")[2][0] and len(head(cli, "a.csv --no-header")) == 2
    Path("a.jsonl").write_text('{"my n": 1}\n' * 2000 + '{"my n": " raw=True"}\n')
    status, _, (error,) = cli("inspect a.jsonl --types 'my n=int64'")
    fix = "--types 'my n=json'"
    assert status == 1 and "line 2001" in error and fix in error and '" raw=True"' in error
    assert pasted(cli, f"a.jsonl {fix}")[1].count() == 2001


def test_a_json_array_is_told_by_its_text(cli):
    rows = [{"call": {"when": "noon"}}, {"call": {"when": 1200, "to": [1.5, "x"]}}]
    Path("calls").write_text(json.dumps(rows, indent=2))
    assert head(cli, "calls") == rows
    assert ["call", "json"] in [line.split()[-2:] for line in cli("inspect calls")[1]]
    assert cli("verify calls")[0] == 0


def test_large_data_is_estimated_unless_counted(cli):
    Path("a.txt.gz").write_bytes(gzip.compress((b"x" * 9999 + b"\n") * 1000) * 8)
    assert "estimated" in cli("inspect a.txt.gz")[1][3]
    assert cli("inspect a.txt.gz --count")[1][3] == "rows     8,000"


def test_head_keeps_every_value_in_strict_json(cli):
    columns = {
        "f": (pa.array([5.1, float("nan"), -float("inf")], pa.float32()), [5.1, "NaN", "-Infinity"]),
        "i": (pa.array([2**64 - 1, 0, None], pa.uint64()), [2**64 - 1, 0, None]),
        "b": ([b"\xff\0", "é".encode(), b""], [{"base64": "/wA="}, "é", ""]),
        "s\x1b": (["\x1b[2J\x9b\x7f", "\u2028\u202e", "中"],) * 2,
        "d": ([Decimal("1.50"), Decimal("1E-8"), None], ["1.50000000", "0.00000001", None]),
        "t": (
            pa.array([[1], None, [None]], pa.list_(pa.timestamp("ns", "Europe/Paris"))),
            [["1970-01-01T00:00:00.000000001Z"], None, [None]],
        ),
        "day": (pa.array([1, 3_000_000, None], pa.date32()), ["1970-01-02", "10183-09-21", None]),
        "at": (pa.array([1, None, None], pa.time64("ns")), ["00:00:00.000000001", None, None]),
        "for": (pa.array([1500, -1, None], pa.duration("ms")), ["PT1.500S", "-PT0.001S", None]),
        "o": ([{"x": float("inf")}, None, {"x": None}], [{"x": "Infinity"}, None, {"x": None}]),
        "m": (
            pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int8())),
            [[{"key": "k", "value": 1}], [], None],
        ),
    }
    pq.write_table(pa.table({name: stored for name, (stored, _) in columns.items()}), "data")
    assert head(cli, "data") == [{name: shown[row] for name, (_, shown) in columns.items()} for row in range(3)]
    assert "中" in cli("head data")[1][2]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_head_minds_a_bad_row_only_among_those_it_prints(cli, pack):
    sound = records("x", [{"a": n} for n in (1, 2, 3, 4)])
    at = len(sound) * 3 // 4 - 1
    for name, content in {
        "a.csv": b"a,b\n1,x\n2,x\n3,x,x,x\n4,x\n",
        "a.jsonl": b'{"a":1}\n{"a":2}\n{"a":\n{"a":4}\n',
        "a.tfrecord": sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :],
    }.items():
        Path(name).write_bytes(pack(content))
        assert [row["a"] for row in head(cli, f"-n 2 {name}")] == [1, 2]
        status, out, err = cli(f"head -n 3 {name}")
        assert (status, len(out), len(err)) == (1, 2, 1) and name in err[0]
        assert [row["a"] for row in head(cli, f"{name} --on-error skip")] == [1, 2, 4]


@pytest.mark.parametrize("good", [0, 5])
def test_verify_lists_every_damaged_record(cli, good):
    record = records("x", [{"a": 1}])
    Path("a.tfrecord").write_bytes(record * good + (record[:-1] + bytes([record[-1] ^ 1])) * 2500)
    status, out, err = cli("verify a.tfrecord")
    assert status == 1 and f"2,500 faults; {good} good rows" in err[-1]
    assert [int(line.split("offset ")[1].split(":")[0]) // len(record) for line in out] == [*range(good, good + 2500)]
    assert cli("verify x")[:2] == (0, [])


def test_verify_goes_on_after_a_file_it_cannot_read(cli):
    Path("a.csv").write_bytes(b"PK\3\4\0\0")
    Path("b.csv").write_text("x,y\n1,2\n3,4,5,6\n7,8\n")
    Path("c.csv").write_text("p,q\n1,2\n")
    Path("d.csv").write_text("x,y\n1,2\n")
    status, out, err = cli("verify .")
    assert status == 1 and err == ["raydata-feed: 3 faults; 3 good rows in 4 files"]
    assert sorted(line.split(".csv")[0][-1] for line in out) == [*"abc"]


def test_verify_sees_an_idx_file_cut_between_records(cli):
    Path("labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 5) + bytes(3))
    status, (fault,), _ = cli("verify labels-idx1-ubyte")
    assert status == 1 and "declares 5 records, but the file has 3" in fault


def test_a_folder_of_images_is_decoded(cli):
    for name in ("cat/1.png", "cat/2.jpg", "dog/3.png"):
        Path(name).parent.mkdir(exist_ok=True)
        pytest.importorskip("PIL.Image").new("RGB", (8, 8)).save(name)
    Path("cat/1.txt").write_text("a caption")
    out, data = pasted(cli, ".")
    assert data.classes == ["cat", "dog"] and "classes  2: cat, dog" in out and cli("verify .")[0] == 0
    Path("cat/2.jpg").write_bytes(Path("cat/2.jpg").read_bytes()[:-40])
    status, (fault,), err = cli("verify .")
    assert status == 1 and "cat/2.jpg" in fault and "2 good rows" in err[0]


def test_verify_finds_each_bad_image_among_many_once(cli, monkeypatch):
    Path("cat").mkdir()
    pytest.importorskip("PIL.Image").new("RGB", (8, 8)).save(file := io.BytesIO(), "PNG")
    for number in range(200):
        Path(f"cat/{number:03}.png").write_bytes(file.getvalue() + bytes(number * 50))
    for number in 0, 101, 199:
        Path(f"cat/{number:03}.png").write_bytes(b"")

    def listed_then_one_removed(call, **options):
        data = opened(call, **options)
        Path("cat/100.png").unlink()
        return data

    opened = Call.open
    monkeypatch.setattr(Call, "open", listed_then_one_removed)
    status, faults, err = cli("verify .")
    assert status == 1 and "4 faults; 196 good rows in 200 files" in err[0]
    assert [fault.split(".png")[0][-3:] for fault in faults] == ["000", "100", "101", "199"]


def test_convert(cli):
    Path("a.csv").write_text("n,x\n" + "".join(f"{n},{n}.5\n" for n in range(10)))
    rows = [{"n": n, "x": n + 0.5} for n in range(10)]
    status, out, err = cli("convert a.csv --shards 3 records --compression gzip")
    assert status == 0 and len(out) == 3 and "float32" in err[0] and list(rf.read_tfrecord("records")) == rows
    assert cli("convert records out.parquet")[0] == 0 and pq.read_table("out.parquet").to_pylist() == rows
    assert "--overwrite" in cli("convert a.csv records")[2][0] and len(os.listdir("records")) == 3
    assert cli("convert a.csv records --overwrite")[0] == 0 and len(os.listdir("records")) == 1


def test_convert_says_that_a_name_does_not_choose_another_format(cli):
    Path("a.csv").write_text("n\n1\n")
    status, _, err = cli("convert a.csv b.jsonl")
    assert status == 0 and "folder of TFRecord" in err[0] and list(rf.read_tfrecord("b.jsonl")) == [{"n": 1}]


def test_convert_keeps_raw_records_and_feature_lists(cli):
    records("raw", [b"hello world"])
    with rf.TFRecordWriter("lists") as writer:
        writer.write_sequence({"id": 1}, {"steps": [4, 5]})
    for name in ("raw", "lists"):
        _, (shard,), _ = cli(f"convert {name} {name}-copy")
        assert Path(shard).read_bytes() == Path(name).read_bytes()


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("", 2, "COMMAND"),
        ("peek a.csv", 2, "invalid choice"),
        ("head a.csv -n -1", 2, "whole number"),
        ("head a.csv --types str", 2, "NAME=VALUE"),
        ("head a.csv --features 'x=FixedLen(print(1))'", 2, "--features"),
        ("head absent", 1, "no file matches"),
        ("head a.bin", 1, "--dtype"),
        ("head a.bin --format fixed-length", 1, "--dtype"),
        ("head a.csv --format fixed-length", 1, "--dtype"),
        ("head a.csv --raw", 1, "--raw does not apply to csv"),
        ("head a.csv --encoding nonsense", 1, "nonsense"),
        ("inspect a.csv a.jsonl", 1, "is jsonl"),
        ("inspect empty", 1, "empty"),
        ("convert a.csv a.jsonl", 1, "is a file"),
    ],
)
def test_an_error_is_one_line(cli, line, status, words):
    for name, content in {"a.csv": b"a\n1\n", "a.jsonl": b'{"a": 1}', "a.bin": b"\1\0\2", "empty": b""}.items():
        Path(name).write_bytes(content)
    found, out, (error,) = cli(line)
    assert (found, out) == (status, []) and words in error


def test_help(cli):
    assert all(cli(f"{name} --help")[0] == 0 for name in ("", "inspect", "head", "verify", "convert"))
    assert cli("--version") == (0, [importlib.metadata.version("raydata-feed")], [])


def test_public_samples(cli, samples):
    patterns = ("tfrecord/*", "mnist/*", "parquet/*", "webdataset/*", "jsonl/*", "csv/Air*")
    for path in (path for pattern in patterns for path in samples.glob(pattern)):
        assert list(head(cli, "-n 1", path)[0]) == pasted(cli, "", path)[1].schema.names
    assert [row["item"] for row in head(cli, "-n 4", samples / "mnist/t10k-labels-idx1-ubyte.gz")] == [7, 2, 1, 0]
    assert "rows     48,842" in pasted(cli, "--names", ",".join("abcdefghijklmno"), samples / "csv/adult")[0]


@pytest.mark.parametrize("status", [130, 141])
def test_ctrl_c_and_a_closed_pipe_are_quiet(tmp_path, status):
    (path := tmp_path / "a.jsonl").write_text('{"a": 1}\n' * 100_000)  # more than a pipe holds
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # A background job inherits an ignored SIGINT.
    heed = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen([*COMMAND, "head", "-n", "100000", path], **pipes, **heed) as process:
        assert process.stdout.readline() == b'{"a": 1}\n'
        if status == 130:
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", status)


def test_a_terminal_gets_a_progress_bar(cli, monkeypatch):
    records("a", [{"a": 1}])
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        assert cli("convert a out")[0] == 0
        shown = b""
        while b"wrote 1 row" not in shown:
            shown += screen.read(4096)
    assert b"#] 100% 1 row" in shown
