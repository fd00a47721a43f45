"""Images that the loader finishes, or that its device decodes, are those of the readers.

Without a GPU, nvImageCodec's CPU back end stands in, and all the rest of the code is the same.
"""

import numpy as np
import pytest
from pictures import holding, noise, photo, saved, turned
from PIL import Image

import raydata_feed as rf

torch = pytest.importorskip("torch")
pytest.importorskip("nvidia.nvimgcodec")

from raydata_feed.loader.device import decoder, images  # noqa: E402

pytestmark = pytest.mark.slow
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LEVELS = 4 if DEVICE == "cuda" else 2  # a GPU decodes to other pixels, too
CROP = {"size": (24, 20), "crop": "random", "flip": True}
SCALE = {"layout": "chw", "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
PLAIN = [saved(noise(30 + 17 * n, 190 - 13 * n, n), "JPEG", quality=90, subsampling=n % 3) for n in range(9)]
PLAIN += [saved(photo().convert("L"), "JPEG"), saved(photo(1, 1), "JPEG")]
OTHERS = [
    saved(photo()),
    saved(photo(), "JPEG", progressive=True),
    saved(photo().convert("CMYK"), "JPEG"),
    saved(photo(), "JPEG", exif=turned(6)),
    saved(photo(), "JPEG")[:-2],
    saved(Image.fromarray(np.full((9, 9), 1001, np.uint16))),
]
HALF = PLAIN[4][: len(PLAIN[4]) // 2]
BAD = [HALF, HALF + b"\xff\xd9", HALF + bytes(len(HALF)) + b"\xff\xd9", b""]


def batches(data, **options):
    with rf.load(data, **{"format": "torch", "device": DEVICE, "epochs": 1, **options}) as loader:
        return list(loader)


def joined(batches, name):
    return torch.cat([batch[name] for batch in batches]).cpu()


@pytest.mark.parametrize(
    "options",
    [
        CROP,
        {**CROP, "interpolation": "bicubic", "views": 3, "layout": "chw"},
        {"size": 16, "crop": "center", "resize_shorter": 23},
        {"size": (40, 36), "crop": "random", "resize_shorter": 47, "flip": True, "interpolation": "bicubic"},
        {"size": (3, 200)},
        {**CROP, **SCALE},
        {**CROP, **SCALE, "layout": "hwc", "dtype": "float16", "views": 2},
    ],
    ids=str,
)
def test_rows_crops_and_flips_are_those_of_the_readers(options):
    data = holding(PLAIN + OTHERS).shuffle()
    ours = batches(data.decode_image("image", **options, device="cuda").batch(6))
    theirs = list(data.decode_image("image", **options))
    assert joined(ours, "id").tolist() == [row["id"] for row in theirs]
    assert all(batch["image"].is_contiguous() and batch["image"].device.type == DEVICE for batch in ours)
    for image, row in zip(joined(ours, "image").numpy(), theirs, strict=True):
        assert (image.shape, image.dtype) == (row["image"].shape, row["image"].dtype)
        levels = np.abs(image.astype(float) - row["image"]).max() * (255 * 0.224 if "std" in options else 1)
        assert levels <= (LEVELS + 0.2 if row["id"] < len(PLAIN) else 0)


def test_pixels_do_not_depend_on_the_batch(monkeypatch):
    data = holding(PLAIN + OTHERS).decode_image("image", **CROP, device="cuda")
    together = joined(batches(data.batch(20)), "image")
    assert torch.equal(joined(batches(data.batch(1)), "image"), together)
    monkeypatch.setattr(images, "GROUP_PIXELS", 20_000)
    assert torch.equal(joined(batches(data.batch(20)), "image"), together)


def test_pixels_do_not_depend_on_torchs_default_dtype():
    """Lightning's "bf16-true" sets it, for all threads, during each step."""
    data = holding(PLAIN).decode_image("image", **CROP, device="cuda").batch(20)
    usual = joined(batches(data), "image")
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert torch.equal(joined(batches(data), "image"), usual)
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_file_alone_says_who_decodes_it(monkeypatch):
    given, decode = [], decoder.Decoder.decode
    monkeypatch.setattr(
        decoder.Decoder, "decode", lambda self, files, spare: given.extend(files) or decode(self, files, spare)
    )
    batches(holding(OTHERS * 3).decode_image("image", **CROP, device="cuda").batch(6))
    assert not given
    batches(holding(PLAIN * 3).decode_image("image", **CROP, device="cuda").batch(6))
    assert len(given) == 3 * len(PLAIN) and sum(map(len, given)) < 3 * sum(map(len, PLAIN))


@pytest.mark.parametrize("bad", BAD, ids=len)
def test_a_cut_file_is_an_error_at_its_row(bad):
    with pytest.raises(rf.DataError, match=r"cut short|empty"):
        batches(holding([*PLAIN, bad]).decode_image("image", **CROP, device="cuda").batch(4))


@pytest.mark.parametrize("remainder", ["keep", "pad"])
def test_cut_files_are_counted_skips_and_ranks_stay_in_lockstep(remainder):
    data = holding([*BAD, *PLAIN[:7], *BAD]).decode_image("image", **CROP, **SCALE, device="cuda", on_error="skip")
    with rf.Feed(data.batch(1, remainder=remainder), trainers=3, epochs=1, max_skipped_share=1) as feed:
        loaders = [feed.loader(rank, "torch", device=DEVICE) for rank in range(3)]
        ranks = [list(loader) for loader in loaders]
        assert feed.stats()["rows_skipped"] == 8
    assert [len(steps) for steps in ranks] == [3, 3, 3]
    assert all(batch["image"].shape == (len(batch["id"]), 3, 24, 20) for steps in ranks for batch in steps)
    real = [batch["id"][batch.get("_valid", ...)] for step in zip(*ranks, strict=True) for batch in step]
    assert torch.cat(real).tolist() == list(range(4, 11))


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_checkpoint_resumes_with_or_without_the_device(shuffled):
    rows = holding(PLAIN * 6).shuffle(buffer_bytes=100_000) if shuffled else holding(PLAIN * 6)
    options = {**CROP, "size": 300, "dtype": "float32"}  # far larger than the files, which must not move a position
    kinds = [rows.decode_image("image", **options, device=device).batch(5) for device in ("cuda", None)]
    for first, second in (kinds, kinds[::-1]):
        with rf.load(first, format="torch", device=DEVICE) as loader:
            steps = [(batch["id"].tolist(), loader.state_dict()) for batch in loader]
        assert [batch["id"].tolist() for batch in batches(second, resume=steps[8][1])] == [ids for ids, _ in steps[9:]]


def test_every_mode_gives_the_same_images(mode):
    data = holding(PLAIN + OTHERS).shuffle().decode_image("image", **CROP, **SCALE, device="cuda").batch(5)
    assert torch.equal(joined(batches(data, mode=mode, readers=2), "image"), joined(batches(data, readers=1), "image"))


def test_a_function_after_batch_gets_the_images_on_the_device():
    data = holding(PLAIN).decode_image("image", **CROP, device="cuda").cast(id="int32").rename(id="label").batch(4)
    pairs = batches(data.map(lambda batch: (batch["image"].flip(1), batch["label"] + 1)))
    assert torch.equal(joined(pairs, 0).flip(1), joined(batches(data), "image"))
    assert joined(pairs, 1).tolist() == list(range(1, 12)) and pairs[0][1].device.type == DEVICE


def test_text_reaches_a_function_beside_the_images():
    data = holding(PLAIN).map(lambda row: row | {"text": str(row["id"])}).decode_image("image", **CROP, device="cuda")
    (pair,) = batches(data.batch(20).map(lambda batch: (batch["image"], batch["text"])))
    assert (pair[0].shape, pair[1]) == ((11, 24, 20, 3), [str(id) for id in range(11)])


def test_stages_may_work_on_the_other_columns():
    data = holding(PLAIN).decode_image("image", **CROP, device="cuda").hash("id", 9).stack(["id"], "x").skip(2)
    [batch] = batches(data.batch(9))
    assert (batch["image"].shape, batch["x"].shape) == ((9, 24, 20, 3), (9, 1)) and "device='cuda'" in repr(data)


def test_looking_at_the_rows_needs_no_device():
    ours, theirs = (holding(PLAIN).decode_image("image", **CROP, device=each).batch(4) for each in ("cuda", "cpu"))
    assert ours.schema == theirs.schema
    assert np.array_equal(ours.head(1)[0]["image"], theirs.head(1)[0]["image"])
    assert batches(ours, format="arrow", device=None) == batches(theirs, format="arrow", device=None)
    assert rf.origins(ours, step=1) == rf.origins(theirs, step=1)
    with pytest.raises(rf.FeedError, match="format='torch'"):
        list(ours)


@pytest.mark.parametrize(
    ("follow", "message"),
    [
        (lambda data: data.shuffle(), "Put shuffle before"),
        (lambda data: data.map(lambda row: row), "Put map before"),
        (lambda data: data.cast(image="float32"), "Put cast before"),
        (lambda data: rf.mix([data, data], [1, 1], until="all"), "Combine the sources first"),
        (lambda data: rf.concat([data, data]), "Combine the sources first"),
    ],
)
def test_a_stage_that_needs_the_pixels_is_refused(follow, message):
    with pytest.raises(ValueError, match=message):
        batches(follow(holding(PLAIN).decode_image("image", size=8, device="cuda")).batch(2))


def test_bytes_travel_where_the_device_normalises(monkeypatch):
    data = holding(PLAIN + OTHERS[:1]).decode_image("image", **CROP, **SCALE).batch(12)
    sent, finished = [], images.ImageMaker.finished
    monkeypatch.setattr(
        images.ImageMaker, "finished", lambda self, pixels: sent.append(pixels) or finished(self, pixels)
    )
    (batch,) = batches(data, device="meta")
    assert [pixels.dtype for pixels in sent] == [torch.uint8]
    assert (batch["image"].shape, batch["image"].dtype) == ((12, 3, 24, 20), torch.float32)
