"""Chats and text keep their labels through the calls that combine datasets."""

import datetime

import pytest

import raydata_feed as rf

pytest.importorskip("tokenizers")
pytest.importorskip("jinja2")

from small_tokenizers import trained
from tokenizers import decoders

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant: {% endif %}"
ANSWERS, TEXTS = [f"{'a' * size}</s>" for size in range(1, 5)], ["t" * size + "x" for size in range(1, 5)]


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = trained()
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def chats_of(tokenizer, template=TEMPLATE):
    turns = [[("user", "q"), ("assistant", answer.removesuffix("</s>"))] for answer in ANSWERS]
    rows = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
    return rf.from_items(rows).tokenize_chat("messages", tokenizer, chat_template=template)


def learnt(data, tokenizer):
    """The texts that have a loss, each up to its end token."""
    batches = list(data.padded_batch(3))
    assert all(batch["use_cache"] is False for batch in batches)
    ids = [id for batch in batches for id in batch["labels"].ravel().tolist() if id != -100]
    return sorted(tokenizer.decode(ids, skip_special_tokens=False).split("</s>")[:-1])


def mixed(*parts):
    return rf.mix(parts, [1, 1], until="all")


def stored(data):
    return rf.from_items([{name: row[name].tolist() for name in row} for row in data])


JOINED = {
    "mix, pack": lambda a, b: mixed(a, b).pack("tokens", 256).causal_lm(),
    "mix": lambda a, b: mixed(b, a).causal_lm(),
    "pack, mix": lambda a, b: mixed(a.pack(["tokens", "loss_mask"], 256), b.pack("tokens", 256)).causal_lm(),
    "pack, mix, select": lambda a, b: (
        mixed(a.pack("tokens", 256), b.pack("tokens", 256)).select("tokens", "segment_ids").causal_lm()
    ),
    "concat, pack, select": lambda a, b: (
        rf.concat(b, a).shuffle().pack("tokens", 256).select("tokens", "segment_ids").causal_lm()
    ),
    "concat with no stages": lambda a, b: rf.concat(stored(a), stored(b)).causal_lm(),
    "concat last": lambda a, b: rf.concat(rf.concat(a.causal_lm()), b.causal_lm()),
}


@pytest.mark.parametrize("way", JOINED)
def test_chats_beside_text_have_a_loss_on_the_answers_and_all_the_text(tokenizer, way):
    text = rf.from_items([{"text": text} for text in TEXTS]).tokenize("text", tokenizer)
    expected = sorted([*(answer.removesuffix("</s>") for answer in ANSWERS), *TEXTS])
    assert learnt(JOINED[way](chats_of(tokenizer), text), tokenizer) == expected


def test_a_mask_that_is_selected_away_on_purpose_stays_away(tokenizer):
    data = chats_of(tokenizer).select("tokens").pack("tokens", 256).causal_lm()
    assert sum("q" in text for text in learnt(data, tokenizer)) == len(ANSWERS)


def test_pack_cannot_follow_the_causal_lm_of_a_member(tokenizer):
    with pytest.raises(ValueError, match="cannot follow causal_lm"):
        rf.concat(chats_of(tokenizer).causal_lm()).pack("input_ids", 64)


@pytest.mark.parametrize("token", [0, 1, 9])
def test_one_eos_and_pad_are_for_the_tokens_and_not_their_mask(token):
    rows = [{"tokens": [5, 6], "loss_mask": [False, True]}, {"tokens": [7], "loss_mask": [False]}]
    [row] = rf.from_items(rows).pack(["tokens", "loss_mask"], 6, eos=token, pad=token)
    assert row["tokens"].tolist() == [5, 6, token, 7, token, token]
    assert row["loss_mask"].tolist() == [False, True, True, False, False, False]


def test_a_template_that_writes_the_date_resumes_on_another_day(tokenizer, monkeypatch):
    class Later(datetime.date):
        @classmethod
        def today(cls):
            return cls(2099, 9, 9)

    template = "{{ strftime_now('%d %b %Y') }}" + TEMPLATE
    with rf.load(chats_of(tokenizer, template), epochs=1) as loader:
        list(loader.steps(1))
        state, rest = loader.state_dict(), [row["tokens"].tolist() for row in loader]
    monkeypatch.setattr(datetime, "date", Later)
    with rf.load(chats_of(tokenizer, template), epochs=1, resume=state) as loader:
        assert [row["tokens"].tolist() for row in loader] == rest
    assert len(rest) == 3 and tokenizer.decode(rest[0]).startswith("01 Jan 2026")
