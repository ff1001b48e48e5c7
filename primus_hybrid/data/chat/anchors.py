"""Anchors show where a template puts each text of a conversation.

A text cannot be searched for, because the template may rewrite it and another message may quote it. So a copy of the
conversation is rendered in which each text ends with an anchor, a word that nothing else holds.
"""

import re
import secrets
from bisect import bisect_left
from collections.abc import Collection
from typing import Any, NamedTuple

from primus_hybrid.data.chat.messages import Message

ANCHOR = "q" + secrets.token_hex(6)
"""Random, so that no record holds it. No result depends on its value."""
ANCHORS = re.compile(rf"{ANCHOR}\d+x")
THINK, END_THINK = "<think>", "</think>"
TEXT, REASONING, ARGUMENT = "text", "reasoning", "tool_calls"


def split_thought(message: Message) -> tuple[str, str]:
    """The think block with which a reply's content begins, and the rest of that content."""
    thought, end, rest = (message["content"] or "").partition(END_THINK)
    if end and message["role"] == "assistant" and "reasoning_content" not in message:
        return thought + end, rest
    return "", message["content"]


def reasoning_of(message: Message) -> str:
    """From its own field or from a think block."""
    inline = split_thought(message)[0].lstrip().removeprefix(THINK).removesuffix(END_THINK)
    return message.get("reasoning_content", inline).strip()


def without_anchors(text: str) -> str:
    return ANCHORS.sub("", text)


def common_length(first: str, second: str) -> int:
    """The length of their common beginning."""
    differences = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


class MessageText(NamedTuple):
    """One text of a message."""

    kind: str
    text: str
    anchor: str


class AnchoredMessages:
    def __init__(self, messages: list[Message], plain_roles: Collection[str] = ()) -> None:
        """Messages of the `plain_roles` get no anchors."""
        self._count = 0
        self.messages: list[Message] = []
        self.parts: list[list[MessageText]] = []
        for message in messages:
            self.parts.append([])
            self.messages.append(message if message["role"] in plain_roles else self._message(message))

    def _text(self, text: str, kind: str) -> str:
        """The anchor precedes trailing white space, which the template may trim."""
        body = text.rstrip()
        if not body:
            return text
        self._count += 1
        anchor = f"{ANCHOR}{self._count}x"
        self.parts[-1].append(MessageText(kind, body, anchor))
        return body + anchor + text[len(body) :]

    def _arguments(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._arguments(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._arguments(item) for item in value]
        return self._text(value, ARGUMENT) if isinstance(value, str) else value

    def _call(self, call: dict) -> dict:
        if "function" in call:
            return call | {"function": self._call(call["function"])}
        return call | {"arguments": self._arguments(call["arguments"])}

    def _content(self, message: Message) -> str:
        thought, rest = split_thought(message)
        if thought:
            before, tag, reasoning = thought.removesuffix(END_THINK).partition(THINK)
            if before.strip():
                before, tag, reasoning = "", "", before + tag + reasoning
            thought = before + tag + self._text(reasoning, REASONING) + END_THINK
        return thought + self._text(rest, TEXT)

    def _message(self, message: Message) -> Message:
        anchored = dict(message)
        if message["role"] == "assistant" and "reasoning_content" in message:
            anchored["reasoning_content"] = self._text(message["reasoning_content"], REASONING)
        if message["content"]:
            anchored["content"] = self._content(message)
        if "tool_calls" in message:
            anchored["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        return anchored


class AnchoredText:
    """A filled-in template, and where its anchors are."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.ends: dict[str, int] = {}
        """Where each anchor ends, the last time that it is written."""
        self._anchors: list[str] = []
        self._starts: list[int] = []
        self._lengths_before = [0]
        for match in ANCHORS.finditer(text):
            self.ends[match[0]] = match.end()
            self._anchors.append(match[0])
            self._starts.append(match.start())
            self._lengths_before.append(self._lengths_before[-1] + len(match[0]))

    def anchors_in(self, begin: int, end: int) -> list[str]:
        return self._anchors[bisect_left(self._starts, begin) : bisect_left(self._starts, end)]

    def next_anchor(self, position: int) -> int:
        """Where it begins, or the text's end."""
        at = bisect_left(self._starts, position)
        return self._starts[at] if at < len(self._starts) else len(self.text)

    def plain_position(self, position: int) -> int:
        """The same place in the text without anchors."""
        return position - self._lengths_before[bisect_left(self._starts, position)]
