"""Keeps text that spells a special token, such as "</s>", from becoming that token.

The tokenizer's special tokens get secret spellings, and keep their ids. Switching off their matching is not enough: a
Unigram model such as T5's has "</s>" in its own vocabulary, and a chat needs the template's tokens to match still.
No secret is ever tokenized as text, so the ids do not depend on it.
"""

from __future__ import annotations

import re
import secrets
from typing import Any

_TAG = re.compile(r"[<\[].+[>\]]", re.DOTALL)


def secret() -> str:
    """Digits, which neither a normalizer nor a template's filters change."""
    return str(10**23 + secrets.randbelow(9 * 10**23))


class SpecialTokens:
    """Those of one tokenizer definition. With `hidden` false they keep their spellings, and nothing is escaped."""

    def __init__(self, definition: dict[str, Any], hidden: bool):
        vocab = definition["model"]["vocab"]
        known = vocab if isinstance(vocab, dict) else {piece for piece, _ in vocab}
        special = [token["content"] for token in definition["added_tokens"] if token["special"]]
        # Where a word such as "!" serves as the padding token, text still needs it.
        tokens = sorted((each for each in special if _TAG.fullmatch(each) or each not in known), key=len, reverse=True)
        self._escape, key = secret(), secret()
        self.spellings = {token: token[0] + key + token[1:] for token in tokens} if hidden else {}
        self.pattern = re.compile(f"(?:{'|'.join(map(re.escape, tokens)) or '(?!)'})(?!{self._escape})")
        self._beginnings = {each[:size] for each in tokens if not each[0].isalnum() for size in range(1, len(each))}
        self._longest = len(tokens[0]) if tokens else 0
        self._first = re.compile("|".join({re.escape(token[0]) for token in self.spellings}) or "(?!)")

    def respell(self, definition: dict[str, Any]) -> None:
        """Changes the definition to have the secret spellings."""
        model, new = definition["model"], self.spellings
        for token in definition["added_tokens"]:
            token["content"] = new.get(token["content"], token["content"])
        if isinstance(model["vocab"], dict):
            model["vocab"] = {new.get(token, token): id for token, id in model["vocab"].items()}
        else:
            model["vocab"] = [[new.get(piece, piece), score] for piece, score in model["vocab"]]
        if model.get("unk_token") in new:
            model["unk_token"] = new[model["unk_token"]]
        if "merges" in model:
            prefix = len(model["continuing_subword_prefix"] or "")
            model["merges"] = [
                pair for pair in model["merges"] if new.keys().isdisjoint((*pair, pair[0] + pair[1][prefix:]))
            ]

    def escape(self, text: str) -> str:
        """Breaks each spelling in text for a template, and one that the text begins and the next text might end."""
        if not self._first.search(text):
            return text
        text = self.pattern.sub(lambda found: found[0][0] + self._escape + found[0][1:], text)
        end = len(text.rstrip())
        for first in reversed(list(self._first.finditer(text, max(end - self._longest, 0), end))):
            if text[first.start() : end] in self._beginnings:
                text = text[: first.end()] + self._escape + text[first.end() :]
        return text

    def for_tokenizer(self, rendered: str) -> str:
        """Gives the tokens that a template wrote their secret spellings, and mends what `escape` broke."""
        if not self.spellings:
            return rendered
        return self.pattern.sub(lambda found: self.spellings[found[0]], rendered).replace(self._escape, "")
