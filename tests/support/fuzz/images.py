"""Targets for PNG, of every colour type, depth and filter, and for checking and cropping a JPEG's scans."""

import io
import struct
import zlib

import numpy as np
import simplejpeg
from PIL import Image

from raydata_feed import _native
from raydata_feed.stages.images.header import BadImage
from raydata_feed.stages.images.jpeg_scans import proved_whole
from raydata_feed.stages.images.png import Png

KINDS = {0: (1, [1, 2, 4, 8, 16]), 2: (3, [8, 16]), 4: (2, [8, 16]), 6: (4, [8, 16])}  # samples, and their depths
ADAM7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]


def check_jpegs(case):
    mode, size = case.choice(["L", "RGB", "CMYK"]), (case.randint(1, 40), case.randint(1, 40))
    noise = Image.frombytes(mode, (6, 6), case.randbytes(36 * len(mode)))
    options = {
        "progressive": case.one_in(2),
        "optimize": case.one_in(2),
        "subsampling": case.randrange(3),
        "restart_marker_blocks": case.randrange(3),
    }
    noise.resize(size).save(file := io.BytesIO(), "JPEG", quality=case.randint(1, 100), **options)
    assert proved_whole(file.getbuffer()) == file.getvalue()
    case.counts.update(pixels=size[0] * size[1])
    try:
        changed = memoryview(case.mutate(file.getvalue()))
        for data in (file.getbuffer(), changed):
            check_crop(case, data, sound=data is not changed)
        proved_whole(changed)
    except BadImage:
        case.counts.update(refused=1)


def check_crop(case, data, sound):
    """What is cut has the pixels of the whole, and what is damaged is not cut."""
    if _native.crop_jpeg(data, 0, 0, 1, 1) is None:
        assert _native.decode_jpeg_part(data, 0, 0, 1, 1) is None
        return
    whole = simplejpeg.decode_jpeg(data, strict=True)
    (top, bottom), (left, right) = (sorted(case.sample(range(side + 1), 2)) for side in whole.shape[:2])
    file, down, across, _, _ = _native.crop_jpeg(data, top, left, bottom - top, right - left)
    part = simplejpeg.decode_jpeg(file, strict=True)[top - down : bottom - down, left - across : right - across]
    assert np.array_equal(part, whole[top:bottom, left:right])
    own = _native.decode_jpeg_part(data, top, left, bottom - top, right - left)
    if own and sound:  # where damage makes sums overflow, libjpeg's own builds differ
        assert (np.frombuffer(own, np.uint8).reshape(*part.shape[:2], -1) == part).all()
    case.counts.update(cropped=1)


def check_pngs(case):
    colour, (count, depths) = case.choice(list(KINDS.items()))
    depth, interlaced, height, width = case.choice(depths), case.one_in(2), case.randint(1, 11), case.randint(1, 11)
    levels = case.choice([range(1 << depth), [0, 1, (1 << depth) - 1]])  # few levels make ties for Paeth's filter
    samples = np.reshape(case.choices(levels, k=height * width * count), (height, width, count))
    parts = [samples[top::down, left::across] for top, left, down, across in ADAM7] if interlaced else [samples]
    lines = b"".join(line for part in parts if part.size for line in filtered(case, part, depth))
    header = struct.pack(">IIBBHB", width, height, depth, colour, 0, interlaced)

    expected = samples[..., [0, 0, 0, 1]] if count == 2 else samples * max(255 // ((1 << depth) - 1), 1)
    assert np.array_equal(np.atleast_3d(decoded(header, lines)), expected)
    case.counts.update(pixels=height * width)
    try:
        decoded(*case.choice([(case.mutate(header), lines), (header, case.mutate(lines))]))
    except BadImage:
        case.counts.update(refused=1)


def filtered(case, part, depth):
    bits = part[..., None] >> np.arange(depth)[::-1] & 1
    plain = np.packbits(bits.reshape(len(part), -1), axis=1).astype(int)
    pixel = max(part.shape[2] * depth // 8, 1)
    padded = np.pad(plain, ((1, 0), (pixel, 0)))
    left, up, corner = neighbours = np.stack([padded[1:, :-pixel], padded[:-1, pixel:], padded[:-1, :-pixel]])
    paeth = np.choose(abs(left + up - corner - neighbours).argmin(axis=0), neighbours)
    for row, line in enumerate(plain):
        filter = case.randrange(5)
        guesses = [0 * left, left, up, (left + up) // 2, paeth][filter]
        yield bytes([filter, *(line - guesses[row]) % 256])


def decoded(header, lines):
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(lines), b"IEND"]
    framed = ((len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks)
    return Png(memoryview(b"\x89PNG\r\n\x1a\n" + b"".join(framed))).decode(1)
