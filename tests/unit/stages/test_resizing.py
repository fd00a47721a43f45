"""The pixels of decode_image's crops, with Pillow as the reference, and the forms that it gives them."""

import numpy as np
import pytest
from pictures import decoded, distance, holding, noise, photo, pillow, saved, turned
from PIL import Image

import raydata_feed as rf
from raydata_feed.stages.images.crops import DRAWS, Cropping
from raydata_feed.stages.images.jpeg import Jpeg
from raydata_feed.stages.images.pixels import opened, render

FILTERS = {"bilinear": Image.BILINEAR, "bicubic": Image.BICUBIC}
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
RANDOM = {"size": (12, 10), "crop": "random", "flip": True}


def corners(box):
    return box.left, box.top, box.left + box.width, box.top + box.height


@pytest.mark.parametrize("interpolation", FILTERS)
def test_every_kind_of_cut_is_within_two_levels_of_pillow(interpolation):
    rng = np.random.default_rng(0)
    for case in range(150):
        image = noise(*rng.integers(1, 260, 2), seed=case).convert("L" if case % 7 == 0 else "RGB")
        options = {"quality": 95, "subsampling": case % 3, "exif": turned(1 + case % 8)}
        data = saved(image, "JPEG", **options) if case % 5 else saved(image, exif=options["exif"])
        size, crop = tuple(rng.integers(1, 70, 2).tolist()), [None, "center", "random"][rng.integers(3)]
        shorter = max(size) + int(rng.integers(30)) if crop and rng.random() < 0.5 else None
        file, reference = opened(memoryview(data)), pillow(data)
        cut = Cropping.checked(size, crop, shorter, True).cut(*file.upright_size, rng.random(DRAWS))
        reference = reference.crop(corners(cut.source))
        if interpolation == "bicubic":  # it is clipped after each pass, and Pillow 13 may go down before it goes across
            reference = reference.resize((cut.width, reference.height), Image.BICUBIC)
        reference = reference.resize((cut.width, cut.height), FILTERS[interpolation]).crop(corners(cut.kept))
        expected = np.asarray(reference)[:, ::-1] if cut.flip else np.asarray(reference)
        assert distance(render(file, [cut], 3, interpolation)[0], expected).max() <= 2, case


@pytest.mark.parametrize("size", [224, 60, 7])
def test_real_files_are_resized_as_by_pillow(samples, size):
    values = [path.read_bytes() for path in (samples / "jpeg").glob("*.jpg")]
    values += [row["image_raw"] for row in rf.read_tfrecord(samples / "tfrecord/tfx_flowers_jpeg.tfrecord").take(4)]
    for data, image in zip(values, decoded(values, size=size), strict=True):
        assert distance(image, pillow(data).resize((size, size), Image.BILINEAR)).max() <= 2


def test_sixteen_bits_survive_a_resize():
    deep = np.random.default_rng(0).integers(0, 4000, (40, 50)).astype(np.uint16)
    (image,) = decoded([saved(Image.fromarray(deep))], size=(17, 13), channels=1, dtype="uint16")
    assert distance(image, Image.fromarray(deep).resize((13, 17), Image.BILINEAR)).max() <= 2


def test_a_draft_of_a_large_jpeg_is_close():
    data = saved(photo(300, 400), "JPEG")
    assert 0 < distance(decoded([data], size=30, interpolation="draft")[0], decoded([data], size=30)[0]).mean() < 2


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_layout_mean_and_std(dtype, channels):
    values = [saved(photo()), saved(photo(), "JPEG"), saved(Image.fromarray(np.full((9, 9), 1001, np.uint16)))]
    mean, std, options = (*MEAN, 0.5)[:channels], (*STD, 0.5)[:channels], {**RANDOM, "channels": channels}
    expected = (np.array(decoded(values, **options, dtype="float64")) - mean) / std
    for layout, axes in [("hwc", (0, 1, 2, 3)), ("chw", (0, 3, 1, 2))]:
        data = holding(values).decode_image("image", **options, layout=layout, mean=mean, std=std, dtype=dtype)
        rows, (batch,) = np.array([row["image"] for row in data]), data.batch(3)
        assert rows.dtype == dtype and np.array_equal(rows, batch["image"])  # by the readers, and by the loader
        assert batch["image"].flags.c_contiguous and batch["image"].flags.writeable
        np.testing.assert_allclose(rows, expected.transpose(axes), atol=2e-3 if dtype == "float16" else 1e-6)


@pytest.mark.parametrize("options", [{}, {"size": 8}, {"size": 8, "channels": 1}, {"dtype": "uint16", "channels": 4}])
def test_channels_first(options):
    values = [saved(photo(9, 7)), saved(photo(5, 11))]
    for first, last in zip(decoded(values, layout="chw", **options), decoded(values, **options), strict=True):
        assert first.dtype == last.dtype and np.array_equal(first, last.transpose(2, 0, 1))


def test_views_are_crops_of_one_decode(monkeypatch):
    values, calls, decode_part = [saved(photo(90, 120), "JPEG", quality=95)] * 20, [], Jpeg.decode_part
    one, three = np.array(decoded(values, **RANDOM)), np.array(decoded(values, **RANDOM, views=3))
    assert three.shape == (20, 3, 12, 10, 3) and np.array_equal(three[:, 0], one)
    assert len({view.tobytes() for views in three for view in views}) == 60
    monkeypatch.setattr(Jpeg, "decode_part", lambda *given: calls.append(1) or decode_part(*given))
    cuts = [Cropping.checked(8, "random", None, True).cut(90, 120, draws) for draws in np.eye(DRAWS)[:4] / 2]
    assert len(render(opened(memoryview(values[0])), cuts, 3, "bilinear")) == 4 and calls == [1]


def test_stages_that_follow_see_pixels():
    data = holding([saved(photo())] * 8).decode_image("image", size=16, mean=0.5)
    (batch,) = data.filter(lambda row: row["image"].shape == (16, 16, 3)).batch(8)
    (padded,) = data.padded_batch(8, {"image": [20, 20, 3]})
    assert len(batch["id"]) == 8 and np.array_equal(padded["image"][:, :16, :16], batch["image"])


@pytest.mark.parametrize("options", [{"mean": 0.5}, {"dtype": "float32", "device": "cuda"}])
def test_where_images_are_finished_does_not_move_the_calls_of_an_earlier_stage(options):
    data = holding([saved(photo(16, 16), "JPEG")] * 300).shuffle()
    data = data.map_batches(lambda rows: {name: column[::-1] for name, column in rows.items()})

    def order(**options):
        with rf.load(data.decode_image("image", size=200, **options).batch(10), format="arrow") as loader:
            return [batch["id"].to_pylist() for batch in loader.steps(5)]

    assert order(**options) == order(dtype="float32")


def test_each_view_has_its_mask():
    classes = saved(Image.fromarray(np.tile(np.arange(0, 240, 2, dtype=np.uint8), (90, 1))))
    data = rf.from_items([{"image": classes, "mask": classes}] * 8)
    (batch,) = data.decode_image("image", mask="mask", size=40, crop="random", flip=True, views=2).batch(8)
    assert batch["mask"].shape == (8, 2, 40, 40)
    assert np.abs(batch["image"][..., 0] - batch["mask"].astype(int)).max() <= 3


@pytest.mark.parametrize(
    "options",
    [
        {"interpolation": "nearest"},
        {"layout": "CHW"},
        {"mean": (0.5, 0.5)},
        {"mean": (123.7, 116.3, 103.5)},
        {"mean": "0.5"},
        {"std": 0},
        {"std": float("nan")},
        {"mean": 0.5, "dtype": "uint8"},
        {"size": 8, "views": 2},
        {"flip": True, "views": 2},
        {**RANDOM, "views": 0},
        {**RANDOM, "views": 10**6},
        {"size": 8, "device": "gpu"},
        {"device": "cuda"},
        {"size": 8, "device": "cuda", "channels": 1},
        {"size": 8, "device": "cuda", "interpolation": "draft"},
    ],
)
def test_wrong_arguments_are_refused_at_the_call(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        holding([b""]).decode_image("image", **options)
