"""The files that the released checkpoints point into. A checkpoint is bound to their names and sizes."""

import gzip
import shutil
from pathlib import Path

import raydata_feed as rf

FILES = Path(__file__).parent / "files"
GZIP_FORMATS = ["tfrecord", "csv", "jsonl", "text", "webdataset", "fixed_length"]


def scramble(number):
    return (number + 1) * 2654435761 % 2**32 >> 8


def example(id, text):
    """A serialized Example, encoded here so that no release of a writer can change its size."""

    def varint(number):
        return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)

    def field(number, value):
        return bytes([number << 3 | 2]) + varint(len(value)) + value

    def feature(name, kind, value):
        return field(1, field(1, name) + field(2, field(kind, field(1, value))))

    return field(1, feature(b"id", 3, varint(id)) + feature(b"text", 1, text.encode()))


def write_small(folder):
    """Copies the committed files, and adds a plain copy of each gzip file."""
    shutil.copytree(FILES, folder, dirs_exist_ok=True)
    for format in GZIP_FORMATS:
        (folder / format).mkdir()
        for path in (FILES / f"{format}_gzip").iterdir():
            (folder / format / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    shutil.copytree(folder / "csv", folder / "csv_partly_gzip", ignore=shutil.ignore_patterns("part-1*"))
    shutil.copy(FILES / "csv_gzip" / "part-1.csv.gz", folder / "csv_partly_gzip")


def write_large(folder):
    """Over 64 MiB of CSV and of TFRecord, which the release enters at guessed record boundaries."""
    (folder / "large_csv").mkdir()
    (folder / "large_tfrecord").mkdir()
    for shard in range(3):
        ids = range(shard * 12_000, (shard + 1) * 12_000)
        rows = [(id, f"w{scramble(id):08} " * (100 + scramble(id) % 200) + "end") for id in ids]
        lines = "".join(f"{id},{text}\n" for id, text in rows)
        (folder / "large_csv" / f"part-{shard}.csv").write_text("id,text\n" + lines)
        with rf.TFRecordWriter(folder / "large_tfrecord" / f"part-{shard}.tfrecord") as writer:
            for id, text in rows:
                writer.write(example(id, text))
