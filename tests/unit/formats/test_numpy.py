import datetime

import numpy as np
import pytest
from arrays import read_all, values
from tuning import tuned

import raydata_feed as rf
from raydata_feed.errors import Option

GRID = np.arange(600 * 6).reshape(600, 2, 3)
SAVERS = [np.savez, np.savez_compressed]


def test_npy_files_in_any_layout_and_width(tmp_path):
    layouts = [("<i4", "C"), (">i4", "C"), ("<i2", "F"), (">i4", "F"), (">i4", "F"), ("<i4", "C")]
    for number, (part, (dtype, order)) in enumerate(
        zip(np.split(GRID, [90, 200, 300, 450, 600]), layouts, strict=True)
    ):
        np.save(tmp_path / f"{number}.npy", part.astype(dtype, order))
    (tmp_path / "README.md").write_text("arrays")
    data = rf.read_numpy(tuned(tmp_path, batch_bytes=2000))
    (batch,) = data.batch(600)
    assert batch["item"].dtype == np.int32 and np.array_equal(batch["item"], GRID)
    assert sorted(values(data.shuffle(buffer_bytes=8000), "item")) == GRID.tolist()


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_structured_dtypes(tmp_path):
    fields = [
        ("größe", ">u2"),
        ("name", ">U3"),
        ("day", "M8[D]"),
        ("at", [("x", "f4")]),
        ("wide", "u1", 600),
        ("z", "c8"),
    ]
    records = np.zeros(2, np.dtype(fields, align=True))
    records[1] = (7, "añ", "2024-02-29", (0.5,), 9, 1j)
    records["day"][0] = "NaT"
    np.save(tmp_path / "a.npy", records)
    with pytest.raises(rf.DataError, match=r"'z' is complex64.*columns="):
        rf.read_numpy(tmp_path)
    first, second = read_all(rf.read_numpy(tmp_path, columns=["wide", "größe", "name", "day", "at"]))[0].to_pylist()
    assert second == {"wide": [9] * 600, "größe": 7, "name": "añ", "day": datetime.date(2024, 2, 29), "at": {"x": 0.5}}
    assert first["day"] is None


@pytest.mark.parametrize("save", SAVERS)
def test_npz(tmp_path, save):
    for number, ids in enumerate(np.split(np.arange(600), [250, 250])):
        save(tmp_path / f"{number}.npz", id=ids, grid=np.asfortranarray(GRID[ids]), text=ids.astype(f"U{number + 3}"))
    table = read_all(rf.read_numpy(tmp_path).shuffle(buffer_bytes=15_000))[0]
    assert table["id"].to_pylist() != list(range(600))
    assert table.sort_by("id").to_pydict() == {
        "id": list(range(600)),
        "grid": GRID.tolist(),
        "text": list(map(str, range(600))),
    }


def test_a_compressed_array_of_many_steps(tmp_path):
    rows = np.random.default_rng(0).integers(9, size=(700, 4096), dtype=np.uint8)
    np.savez_compressed(tmp_path / "a.npz", x=rows, zeros=np.zeros((700, 3000), np.uint8))
    (batch,) = rf.read_numpy(tmp_path).batch(700)
    assert np.array_equal(batch["x"], rows) and not batch["zeros"].any()
    data = bytearray((tmp_path / "a.npz").read_bytes())
    data[len(data) * 9 // 10] ^= 1
    (tmp_path / "a.npz").write_bytes(data)
    with pytest.raises(rf.DataError, match="copy the file again"):
        list(rf.read_numpy(tmp_path).batch(700))
    table, stats = read_all(rf.read_numpy(tmp_path, on_error="skip"))
    assert stats["rows_skipped"] == 700 - table.num_rows > 0


@pytest.mark.parametrize("other", [np.arange(2), np.float32(1), np.array([{}, {}, {}])])
def test_arrays_that_make_no_rows_are_refused_with_the_columns_that_do(tmp_path, other):
    np.savez(tmp_path / "a.npz", x=GRID[:3], y=np.arange(3), other=other)
    with pytest.raises(rf.DataError) as raised:
        rf.read_numpy(tmp_path, on_error="skip")
    assert raised.value.fixes == [Option("columns", ["x", "y"])]
    assert values(rf.read_numpy(tmp_path, columns=["y"]), "y") == [0, 1, 2]


def test_other_shapes_and_unknown_columns(tmp_path):
    np.save(tmp_path / "a.npy", GRID)
    with pytest.raises(ValueError, match="columns has 'x'"):
        rf.read_numpy(tmp_path, columns=["x"])
    np.save(tmp_path / "b.npy", GRID[:, :, :2])
    with pytest.raises(rf.DataError, match=r"b\.npy: column 'item'"):
        rf.read_numpy(tmp_path)


@pytest.mark.parametrize(
    ("change", "cause", "lost"),
    [
        (lambda data: data[:-8], "copy it again", 5),
        (lambda data: data * 2, "several arrays", 5),
        (lambda data: data[128:], "read_tokens", 1),
        (lambda data: data.replace(b"'descr'", b"'descr["), "header is damaged", 1),
        (lambda data: b"PK\x03\x04" + data, "list of arrays", 1),
    ],
)
def test_a_damaged_file(tmp_path, change, cause, lost):
    np.save(tmp_path / "a.npy", np.arange(5))
    (tmp_path / "b.npy").write_bytes(change((tmp_path / "a.npy").read_bytes()))
    with pytest.raises(rf.DataError, match=rf"b\.npy: .*{cause}"):
        rf.read_numpy(tmp_path)
    table, stats = read_all(rf.read_numpy(tmp_path, on_error="skip"))
    assert (table["item"].to_pylist(), stats["rows_skipped"]) == ([0, 1, 2, 3, 4], lost)
