"""Records checkpoints.json. It must be run with release 0.2.0 (commit 72d54e2), never with later code.

From tests/support, with that release built in RELEASE:  PYTHONPATH=RELEASE python -m released.record

It writes files/ only if that folder is missing, since gzip, Parquet and PNG bytes depend on their libraries' versions.
"""

import gzip
import io
import json
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import raydata_feed as rf
from released.cases import CASES, LARGE_CASES, RECORD
from released.data import FILES, example, scramble, write_large, write_small
from released.rows import run, summary

SHARDS = [range(0, 130), range(130, 145), range(145, 300)]

# In that release, a source's position is [[window, part, boundary sum], rows].
SHOWS = {
    None: lambda state: True,
    "last steps": lambda state: True,
    "later window": lambda state: state["position"][0][0] > 0,
    "later part": lambda state: state["position"][0][1] > 0,
    "boundary sum": lambda state: state["position"][0][2] != 0,
    "segments": lambda state: state["position"][0][0] > 0 and state["cuts"][0][0][2] > 0,
}


def text_of(id):
    return f"row {id} " + "ab" * (scramble(id) % 11)


def save(name, data):
    (FILES / name).parent.mkdir(parents=True, exist_ok=True)
    (FILES / name).write_bytes(gzip.compress(data, mtime=0) if name.endswith(".gz") else data)


def tfrecord_of(ids):
    with tempfile.TemporaryDirectory() as folder:
        with rf.TFRecordWriter(Path(folder) / "shard") as writer:
            for id in ids:
                writer.write(example(id, text_of(id)))
        return (Path(folder) / "shard").read_bytes()


def tar_of(ids):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for id in ids:
            for extension, content in (("cls", str(id % 10)), ("txt", text_of(id))):
                member = tarfile.TarInfo(f"{id:04}.{extension}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content.encode()))
    return data.getvalue()


def parquet_of(ids, group_rows):
    data = io.BytesIO()
    pq.write_table(pa.table({"id": ids, "text": list(map(text_of, ids))}), data, row_group_size=group_rows)
    return data.getvalue()


def png_of(id):
    data = io.BytesIO()
    pixels = np.array([scramble(id * 108 + place) % 256 for place in range(108)], "uint8")
    Image.fromarray(pixels.reshape(6, 6, 3)).save(data, "PNG")
    return data.getvalue()


def write_files():
    for shard, ids in enumerate(SHARDS):
        csv = "".join(f'{id},"{text_of(id)}{"," if id % 9 else chr(10)}end"\n' for id in ids)
        jsonl = "".join(json.dumps({"id": id, "text": text_of(id)}) + "\n" for id in ids)
        records = np.array([(id, [scramble(id + place) % 999 for place in range(6)]) for id in ids], RECORD)
        save(f"tfrecord_gzip/part-{shard}.tfrecord.gz", tfrecord_of(ids))
        save(f"csv_gzip/part-{shard}.csv.gz", f"id,text\n{csv}".encode())
        save(f"jsonl_gzip/part-{shard}.jsonl.gz", jsonl.encode())
        save(f"text_gzip/part-{shard}.txt.gz", "".join(text_of(id) + "\n" for id in ids).encode())
        save(f"webdataset_gzip/part-{shard}.tar.gz", tar_of(ids))
        save(f"fixed_length_gzip/part-{shard}.bin.gz", b"head" + records.tobytes())
        save(f"parquet/part-{shard}.parquet", parquet_of(ids, 3))
        save(f"parquet_large_groups/part-{shard}.parquet", parquet_of(ids, 80))
    for id in range(48):
        save(f"images/{'abc'[id % 3]}/{id:02}.png", png_of(id))
    for id in range(28):
        save(f"images_some_bad/{'ab'[id % 2]}/{id:02}.png", png_of(id)[: 50 if id in (4, 9) else None])


def record(name, case, folder):
    steps = run(case, folder, size=case.step_rows, readers=2)
    last = sum(epoch == 0 for epoch, _, _ in steps) - 1
    first = last - 3 if case.shows == "last steps" else last * 3 // 5
    chosen = {name: next(step for step in range(first, last) if SHOWS[case.shows](steps[step][2]))}
    if case.epoch_end:
        chosen[f"{name}@epoch_end"] = last
    if case.epochs > 2:
        chosen[f"{name}@second_epoch"] = last + 2
    return {key: {"checkpoint": steps[step][2], "then": summary(steps[step + 1 :])} for key, step in chosen.items()}


def main():
    if Path(rf.__file__).is_relative_to(Path(__file__).resolve().parents[3]):
        sys.exit(f"this needs a separate copy of release 0.2.0, and found {rf.__file__}")
    if not FILES.exists():
        write_files()
    recorded = {}
    with tempfile.TemporaryDirectory() as folder:
        write_small(Path(folder))
        write_large(Path(folder))
        for name, case in (CASES | LARGE_CASES).items():
            recorded |= record(name, case, Path(folder))
    entries = [
        f'{json.dumps(key)}: {{\n "checkpoint": {json.dumps(entry["checkpoint"])},\n "then": [\n  '
        + ",\n  ".join(map(json.dumps, entry["then"]))
        + "]}"
        for key, entry in recorded.items()
    ]
    (FILES.parent / "checkpoints.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")


if __name__ == "__main__":
    main()
