"""Finds the assistant's turns in a rendered chat.

A template with {% generation %} says where they are. For any other, a turn starts where the chat before it ends, when
that is rendered with a generation prompt. It ends where the chat up to and including it ends.

Those shorter renderings need not be prefixes of the whole: a template may drop the reasoning of earlier turns, or move
the tools to the last question. So a secret number, an *anchor*, is put at the end of each message's text, and two
renderings are compared only from the last anchor that both have.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

from raydata_feed.stages.text.chat_template import ChatTemplate, Message, Tools
from raydata_feed.stages.text.encoders import BadText
from raydata_feed.stages.text.special_tokens import secret

_PIECE = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)  # two texts agree on all of one, or on none
# Templates trim spaces, and test for endings such as "</tool_response>" and "/nothink". This matches them backwards.
_REVERSED_ENDING = re.compile(r"(?:\s|>[^<>\s]*<|kniht_?(?:on)?/)*")
_ENDING_LETTERS = 200


class TurnFinder:
    """For one template. Threads may share it."""

    def __init__(self, template: ChatTemplate, special: re.Pattern[str], tools: Tools):
        """Raises BadText unless it finds the turns of a plain chat. `special` matches the special tokens."""
        self._template, self._special, self._secret = template, special, secret()
        self._anchor = re.compile(self._secret + r"\d{12}")
        words = [secret() for _ in range(4)]
        chat = self._plain_chat(words, tools)
        asked, prompted = (template.render(chat[:1], tools, prompt=prompt) for prompt in (False, True))
        self._header = prompted[len(_shared(prompted, asked)) :]  # of the assistant's turn
        text = template.render(chat, tools)
        before = special.findall(text.partition(words[0])[0].removeprefix(template.variables.get("bos_token") or ""))
        closer = special.findall(text.partition(words[1])[2])[:1]
        self._opener = before[0] if before and before[:1] != closer else None  # the token that starts any turn
        turns = "".join(self.split(chat, tools)[1::2])
        if words[0] in turns or words[2] in turns or words[3] not in turns:
            raise _not_found("it does not write a plain chat's answers apart from its questions")

    def split(self, messages: Sequence[Message], tools: Tools) -> list[str]:
        """The rendered chat in an odd number of parts. The second, the fourth and so on are the assistant's."""
        text = self._template.render(messages, tools)
        if self._template.marks_turns:
            marked = self._template.render(messages, tools, mark=self._secret)
            parts = marked.split(self._secret)
            if len(parts) % 2 and "".join(parts) == text:
                return self._with_closers(parts)
        for anchored, anchors in self._attempts(messages):
            try:
                whole = self._template.render(anchored, tools)
            except BadText:
                continue
            if self._anchor.sub("", whole) == text:
                spans = self._spans(anchored, tools, anchors, whole)
                return [self._anchor.sub("", whole[start:stop]) for start, stop in pairwise([0, *spans, len(whole)])]
        raise _not_found("it does not write the messages' text as it is")

    def _plain_chat(self, words: list[str], tools: Tools) -> list[Message]:
        """Templates for images take each content as a list of parts, and others as text."""
        roles = ["user", "assistant"] * 2
        as_text = [{"role": role, "content": word} for role, word in zip(roles, words, strict=True)]
        as_parts = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in as_text]
        try:
            if words[3] in self._template.render(as_text, tools):
                return as_text
        except BadText as error:
            try:
                self._template.render(as_parts, tools)
            except BadText:
                raise error from None
        return as_parts

    def _with_closers(self, parts: list[str]) -> list[str]:
        """Some templates leave the end-of-turn token outside their {% generation %}."""
        for index in range(1, len(parts), 2):
            if size := self._closer(parts[index], parts[index + 1]):
                parts[index : index + 2] = parts[index] + parts[index + 1][:size], parts[index + 1][size:]
        return parts

    def _closer(self, turn: str, after: str) -> int:
        """The size of the special token that follows a turn, and of spaces before it, if the turn ends with none."""
        found = self._special.match(after, len(after) - len(after.lstrip()))
        if not found or found[0] == self._opener:
            return 0
        ending = turn.rstrip()[-_ENDING_LETTERS:]
        return 0 if any(each.end() == len(ending) for each in self._special.finditer(ending)) else found.end()

    def _attempts(self, messages: Sequence[Message]) -> Iterator[tuple[list[Message], list[list[str]]]]:
        """The chat with ever fewer anchors, and each message's, in case some change what the template does.

        It may compare two questions, look up a tool's name, or test for an empty text.
        """
        for in_repeats, everywhere in ((True, True), (False, True), (False, False)):
            anchored: list[Message] = []
            anchors: list[list[str]] = []
            for message in messages:
                bare = not in_repeats and message["role"] != "assistant" and messages.count(message) > 1
                copy, own = (message, []) if bare else self._anchored(message, len(anchors), everywhere)
                anchored.append(copy)
                anchors.append(own)
            yield anchored, anchors

    def _anchored(self, message: Message, index: int, everywhere: bool) -> tuple[Message, list[str]]:
        own: list[str] = []

        def anchor(value: Any, even_if_empty: bool = False) -> Any:
            if isinstance(value, list):
                return [anchor(item) for item in value]
            if isinstance(value, dict):
                return {key: item if key == "type" else anchor(item) for key, item in value.items()}
            if not isinstance(value, str):
                return value
            ending = _REVERSED_ENDING.match(value[::-1])
            place = len(value) - (ending.end() if ending else 0)
            if not place and not (even_if_empty and not value):
                return value
            own.append(f"{self._secret}{index:06}{len(own):06}")
            return value[:place] + own[-1] + value[place:]

        copy = message | {key: anchor(message[key]) for key in ("thinking", "reasoning_content") if key in message}
        if "content" in copy:
            copy["content"] = anchor(copy["content"], everywhere and message["role"] != "assistant")
        if everywhere and isinstance(copy.get("tool_calls"), list):
            copy["tool_calls"] = [_with_name(call, anchor) for call in copy["tool_calls"]]
        return copy, own

    def _spans(self, messages: list[Message], tools: Tools, anchors: list[list[str]], whole: str) -> list[int]:
        """The start and the end of each turn in `whole`, in order."""
        places: dict[str, int] = {}  # where each anchor first ends
        for found in self._anchor.finditer(whole):
            places.setdefault(found[0], found.end())
        if messages[-1]["role"] == "assistant" and anchors[-1] and places.keys().isdisjoint(anchors[-1]):
            raise BadText(
                "the chat template leaves out the last answer. It may not know tools, or this form of content"
            )
        anchors = [[each for each in own if each in places] for own in anchors]
        others = {each for index, own in enumerate(anchors) if messages[index]["role"] != "assistant" for each in own}
        edges = [0]
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            own = [places[each] - len(each) for each in anchors[index]]
            if index:
                before = self._template.render(messages[:index], tools, prompt=True)
                start, left, last = _aligned(before, whole, anchors[:index], places)
                if left and last != index - 1 and not self._header.endswith(left):
                    raise _not_found(f"it rewrites what comes before message {index}")
            else:
                start = self._after_header(whole[: min(own, default=0)])
            start = max(start, edges[-1])
            through = self._template.render(messages[: index + 1], tools) if index + 1 < len(messages) else whole
            stop, _, _ = _aligned(through, whole, anchors[: index + 1], places)
            stop = self._turn_end(whole, max([start, *own]), max(start, stop))
            misplaced = min(own, default=start) < start or max(own, default=start) > stop
            if misplaced or not others.isdisjoint(self._anchor.findall(whole, start, stop)):
                raise _not_found(f"it mixes message {index} with others")
            edges += [start, stop]
        return edges[1:]

    def _after_header(self, text: str) -> int:
        """For a chat that the assistant opens. Templates cannot render the empty chat before that."""
        pieces = _PIECE.findall(self._header)
        for count in range(len(pieces), 0, -1):
            if (header := "".join(pieces[:count])) in text:
                return text.rindex(header) + len(header)
        raise _not_found("it has no header for the assistant's message 0")

    def _turn_end(self, whole: str, start: int, stop: int) -> int:
        """Moves `stop` to just after the end-of-turn token. `start` is at the end of the turn's own text."""
        tail = whole[start:stop]
        if self._opener:  # some templates end every chat with a generation prompt
            tail = tail.partition(self._opener)[0]
        if self._anchor.sub("", tail).strip():
            tail = tail.rstrip()
        stop = start + len(tail)
        return stop + self._closer(tail, whole[stop : stop + _ENDING_LETTERS])


def _aligned(short: str, whole: str, anchors: list[list[str]], places: dict[str, int]) -> tuple[int, str, int]:
    """Compares two renderings from the last anchor that both have.

    Returns where they part in `whole`, what is left of `short` there, and the index of that anchor's message, or -1.
    """
    here = there = 0
    for index in range(len(anchors) - 1, -1, -1):
        if found := [(places[each], short.index(each) + len(each)) for each in anchors[index] if each in short]:
            there, here = max(found)
            break
    else:
        index = -1
    size = len(_shared(short[here:], whole[there : there + len(short) - here]))
    return there + size, short[here + size :], index


def _shared(text: str, other: str) -> str:
    """The whole pieces of `text` with which `other` starts too."""
    if other.startswith(text):
        return text
    return text[: next(each.start() for each in _PIECE.finditer(text) if not other.startswith(each[0], each.start()))]


def _with_name(call: Any, change: Callable[[Any], Any]) -> Any:
    if not isinstance(call, dict):
        return call
    if "function" in call:
        return {**call, "function": _with_name(call["function"], change)}
    return {**call, "name": change(call["name"])} if "name" in call else call


def _not_found(reason: str) -> BadText:
    return BadText(
        f"the assistant's turns cannot be found in the chat template, since {reason}. "
        "Pass a chat_template that has {% generation %} and {% endgeneration %} around them"
    )
