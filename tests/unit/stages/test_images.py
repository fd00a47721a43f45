"""read_images and decode_image, with Pillow as the independent decoder."""

import json
import shutil
import struct
import zlib

import cv2
import numpy as np
import pytest
from feeding import order, run, sequence
from pictures import decoded, distance, holding, picture, pillow, saved
from PIL import Image

import raydata_feed as rf


def png(width, height, lines, colour=0, extra=()):
    header = struct.pack(">IIBBBBB", width, height, 8, colour, 0, 0, 0)
    chunks = [(b"IHDR", header), *extra, (b"IDAT", lines), (b"IEND", b"")]
    framed = (len(body).to_bytes(4) + name + body + zlib.crc32(name + body).to_bytes(4) for name, body in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def tree(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


JPEG, PNG = saved(picture(), "JPEG"), saved(picture())


def test_folder_gives_every_image_and_nothing_else(tmp_path):
    images = {"a-b/1.JPG": JPEG, "a/deep/er/2.Png": PNG, "a/empty.jpg": b"", "é/3.webp": b"?", "é/bare": JPEG}
    others = {"README": b"hi", "a/1.xml": b"<a/>", "a/._2.png": b"x", "a/x.bin": b"12", ".cache/4.jpg": JPEG}
    data = rf.read_images(tree(tmp_path, images | others), key_column="key")
    assert data.shuffle().classes == ["a", "a-b", "é"]
    rows = list(data)
    assert [(row["path"], row["image"]) for row in rows] == list(images.items())
    assert [row["label"] for row in rows] == [1, 0, 0, 2, 2]
    assert rows[0]["key"] == "a-b/1.JPG:0"
    assert order(rf.read_images(tmp_path, ["é", "absent", "a", "a-b"]), column="label") == [3, 2, 2, 0, 0]
    with pytest.raises(rf.DataError, match="empty") as caught:
        list(data.decode_image("image"))
    assert caught.value.path == str(tmp_path / "a/empty.jpg")


def test_a_lone_class_keeps_its_folder(tmp_path):
    (row,) = rf.read_images(tree(tmp_path, {"cat/x/1.jpg": JPEG}).as_uri())
    assert (row["path"], row["label"]) == ("cat/x/1.jpg", 0)


@pytest.mark.parametrize(
    ("names", "classes", "message"),
    [
        (["a/1.jpg", "2.jpg"], None, "in no class folder"),
        (["a/1.jpg", "b/notes.txt"], None, "holds no image"),
        (["a/1.jpg", "b/1.jpg"], ["a", "B"], "does not name it"),
        (["a/1.jpg"], ["a", "a"], "2 times"),
        (["a/1.txt"], None, "is an image"),
    ],
)
def test_unclear_folders_are_refused(tmp_path, names, classes, message):
    with pytest.raises(ValueError, match=message):
        rf.read_images(tree(tmp_path, dict.fromkeys(names, JPEG)), classes)


@pytest.mark.parametrize(
    ("roots", "paths", "labels"),
    [
        (["val", "train"], ["train/cat/1.jpg", "train/dog/2.png", "val/dog/3.jpg", "val/eel/x/4.jpg"], [0, 1, 1, 2]),
        (["*"], ["train/cat/1.jpg", "train/dog/2.png", "val/dog/3.jpg", "val/eel/x/4.jpg"], [0, 1, 1, 2]),
        (["train/*"], ["cat/1.jpg", "dog/2.png"], [0, 1]),
        (["train/dog", "train/cat/", "train/cat"], ["cat/1.jpg", "dog/2.png"], [0, 1]),
        (["*/*/*.jpg"], ["train/cat/1.jpg", "val/dog/3.jpg"], [0, 1]),
        (["train/dog/2.png"], ["dog/2.png"], [0]),
    ],
)
def test_lists_and_globs(tmp_path, roots, paths, labels):
    names = ["train/cat/1.jpg", "train/dog/2.png", "train/LICENSE", "val/dog/3.jpg", "val/eel/x/4.jpg"]
    tree(tmp_path, {name: name.encode() for name in names})
    rows = list(rf.read_images(f"{tmp_path}/{root}" for root in roots))
    assert [(row["path"], row["label"]) for row in rows] == list(zip(paths, labels, strict=True))
    assert all(row["image"].decode().endswith(row["path"]) for row in rows)


@pytest.mark.parametrize(
    ("names", "roots", "message"),
    [
        (["a/images/1.jpg", "b/images/1.jpg"], ["*"], "the only class"),
        (["a/images/1.jpg", "b/images/1.jpg"], ["**/*.jpg"], "the only class"),
        (["a/1.jpg", "b/x/1.jpg"], ["**/*.jpg"], "different depths"),
        (["a/1.jpg", "b/x/y/1.jpg"], ["*/*"], "different depths"),
        (["a/1.jpg", "b/x/1.jpg"], ["*"], "in no class folder"),
        (["a/1.jpg", "b/notes.txt", "c/1.jpg"], ["*"], "holds no image"),
        (["a/1.jpg", "b/x/1.jpg"], [".", "b"], "lies in the root"),
    ],
)
def test_unclear_lists_and_globs_are_refused(tmp_path, names, roots, message):
    tree(tmp_path, dict.fromkeys(names, JPEG))
    with pytest.raises(ValueError, match=message):
        rf.read_images([tmp_path / root for root in roots])


def test_order_and_crops_survive_a_move_and_a_resume(tmp_path):
    files = {f"c{i % 5}/{i}.jpg": JPEG + bytes(i * 997 % 9000) for i in range(120)}

    def pipeline(root):
        data = rf.read_images(root).shuffle(buffer_bytes=100_000)
        data = data.decode_image("image", size=4, crop="random", flip=True)
        return data.map(lambda row: {"id": f"{row['path']} {row['image'].tobytes().hex()}"}).batch(16)

    steps = run(pipeline(tree(tmp_path / "a", files)), epochs=2)
    for epoch in (0, 1):
        assert sorted(id.split()[0] for number, id in sequence(steps) if number == epoch) == sorted(files)
    assert len({id for _, id in sequence(steps)}) > 230
    moved = pipeline(shutil.move(tmp_path / "a", tmp_path / ("long" * 30)))
    assert sequence(run(moved, epochs=2, trainers=2, readers=3)) == sequence(steps)
    assert sequence(run(moved, epochs=2, resume=steps[2][2])) == sequence(steps[3:])


def test_a_cache_of_decoded_images_changes_no_row(tmp_path):
    files = {f"c{i % 3}/{i}.png": saved(picture(5 + i % 7, 9)) + bytes(i * 997 % 3000) for i in range(90)}
    tree(tmp_path, files | {"c1/empty.png": b""})
    images = rf.read_images(tmp_path).decode_image("image", size=4, on_error="skip")
    plain, cached = (
        data.shuffle(buffer_bytes=4000).map(lambda row: {"id": row["path"] + row["image"].tobytes().hex()}).batch(16)
        for data in (images, images.cache())
    )
    assert sequence(run(cached, epochs=3)) == sequence(run(plain, epochs=3))


@pytest.mark.slow
def test_opencv_has_one_thread_in_a_reader_process_and_keeps_its_own_in_the_trainer(mode):
    def look(row):
        return {"threads": cv2.getNumThreads()}

    before, data = cv2.getNumThreads(), holding([PNG, JPEG]).decode_image("image", size=600)
    options = {"readers_in": "processes"} if mode == "local" else {}
    with rf.load(data.map(look).batch(2), mode=mode, readers=1, **options) as loader:
        assert next(iter(loader))["threads"].tolist() == [1, 1]
    assert len(list(data)) == 2 and cv2.getNumThreads() == before


def test_png_suite(samples):
    paths = sorted((samples / "png").glob("*.png"))
    assert len(paths) == 25
    values = [path.read_bytes() for path in paths]
    for path, wide, narrow in zip(paths, decoded(values, channels=4, dtype="uint16"), decoded(values), strict=True):
        expected = np.reshape(json.loads((path.parent / "expected" / f"{path.stem}.json").read_text()), wide.shape)
        expected = expected if path.stem.endswith("16") else expected * 257
        assert np.array_equal(wide, expected), path.name
        assert np.array_equal(narrow, np.round(expected[..., :3] / 257)), path.name


def test_real_files_match_pillow(samples):
    values = [path.read_bytes() for path in (samples / "jpeg").glob("*.jpg")]
    values += [row["image_raw"] for row in rf.read_tfrecord(samples / "tfrecord/tfx_flowers_jpeg.tfrecord")]
    values += [row["image"] for row in rf.read_tfrecord(samples / "tfrecord/tfx_cifar10_png.tfrecord")]
    assert len(values) == 6 + 25 + 128
    for data, image in zip(values, decoded(values), strict=True):
        assert distance(image, pillow(data)).max() <= 1


@pytest.mark.parametrize(("channels", "mode"), [(1, "L"), (3, "RGB"), (4, "RGBA")])
def test_variants_match_pillow(channels, mode):
    image = picture(21, 35)
    values = [saved(image.convert(kind), "JPEG", progressive=on) for kind in ("L", "RGB", "CMYK") for on in (0, 1)]
    values += [saved(image.convert(kind)) for kind in ("1", "L", "LA", "P", "RGB", "RGBA")]
    values += [saved(image.convert("P"), transparency=0), saved(image.convert("L"), transparency=100)]
    values += [saved(picture(1, 1)), saved(picture(1, 1), "JPEG")]
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        values += [saved(image, format, exif=exif) for format in ("JPEG", "PNG")]
    full, small = decoded(values, channels=channels), decoded(values, channels=channels, size=(6, 5))
    for data, whole, resized in zip(values, full, small, strict=True):
        assert distance(whole, pillow(data, mode)).max() <= 1
        assert distance(resized, pillow(data, mode).resize((5, 6), Image.BOX)).mean() < 12


@pytest.mark.parametrize(("dtype", "top"), [("uint16", 65535), ("float16", 1), (np.float32, 1), ("float64", 1)])
def test_dtypes_use_their_range(dtype, top):
    deep = np.arange(48 * 64, dtype=np.uint16).reshape(48, 64) * 21
    data = holding([PNG, saved(Image.fromarray(deep))]).decode_image("image", size=(48, 64), dtype=dtype)
    (batch,) = data.batch(2)
    assert batch["image"].dtype == dtype
    expected = [np.asarray(picture()) / 255, np.dstack([deep / 65535] * 3)]
    np.testing.assert_allclose(batch["image"] / top, expected, atol=1e-3 if dtype == "float16" else 1e-6)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("scale", [1, 3, 9])
def test_fixed_crops(format, scale):
    data = saved(picture(60 * scale, 90 * scale), format, quality=95)
    resized = pillow(data).resize((72, 48), Image.BILINEAR)
    for options, expected in [
        ({"resize_shorter": 48}, resized),
        ({"size": (48, 72)}, resized),
        ({"size": 48, "crop": "center"}, resized.crop((12, 0, 60, 48))),
        ({"size": (40, 32), "crop": "center", "resize_shorter": 48}, resized.crop((20, 4, 52, 44))),
    ]:
        assert distance(decoded([data], **options)[0], expected).mean() < 1.5


def test_fine_detail_is_averaged():
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (330, 330), np.uint8))
    assert all(image.std() < 10 for image in decoded([saved(noise), saved(noise, "JPEG")], size=30))


def test_random_crops_have_the_standard_spread():
    values, options = [saved(picture(128, 128))] * 300, {"size": 64, "crop": "random", "flip": True}
    images = np.array(decoded(values, **options), float)
    width, height = (images[:, 0, -1, 0] - images[:, 0, 0, 0]) / 251, (images[:, -1, 0, 1] - images[:, 0, 0, 1]) / 251
    area, ratio = abs(width) * height, abs(width) / height
    assert 0.4 < (width < 0).mean() < 0.6
    assert 0.07 < area.min() < 0.12 and 0.85 < area.max() < 1.01
    assert 0.7 < ratio.min() < 0.8 and 1.25 < ratio.max() < 1.4
    assert np.array_equal(decoded(values[:5], **options), images[:5])
    assert not np.array_equal(decoded(values[:5], **options, seed=1), images[:5])
    corners = {tuple(image[0, 0, :2]) for image in decoded([PNG] * 300, size=46, crop="random", resize_shorter=48)}
    assert len(corners) > 50 and corners <= {
        tuple(pixel) for pixel in np.asarray(picture())[:3, :19, :2].reshape(-1, 2)
    }


FRAME = JPEG.index(b"\xff\xc0") + 5
BAD = {
    "missing": (None, "missing or empty"),
    "page": (b"<html>", "only JPEG, PNG, WebP, GIF, BMP, TIFF can"),
    "avif": (b"\0\0\0\x20ftypavif", "AVIF format"),
    "jpeg cut": (JPEG[:-100], "cut short"),
    "jpeg with a hole": (JPEG[:-150] + JPEG[-20:], "damaged"),
    "jpeg bomb": (JPEG[:FRAME] + b"\xfd\xe8" * 2 + JPEG[FRAME + 4 :], "65000x65000 pixels, and the limit"),
    "png cut": (PNG[:-30], "cut short"),
    "png changed": (PNG[:60] + bytes([PNG[60] ^ 1]) + PNG[61:], "CRC"),
    "png bomb": (png(10**5, 10**5, b""), "limit"),
    "png short of lines": (png(2, 2, zlib.compress(bytes(3))), "not that of 2x2"),
    "png not deflated": (png(2, 2, bytes(6)), "damaged"),
    "png filter": (png(2, 1, zlib.compress(b"\x09ab")), "unknown filter"),
    "png palette": (png(1, 1, zlib.compress(b"\0\5"), 3, [(b"PLTE", bytes(3))]), "palette has 1"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_images_name_their_cause(name):
    with pytest.raises(rf.DataError, match=BAD[name][1]):
        decoded([JPEG, BAD[name][0]], size=8)


@pytest.mark.parametrize("size", [None, 8])
def test_skip_loses_only_bad_images_and_prints_nothing(size, capfd):
    bad_profile = png(1, 1, zlib.compress(b"\0\5"), extra=[(b"iCCP", b"x\0\0junk")])
    bad = [data for data, _ in BAD.values()] + [data[:cut] for data in (JPEG, PNG) for cut in range(1, len(data), 97)]
    values = [value for data in bad for value in (data, PNG, JPEG, bad_profile)] + [PNG] * 600
    data = holding(values).decode_image("image", size=size, on_error="skip")
    with rf.Feed(data.batch(1000), epochs=1) as feed:
        (batch,) = feed.loader()
        assert feed.stats()["rows_skipped"] == len(bad)
    assert batch["id"].tolist() == [id for id in range(len(values)) if id % 4 or id >= 4 * len(bad)]
    assert all(map(np.array_equal, batch["image"], decoded([values[id] for id in batch["id"]], size=size)))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    "options",
    [
        {"crop": "center"},
        {"size": 8, "crop": "centre"},
        {"size": (8, 8, 3)},
        {"size": 0},
        {"size": 8, "resize_shorter": 9},
        {"size": 8, "crop": "center", "resize_shorter": 7},
        {"channels": 2},
        {"dtype": "int8"},
        {"on_error": "ignore"},
        {"mask": "image"},
        {"mask": "id", "mask_dtype": "float32"},
    ],
)
def test_wrong_arguments_are_refused_at_the_call(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        holding([PNG]).decode_image("image", **options)
