import gzip
import json
import random

import pytest
from feeding import run, sequence

import raydata_feed as rf
from raydata_feed.storage.tuning import TunedPaths, Tuning

SMALL_STEPS = Tuning(always_scan_bytes=0, scan_step=997, stream_step=1013, batch_bytes=5000)
LAYOUTS = {
    "one_line": json.dumps,
    "indented": lambda rows: "\ufeff\n" + json.dumps(rows, indent=2, ensure_ascii=False).replace("\n", "\r\n") + "\n",
    "line_each": lambda rows: "[\n" + ",\n".join(map(json.dumps, rows)) + "\n]",
}


def make_rows(ids):
    """Their text and inner lists look like the array around them."""
    rng = random.Random(0)
    words = ["}, {", "]", '"', "\\", "[", "é", ","]
    return [
        {"id": id, "turns": [{"id": "".join(rng.choices(words, k=rng.randrange(30)))} for _ in range(id % 4)]}
        for id in ids
    ]


@pytest.mark.parametrize("tuning", [Tuning(), SMALL_STEPS], ids=["small", "large"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_arrays_compressed_or_not_beside_lines(tmp_path, layout, tuning):
    rows = make_rows(range(600))
    texts = [LAYOUTS[layout](part) for part in (rows[:300], [], rows[300:500])]
    texts.append("\n".join(map(json.dumps, rows[500:])))
    for index, text in enumerate(texts):
        (tmp_path / f"{index}.json").write_bytes((gzip.compress if index == 2 else bytes)(text.encode()))
    data = rf.read_jsonl(TunedPaths([tmp_path], tuning))
    assert list(data) == rows
    assert sorted(data.shuffle(buffer_bytes=20_000), key=lambda row: row["id"]) == rows


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_one_order_and_resume(tmp_path, pack):
    (tmp_path / "a").write_bytes(pack(json.dumps(make_rows(range(600))).encode()))
    data = rf.read_jsonl(TunedPaths([tmp_path], SMALL_STEPS), columns=["id"]).shuffle(buffer_bytes=1500).batch(50)
    steps = run(data, epochs=1, readers=1)
    assert sorted(sequence(steps)) == [(0, id) for id in range(600)] != sequence(steps)
    assert sequence(run(data, epochs=1, readers=3, resume=steps[5][2])) == sequence(steps[6:])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("end", "cause"),
    [
        ("", "cut short"),
        (",", "cut short"),
        (', {"id": 1, "turns": [{"id": "', "cut short"),
        ('][{"id": 1}]', "more follows the end"),
        (",]", "not valid JSON"),
        (", [1]]", "element \\[1\\] is not an object"),
        (' {"id": 1}]', "not valid JSON at {"),
        (', {"id": 1, "id": 2}]', "appears twice"),
    ],
)
def test_a_bad_end_is_never_silent(tmp_path, end, cause, pack):
    (tmp_path / "a.json").write_bytes(pack((json.dumps([{"id": id} for id in range(1100)])[:-1] + end).encode()))
    with pytest.raises(rf.DataError, match=f"a\\.json.*{cause}"):
        list(rf.read_jsonl(tmp_path).shuffle(buffer_bytes=4000).batch(100))


def test_a_bad_element_costs_no_other(tmp_path):
    (tmp_path / "a.json").write_text('[{"id": 1}, null, {"id": 02}, {"id": 3}]')
    assert list(rf.read_jsonl(tmp_path, on_error="skip")) == [{"id": 1}, {"id": 3}]


def test_a_long_array_on_each_line_is_not_flattened(tmp_path):
    (tmp_path / "a.jsonl").write_text((json.dumps([{"text": "x" * 5000}] * 2) + "\n") * 2)
    with pytest.raises(rf.DataError, match="more follows the"):
        list(rf.read_jsonl(tmp_path))
