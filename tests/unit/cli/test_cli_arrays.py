import json

import numpy as np
import pyarrow as pa
import pytest
from arrays import values, write_arrow, write_llmc, write_megatron

import raydata_feed as rf
from raydata_feed.cli import main

ROWS = np.arange(12, dtype=np.uint16).reshape(4, 3)


@pytest.mark.parametrize(
    ("write", "flags", "format"),
    [
        (lambda path: write_megatron(path, ROWS.tolist()), [], "tokens"),
        (lambda path: write_llmc(path, ROWS.ravel()), ["--length", "3"], "tokens"),
        (lambda path: ROWS.tofile(path), ["--length", "3", "--dtype", "uint16"], "tokens"),
        (lambda path: np.savez_compressed(path, tokens=ROWS), [], "numpy"),
        (lambda path: write_arrow(path, pa.table({"tokens": ROWS.tolist()})), [], "arrow"),
        (lambda path: write_arrow(path, pa.table({"tokens": ROWS.tolist()}), 3, compression="lz4"), [], "arrow"),
    ],
)
def test_every_command(tmp_path, capsys, write, flags, format):
    def lines(command, *more):
        assert main([command, str(tmp_path / "data"), *flags, *more]) == 0
        return capsys.readouterr().out.splitlines()

    (tmp_path / "data").mkdir()
    write(tmp_path / "data" / "a")
    size = max(path.stat().st_size for path in (tmp_path / "data").iterdir() if path.suffix != ".idx")
    (tmp_path / "data" / "README.md").write_text("Four rows")
    shown, names = lines("inspect"), {}
    assert (shown[0], shown[2], shown[3]) == (f"format   {format}", f"bytes    {size:,}", "rows     4")
    exec("\n".join(shown[-2:]), names)
    assert values(names["data"], "tokens") == ROWS.tolist()
    assert [json.loads(line)["tokens"] for line in lines("head", "-n", "2")] == ROWS[:2].tolist()
    assert lines("verify") == []
    lines("convert", str(tmp_path / "parquet"))
    assert values(rf.read_parquet(tmp_path / "parquet"), "tokens") == ROWS.tolist()


def test_verify_names_each_damaged_file_and_errors_name_flags(tmp_path, capsys):
    for name in "abc":
        np.save(tmp_path / name, ROWS)
    (tmp_path / "b.npy").write_bytes((tmp_path / "b.npy").read_bytes()[:-1])
    assert main(["verify", str(tmp_path)]) == 1
    out, err = capsys.readouterr()
    assert "b.npy: it has 151 bytes" in out and "1 fault; 8 good rows in 3 files" in err
    ROWS.tofile(tmp_path / "bare.bin")
    assert main(["head", str(tmp_path / "bare.bin"), "--length", "3"]) == 1
    assert "--dtype uint16" in capsys.readouterr().err
