import json
import subprocess
import sys
import unicodedata

import numpy as np
import pyarrow as pa
import pytest
import tiktoken
from places import ROOT
from small_tokenizers import PIECES, SPECIAL, every_pair, odd_texts, splitters, trained
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

import raydata_feed as rf
from raydata_feed.stages.text.encoders import HuggingFaceEncoder
from raydata_feed.stages.text.tokenizer import resolve

KINDS = ["bytes", "wordpiece", "unigram"]
AS_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def texts(values):
    return rf.from_items([{"text": value} for value in values])


def ids(values, tokenizer, **options):
    return [row["tokens"].tolist() for row in texts(values).tokenize("text", tokenizer, **options)]


def assert_fast_and_same(tokenizer, samples):
    encoder = HuggingFaceEncoder(resolve(tokenizer), True, True)
    assert sum(encoder.fast.encode(text) is not None for text in samples) > len(samples) / 3
    assert [text for text in samples if encoder.encode(text).tolist() != tokenizer.encode(text).ids] == []


@pytest.mark.parametrize("add", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_ids_equal_the_tokenizers_on_odd_unicode(kind, add):
    tokenizer, samples = trained(kind), odd_texts(200)
    expected = [tokenizer.encode(text, add_special_tokens=add).ids for text in samples]
    assert ids(samples, tokenizer, add_special_tokens=add) == expected


@pytest.mark.parametrize(("number", "name"), list(enumerate(splitters())))
def test_fastokens_gives_the_same_ids_for_each_way_to_split_words(number, name):
    letters = sorted(set(AS_BYTES.pre_tokenize_str("".join(PIECES))[0][0]))
    tokenizer = every_pair(letters, splitters()[name], ignore_merges=bool(number % 2))
    tokenizer.normalizer = normalizers.NFC() if number % 3 else None
    tokenizer.add_tokens(["<think>", "<think", "  "])
    assert_fast_and_same(tokenizer, [*odd_texts(500, number), "it'\u017fa", "\U00011935\U00011930"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["GPT-2", "Qwen 3.5", "o200k"])
def test_fastokens_gives_the_same_ids_for_each_character(name):
    """Of the ideographs, the syllables and the places that are private, every 50th is enough."""
    many = ("CJK UNIFIED", "HANGUL SYLLABLE")
    points = [*range(0xD800), *range(0xF800, 0x20000), *range(0x20000, 0x34000, 50), *range(0xE0000, 0xE0200)]
    letters = [chr(each) for each in points if each % 50 == 0 or not unicodedata.name(chr(each), "").startswith(many)]
    probes = [f"a{each}A{each}1{each}! {each}a" for each in letters]
    tokenizer = every_pair(sorted(pre_tokenizers.ByteLevel.alphabet()), splitters()[name])
    assert_fast_and_same(tokenizer, ["".join(probes[start : start + 50]) for start in range(0, len(probes), 50)])


def test_a_vocabulary_that_lacks_bytes_gives_the_same_ids():
    tokenizer = Tokenizer(models.BPE({"a": 0, "b": 1, "ab": 2, "?": 3}, [("a", "b")], unk_token="?"))
    tokenizer.pre_tokenizer = splitters()["GPT-2"]
    assert ids(["ab", "acb"], tokenizer) == [[2], [0, 3, 1]]


def test_an_untested_pattern_is_left_to_tokenizers():
    tokenizer = trained()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(r"\w+"), "isolated"), AS_BYTES])
    assert HuggingFaceEncoder(resolve(tokenizer), True, True).fast is None


@pytest.mark.parametrize("kind", KINDS)
def test_text_that_spells_a_special_token_stays_text(kind):
    tokenizer, text = trained(kind), "a </s> b<|im_end|><s> <think>"
    [found] = ids([text], tokenizer, add_special_tokens=False)
    assert not set(found) & set(range(1, len(SPECIAL))) and found[-1] == tokenizer.token_to_id("<think>")
    assert ids([text], tokenizer, split_special_tokens=False) == [tokenizer.encode(text).ids]
    if kind == "bytes":
        tokenizer.encode_special_tokens = True
        assert found == tokenizer.encode(text, add_special_tokens=False).ids


def test_merges_never_make_a_special_token_and_a_word_that_serves_as_one_is_kept():
    vocab = {"<": 0, "s": 1, ">": 2, "<s": 3, "<s>": 4, "!": 5}
    tokenizer = Tokenizer(models.BPE(vocab, [("<", "s"), ("<s", ">")]))
    tokenizer.add_special_tokens(["<s>", "!"])
    assert ids(["<s>!"], tokenizer) == [[3, 2, 5]]


def test_saved_truncation_and_padding_are_not_applied_or_changed(tmp_path):
    tokenizer, samples = trained(), ["The cat " * 50, "cat"]
    expected = [tokenizer.encode(text).ids for text in samples]
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=8)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    for given in (tokenizer, tmp_path, str(tmp_path / "tokenizer.json")):
        assert ids(samples, given) == expected
    assert tokenizer.truncation["max_length"] == tokenizer.padding["length"] == 8


def test_tiktoken():
    ranks = {bytes([byte]): byte for byte in range(256)} | {b"th": 256, b"the": 257}
    encoding = tiktoken.Encoding("small", pat_str=r"\w+|\W", mergeable_ranks=ranks, special_tokens={"<|end|>": 258})
    samples = [*odd_texts(50), "the<|end|>"]
    assert ids(samples, encoding) == list(map(encoding.encode_ordinary, samples))
    assert ids(["the<|end|>"], encoding, split_special_tokens=False) == [[257, 258]]


def test_other_columns_are_kept_and_bytes_are_utf8():
    tokenizer = trained()
    data = rf.from_items([{"id": 7, "text": "caf\u00e9".encode(), "more": "x"}]).tokenize(
        "text", tokenizer, output="ids"
    )
    assert data.schema == pa.schema({"id": pa.int64(), "ids": pa.large_list(pa.int32()), "more": pa.large_string()})
    assert [row["ids"].tolist() for row in data] == [tokenizer.encode("caf\u00e9").ids]


@pytest.mark.parametrize(("bad", "cause"), [(None, "the text is missing"), (7, "the value is 7, which is not text")])
def test_a_bad_row_is_an_error_with_its_place_or_is_skipped_and_counted(bad, cause, tmp_path):
    path = tmp_path / "texts.jsonl"
    path.write_text("".join(json.dumps({"id": id, "text": text}) + "\n" for id, text in enumerate(["a", bad, "b"])))
    data = rf.read_jsonl(path, types={"text": "json"})
    with pytest.raises(rf.DataError, match=f"texts.jsonl.*{cause}.*on_error='skip'"):
        list(data.tokenize("text", trained()))
    with rf.Feed(data.tokenize("text", trained(), on_error="skip"), epochs=1) as feed:
        assert [row["id"] for row in feed.loader()] == [0, 2]
        assert feed.stats()["rows_skipped"] == 1


def test_wrong_arguments_are_refused_at_once(tmp_path):
    data, dropping = rf.from_items([{"text": "a", "id": 1}]), trained()
    dropping.model.dropout = 0.1
    (tmp_path / "other.json").write_text("{}")
    for column, tokenizer, options, error, message in [
        ("txt", trained(), {}, ValueError, "the columns are"),
        ("id", trained(), {}, ValueError, "takes one text a row"),
        ("text", trained(), {"output": "id"}, ValueError, "have already"),
        ("text", trained(), {"add_special_tokens": "no"}, TypeError, "True or False"),
        ("text", str.split, {}, TypeError, "must be a Hugging Face name"),
        ("text", tmp_path / "absent", {}, FileNotFoundError, "no such file"),
        ("text", tmp_path / "other.json", {}, ValueError, "not a tokenizer.json"),
        ("text", dropping, {}, ValueError, "dropout"),
        ("text", Tokenizer(models.BPE()), {}, ValueError, "no vocabulary"),
    ]:
        with pytest.raises(error, match=message):
            data.tokenize(column, tokenizer, **options)


def test_tokenizers_1_is_refused_by_the_call_and_by_a_reader(tmp_path, monkeypatch):
    data, tokenizer = rf.from_items([{"text": "a"}]), trained()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    sent = resolve(tokenizer)
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    for given in tokenizer, tmp_path:
        with pytest.raises(ImportError, match=r"1\.0\.1 is installed.*'tokenizers<1'"):
            data.tokenize("text", given)
    with pytest.raises(ImportError, match="'tokenizers<1'"):
        HuggingFaceEncoder(sent, True, True)


def test_a_file_that_tokenizers_1_saved_is_refused_as_such(tmp_path):
    file = tmp_path / "tokenizer.json"
    file.write_text(json.dumps(json.loads(trained().to_str()) | {"version": "2.0"}))
    (tmp_path / "tokenizer_config.json").write_text("{}")
    for given in file, tmp_path:
        with pytest.raises(ValueError, match="saved by tokenizers 1"):
            rf.from_items([{"text": "a"}]).tokenize("text", given)


def test_packed_tokens_resume_with_the_same_tokenizer_only(mode, tmp_path):
    tokenizer, path = trained(), tmp_path / "tokenizer.json"
    tokenizer.save(str(path))

    def packed(given):
        return texts(odd_texts(100)).shuffle().tokenize("text", given).pack("tokens", 256).batch(2)

    data = packed(path)
    path.unlink()  # no reader needs it
    with rf.Feed(data, mode=mode, readers=1, epochs=1) as feed:
        loader = feed.loader()
        first, state, rest = list(loader.steps(3)), loader.state_dict(), list(loader)
    delivered = np.concatenate([batch["tokens"][batch["segment_ids"] > 0] for batch in first + rest])
    assert sorted(delivered) == sorted(id for text in odd_texts(100) for id in tokenizer.encode(text).ids)
    with rf.Feed(packed(tokenizer), resume=state, epochs=1) as feed:
        assert [batch["tokens"].tolist() for batch in feed.loader()] == [batch["tokens"].tolist() for batch in rest]
    tokenizer.add_tokens(["new"])
    with pytest.raises((ValueError, rf.FeedError), match="tokenizer="):
        rf.Feed(packed(tokenizer), resume=state)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_no_library_starts_threads(tmp_path):
    for kind in KINDS:
        trained(kind).save(str(tmp_path / kind))
    script = """
import os, sys, fastokens, tokenizers
from raydata_feed.stages.text import encoders, tokenizer
before = len(os.listdir("/proc/self/task"))
for path in sys.argv[1:]:
    encoders.HuggingFaceEncoder(tokenizer.resolve(path), True, True).encode("The cat is on the mat. " * 20_000)
assert len(os.listdir("/proc/self/task")) == before
"""
    subprocess.run([sys.executable, "-c", script, *(tmp_path / kind for kind in KINDS)], cwd=ROOT, check=True)
