"""A crop of a JPEG, from bytes in memory to RGB pixels. Ours passes over the codes outside it, and checks them."""

import io
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
import simplejpeg
from PIL import Image

from benchmarks.parsers.contest import OURS, Case, Contest
from benchmarks.parsers.png import same
from raydata_feed.stages.images.crops import DRAWS, Cropping
from raydata_feed.stages.images.header import Box
from raydata_feed.stages.images.jpeg import Jpeg

START = b"\xff\xd8\xff\xe0"


def photos(count: int, height: int, width: int, quality: int, scale: float) -> Case:
    """Smooth colours with grain, one file after another. The case's schema is a random training crop of each."""
    rng, files, boxes = np.random.default_rng(0), [], []
    for _ in range(max(1, int(count * scale))):
        smooth = cv2.resize(rng.integers(224, size=(30, 40, 3), dtype=np.uint8), (width, height))
        grain = rng.integers(32, size=(height, width, 1), dtype=np.uint8)
        files.append(simplejpeg.encode_jpeg(smooth + grain, quality, colorsubsampling="420"))
        boxes.append(Cropping.checked(224, "random", None, False).cut(height, width, rng.random(DRAWS)).source)
    return Case(b"".join(files), list(map(pillow, files, boxes)), boxes)


def each_crop(decode: Callable[[bytes, Box], np.ndarray], path: Path, boxes: list[Box]) -> Callable[[], list]:
    files = [START + rest for rest in path.read_bytes().split(START)[1:]]
    return lambda: list(map(decode, files, boxes))


def within(pixels: np.ndarray, box: Box) -> np.ndarray:
    return pixels[box.top : box.top + box.height, box.left : box.left + box.width]


def ours(data: bytes, box: Box) -> np.ndarray:
    return Jpeg(memoryview(data)).decode_part(box)


def whole(data: bytes, box: Box) -> np.ndarray:
    return within(simplejpeg.decode_jpeg(data), box)


def opencv(data: bytes, box: Box) -> np.ndarray:
    return cv2.cvtColor(within(cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR), box), cv2.COLOR_BGR2RGB)


def pillow(data: bytes, box: Box) -> np.ndarray:
    return np.asarray(
        Image.open(io.BytesIO(data)).crop((box.left, box.top, box.left + box.width, box.top + box.height))
    )


def regions(path: Path, boxes: list[Box]) -> Callable[[], list]:
    """nvImageCodec's CPU back end, which has libjpeg-turbo decode only a region."""
    from nvidia import nvimgcodec

    decoder = nvimgcodec.Decoder(-99999, 1, [nvimgcodec.Backend(nvimgcodec.BackendKind.CPU_ONLY)])

    def decode(data: bytes, box: Box) -> np.ndarray:
        region = nvimgcodec.Region(box.top, box.left, box.top + box.height, box.left + box.width)
        return np.array(decoder.decode(nvimgcodec.CodeStream(data).get_sub_code_stream(region=region)))

    return each_crop(decode, path, boxes)


def hard_cases() -> dict[str, Case]:
    data, corner = photos(1, 375, 500, 95, 1).content, [Box(0, 0, 50, 50)]
    half = data[: len(data) // 2]
    return {
        "cut below the crop": Case(half, None, corner),
        "cut below the crop, and given an end marker": Case(half + b"\xff\xd9", None, corner),
    }


SIDES = {OURS: ours, "simplejpeg": whole, "OpenCV": opencv, "Pillow": pillow}
JPEG = Contest(
    {name: partial(each_crop, decode) for name, decode in SIDES.items()}
    | ({"nvImageCodec": regions} if find_spec("nvidia") and find_spec("nvidia.nvimgcodec") else {}),
    {"500x375": partial(photos, 60, 375, 500, 95), "2000x1500": partial(photos, 12, 1500, 2000, 75)},
    hard_cases,
    same,
)
