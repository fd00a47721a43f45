"""WebDataset tar files, from a file to the name and bytes of each member."""

import io
import tarfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import libarchive
import numpy as np

import raydata_feed as rf
from benchmarks.parsers.contest import OURS, Case, Contest, decoder

EXTENSIONS = ("bin", "cls")
SAMPLE = 4 * tarfile.BLOCKSIZE  # the bytes that a sample of two short members takes up


def samples(count: int, size: int, scale: float) -> Case:
    rng, file, members = np.random.default_rng(0), io.BytesIO(), {}
    with tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for index in range(max(1, int(count * scale))):
            for extension, content in zip(EXTENSIONS, (rng.bytes(size), b"%d" % index), strict=True):
                member = tarfile.TarInfo(f"{index:06}.{extension}")
                member.size, members[member.name] = len(content), content
                archive.addfile(member, io.BytesIO(content))
    return Case(file.getvalue(), members)


def ours(path: Path, _: None) -> Callable[[], Any]:
    return decoder(rf.read_webdataset(path, raw=True))


def with_tarfile(path: Path, _: None) -> Callable[[], Any]:
    def read() -> dict[str, bytes]:
        with tarfile.open(path, "r:") as archive:
            return {member.name: archive.extractfile(member).read() for member in archive}

    return read


def with_libarchive(path: Path, _: None) -> Callable[[], Any]:
    def read() -> dict[str, bytes]:
        with libarchive.file_reader(str(path), "tar", "none", block_size=1 << 20) as archive:
            return {entry.pathname: b"".join(entry.get_blocks(entry.size)) for entry in archive}

    return read


def same(result: Any, members: dict[str, bytes]) -> bool:
    if not isinstance(result, dict):
        rows = [row for batch in result for row in batch.to_pylist()]
        result = {f"{row['__key__']}.{extension}": row[extension] for row in rows for extension in EXTENSIONS}
    return bool(result == members)


def hard_cases() -> dict[str, Case]:
    whole, at = samples(20, 100, 1).content, 10 * SAMPLE
    return {
        "a file cut between two samples": Case(whole[:at], None),
        "a damaged header": Case(whole[:at] + b"X" + whole[at + 1 :], None),
        "a sample overwritten with zeros": Case(whole[:at] + bytes(SAMPLE) + whole[at + SAMPLE :], None),
    }


TAR = Contest(
    {OURS: ours, "tarfile": with_tarfile, "libarchive-c": with_libarchive},
    {"1 KB samples": partial(samples, 3_000, 1_000), "100 KB samples": partial(samples, 400, 100_000)},
    hard_cases,
    same,
)
