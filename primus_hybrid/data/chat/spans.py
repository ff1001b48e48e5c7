"""Which part of a filled-in template carries one reply's loss.

It is what the model must write after that reply's generation prompt, up to and including a token that stops
generation. It must hold the reply's text, reasoning and calls, and nothing of another message.
"""

import json
import re
from typing import NamedTuple

from primus_hybrid.data.chat.anchors import (
    ANCHOR,
    ANCHORS,
    ARGUMENT,
    REASONING,
    THINK,
    AnchoredText,
    MessageText,
    common_length,
    without_anchors,
)
from primus_hybrid.data.chat.calls import function_of
from primus_hybrid.data.chat.messages import Message

_THOUGHT_TAG = re.compile(r"\s*[<\[][^\s<>]*(think|thought|reason|channel)", re.IGNORECASE)
_CLOSED_THOUGHT = re.compile(r"(</[\w:]*think>|<channel\|>)\s*$")
_OPENING = re.compile(rf"\s*{THINK}")
_WORD = re.compile(r"<[^\s<>]*>|\[[^\s\[\]]*\]|\w+|.", re.DOTALL)


class Lost(Exception):
    """A reply cannot be learnt from the template's text. The message completes "the chat template ..."."""


class Span(NamedTuple):
    """A range of characters."""

    begin: int
    end: int


class PromptEnd(NamedTuple):
    """The end of a generation prompt."""

    anchor: str
    """The prompt's last anchor. Empty if it has none."""
    text: str
    """The prompt's text after that anchor."""

    @classmethod
    def of(cls, prompt: str) -> "PromptEnd":
        last = ANCHORS.search(prompt, max(prompt.rfind(ANCHOR), 0))
        return cls(last[0], prompt[last.end() :]) if last else cls("", prompt)

    @property
    def opens_thought(self) -> bool:
        return self.text.rstrip().endswith(THINK)

    @property
    def closes_thought(self) -> bool:
        return bool(_CLOSED_THOUGHT.search(self.text[-40:]))


def _shared_words(prompt_end: str, text: str) -> int:
    """The length of their common beginning, in whole words and tags: `<think>` shares nothing with `<tool_call>`."""
    if text.startswith(prompt_end):
        return len(prompt_end)
    shared = common_length(prompt_end, text)
    return next(word.start() for word in _WORD.finditer(prompt_end) if word.end() > shared)


def reply_begin(document: AnchoredText, prompt_end: PromptEnd, has_reasoning: bool = False) -> int:
    """Where the prompt ends. Templates leave the think tags of a prompt out of a reply that has no reasoning."""
    if prompt_end.anchor and prompt_end.anchor not in document.ends:
        raise Lost("leaves out the message before a reply")
    start = document.ends.get(prompt_end.anchor, 0)
    shared = _shared_words(prompt_end.text, document.text[start : start + len(prompt_end.text)])
    unwritten = prompt_end.text[shared:]
    if unwritten.strip() and (has_reasoning or not _THOUGHT_TAG.match(unwritten)):
        raise Lost(f"does not write a reply after its generation prompt, which ends with {prompt_end.text[-60:]!r}")
    return start + shared


def _is_quoted(text: str, written: str) -> bool:
    """Whether `written` holds the text, apart from white space, and perhaps as a JSON string."""
    written = "".join(without_anchors(written).split())
    if "".join(text.split()) in written:
        return True
    escaped = (json.dumps(text.strip(), ensure_ascii=is_ascii)[1:-1] for is_ascii in (False, True))
    return any("".join(form.split()) in written for form in escaped)


def check_present(document: AnchoredText, parts: list[MessageText]) -> None:
    for part in parts:
        if part.anchor not in document.ends:
            raise Lost(f"leaves out the {part.kind} of a reply")


def _check_calls(reply: Message, written: str) -> None:
    """Looks for the calls by their names, because a call may have no argument that takes an anchor."""
    position = 0
    for call in reply.get("tool_calls", []):
        name = function_of(call)["name"]
        position = written.find(name, position)
        if position < 0:
            raise Lost(f"leaves out a call of {name}")
        position += len(name)


def reply_span(
    document: AnchoredText, reply: Message, parts: list[MessageText], prompt_end: PromptEnd, stop: re.Pattern[str]
) -> Span:
    """The characters under loss, in the text with its anchors. `parts` are the reply's, and must be present."""
    text, has_reasoning = document.text, any(part.kind == REASONING for part in parts)
    if has_reasoning and prompt_end.closes_thought:
        raise Lost("closes the think block in the generation prompt, so that a reply's reasoning has no place")
    begin = reply_begin(document, prompt_end, has_reasoning)
    if prompt_end.opens_thought and _OPENING.match(text, begin):
        raise Lost("opens a second think block after that of the generation prompt")
    last_word = max([begin, *(document.ends[part.anchor] for part in parts)])
    stopped = stop.search(text, last_word, document.next_anchor(last_word))
    if not stopped:
        raise Lost("ends a reply with no token that stops generation")
    if set(document.anchors_in(begin, last_word)) != {part.anchor for part in parts}:
        raise Lost("does not write a reply in one piece after its generation prompt")
    if len(stop.findall(text, begin, last_word)) > sum(len(stop.findall(part.text)) for part in parts):
        raise Lost("writes a token that stops generation in the middle of a reply")
    # A prompt may have written the first words for the model.
    written = text[document.ends.get(prompt_end.anchor, 0) : last_word]
    for part in parts:
        if part.kind != ARGUMENT and not _is_quoted(part.text, written):
            raise Lost(f"leaves out some of the {part.kind} of a reply")
    _check_calls(reply, text[begin : stopped.end()])
    return Span(begin, stopped.end())
