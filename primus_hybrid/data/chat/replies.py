"""Where the assistant's replies lie in a filled-in template.

A reply is not searched for by its text, which the template may trim or rewrite and which the prompt may hold too. Nor
is the conversation rendered turn by turn, because templates write a turn differently once others follow it. It is
rendered again whole, with a mark in the reply's place, and the reply is where the two texts differ.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from primus_hybrid.data.chat.records import Conversation, Message
from primus_hybrid.data.chat.template import MARK, ChatTemplate
from primus_hybrid.data.formats import BadRecord


class Reply(NamedTuple):
    """In characters."""

    begin: int
    end: int
    """Of its own text. The end of the turn lies between here and `limit`."""
    limit: int


class Rendered(NamedTuple):
    text: str
    replies: list[Reply]
    left_out: set[str]
    """The fields that make no difference to the text."""


def _agreement(first: str, second: str) -> int:
    """The length of their common beginning. Comparing slices is far faster than a loop over characters."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


def _with_marked_arguments(call: dict, mark: str) -> dict:
    if isinstance(call.get("function"), dict):
        return call | {"function": _with_marked_arguments(call["function"], mark)}
    return call | {"arguments": json.dumps({"a": mark}) if isinstance(call.get("arguments"), str) else {"a": mark}}


class _Variations:
    """A conversation's text, and how it changes with the conversation."""

    def __init__(self, conversation: Conversation, template: ChatTemplate) -> None:
        self.messages, self.variables, self.template = conversation.messages, conversation.variables, template
        self.opening = template.turn.opening
        self.text, self.mark = template.render(self.messages, self.variables), MARK
        while self.mark in self.text:
            self.mark += "z"

    def _around(self, at: int, message: Message, goes_on: int | None = None) -> list[str]:
        """The text between the marks, with this message in the place of those from `at` to `goes_on`."""
        messages = [*self.messages[:at], message, *self.messages[goes_on or at + 1 :]]
        if len(parts := self.template.render(messages, self.variables).split(self.mark)) == 1:
            raise BadRecord(
                f"the chat template leaves out message {at + 1}, of the role {message['role']}. Give it another role, "
                "or use another template"
            )
        return parts

    def before_content(self, at: int) -> str:
        return self._around(at, self.messages[at] | {"content": self.mark})[0]

    def reply(self, at: int) -> Reply:
        text, messages, plain = self.text, self.messages, {"role": "assistant", "content": self.mark}
        # Results of tools may not follow a reply that called none.
        asked = next((it for it in range(at + 1, len(messages)) if messages[it]["role"] == "user"), len(messages))
        before, *_, after = self._around(at, plain, asked)
        begin = _agreement(text, before.removesuffix(self.opening))
        if calls := messages[at].get("tool_calls"):
            marked = [*calls[:-1], _with_marked_arguments(calls[-1], self.mark)]
            after = self._around(at, messages[at] | {"tool_calls": marked})[-1]
        elif asked > at + 1:
            after = self._around(at, plain)[-1]
        end = max(len(text) - _agreement(text[::-1], after[::-1]), begin)
        is_usual = at + 1 == len(messages) or (asked == at + 1 and not calls) or not messages[at + 1]["content"]
        return Reply(begin, end, len(text) if is_usual else _agreement(text, self.before_content(at + 1)))

    def _is_idle(self, messages: list[Message], variables: dict[str, Any]) -> bool:
        try:
            return self.template.render(messages, variables) == self.text
        except BadRecord:
            return False

    def idle_fields(self) -> set[str]:
        def without(name: str, fields: dict) -> dict:
            return {key: value for key, value in fields.items() if key != name}

        messages, variables = self.messages, self.variables
        keys = {key for message in messages for key, value in message.items() if value} - {"role", "content"}
        idle = {key for key in keys if self._is_idle([without(key, it) for it in messages], variables)}
        if "tool_calls" in idle:
            raise BadRecord("the chat template does not write tool_calls. Use one that does, or remove that record")
        if any(it.get("tool_calls") and it["content"] for it in messages):
            unspoken = [it | {"content": ""} if it.get("tool_calls") else it for it in messages]
            idle |= {"content beside tool_calls"} if self._is_idle(unspoken, variables) else set()
        return idle | {name for name in variables if self._is_idle(messages, without(name, variables))}


def _checked(conversation: Conversation, template: ChatTemplate) -> _Variations:
    """Refuses a conversation of which the template would lose a message."""
    variations = _Variations(conversation, template)
    for at, message in enumerate(conversation.messages):
        if message["role"] != "assistant" and message["content"].strip() not in variations.text:
            variations.before_content(at)
    if template.tokenizer.settings.get("sanitize_control_tokens"):
        written = json.dumps([conversation.messages, conversation.variables], ensure_ascii=False)
        if spelt := next((token for token in template.markup.values() if token in written), None):
            raise BadRecord(f"it spells out {spelt}, which sanitize_control_tokens forbids. Mend that record")
    return variations


def render_prompt(messages: list[Message], template: ChatTemplate) -> str:
    """The text up to where the assistant is to begin."""
    _checked(Conversation(messages), template)
    return template.render(messages, prompt=True)


def render(conversation: Conversation, template: ChatTemplate) -> list[Rendered]:
    """The documents that hold its replies."""
    variations = _checked(conversation, template)
    left_out = conversation.left_out | variations.idle_fields()
    return [Rendered(variations.text, [variations.reply(at) for at in conversation.replies], left_out)]


def _last_token(ids: list[int], ends: np.ndarray, reply: Reply, template: ChatTemplate, stops: list[int]) -> int:
    """One past the token that ends this reply's turn. `ends` are where the tokens end in the text."""
    first, last = np.searchsorted(ends, [reply.end, reply.limit], side="right").tolist()
    if not template.turn.ends:
        return int(np.searchsorted(ends, reply.end + len(template.turn.closing))) + 1
    for wanted in (stops, template.markup):
        if found := next((at + 1 for at in range(first, last) if ids[at] in wanted), None):
            return found
    return first


def encode(rendered: Sequence[Rendered], template: ChatTemplate) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each conversation its ids, and the lengths of its stretches: without loss, with loss, without, and so on."""
    results, stops = [], template.stops
    encodings = template.tokenizer.backend.encode_batch([it.text for it in rendered], add_special_tokens=False)
    for conversation, encoding in zip(rendered, encodings, strict=True):
        ids, (starts, ends), cuts = encoding.ids, np.array(encoding.offsets).T, [0]
        for reply in conversation.replies:
            first = int(np.searchsorted(ends, reply.begin, side="right"))
            # A token of the header may swallow the space with which a reply begins.
            first += first < len(ids) and ids[first] in template.markup and bool(starts[first] < reply.begin)
            cuts += [max(first, 1), _last_token(ids, ends, reply, template, stops)]
        edges = np.minimum(np.maximum.accumulate([*cuts, len(ids)]), len(ids))
        results.append((np.array(ids, np.int32), np.diff(edges)))
    return results
