"""PNG, from bytes in memory to RGB pixels. Ours checks the chunks, inflates them with zlib, and undoes the filters."""

import io
import struct
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from benchmarks.parsers.contest import OURS, Case, Contest
from raydata_feed.stages.images.png import Png

SIGNATURE = b"\x89PNG\r\n\x1a\n"

cv2.setNumThreads(0)


def photos(count: int, height: int, width: int, scale: float) -> Case:
    """Smooth colours with some noise, as Pillow writes them, one file after another."""
    rng, file, images = np.random.default_rng(0), io.BytesIO(), []
    for _ in range(max(1, int(count * scale))):
        smooth = cv2.resize(rng.integers(248, size=(6, 8, 3), dtype=np.uint8), (width, height))
        images.append(smooth + rng.integers(8, size=smooth.shape, dtype=np.uint8))
        Image.fromarray(images[-1]).save(file, "PNG")
    return Case(file.getvalue(), images)


def each_image(decode: Callable[[bytes], np.ndarray], path: Path, _: None) -> Callable[[], list[np.ndarray]]:
    files = [SIGNATURE + rest for rest in path.read_bytes().split(SIGNATURE)[1:]]
    return lambda: list(map(decode, files))


def ours(data: bytes) -> np.ndarray:
    return Png(memoryview(data)).decode(1)


def opencv(data: bytes) -> np.ndarray:
    return cv2.cvtColor(cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED), cv2.COLOR_BGR2RGB)


def pillow(data: bytes) -> np.ndarray:
    image = Image.open(io.BytesIO(data))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def same(result: list[np.ndarray], images: list[np.ndarray]) -> bool:
    return len(result) == len(images) and all(map(np.array_equal, result, images))


def one_pixel(depth: int, colour: int, data: bytes, **extra: bytes) -> bytes:
    chunks = {"IHDR": struct.pack(">IIBBHB", 1, 1, depth, colour, 0, 0), **extra, "IDAT": data, "IEND": b""}
    named = [name.encode() + body for name, body in chunks.items()]
    return SIGNATURE + b"".join((len(each) - 4).to_bytes(4) + each + zlib.crc32(each).to_bytes(4) for each in named)


def hard_cases() -> dict[str, Case]:
    line, deep = zlib.compress(b"\0\1\2\3"), zlib.compress(b"\0\1\2\3\4\5\6")
    profile = b"name\0\0" + zlib.compress(b"no profile")
    return {
        "a harmless bad colour profile": Case(one_pixel(8, 2, line, iCCP=profile), [np.array([[[1, 2, 3]]])]),
        "16-bit RGB": Case(one_pixel(16, 2, deep), [np.array([[[0x102, 0x304, 0x506]]])]),
        "a colour that the palette lacks": Case(one_pixel(8, 3, zlib.compress(b"\0\5"), PLTE=b"\1\2\3"), None),
        "more data than the header says": Case(one_pixel(8, 2, deep), None),
    }


PNG = Contest(
    {OURS: partial(each_image, ours), "OpenCV": partial(each_image, opencv), "Pillow": partial(each_image, pillow)},
    {"32x32": partial(photos, 1_000, 32, 32), "500x375": partial(photos, 12, 375, 500)},
    hard_cases,
    same,
)
