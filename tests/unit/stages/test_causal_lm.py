"""`causal_lm`, on packed rows, windows and padded batches."""

import random

import numpy as np
import pytest
from feeding import run

import raydata_feed as rf

N = -100
CHATS = [{"tokens": [5, 6, 7], "loss_mask": [False, False, True]}, {"tokens": [8, 9], "loss_mask": [True, False]}]


def lists(batch):
    return {name: np.asarray(value).tolist() for name, value in batch.items()}


def test_a_packed_batch():
    packed = rf.from_items([{"t": [5, 6, 7]}, {"t": [8]}, {"t": [2, 3, 4, 5, 6, 7, 8]}]).pack("t", 8, eos=1)
    options = {"cu_seqlens": True, "shift_labels": True}
    for data in (packed.causal_lm(**options).batch(2), packed.batch(2).causal_lm(**options)):
        [batch] = data
        assert lists(batch) == {
            "input_ids": [[5, 6, 7, 1, 8, 1, 0, 0], [2, 3, 4, 5, 6, 7, 8, 1]],
            "labels": [[N, 6, 7, 1, N, 1, N, N], [N, 3, 4, 5, 6, 7, 8, 1]],
            "shift_labels": [[6, 7, 1, N, 1, N, N, N], [3, 4, 5, 6, 7, 8, 1, N]],
            "position_ids": [[0, 1, 2, 3, 0, 1, 0, 1], [0, 1, 2, 3, 4, 5, 6, 7]],
            **{name: [0, 4, 6, 8, 16] for name in ("cu_seqlens", "cu_seq_lens_q", "cu_seq_lens_k")},
            **{"max_length_q": 8, "max_length_k": 8, "use_cache": False},
        }
        assert batch["labels"].dtype == batch["input_ids"].dtype == np.int64 and batch["cu_seqlens"].dtype == np.int32
    assert list(next(iter(packed.causal_lm().batch(2)))) == ["input_ids", "labels", "position_ids", "use_cache"]
    assert packed.causal_lm().batch(2).schema.names == ["input_ids", "labels", "position_ids"]


@pytest.mark.parametrize("mode", ["whole", "concat"])
def test_every_label_is_the_next_token_of_its_own_document(mode):
    draw = random.Random(0)
    documents = [[1000 * number + at for at in range(draw.randint(0, 40))] for number in range(1, 200)]
    rows = [{"tokens": tokens, "loss_mask": [token % 3 > 0 for token in tokens]} for tokens in documents]
    data = rf.from_items(rows).shuffle().pack("tokens", 32, mode=mode).causal_lm(shift_labels=True).batch(4)
    labelled = []
    for batch in data:
        ids, shifted = batch["input_ids"], batch["shift_labels"]
        assert np.array_equal(shifted[shifted != N], ids[shifted != N] + 1)
        assert np.array_equal(shifted[:, :-1], batch["labels"][:, 1:]) and (batch["labels"][:, 0] == N).all()
        labelled += [*batch["labels"][batch["labels"] != N], *ids[(batch["position_ids"] == 0) & (ids % 3 > 0)]]
    assert sorted(labelled) == [token for tokens in documents for token in tokens if token % 3]
    steps = run(data, "labels", epochs=1, trainers=2)
    assert run(data, "labels", epochs=1, trainers=2, resume=steps[2][2]) == steps[3:]


def test_the_loss_mask_comes_through_pack_and_mix_unasked():
    chats, text = rf.from_items(CHATS).pack("tokens", 8, eos=1), rf.from_items([{"tokens": [2, 3]}]).pack("tokens", 8)
    assert "loss_mask" not in chats.schema.names
    mixed = rf.mix([chats, text], [1, 1], until="all", source_column="source")
    [batch] = mixed.causal_lm(keep="source").batch(2)
    assert batch["labels"].tolist() == [[N, N, 7, 1, N, N, N, N], [N, 3, N, N, N, N, N, N]]
    assert batch["source"].tolist() == [0, 1]
    [batch] = rf.mix([chats.causal_lm(), text.causal_lm()], [1, 1], until="all").batch(2)
    assert batch["labels"][0].tolist() == [N, N, 7, 1, N, N, N, N] and batch["use_cache"] is False
    named = rf.from_items(CHATS).pack(["tokens", "loss_mask"], 8, eos={"tokens": 1, "loss_mask": 1})
    assert next(iter(named.causal_lm()))["labels"].tolist() == [N, N, 7, 1, N, N, 1, N]


def tokens_of(row):
    return {"tokens": row["tokens"]}


class TokensOf(rf.Stage):
    def apply(self, batch):
        return tokens_of(batch)


LOSING = {
    "map": lambda chats: chats.pack("tokens", 8).map(tokens_of),
    "random_map": lambda chats: chats.pack("tokens", 8).random_map(lambda row, _: tokens_of(row)),
    "flat_map": lambda chats: chats.pack("tokens", 8).flat_map(lambda row: [tokens_of(row)]),
    "map_batches": lambda chats: chats.pack("tokens", 8).map_batches(tokens_of),
    "apply": lambda chats: chats.pack("tokens", 8).apply(TokensOf()),
    "labels of all": lambda chats: chats.pack("tokens", 8).map(lambda row: tokens_of(row) | {"labels": row["tokens"]}),
    "before pack": lambda chats: chats.map(tokens_of).pack("tokens", 8),
    "in mix": lambda chats: rf.mix([chats.pack("tokens", 8).map(tokens_of)], [1], until="all"),
    "after mix": lambda chats: rf.mix([chats.pack("tokens", 8)], [1], until="all").map(tokens_of),
    "in concat": lambda chats: rf.concat(chats.map(tokens_of), chats),
}


@pytest.mark.parametrize("way", LOSING)
def test_a_function_that_loses_the_loss_mask_is_refused(way):
    data = LOSING[way](rf.from_items(CHATS))
    with pytest.raises(rf.FeedError, match="was given 'loss_mask' and did not return it"):
        list(data.causal_lm())
    assert data.head()  # with no causal_lm after it, the function may return what it likes


def test_a_function_may_return_the_loss_mask_or_labels_or_drop_a_mask_that_hides_nothing():
    def labelled(row):
        return tokens_of(row) | {"labels": np.where(row["loss_mask"], row["tokens"], N)}

    chats, text = rf.from_items(CHATS[:1]), rf.from_items([{"tokens": [5, 6, 7]}])
    for data, labels in [
        (chats.pack("tokens", 3).map(lambda row: {**row, "tokens": row["tokens"] + 1}), [N, N, 8]),
        (chats.map(labelled), [N, N, 7]),
        (rf.mix([text.pack("tokens", 3).map(tokens_of)], [1], until="all"), [N, 6, 7]),
    ]:
        assert [row["labels"].tolist() for row in data.causal_lm()] == [labels]


@pytest.mark.parametrize(
    "batched",
    [
        lambda data, lm: lm(data.padded_batch(2, {"tokens": [4], "loss_mask": [4]}, {"tokens": 3})),
        lambda data, lm: lm(data).padded_batch(2, {"input_ids": [4]}, 3),
        lambda data, lm: lm(data.bucket_by_length("tokens", 2, {"tokens": 4}, 3)),
    ],
)
def test_padded_batches(batched):
    [batch] = batched(rf.from_items(CHATS), lambda data: data.causal_lm(cu_seqlens=True, shift_labels=True))
    assert batch["input_ids"].tolist() == [[5, 6, 7, 3], [8, 9, 3, 3]]
    assert batch["labels"].tolist() == [[N, N, 7, N], [N] * 4]
    assert batch["shift_labels"].tolist() == [[N, 7, N, N], [N] * 4]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 3]] * 2
    assert batch["cu_seqlens"].tolist() == [0, 3, 4, 6, 8]
    assert not [name for name in batch if name.endswith("_length")]


def test_batch_pads_what_is_ragged_and_filler_rows_have_no_loss():
    data = rf.from_items([{"tokens": [5, 6, 7]}, {"tokens": [8, 9]}]).causal_lm()
    [batch] = data.batch(3, remainder="pad")
    assert batch["labels"].tolist() == [[N, 6, 7], [N, 9, N], [N, N, N]] and "_valid" not in batch
    with rf.load(data.batch(2), format="arrow", epochs=1) as loader:
        assert [table["labels"].to_pylist() for table in loader] == [[[N, 6, 7], [N, 9, N]]]
    steps = run(data.batch(1, remainder="keep"), "labels", trainers=3, epochs=1)
    assert steps[0][1] == [[[N, 6, 7]], [[N, 9]], []]


def test_windows_of_tokens(tmp_path):
    np.save(tmp_path / "tokens.npy", np.array([5, 6, 0, 7, 8, 9, 65535, 0], np.uint16))
    windows = rf.read_tokens(tmp_path, length=4).batch(2)
    assert next(iter(windows.causal_lm()))["labels"].tolist() == [[N, 6, 0, 7], [N, 9, 65535, 0]]
    [batch] = windows.causal_lm(eos=0)
    assert batch["labels"].tolist() == [[N, 6, 0, N], [N, 9, 65535, 0]]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0], [0, 1, 2, 3]]


def test_a_tokenizers_own_labels_and_padding_count():
    row = {"input_ids": [0, 0, 5, 6, 7], "attention_mask": [0, 0, 1, 1, 1], "labels": [0, 0, 5, N, 7]}
    [made] = rf.from_items([row]).causal_lm()
    assert made["labels"].tolist() == [N, N, N, N, 7] and made["position_ids"].tolist() == [0, 1, 0, 1, 2]


def test_bad_input():
    for rows, error, message in [
        ([{"text": "a"}], ValueError, "names the column 'tokens'"),
        ([{"tokens": [0.5]}], ValueError, "a list of integers"),
        ([{"tokens": [1]}, {"tokens": None}], rf.DataError, "row 1 .* missing value"),
        ([{"tokens": [1]}, {"tokens": [1, None]}], rf.DataError, "row 1 .* missing value"),
        ([*CHATS, {"tokens": [1], "loss_mask": []}], rf.DataError, "row 2 .* differs in length"),
    ]:
        with pytest.raises(error, match=message):
            list(rf.from_items(rows).causal_lm())
    with pytest.raises(ValueError, match="pack cannot follow causal_lm"):
        rf.from_items(CHATS).causal_lm().pack(["input_ids", "labels"], 8)
    with pytest.raises(rf.FeedError, match="padding value is -100"):
        list(rf.from_items(CHATS).causal_lm().padded_batch(2, padding_values=N))
