"""JPEGs that libjpeg complains of: those with whole pixels decode as in Pillow, and the others are refused."""

import re
import struct

import numpy as np
import pytest
from pictures import accepted, decoded, distance, photo, pillow, saved

END = b"\xff\xd9"


def segment(marker, body):
    return bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2) + body


def sampled(*sampling, interleaved=True, height=45, width=61):
    """Random blocks under a sampling that Pillow cannot write. Each has a DC and two AC coefficients."""
    rng, (across, down) = np.random.default_rng(0), np.max(sampling, axis=0)
    components = b"".join(bytes([id, 16 * h + v, 0]) for id, (h, v) in enumerate(sampling, 1))
    data = b"\xff\xd8" + segment(0xDB, b"\0" + b"\7" * 64)
    data += segment(0xC0, struct.pack(">BHHB", 8, height, width, len(sampling)) + components)
    data += segment(0xC4, b"\0\1" + bytes(15) + b"\3") + segment(0xC4, b"\x10\1\1" + bytes(14) + b"\4\0")
    units = -(-width // (8 * across)) * -(-height // (8 * down))
    scans = [(range(1, len(sampling) + 1), units * sum(h * v for h, v in sampling))]
    if not interleaved:
        sizes = [-(-width * h // (8 * across)) * -(-height * v // (8 * down)) for h, v in sampling]
        scans = [([id], size) for id, size in enumerate(sizes, 1)]
    for ids, blocks in scans:
        bits = "".join(f"0{a % 8:03b}0{b:04b}0{c:04b}10" for a, b, c in rng.integers(16, size=(blocks, 3)))
        bits += "1" * (-len(bits) % 8)
        data += segment(0xDA, bytes([len(ids), *(byte for id in ids for byte in (id, 0)), 0, 63, 0]))
        data += int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0")
    return data + END


KINDS = {
    "baseline": saved(photo(), "JPEG"),
    "optimised": saved(photo(), "JPEG", optimize=True, subsampling=0),
    "grey": saved(photo().convert("L"), "JPEG"),
    "cmyk": saved(photo().convert("CMYK"), "JPEG"),
    "progressive": saved(photo(), "JPEG", progressive=True),
    "restarts": saved(photo(), "JPEG", restart_marker_blocks=1),
    "progressive restarts": saved(photo(), "JPEG", progressive=True, restart_marker_rows=1),
    "4x2": sampled((4, 2), (1, 1), (1, 1)),
    "3x1": sampled((3, 1), (1, 1), (1, 1)),
    "mixed": sampled((2, 2), (2, 1), (1, 2)),
    "a scan a component": sampled((2, 2), (1, 1), (1, 1), interleaved=False),
}


def first_coded_byte(data):
    scan = data.index(b"\xff\xda") + 2
    return scan + int.from_bytes(data[scan : scan + 2])


def without(marker, data):
    while (at := data.find(bytes([0xFF, marker]), 0, data.index(b"\xff\xda"))) > 0:
        data = data[:at] + data[at + 2 + int.from_bytes(data[at + 2 : at + 4]) :]
    return data


@pytest.mark.parametrize("kind", KINDS)
def test_harmless_faults_change_no_pixel(kind, capfd):
    whole = KINDS[kind]
    start = first_coded_byte(whole)
    values = [whole, whole + b"trailer", whole + KINDS["grey"], whole[:-1], whole[:-2], whole[:-2] + b"trailer"]
    for spare in (bytes(300), b"\x11" * 40, b"\xff" * 9, b"written by a camera"):
        values += [whole[:-2] + spare, whole[:-2] + spare + END, whole.replace(b"\xff\xc4", spare + b"\xff\xc4")]
    values.append(re.sub(rb"(?=\xff[\xd0-\xd7])", b"\x11" * 12, whole))
    values.append(whole[:2] + segment(0xE0, b"JFIF\0\7\0" + bytes(7)) + whole[2:] if kind != "cmyk" else whole)
    if "progressive" not in kind:
        values.append(whole[: start - 3] + bytes(3) + whole[start:])
    for image in decoded(values):
        assert distance(image, pillow(whole)).max() <= (kind == "cmyk")
    for size in (5, 11, 22):
        first, *others = decoded(values, size=size)
        assert all(distance(image, first).mean() < 2 for image in others)
    assert capfd.readouterr().err == ""


def test_other_whole_files_match_pillow():
    no_tables = without(0xC4, KINDS["baseline"])
    values = [no_tables, no_tables[:-2] + bytes(50) + END, without(0xEE, KINDS["cmyk"])]
    values.append(saved(photo(), "MPO", save_all=True, append_images=[photo().rotate(90)]))
    # With its own tables, a flat picture is a long run of zeros.
    flat = [photo().point(lambda _: 90).resize((16 * n, 64)) for n in range(1, 5)]
    values += [saved(image, "JPEG", optimize=True) for image in flat]
    assert any(data.endswith(bytes(4) + END) for data in values)
    for data, image in zip(values, decoded(values), strict=True):
        assert distance(image, pillow(data)).max() <= 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_file_is_refused_however_it_is_finished(kind):
    whole = KINDS[kind]
    markers = [found.start() for found in re.finditer(rb"\xff[\xc4\xda\xd3]", whole)]
    cuts = [*np.linspace(3, len(whole) - 6, 9, dtype=int), *markers[-4:]]
    values = []
    for cut in cuts:
        same_size = bytes(len(whole) - 2 - cut)
        values += [whole[:cut] + end for end in (b"", END, bytes(9000), bytes(9000) + END, same_size + END)]
    assert accepted(values) == []


@pytest.mark.parametrize("kind", ["baseline", "grey", "progressive", "restarts"])
def test_a_hole_is_refused(kind):
    whole = KINDS[kind]
    places = np.linspace(first_coded_byte(whole) + 5, len(whole) - 205, 20, dtype=int)
    values = [whole[:at] + filling + whole[at + 200 :] for at in places for filling in (b"", bytes(200))]
    assert accepted(values) == []


@pytest.mark.parametrize("kind", ["baseline", "optimised", "grey"])
def test_the_rest_of_a_picture_is_not_taken_for_spare_bytes(kind):
    whole = KINDS[kind]
    height = whole.index(b"\xff\xc0") + 5
    assert accepted([whole[:height] + rows.to_bytes(2) + whole[height + 2 :] for rows in (8, 16, 24, 32)]) == []
