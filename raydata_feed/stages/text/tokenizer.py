"""Turns whatever names a tokenizer into its content. This runs once, in the caller, so that no reader loads a file."""

from __future__ import annotations

import hashlib
import importlib
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raydata_feed.storage.extras import needs_extra

_SHAPES_IDS = ("added_tokens", "normalizer", "pre_tokenizer", "model", "post_processor")
_SAVED_BY_TOKENIZERS_1 = re.compile(rb'"version":\s*"2\.')


@dataclass(frozen=True)
class HuggingFaceTokenizer:
    """`definition` is a tokenizer.json without truncation or padding. Only transformers knows the other fields."""

    definition: str = field(repr=False)
    templates: dict[str, str] = field(default_factory=dict, repr=False)  # chat templates, by name
    named_tokens: dict[str, Any] | None = None  # such as "eos_token"

    @property
    def digest(self) -> str:
        return digest(self.definition)


@dataclass(frozen=True)
class TiktokenTokenizer:
    """The parts of an encoding. tiktoken itself pickles only a name, which each reader would then download."""

    pattern: str
    ranks: dict[bytes, int] = field(repr=False)
    special_tokens: dict[str, int]

    @property
    def digest(self) -> str:
        return digest([self.pattern, {token.hex(): rank for token, rank in self.ranks.items()}, self.special_tokens])


def resolve(tokenizer: Any) -> HuggingFaceTokenizer | TiktokenTokenizer:
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = _load(os.fsdecode(tokenizer))
    if hasattr(type(tokenizer), "encode_ordinary") and hasattr(tokenizer, "_mergeable_ranks"):
        return TiktokenTokenizer(tokenizer._pat_str, dict(tokenizer._mergeable_ranks), dict(tokenizer._special_tokens))
    if hasattr(tokenizer, "backend_tokenizer"):
        given = tokenizer.chat_template or {}
        templates = {"default": given} if isinstance(given, str) else dict(given)
        named = dict(tokenizer.special_tokens_map)
        return HuggingFaceTokenizer(_definition(tokenizer.backend_tokenizer), templates, named)
    if hasattr(tokenizer, "to_str"):
        return HuggingFaceTokenizer(_definition(tokenizer))
    raise TypeError(
        f"tokenizer is a {type(tokenizer).__name__}; it must be a Hugging Face name, a folder, a tokenizer.json, a "
        "tokenizers.Tokenizer, a transformers tokenizer that is backed by one, or a tiktoken.Encoding. Call any other "
        "tokenizer in map"
    )


def digest(content: object) -> str:
    """Short enough for a checkpoint. The order of keys counts, since a chat template writes them in that order."""
    return hashlib.blake2b(json.dumps(content).encode(), digest_size=8).hexdigest()


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(needs_extra("Tokenizing, on every reader's machine,", "text")) from error


def tokenizer_class() -> Any:
    """`tokenizers.Tokenizer`. From version 1 it has other calls and another file format, and gives no offsets."""
    tokenizers = library("tokenizers")
    if not tokenizers.__version__.startswith("0."):
        raise ImportError(
            f"Tokenizing needs tokenizers below version 1, and {tokenizers.__version__} is installed. "
            "Run pip install 'tokenizers<1', on every reader's machine too"
        )
    return tokenizers.Tokenizer


def _load(name: str) -> Any:
    path = Path(name).expanduser()
    file = path / "tokenizer.json" if path.is_dir() else path
    if file.is_file() and _SAVED_BY_TOKENIZERS_1.search(file.read_bytes()):
        raise ValueError(
            f"tokenizer is {name!r}, which was saved by tokenizers 1 or later, in a format that is not supported. "
            "Give a tokenizer.json that was saved by an earlier version"
        )
    if file.is_file() and not any(path.glob("*config.json")):
        from_file = tokenizer_class().from_file
        try:
            return from_file(str(file))
        except Exception as error:  # it raises nothing narrower
            raise ValueError(f"tokenizer is {name!r}, which is not a tokenizer.json: {error}") from None
    if not path.is_dir() and (name.startswith((".", "/", "~")) or name.endswith(".json")):
        raise FileNotFoundError(f"tokenizer is {name!r}, but there is no such file or folder")
    # A model's tokenizer class may change what tokenizer.json says, and the model is used with that class.
    auto = library("transformers").AutoTokenizer
    try:
        return auto.from_pretrained(str(path) if path.is_dir() else name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"tokenizer is {name!r}, which transformers cannot load: {error}") from error


def _definition(tokenizer: Any) -> str:
    tokenizer_class()  # refuses another version here, before a reader has to
    try:
        saved = json.loads(tokenizer.to_str())
    except Exception as error:
        raise ValueError(f"the tokenizer cannot be sent to the readers ({error}). Call it in map instead") from None
    model, added = saved["model"], {token["content"] for token in saved["added_tokens"]}
    if model.get("dropout"):
        raise ValueError(
            f"the tokenizer has a BPE dropout of {model['dropout']}, so a resumed run would get other tokens. "
            "Set its model's dropout to None"
        )
    if all((entry if isinstance(entry, str) else entry[0]) in added for entry in model["vocab"]):
        raise ValueError("the tokenizer has no vocabulary. Train it, or check that its folder has a tokenizer.json")
    return json.dumps({key: saved[key] for key in _SHAPES_IDS}, ensure_ascii=False, separators=(",", ":"))
