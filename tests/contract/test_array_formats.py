"""Token, numpy and Arrow files keep a feed's promises, and read alike from a store."""

import numpy as np
import pyarrow as pa
import pytest
from arrays import documents, read_all, write_arrow, write_llmc, write_megatron
from feeding import run, sequence
from pyarrow import fs

import raydata_feed as rf
from raydata_feed.testing import check_source

IDS = np.arange(1200).reshape(400, 3)
TABLE = pa.table({"tokens": documents(400)})
KINDS = {  # how to write a file, its reader, and that one's options
    "windows": (lambda path: write_llmc(path, IDS.ravel().astype("u2")), rf.read_tokens, {"length": 7}),
    "eos": (lambda path: write_llmc(path, IDS.ravel().astype("u2") % 5), rf.read_tokens, {"eos": 0}),
    "megatron": (lambda path: write_megatron(path, documents(400)), rf.read_tokens, {}),
    "npy": (lambda path: np.save(path, IDS), rf.read_numpy, {}),
    "fortran": (lambda path: np.save(path, np.asfortranarray(IDS)), rf.read_numpy, {}),
    "npz": (lambda path: np.savez_compressed(path, x=IDS), rf.read_numpy, {}),
    "arrow": (lambda path: write_arrow(path, TABLE, 30), rf.read_arrow, {}),
    "feather": (lambda path: write_arrow(path, TABLE, 30, pa.ipc.new_file, compression="lz4"), rf.read_arrow, {}),
}


def written(kind, folder):
    """Makes the dataset from paths."""
    write, read, options = KINDS[kind]
    folder.mkdir()
    for name in "ab":
        write(folder / name)
    return lambda paths, **more: read(paths, key_column="key", **options, **more)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_promises(tmp_path, kind):
    check_source(written(kind, tmp_path / "data")(tmp_path / "data"))


@pytest.mark.slow
def test_ray_gives_the_same_order(tmp_path, ray_cluster):
    parts = [written(kind, tmp_path / kind)(tmp_path / kind).shuffle(buffer_bytes=20_000) for kind in KINDS]
    data = rf.mix(
        [part.map_batches(lambda rows: {"key": rows["key"]}) for part in parts], [1] * len(parts), until="first"
    )
    here, there = (run(data.batch(500), "key", epochs=1, mode=mode, readers=1) for mode in ("local", "ray"))
    assert sequence(here) == sequence(there) != []


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_on_disk_resumes_from_a_store(tmp_path, kind):
    read = written(kind, tmp_path / "data")
    stored = read("data", filesystem=fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()))
    here, there = (data.shuffle(buffer_bytes=20_000).batch(100) for data in (read(tmp_path / "data"), stored))
    steps = run(here, "key", epochs=1)
    assert sequence(run(there, "key", epochs=1, resume=steps[1][2])) == sequence(steps[2:])
    assert read_all(stored)[0].sort_by("key") == read_all(read(tmp_path / "data"))[0].sort_by("key")
