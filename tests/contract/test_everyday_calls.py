"""split, zip and concat together with select, rename, flat_map, repr and the stages for text."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from feeding import order
from pictures import photo, saved
from small_tokenizers import trained

import raydata_feed as rf
from raydata_feed import ordering
from raydata_feed.plan.known_columns import known_columns


def arrays(count=200):
    return rf.from_arrays({"id": np.arange(count), "x": np.arange(count) / 2})


def odd(row):
    return row["id"] % 2


def twice(row):
    return [row, row]


def pairs(data):
    return rf.zip(data, other=data.select("x"))


SHARING = {
    "select": lambda data: (data.select("id"), data.select("id").take(100)),
    "a cut after a filter": lambda data: (data.filter(odd).take(50), data.skip(50)),
    "a cut after a shuffle": lambda data: (data.shuffle().take(50), data.skip(50)),
    "overlapping pairs": lambda data: (pairs(data.take(100)), pairs(data.skip(10).take(100))),
    "a cut of concat": lambda data: (rf.concat(arrays(), data).skip(200), data.take(200)),
}


@pytest.mark.parametrize("case", SHARING)
def test_split_refuses_records_that_it_would_divide_in_two_ways(case):
    with pytest.raises(ValueError, match="same rows"):
        rf.mix(SHARING[case](arrays()), [1, 1], until="all").split([0.5, 0.5])


def test_split_takes_pairs_that_cannot_leak():
    data = arrays()
    ids, copies = data.select("id"), arrays().select("id")
    for whole, count in (
        (rf.concat(rf.zip(id=ids, to=copies), rf.zip(id=copies, to=ids)), 200),
        (rf.concat(pairs(data.take(80)), pairs(data.skip(80))), 200),
        (rf.zip(id=ids.take(199), next=ids.skip(1)), 199),
    ):
        train, test = (set(order(part)) for part in whole.split([0.8, 0.2]))
        assert len(train) + len(test) == len(train | test) == count


def test_select_moves_no_record_of_a_concatenation_to_another_part(tmp_path, monkeypatch):
    for name in "ab":
        table = pa.table({"id": np.arange(100) + 100 * (name == "b"), "wide": ["w" * 500] * 100})
        pq.write_table(table, tmp_path / f"{name}.parquet", row_group_size=20)
    monkeypatch.setattr(ordering, "SEGMENT_BYTES", 5000)  # a row group is above it only with the wide column
    monkeypatch.setattr(ordering, "SPLIT_COUNTED_BYTES", 50_000)
    wide = [rf.read_parquet(tmp_path / f"{name}.parquet") for name in "ab"]
    narrow = [data.select("id") for data in wide]
    assert len(rf.concat(wide).pipeline.source.shards.sizes) > len(rf.concat(narrow).pipeline.source.shards.sizes)
    found = [order(rf.concat(members).skip(10).split([0.8, 0.2])[1]) for members in (wide, narrow)]
    assert found[0] == found[1] and len(found[0]) == 38


@pytest.mark.parametrize(
    ("member", "cause"),
    [
        (lambda data: data.flat_map(twice), "has flat_map"),
        (lambda data: rf.concat(data.filter(odd), data.map_batches(lambda rows: rows)), "has filter"),
        (lambda data: rf.concat(data.take(5)), "take or skip within concat"),
    ],
)
def test_zip_names_the_stage_that_would_shift_its_pairs(member, cause):
    with pytest.raises(ValueError, match=cause):
        rf.zip(member(rf.range(10)), other=rf.range(20))


def test_the_labels_of_causal_lm_are_never_padded_as_other_columns():
    data = rf.from_items([{"tokens": [1, 2, 3]}, {"tokens": [4, 5]}]).causal_lm()
    with pytest.raises(ValueError, match="Put causal_lm after"):
        rf.zip(data)
    with pytest.raises(ValueError, match="Put rename after batch"):
        data.rename(labels="targets")
    [batch] = data.batch(2).rename(labels="targets")
    assert batch["targets"].tolist() == [[-100, 2, 3], [-100, 5, -100]]


def test_repr_shows_members_names_and_parts():
    data = arrays()
    zipped = rf.zip(data.rename(x="y"), more=data.select("x"))
    joined = rf.concat(zipped, zipped.take(9)).shuffle()
    mixed = rf.mix({"web": zipped.split([0.9, 0.1])[1], "code": joined}, {"web": 3, "code": 1}, until="all")
    assert repr(mixed).splitlines()[:5] == [
        "Dataset: mix",
        "  - web: zip -> split([0.9, 0.1], seed=0)[1]",
        "    - from_arrays(200 rows) -> rename(names={'x': 'y'})",
        "    - more: from_arrays(200 rows)",
        "  - code: concat -> shuffle(seed=0)",
    ]
    for each in (zipped, joined):
        assert repr(each).splitlines()[-4:] == ["Columns:", "  id    int64", "  y     float64", "  more  float64"]
        with pytest.raises(ValueError, match="select names the column 'x'"):
            each.select("x")


def test_the_columns_shown_for_text_are_those_that_come():
    tokens = rf.from_items([{"id": 1, "text": "the cat", "x": 0.5}]).tokenize("text", trained())
    packed = tokens.pack("tokens", 8)
    masked = rf.from_items([{"tokens": [1, 2], "loss_mask": [0, 1]}]).pack("tokens", 4).causal_lm()
    for data in (tokens, packed, tokens.causal_lm(keep="id"), packed.causal_lm(shift_labels=True), masked):
        assert known_columns(data.pipeline) == (data.schema, None)


def test_concatenated_image_folders_have_their_classes(tmp_path):
    for name in ("a/cat", "a/dog", "b/cat", "b/dog"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "0.png").write_bytes(saved(photo(8, 8), "PNG"))
    both = rf.concat(rf.read_images(tmp_path / "a"), rf.read_images(tmp_path / "b"))
    assert both.classes == both.split([0.5, 0.5])[0].classes == ["cat", "dog"]
