"""Decoding only a part of a JPEG gives the pixels of a whole decode, and misses no damage."""

import itertools

import numpy as np
import pytest
from pictures import accepted, noise, photo, saved
from PIL import Image

from raydata_feed import _native
from raydata_feed.stages.images.header import BadImage, Box
from raydata_feed.stages.images.jpeg import Jpeg, decode_cut


def random_box(rng, height, width):
    (top, bottom), (left, right) = (sorted(rng.choice(side + 1, 2, replace=False).tolist()) for side in (height, width))
    return Box(top, left, bottom - top, right - left)


def pixels_in(box, file, held):
    return decode_cut(file)[box.top - held.top :, box.left - held.left :][: box.height, : box.width]


@pytest.mark.parametrize(("mode", "subsampling"), [("L", 0), ("L", 2), ("RGB", 0), ("RGB", 1), ("RGB", 2)])
def test_a_part_has_the_pixels_of_the_whole(mode, subsampling):
    rng = np.random.default_rng(subsampling)
    for quality, optimize, restarts in itertools.product([5, 75, 100], [False, True], [0, 1, 5]):
        height, width = rng.integers(1, 90, 2).tolist()
        image = (noise if restarts else photo)(height, width).convert(mode)
        options = {"optimize": optimize, "restart_marker_blocks": restarts, "subsampling": subsampling}
        data = saved(image, "JPEG", quality=quality, **options)
        whole = decode_cut(data)
        for box in (random_box(rng, height, width) for _ in range(8)):
            file, held = Jpeg(memoryview(data)).cut_out(box)
            assert np.array_equal(pixels_in(box, file, held), pixels_in(box, data, Box(0, 0, *whole.shape[:2])))
            part = Jpeg(memoryview(data)).decode_part(box)
            assert np.array_equal(np.dstack([part] * 3) if mode == "L" else part, pixels_in(box, file, held))
            assert held.height <= box.height + 38 and held.width <= box.width + 38


@pytest.mark.parametrize(
    ("mode", "options"), [("CMYK", {}), ("RGB", {"progressive": True}), ("RGB", {"keep_rgb": True, "subsampling": 0})]
)
def test_other_kinds_are_decoded_whole(mode, options):
    image, box = Jpeg(memoryview(saved(noise(90, 90).convert(mode), "JPEG", **options))), Box(20, 30, 9, 8)
    assert image.cut_out(box) is None
    assert np.array_equal(image.decode_part(box), image.decode(1)[20:29, 30:38])


def test_a_changed_file_is_cut_only_if_it_decodes_whole():
    rng, cut = np.random.default_rng(0), 0
    data = saved(photo(50, 70), "JPEG", quality=90)
    has_decoder = _native.decode_jpeg_part(data, 0, 0, 1, 1) is not None  # only with AVX2
    for _ in range(1500):
        changed = bytearray(data)
        changed[rng.integers(2, 700 if rng.random() < 0.5 else len(data))] ^= 1 << rng.integers(8)
        try:
            image = Jpeg(memoryview(bytes(changed)))
        except BadImage:
            continue
        box = random_box(rng, image.height, image.width)
        part = image.cut_out(box)
        assert (part is None) == (image.cut_out(Box(0, 0, 1, 1)) is None)
        if has_decoder and image.width > 4:
            assert (part is None) == (_native.decode_jpeg_part(bytes(changed), *box) is None)
        if part:
            cut += 1
            assert np.array_equal(pixels_in(box, *part), pixels_in(box, bytes(changed), Box(0, 0, 0, 0)))
    assert 300 < cut < 1200


def test_damage_outside_the_crop_counts():
    data = saved(noise(400, 40), "JPEG", quality=95)
    end = len(data) * 9 // 10
    values = [data, data[:end], data[:end] + b"\xff\xd9", data[:end] + bytes(len(data) - end - 2) + b"\xff\xd9"]
    values += [data[:end] + bytes(512) + data[end + 512 :], data + b"trailer"]
    assert accepted(values, size=8, crop="center") == accepted(values) == [0, 5]


def test_black_and_white_blocks_keep_their_levels():
    blocks = Image.fromarray(np.indices((8, 8)).sum(axis=0).astype(np.uint8) % 2 * 255).resize((64, 64), Image.NEAREST)
    data, box = saved(blocks, "JPEG", quality=100, optimize=True), Box(20, 20, 30, 30)
    assert np.array_equal(
        pixels_in(box, *Jpeg(memoryview(data)).cut_out(box))[..., 0], np.asarray(blocks)[20:50, 20:50]
    )
