"""WebP, GIF, BMP and TIFF, Hugging Face's image column, and masks."""

import io
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
from pictures import accepted, decoded, distance, holding, photo, picture, pillow, saved, turned
from PIL import Image, ImageFile

import raydata_feed as rf

RGB = photo(21, 35)
RGBA = Image.merge("RGBA", [*RGB.split(), picture(21, 35).getchannel(0)])
FRAMES = {"save_all": True, "append_images": [RGB.rotate(180)]}


def tiff(samples, **options):
    tifffile.imwrite(file := io.BytesIO(), samples, **options)
    return file.getvalue()


def bmp(width, height, depth, coding, extra, pixels, colours=0):
    info = struct.pack("<IiiHHII8xII", 40, width, height, 1, depth, coding, len(pixels), colours, 0) + extra
    return b"BM" + struct.pack("<I4xI", 14 + len(info) + len(pixels), 14 + len(info)) + info + pixels


def inset_gif():
    data = saved(RGB, "GIF", transparency=3)
    frame = data.index(b",\0\0\0\0#\0")
    return data[:6] + struct.pack("<HH", 40, 30) + data[10 : frame + 1] + struct.pack("<HH", 2, 5) + data[frame + 5 :]


PALETTE = bytes(range(64))
RUNS = bmp(6, 2, 8, 1, PALETTE, b"\2\5\0\4\1\2\3\4\0\0\6\7\0\0\0\1", 16)
WHOLE = {
    "WebP": [
        *(saved(image, "WEBP", lossless=on) for image in (RGB, RGBA) for on in (False, True)),
        *(saved(Image.new("RGB", (640, 480), "red"), "WEBP", lossless=on) for on in (False, True)),
        *(saved(RGB, "WEBP", exif=turned(orientation)) for orientation in (3, 6)),
        saved(RGB, "WEBP", **FRAMES),
        saved(RGBA, "WEBP", lossless=True, **FRAMES),
    ],
    "GIF": [
        *(saved(RGB, "GIF", interlace=on) for on in (False, True)),
        saved(RGB.convert("L"), "GIF"),
        saved(RGB.quantize(4), "GIF", transparency=1, comment="hello"),
        saved(RGB, "GIF", **FRAMES),
        saved(RGB, "GIF")[:-1],
        saved(RGB, "GIF") + bytes(50),
        inset_gif(),
    ],
    "BMP": [
        *(saved(RGBA.convert(mode), "BMP") for mode in ("1", "L", "RGB", "RGBA")),
        saved(RGB.quantize(9), "BMP"),
        bmp(3, -2, 24, 0, b"", bytes(range(24))),
        bmp(3, 2, 4, 0, PALETTE, b"\x12\x30\0\0\xfe\xd0\0\0"),
        bmp(2, 2, 16, 0, b"", bytes(range(50, 250, 25))),
        bmp(2, 2, 16, 3, struct.pack("<3I", 0xF800, 0x7E0, 0x1F), bytes(range(50, 250, 25))),
        bmp(2, 1, 32, 3, struct.pack("<3I", 0xFF0000, 0xFF00, 0xFF), bytes(range(8))),
        bmp(6, 2, 4, 2, PALETTE, b"\2\x56\0\4\x12\x34\0\0\6\x78\0\1", 16),
        RUNS,
    ],
    "TIFF": [
        *(saved(RGBA.convert(mode), "TIFF") for mode in ("1", "L", "LA", "RGB", "RGBA", "CMYK")),
        *(saved(RGB, "TIFF", compression=name) for name in ("tiff_lzw", "tiff_adobe_deflate", "packbits", "jpeg")),
        *(saved(RGB, "TIFF", exif=turned(orientation)) for orientation in range(2, 9)),
        saved(RGB.convert("YCbCr"), "TIFF", compression="jpeg", exif=turned(3)),
        saved(RGB.convert("L"), "TIFF", compression="jpeg", exif=turned(7)),
        saved(RGB.convert("CMYK"), "TIFF", compression="tiff_lzw", exif=turned(6)),
        saved(RGB.convert("1"), "TIFF", compression="group4"),
        saved(RGB.quantize(9), "TIFF"),
        saved(RGB, "TIFF", **FRAMES),
        tiff(np.asarray(RGB), tile=(16, 16), compression="zlib", byteorder=">"),
        tiff(np.asarray(RGB), bigtiff=True),
        tiff(np.asarray(RGB), compression="jpeg"),
        tiff(np.moveaxis(np.asarray(RGB), 2, 0), photometric="rgb", planarconfig="separate"),
        tiff(np.asarray(RGB)[..., 0], photometric="miniswhite"),
        tiff(np.asarray(RGB)[..., 0] > 99, photometric="miniswhite"),
        tiff(np.asarray(RGB)[..., 0] // 16, bitspersample=4),
        tiff(np.asarray(RGBA.convert("RGBa")), extrasamples=["assocalpha"]),
    ],
}


@pytest.mark.parametrize("format", WHOLE)
def test_formats_match_pillow(format, capfd):
    values = WHOLE[format]
    for channels, mode in [(1, "L"), (3, "RGB"), (4, "RGBA")]:
        for index, image in enumerate(decoded(values, channels=channels)):
            assert distance(image, pillow(values[index], mode)).max() <= 1, index
    as_png = [saved(pillow(data)) for data in values]
    options = {"size": (9, 7), "crop": "random", "flip": True}
    assert distance(np.array(decoded(values, **options)), decoded(as_png, **options)).max() <= 1
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_tiff_keeps_16_bits(channels):
    deep = np.random.default_rng(0).integers(1 << 16, size=(5, 7, channels), dtype=np.uint16)
    values = [tiff(deep.squeeze(), byteorder=order, compression=name) for order in "<>" for name in (None, "lzw")]
    assert all(np.array_equal(image, deep) for image in decoded(values, channels=channels, dtype="uint16"))
    assert np.array_equal(decoded(values, channels=channels)[0], np.round(deep / 257))


COMPRESSED = {
    "lossy WebP": saved(photo(), "WEBP"),
    "lossless WebP": saved(photo(), "WEBP", lossless=True),
    "WebP with EXIF": saved(RGBA, "WEBP", exif=turned(6))[:-1] + b"\1",
    "GIF": saved(photo(), "GIF"),
    "animated GIF": saved(RGB, "GIF", **FRAMES),
    "BMP of runs": bmp(6, 60, 8, 1, PALETTE, b"\2\5\0\4\1\2\3\4\0\0" * 60 + b"\0\1", 16),
    "TIFF": saved(photo(), "TIFF", compression="tiff_lzw"),
    **{f"{name} TIFF, header first": tiff(np.asarray(photo()), compression=name) for name in ("lzw", "zlib", "jpeg")},
}
PLAIN = {"BMP": saved(photo(), "BMP"), "plain TIFF": saved(photo(), "TIFF")}


@pytest.mark.parametrize("kind", COMPRESSED | PLAIN)
def test_cut_files_are_refused(kind, capfd, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # as many training scripts do
    whole = (COMPRESSED | PLAIN)[kind]
    cuts = np.linspace(1, len(whole) - 60, 25, dtype=int)
    values = [whole[:cut] + end for cut in cuts for end in (b"", bytes(20), b"\0;", b"\0\1")]
    if kind in COMPRESSED:
        values += [whole[:cut].ljust(len(whole), b"\0") for cut in cuts]
    assert accepted([whole, *values]) == [0]
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("format", WHOLE)
def test_changed_headers_raise_nothing_but_data_errors(format):
    rng, values = np.random.default_rng(0), []
    for whole in WHOLE[format]:
        for at in rng.integers(min(len(whole), 160), size=12):
            values.append(whole[:at] + rng.bytes(1) + whole[at + 1 :])
    assert 0 < len(accepted(values, size=4)) < len(values)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (bmp(60_000, 60_000, 24, 0, b"", b""), "60000x60000 pixels, and the limit"),
        (b"GIF89a" + b"\x60\xea" * 2 + WHOLE["GIF"][0][10:], "60000x60000 pixels, and the limit"),
        (WHOLE["WebP"][-1][:24] + b"\x5f\xea\0" * 2 + WHOLE["WebP"][-1][30:], "60000x60000 pixels, and the limit"),
        (PLAIN["plain TIFF"].replace(b"\1\0\0\0=\0\0\0", b"\1\0\0\0\0\0\0\1", 1), "and the limit"),
        (tiff(np.zeros((4, 4), "f4")), "float"),
        (saved(RGBA, "TIFF", compression="jpeg"), "JPEG compression and an alpha channel"),
        (tiff(np.zeros((4, 4, 7), "u1"), photometric="minisblack", planarconfig="contig"), "7 channels"),
    ],
    ids=["large BMP", "large GIF", "large WebP", "large TIFF", "floats", "JPEG with alpha", "bands"],
)
def test_refusals_name_their_cause(data, cause):
    with pytest.raises(rf.DataError, match=cause):
        decoded([data])


def test_hugging_face_images_come_from_their_bytes_or_their_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = [picture(5, 6 + index) for index in range(4)]
    images[1].save("1.png")
    images[3].save("3.bmp")
    values = [
        {"bytes": saved(images[0]), "path": "absent.png"},
        {"bytes": None, "path": "1.png"},
        {"bytes": saved(images[2]), "path": None},
        {"bytes": None, "path": str(tmp_path / "3.bmp")},
    ]
    pq.write_table(pa.table({"image": [*values, None, {"bytes": None, "path": None}]}), "a.parquet")
    for data, expected in [
        (rf.read_parquet("a.parquet"), images),
        (rf.range(4).map(lambda row: {"image": values[row["id"]]}), images),
        (rf.from_items([{"image": {"bytes": None, "path": "1.png"}}]), images[1:2]),
        (rf.range(1).map(lambda row: {"image": {"path": "1.png"}}), images[1:2]),
        (rf.range(1).map(lambda row: {"image": {"bytes": values[0]["bytes"]}}), images[:1]),
    ]:
        rows = list(data.decode_image("image", on_error="skip"))
        assert all(np.array_equal(row["image"], image) for row, image in zip(rows, expected, strict=True))
    (tmp_path / "1.png").unlink()
    with pytest.raises(rf.DataError, match=r"names .*1\.png"):
        list(rf.read_parquet("a.parquet").decode_image("image", on_error="skip"))


CLASSES = np.random.default_rng(0).choice(np.array([0, 1, 7, 15, 255], "u1"), (30, 42))


def paletted(classes):
    mask = Image.fromarray(classes)
    mask.putpalette(np.random.default_rng(0).bytes(768))
    return mask


def masks(values, **options):
    return [row["image"] for row in holding(values).decode_image(mask="image", **options)]


def test_masks_are_their_indices_and_are_never_blended():
    values = [saved(paletted(CLASSES), format, optimize=False) for format in ("PNG", "GIF", "BMP", "TIFF")]
    values += [saved(paletted(CLASSES), transparency=255), saved(Image.fromarray(CLASSES))]
    values += [saved(Image.fromarray(CLASSES), "WEBP", lossless=True), tiff(CLASSES.astype("i4"))]
    for size, expected in [(None, CLASSES), ((10, 14), CLASSES[1::3, 1::3]), ((60, 42), CLASSES.repeat(2, axis=0))]:
        for mask in masks(values, size=size):
            assert mask.dtype == np.uint8 and np.array_equal(mask, expected)
    few = [saved(paletted(CLASSES % 2), bits=2), saved(Image.fromarray(CLASSES % 2 == 1))]
    assert np.array_equal(masks(few), [CLASSES % 2] * 2)


def test_masks_that_would_change_are_refused():
    deep = saved(Image.fromarray(CLASSES.astype("u2") * 4))
    assert np.array_equal(masks([deep], mask_dtype="int64")[0], CLASSES.astype(int) * 4)
    for data, cause in [(deep, "class 1020, so it needs a wider mask_dtype"), (saved(RGB), "colours and no palette")]:
        with pytest.raises(rf.DataError, match=cause):
            masks([data])
    with pytest.raises(ValueError, match="in one call"):
        masks([deep], flip=True)


@pytest.mark.parametrize(
    "options",
    [{}, {"resize_shorter": 60}, {"size": 24, "crop": "random"}, {"size": 24, "crop": "random", "resize_shorter": 40}],
)
def test_a_mask_is_cut_turned_and_skipped_with_its_image(options):
    ramp = np.add.outer(np.arange(30) * 2, np.arange(42) * 4).astype("u1")
    rows = [
        {"image": saved(Image.fromarray(ramp), exif=turned(way)), "label": saved(paletted(ramp), exif=turned(way))}
        for way in range(1, 9)
    ]
    rows[3:3] = [rows[0] | {"label": b"?"}, rows[0] | {"image": b"?"}, rows[0] | {"label": rows[5]["label"]}]
    data = rf.from_items(rows)
    pairs = list(data.decode_image("image", mask="label", channels=1, flip=True, on_error="skip", **options))
    assert len(pairs) == 8
    for row in pairs:
        assert distance(row["image"], row["label"]).max() <= 4
    with pytest.raises(rf.DataError, match="'label': the mask has 30x42 pixels, but its image has 42x30"):
        list(rf.from_items(rows[5:]).decode_image("image", mask="label", **options))
