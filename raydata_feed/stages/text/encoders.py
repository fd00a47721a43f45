"""Text to token ids, on a reader. Each call uses one thread, since the readers are the parallelism."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from raydata_feed.columns.buffers import running_total
from raydata_feed.stages.text.fast_bpe import FastBPE
from raydata_feed.stages.text.special_tokens import SpecialTokens
from raydata_feed.stages.text.tokenizer import HuggingFaceTokenizer, TiktokenTokenizer, library, tokenizer_class

Ids: TypeAlias = NDArray[np.int32]

_NO_TOKEN = 2**31 - 1


class BadText(Exception):
    """One row's text or chat cannot be tokenized."""


class _Placed(NamedTuple):
    """Tokens, where each lies in a text, and the sizes of the text's parts in the same unit."""

    ids: Ids
    starts: NDArray[np.int64]
    stops: NDArray[np.int64]
    sizes: list[int]


class HuggingFaceEncoder:
    """Gives the ids of the tokenizers library, by fastokens where those are known to be the same."""

    def __init__(self, tokenizer: HuggingFaceTokenizer, add_special_tokens: bool, split_special_tokens: bool):
        definition = json.loads(tokenizer.definition)
        self._before, self._after = _added_around(definition["post_processor"] if add_special_tokens else None)
        self.special = SpecialTokens(definition, split_special_tokens)
        self._tokenizer, definition = tokenizer, self._respelt(definition)
        self._strippers = {token["id"] for token in definition["added_tokens"] if token["lstrip"] or token["rstrip"]}
        self.fast = FastBPE.of(definition)

    def encode(self, text: str) -> Ids:
        ids = self.fast.encode(text) if self.fast else None
        if ids is None:
            ids = np.array(self._encoding(text).ids, np.int32)
        return np.concatenate([self._before, ids, self._after]) if len(self._before) or len(self._after) else ids

    def encode_chat(self, parts: Sequence[str]) -> tuple[Ids, NDArray[np.bool_]]:
        """The ids of the parts as one text, and whether each token has any of the second part, the fourth and so on."""
        parts = list(map(self.special.for_tokenizer, parts))
        ids, starts, stops, sizes = self._by_bytes(parts) or self._by_characters(parts)
        mask, edges = np.zeros(len(ids), np.bool_), running_total(sizes).tolist()
        for start, stop in zip(edges[1:-1:2], edges[2::2], strict=True):
            if start < stop:
                mask[stops.searchsorted(start, "right") : starts.searchsorted(stop)] = True
        return ids, mask

    def _by_bytes(self, parts: Sequence[str]) -> _Placed | None:
        if self.fast is None or (ids := self.fast.encode("".join(parts))) is None:
            return None
        places, sizes = running_total(self.fast.token_bytes[ids]), [len(part.encode()) for part in parts]
        return _Placed(ids, places[:-1], places[1:], sizes) if places[-1] == sum(sizes) else None

    def _by_characters(self, parts: Sequence[str]) -> _Placed:
        text = "".join(parts)
        encoding = self._encoding(text)
        ids, places = encoding.ids, encoding.offsets
        for index in [index for index, id in enumerate(ids) if id in self._strippers]:
            start, stop = places[index]  # with the spaces that it swallowed, which may be the next turn's
            if not text[start:stop].isspace():
                places[index] = stop - len(text[start:stop].lstrip()), start + len(text[start:stop].rstrip())
        starts, stops = np.array(places, np.int64).reshape(-1, 2).T
        return _Placed(np.array(ids, np.int32), starts, stops, list(map(len, parts)))

    def _respelt(self, definition: dict[str, Any]) -> dict[str, Any]:
        self.special.respell(definition)
        return definition | {"post_processor": None}

    @cached_property
    def _reference(self) -> Any:
        """Loaded only if a text needs it."""
        definition = self._respelt(json.loads(self._tokenizer.definition))
        return tokenizer_class().from_str(json.dumps(definition))

    def _encoding(self, text: str) -> Any:
        reference = self._reference
        try:
            return reference.encode(text)  # the calls for batches would start a thread pool
        except Exception as error:  # it raises nothing narrower
            raise BadText(f"the tokenizer refuses the text: {error}") from None


class TiktokenEncoder:
    def __init__(self, tokenizer: TiktokenTokenizer, split_special_tokens: bool):
        self._encoding = library("tiktoken").Encoding(
            "", pat_str=tokenizer.pattern, mergeable_ranks=tokenizer.ranks, special_tokens=tokenizer.special_tokens
        )
        self._allowed = set() if split_special_tokens else set(tokenizer.special_tokens)

    def encode(self, text: str) -> Ids:
        try:
            ids = self._encoding.encode_to_numpy(text, allowed_special=self._allowed, disallowed_special=())
        except ValueError as error:
            raise BadText(f"the tokenizer refuses the text: {error}") from None
        return np.asarray(ids).view(np.int32)


def _added_around(post_processor: dict[str, Any] | None) -> tuple[Ids, Ids]:
    """The tokens that a post-processor puts before and after every text."""
    model = {"type": "WordLevel", "vocab": {"?": _NO_TOKEN}, "unk_token": "?"}
    tokenizer = tokenizer_class().from_str(json.dumps({"model": model, "post_processor": post_processor}))
    ids = tokenizer.encode("?").ids
    place = ids.index(_NO_TOKEN)
    return np.array(ids[:place], np.int32), np.array(ids[place + 1 :], np.int32)
