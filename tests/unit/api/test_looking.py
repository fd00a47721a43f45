import itertools
import re

import numpy as np
import pytest

import raydata_feed as rf


def refuse(*arguments):
    raise AssertionError("it was called")


def test_head_is_the_start_of_the_first_epoch():
    texts = rf.from_items([{"x": [id] * (1 + id % 7)} for id in range(3000)])
    mixed = rf.mix([rf.range(50).shuffle(), rf.range(9).map(lambda row: row)], [2, 1], until="first")
    for data in (rf.range(5000).filter(lambda row: row["id"] % 3).shuffle(), texts.pack("x", 8), mixed):
        head = data.head(7)
        assert repr(head) == repr(list(data)[:7]) == repr(data.batch(2).map(refuse).head(7))
    assert rf.range(2).head() == [{"id": 0}, {"id": 1}] and rf.range(2).head(0) == []
    assert rf.from_generator(itertools.count).head(2) == [{"item": 0}, {"item": 1}]


def test_head_spares_a_function_the_later_rows():
    assert rf.range(10**9).map(lambda row: row if row["id"] < 3 else refuse()).head(3)[2] == {"id": 2}


def test_reduce_folds_rows_or_batches_of_the_first_epoch():
    data = rf.range(10).shuffle()
    ids = data.reduce([], lambda ids, row: [*ids, row["id"]])
    assert ids == [row["id"] for row in data]
    assert data.batch(4).reduce([], lambda ids, batch: ids + batch["id"].tolist()) == ids
    assert data.take(0).reduce("none", refuse) == "none"
    with pytest.raises(TypeError, match=r"reduce\(initial, fn\)"):
        data.reduce(refuse, 0)


def test_repr_shows_the_source_the_stages_and_the_columns(tmp_path):
    (tmp_path / "a.csv").write_text("y,a,b,site\n" + "1,2,3.5,x\n" * 200)
    data = rf.read_csv(tmp_path).filter(refuse).shuffle(seed=3).stack(["a", "b"], "x").hash("site", 9).cast(y="int8")
    assert repr(data.batch(4)).splitlines() == [
        "Dataset: read_csv(1 file, 2.0 kB) -> filter(refuse) -> shuffle(seed=3) -> stack(columns=['a', 'b'], into='x') "
        "-> hash(buckets={'site': 9}) -> cast -> batch(4)",
        "Columns:",
        "  y     int8",
        "  x     float64[2]",
        "  site  int64",
    ]
    assert "Columns before batch:" in repr(data.batch(4).map(refuse))
    raw = rf.from_arrays({"r": [b"ab"], "s": [b""], "t": [b""]}).decode_raw("r", "u1").decode_raw("t", "f4", (2, 3))
    parsed = raw.parse_example("s", {"n": rf.VarLen("str")}).map(refuse)
    assert repr(parsed).splitlines()[1:] == [
        "Columns before map (.schema has the final ones):",
        "  r  uint8[?]",
        "  n  str[?]",
        "  t  float32[2, 3]",
    ]


def test_repr_runs_nothing_and_takes_nothing():
    class Nameless:
        __call__ = __getattr__ = __repr__ = __getitem__ = refuse

        def __len__(self):
            return 3

    queue = rf.FIFOQueue(3)
    queue.enqueue({"id": 1})
    mixed = rf.mix([rf.from_queue(queue), rf.from_generator(refuse).map(Nameless())], [1, 1], until="all")
    assert repr(mixed).splitlines() == [
        "Dataset: mix",
        "  - from_queue",
        "  - from_generator -> map",
        "Columns: not known until rows are read",
    ]
    assert "from_queue" in mixed._repr_html_() and "not known" in repr(rf.from_source(Nameless()))
    with pytest.raises(ValueError, match="head would have to take rows from the queue"):
        mixed.head()
    assert queue.size() == 1


def test_users_text_stays_text_and_stays_short():
    name = "<script>&\x1b[2J\n"
    data = rf.from_arrays({name: [name * 999], **{f"c{n}": np.zeros((1, 99)) for n in range(500)}}).rename(c0="<b>")
    for page in (data._repr_html_(), data.head()._repr_html_()):
        assert set(re.findall(r"</?(\w+)", page)) == {"div", "pre", "table", "thead", "tbody", "tr", "th", "td"}
        assert r"&lt;script&gt;&amp;\x1b[2J\n" in page and len(page) < 5000
    assert "\x1b" not in repr(data) and repr(data).endswith("and 451 more")
