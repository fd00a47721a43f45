"""Documents read, shuffled, tokenized by GPT-2's tokenizer and packed into rows of 2,048, beside Zephon.

A trial is one epoch of a new pipeline, so no side sees a text twice. Our clock starts before the feed does, and
Zephon's at its first batch.
"""

import itertools
import json
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.digest import Batch, digest, require_same_rows
from benchmarks.measures import Settings, cluster_for
from benchmarks.packing import BATCH, LENGTH, sequences
from benchmarks.timing import Figures, summary
from benchmarks.workload import Data, Workload, cores

MODEL = "openai-community/gpt2"
PAD = 50256  # which no text gives
NEW_WORDS = 0.05  # the share of words that are made up, and so are in no tokenizer's cache
# Zephon's runner and its workers. With one worker, the tokenizer's own threads use the cores.
ZEPHON = [("threads", 1), ("threads", cores()), ("process", cores())]

Epoch = Callable[[Data], Iterator[Batch]]


@cache
def tokenizer() -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(MODEL)


def write_shard(path: Path, ids: range) -> Batch:
    """Texts of about 3 KB. The vocabulary's 32,000 words follow Zipf's law, as those of real text do."""
    rng, vocab = np.random.default_rng(ids.start), tokenizer().get_vocab()
    spaced = [token[1:] for token in sorted(vocab, key=vocab.get) if token[0] == "\u0120" and token.isprintable()]
    words = [word for word in spaced if word.isascii() and word.isalpha()]
    words[5:200:20] = ["it\u2019s", "caf\u00e9", "\u2014", "1998,", "end.\n\n", "so,", "is.", '"yes"', "don't", "(a)"]
    vocabulary, shares = np.array(words, object), np.cumsum(1 / np.arange(3, len(words) + 3))
    texts = []
    for count in rng.integers(80, 920, len(ids)):
        drawn = vocabulary[np.searchsorted(shares, rng.random(count) * shares[-1])]
        new = np.flatnonzero(rng.random(count) < NEW_WORDS)
        drawn[new] = rng.integers(ord("a"), ord("z") + 1, (len(new), 7), np.uint8).view("S7").ravel().astype(str)
        texts.append(" ".join(drawn))
    path.write_text("".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts), "utf-8")
    tokens = np.zeros((len(texts), LENGTH), np.int32)
    for row, encoding in zip(tokens, tokenizer().backend_tokenizer.encode_batch_fast(texts), strict=True):
        row[: len(encoding)] = encoding.ids
    return {"tokens": tokens}


TEXTS = Workload("tokenize", 1, 64_000, write_shard, suffix=".jsonl")


def ours(mode: str, data: Data) -> Iterator[Batch]:
    import raydata_feed as rf

    rows = rf.read_jsonl(data.shards).shuffle(seed=0).tokenize("text", tokenizer()).pack("tokens", LENGTH, pad=PAD)
    with rf.Feed(rows.batch(BATCH), mode=mode, epochs=1) as feed:
        yield from feed.loader()


def on_zephon(runner: str, workers: int, data: Data) -> Iterator[Batch]:
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    texts = Dataset.from_path("texts", str(data.folder))
    chunk = max(size for size in range(1, 1025) if data.rows % size == 0)  # it leaves out a last chunk that is short
    source = StaticMixtureWorkSource([texts], {"texts": 1.0}, chunk_size=chunk, shuffle_within_shard=True)
    options = {"field": "text", "add_attention_mask": False, "special_tokens": "none", "parallelism": workers}
    pipeline = Pipeline(source).tokenize(tokenizer(), **options).pack_flat(LENGTH, num_bins=8, pad_token_id=PAD)
    for batch in pipeline.batch(BATCH, drop_last=False).options(runner=runner):
        columns = batch.to_training(dtype=np.int32)
        yield {"tokens": columns["input_ids"], "positions": columns["positions"]}


def measure(settings: Settings) -> Figures:
    data, rates = settings.data(TEXTS), {}
    tokenizer()
    peers = {f"Zephon, {runner}, {workers} workers": partial(on_zephon, runner, workers) for runner, workers in ZEPHON}
    for _, (name, epoch) in itertools.product(range(settings.rounds), peers.items()):
        rates.setdefault(name, []).append(trial(name, epoch, data, from_first_batch=True))
    for mode in settings.modes:
        with cluster_for(mode):
            rates[mode] = [trial(mode, partial(ours, mode), data) for _ in range(settings.rounds)]
    figures = {name: summary(runs, "tokens/s") for name, runs in rates.items()}
    fastest = max(figures[name]["median"] for name in peers)
    for mode in settings.modes:
        figures[f"{mode} over Zephon's fastest"] = summary([figures[mode]["median"] / fastest], "")
    return figures


def trial(name: str, epoch: Epoch, data: Data, from_first_batch: bool = False) -> float:
    """Tokens a second. Every document's ids are then checked against those of the tokenizers library."""
    start, batches = time.perf_counter(), []
    for batch in epoch(data):
        if from_first_batch and not batches:
            start = time.perf_counter()
        batches.append({key: batch[key].copy() for key in ("tokens", "positions")})
        seconds = time.perf_counter() - start
    for batch in batches:
        batch["segment_ids"] = np.cumsum(batch["positions"] == 0, axis=1, dtype=np.int16) * (batch["tokens"] != PAD)
    require_same_rows(name, digest(map(sequences, batches)), data.digest)
    return sum(np.count_nonzero(batch["segment_ids"]) for batch in batches) / seconds
