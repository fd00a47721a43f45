"""Byte-level BPE by fastokens, which is tens of times as fast as tokenizers.

It gets only the kinds of tokenizer, and only the texts, on which the tests hold it to the same ids as tokenizers.
"""

from __future__ import annotations

import importlib.util
import json
import os
import unicodedata
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raydata_feed.stages.text.tokenizer import library

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
PATTERNS = {  # that split text into words
    "Llama 3": rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}",
    "Qwen 2": rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}",
    "Qwen 3.5": rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "o200k": (
        rf"{_LEAD}{_UPPER}*{_LOWER}+{_ENDINGS}?|{_LEAD}{_UPPER}+{_LOWER}*{_ENDINGS}?"
        rf"|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"
    ),
    "Tekken": rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}",
}
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
_GPT2 = _BYTES | {"use_regex": True}
_PRE_TOKENIZERS = [
    [_GPT2],
    [{"type": "Digits", "individual_digits": True}, _GPT2],
    *(
        [{"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}, _BYTES]
        for pattern in PATTERNS.values()
    ),
]
_MODEL_OPTIONS = ("continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")
_LONG_S = "'\u017f"  # tokenizers takes it for "'s" where case is ignored, and fastokens does not


class FastBPE:
    """One tokenizer in fastokens. Threads may share it."""

    @classmethod
    def of(cls, definition: dict[str, Any]) -> FastBPE | None:
        """None unless the tokenizer is of a tested kind, and fastokens is installed and takes it."""
        model = definition["model"]
        tested = (
            model["type"] == "BPE"
            and not any(model.get(option) for option in _MODEL_OPTIONS)
            and _steps(definition["normalizer"], "normalizers") in ([], [{"type": "NFC"}])
            and _steps(definition["pre_tokenizer"], "pretokenizers") in _PRE_TOKENIZERS
        )
        if not tested or not importlib.util.find_spec("fastokens"):
            return None
        try:
            return cls(definition)
        except ValueError:
            return None

    def __init__(self, definition: dict[str, Any]):
        os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")  # it has no other switch for its thread pool
        # The two libraries normalize by different versions of Unicode, so text that NFC changes is left to tokenizers.
        self._needs_nfc = bool(_steps(definition["normalizer"], "normalizers"))
        self._engine = library("fastokens").Tokenizer.from_json_str(json.dumps(definition | {"normalizer": None}))
        vocab, added = definition["model"]["vocab"], definition["added_tokens"]
        fussy = [token["content"] for token in added if token["lstrip"] or token["rstrip"] or token["single_word"]]
        self._untested = [text.encode() for text in (_LONG_S, *fussy)]
        self._untested += [bytes([byte]) for byte, letter in _byte_letters().items() if letter not in vocab]
        self.token_bytes = np.zeros(max(*vocab.values(), *(token["id"] for token in added)) + 1, np.int32)  # by id
        self.token_bytes[list(vocab.values())] = list(map(len, vocab))
        self.token_bytes[[token["id"] for token in added]] = [len(token["content"].encode()) for token in added]

    def encode(self, text: str) -> NDArray[np.int32] | None:
        """None for a text that must go to tokenizers."""
        data = text.encode()
        if any(map(data.__contains__, self._untested)):
            return None
        if self._needs_nfc and not unicodedata.is_normalized("NFC", text):
            return None
        try:
            return np.frombuffer(self._engine.encode_batch_flat([text])[0], "<i4")
        except ValueError:
            return None


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """Those of a normalizer or a pre-tokenizer, with the settings that shape the ids."""
    steps = [] if part is None else part.get(key, [part])
    return [{name: value for name, value in step.items() if name != "trim_offsets"} for step in steps]


def _byte_letters() -> dict[int, str]:
    """How a byte-level vocabulary writes each byte: as itself if that is visible, or else as a letter from U+0100."""
    invisible = [*range(33), *range(127, 161), 173]
    return {byte: chr(byte) for byte in range(256)} | {byte: chr(256 + index) for index, byte in enumerate(invisible)}
