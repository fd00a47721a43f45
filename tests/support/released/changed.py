"""Pipelines over data that release 0.2.0 read otherwise. Run as record.py is, it records changed.json."""

import json
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import raydata_feed as rf

RECORDED = Path(__file__).with_suffix(".json")
ROWS, STEPS = 1500, 3
SKIP = {"on_error": "skip"}


def odd(id):
    """Whether a row holds what 0.2.0 could not read. None of the sample's does."""
    return id > 1100 and id % 7 == 0


def write(folder):
    ids = range(ROWS)
    (folder / "nan").write_text("".join(f'{{"id": {id}, "text": {"NaN" if odd(id) else "true"}}}\n' for id in ids))
    for name, value in {"whole": "17.0", "fraction": "1.5"}.items():
        lines = (f"{id},{value if odd(id) else 1},{'x' * 1000}\n" for id in ids)
        (folder / name).write_text("id,value,text\n" + "".join(lines))
    for name, values in {"longer": {"value": [1, 2, 3]}, "absent": {}}.items():
        with rf.TFRecordWriter(folder / name) as writer:
            for id in ids:
                writer.write({"id": id, **(values if odd(id) else {"value": [1, 2]})})
    (folder / "parquet").mkdir()
    for file in range(50):
        value = pa.array([1] * 30, pa.int64() if file == 1 else pa.int8())
        pq.write_table(pa.table({"id": ids[30 * file : 30 * file + 30], "value": value}), folder / f"parquet/{file:02}")
    for format in ("png", "bmp"):
        Image.new("RGB", (2, 2)).save(folder / f"image.{format}")


def images(folder):
    good, other = ((folder / f"image.{format}").read_bytes() for format in ("png", "bmp"))
    rows = rf.from_items({"id": id, "image": other if odd(id) else good} for id in range(ROWS))
    return rows.decode_image("image", **SKIP)


RESUMED = {
    "nan": lambda folder: rf.read_jsonl(folder / "nan", **SKIP),
    "whole": lambda folder: rf.read_csv(folder / "whole", **SKIP),
    "images": images,
}
REFUSED = {
    "fraction": lambda folder: rf.read_csv(folder / "fraction", **SKIP),
    "longer": lambda folder: rf.read_tfrecord(folder / "longer", **SKIP),
    "absent": lambda folder: rf.read_tfrecord(folder / "absent", **SKIP),
    "parquet": lambda folder: rf.read_parquet(folder / "parquet"),
}


def steps(data, resume=None):
    """The ids of each step of an epoch, and the checkpoint after it."""
    with rf.Feed(data.shuffle(seed=7).batch(20), epochs=1, resume=resume) as feed, feed.loader() as loader:
        return [(batch["id"].tolist(), loader.state_dict()) for batch in loader]


if __name__ == "__main__":
    entries = []
    with tempfile.TemporaryDirectory() as temporary:
        write(Path(temporary))
        for name, read in (RESUMED | REFUSED).items():
            (_, checkpoint), *rest = steps(read(Path(temporary)))[-STEPS - 1 :]
            assert checkpoint["version"] == 1
            entries.append(f'"{name}": {json.dumps({"checkpoint": checkpoint, "then": [ids for ids, _ in rest]})}')
    RECORDED.write_text("{\n" + ",\n".join(entries) + "\n}\n")
