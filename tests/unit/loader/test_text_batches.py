"""Batches with text are made as the trainer takes them."""

import numpy as np
import pytest

import raydata_feed as rf


def chat(number):
    return {"id": number, "messages": [{"role": "user", "content": f"{number}é" * 200}] * (number % 3)}


@pytest.mark.parametrize("size", [1, 7, 500])
def test_every_row_comes_once_with_its_own_text(size):
    batches = list(rf.from_items(list(map(chat, range(1200)))).shuffle().batch(size))
    rows = [
        {"id": id, "messages": list(messages)}
        for batch in batches
        for id, messages in zip(batch["id"].tolist(), batch["messages"], strict=True)
    ]
    assert sorted(rows, key=lambda row: row["id"]) == list(map(chat, range(1200)))
    assert {len(batch["id"]) for batch in batches[:-1]} == {size}


def test_a_function_after_batch_gets_arrays():
    data = rf.from_arrays({"text": list("abcde")}).batch(2).map(lambda batch: "".join(batch["text"]))
    assert list(data) == ["ab", "cd", "e"]


def test_a_batch_that_cannot_be_made_fails_at_its_own_step():
    pytest.importorskip("torch")
    data = rf.from_arrays({"text": list("abcdefgh"), "n": np.ma.masked_equal(np.arange(8), 5)})
    with rf.load(data.batch(2), format="torch") as loader:
        batches = iter(loader)
        assert [next(batches)["text"], next(batches)["text"]] == [["a", "b"], ["c", "d"]]
        with pytest.raises(rf.FeedError, match=r"'n'.*default"):
            next(batches)
        assert loader.step == 2
