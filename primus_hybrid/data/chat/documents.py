"""Writes a conversation as documents in which each reply is learnt once, and whole.

The first choice is the template's own text of the whole conversation. A reply that it does not hold, as when earlier
thoughts are dropped, is learnt from a shorter document that ends with that reply. If the template loses something of
a last reply too, the document is put together from the generation prompt and the reply.
"""

from contextlib import suppress
from itertools import accumulate, takewhile
from typing import Any, NamedTuple

from primus_hybrid.data.chat.anchors import (
    ANCHOR,
    END_THINK,
    TEXT,
    THINK,
    AnchoredMessages,
    AnchoredText,
    split_thought,
    without_anchors,
)
from primus_hybrid.data.chat.messages import Message
from primus_hybrid.data.chat.records import Conversation
from primus_hybrid.data.chat.spans import Cue, Lost, Span, check_present, reply_begin, reply_span
from primus_hybrid.data.chat.template import ChatTemplate
from primus_hybrid.data.formats import BadRecord

MOST_WORK = 2**28
"""For one record, in characters that the template is given and writes."""
WORK_PER_MESSAGE = 256
MOST_CHARS = 2**25
"""Of all documents of one record."""


class Document(NamedTuple):
    text: str
    replies: list[Span]


class TooLong(BadRecord):
    def __init__(self) -> None:
        super().__init__("the chat template would have to write it out too many times. Split it into shorter ones")


class _Disturbed(Exception):
    """The anchors change what the template writes."""


class Renderer:
    """Fills in the template for one record, with a limit on the work."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template, self._work = template, 0

    def __call__(self, messages: list[Message], variables: dict[str, Any], prompt: bool = False) -> str:
        if self._work > MOST_WORK:
            raise TooLong
        self._work += WORK_PER_MESSAGE * len(messages) + len(repr((messages, variables)))
        text = self.template.render(messages, variables, prompt)
        self._work += len(text)
        return text


class _Writer:
    def __init__(self, conversation: Conversation, render: Renderer, plain_roles: tuple[str, ...]) -> None:
        self.conversation, self.messages, self.render = conversation, conversation.messages, render
        self.template = render.template
        self.anchored = AnchoredMessages(self.messages, plain_roles)
        roles = [message["role"] for message in self.messages]
        self._instructions = len(list(takewhile(lambda role: role in ("system", "developer"), roles)))
        self._last_question = list(accumulate((at if role == "user" else 0 for at, role in enumerate(roles)), max))
        self._exact_cues: dict[int, Cue] = {}
        self._earlier_cues: dict[int, Cue] = {}
        self._excerpts_suffice: bool | None = None

    def _text(self, plain: list[Message], anchored: list[Message], prompt: bool = False) -> str:
        """With anchors, and otherwise just what the template writes for the plain messages."""
        expected = self.render(plain, self.conversation.variables, prompt)
        text = self.render(anchored, self.conversation.variables, prompt)
        if without_anchors(text) != expected:
            raise _Disturbed
        return text

    def _prompt(self, chosen: list[int] | range) -> str:
        return self._text([self.messages[at] for at in chosen], [self.anchored.messages[at] for at in chosen], True)

    def _exact_cue(self, at: int) -> Cue:
        if at not in self._exact_cues:
            self._exact_cues[at] = Cue.of(self._prompt(range(at)))
        return self._exact_cues[at]

    def _excerpt(self, at: int) -> list[int]:
        """What a generation prompt usually depends on: the instructions, the question, and the latest messages."""
        first = at - 1
        while first > 0 and not (self.anchored.parts[first] and self.messages[first]["role"] in ("user", "assistant")):
            first -= 1
        first = max(first, 0)
        return sorted({*range(min(self._instructions, first)), self._last_question[first], *range(first, at)} - {at})

    def _excerpt_cue(self, at: int) -> Cue | None:
        try:
            return Cue.of(self._prompt(self._excerpt(at)))
        except TooLong:
            raise
        except BadRecord:
            return None

    def _earlier_cue(self, at: int) -> Cue:
        """From an excerpt, so that the work is linear in the turns, if that gives the last reply its true cue."""
        if self._excerpts_suffice is None:
            last = self.conversation.replies[-1]
            self._excerpts_suffice = self._excerpt_cue(last) == self._exact_cue(last)
        if at not in self._earlier_cues:
            excerpted = self._excerpt_cue(at) if self._excerpts_suffice else None
            self._earlier_cues[at] = excerpted or self._exact_cue(at)
        return self._earlier_cues[at]

    def _with_end(self, text: str, last: Message) -> AnchoredText:
        if last["role"] == "assistant":
            text += self.template.turn.after_last_call if "tool_calls" in last else self.template.turn.after_last_text
        return AnchoredText(text)

    def _from_template(self, count: int) -> AnchoredText:
        text = self._text(self.messages[:count], self.anchored.messages[:count])
        return self._with_end(text, self.messages[count - 1])

    def _from_prompt(self, at: int) -> AnchoredText:
        """The generation prompt, the reply's think block, and the rest of the reply as the template writes it."""
        prompt, plain, anchored = self._prompt(range(at)), self.messages[at], self.anchored.messages[at]
        thought = ""
        if plain["content"]:
            thought, answer = split_thought(anchored)
            plain, anchored = plain | {"content": without_anchors(answer)}, anchored | {"content": answer}
        whole = AnchoredText(self._text([*self.messages[:at], plain], [*self.anchored.messages[:at], anchored]))
        cue = Cue.of(prompt)
        rest = whole.text[self._answer_begin(whole, at, cue) :]
        if cue.opens_thought:
            thought = thought.lstrip().removeprefix(THINK) or END_THINK
            thought = thought.lstrip() if prompt[-1].isspace() else thought
        if thought:
            rest = _without_empty_thought(rest)
        return self._with_end(prompt + thought + rest, plain)

    def _answer_begin(self, whole: AnchoredText, at: int, cue: Cue) -> int:
        """Where the prompt ends, or else where the reply's own text begins."""
        try:
            return reply_begin(whole, cue)
        except Lost:
            for part in self.anchored.parts[at]:
                written = part.text.lstrip() + part.anchor
                if part.kind == TEXT and written in whole.text:
                    return whole.text.rindex(written)
            raise

    def _is_written(self, at: int, document: AnchoredText, count: int) -> bool:
        if parts := self.anchored.parts[at]:
            return parts[0].anchor in document.ends
        if self.messages[at]["content"].strip() in document.text:
            return True
        replaced = [*self.messages[:at], self.messages[at] | {"content": ANCHOR}, *self.messages[at + 1 : count]]
        return ANCHOR in self.render(replaced, self.conversation.variables)

    def _check_messages(self, document: AnchoredText, count: int) -> None:
        for at, message in enumerate(self.messages[:count]):
            if message["role"] != "assistant" and not self._is_written(at, document, count):
                raise Lost(f"leaves out message {at + 1}, of the role {message['role']}")

    def _spans(self, document: AnchoredText, count: int, pending: list[int]) -> dict[int, Span]:
        """Of the pending replies that it holds. One that ends the document must be among them."""
        self._check_messages(document, count)
        spans, end = {}, 0
        for at in pending:
            is_last = at == count - 1
            try:
                check_present(document, self.anchored.parts[at])
                cue = self._exact_cue(at) if is_last else self._earlier_cue(at)
                span = reply_span(document, self.messages[at], self.anchored.parts[at], cue, self.template.stop_pattern)
                if span.begin < end:
                    raise Lost("writes a reply out of order")
            except Lost as lost:
                if is_last:
                    raise Lost(f"{lost} (message {at + 1})") from None
            else:
                spans[at], end = span, span.end
        return spans

    def _document(self, count: int, pending: list[int]) -> tuple[AnchoredText, dict[int, Span]]:
        """Of the first `count` messages."""
        document = self._from_template(count)
        try:
            return document, self._spans(document, count, pending)
        except Lost as lost:
            if count - 1 != pending[-1]:
                return document, {}
            with suppress(Lost):
                document = self._from_prompt(count - 1)
                return document, self._spans(document, count, pending)
            raise BadRecord(f"the chat template {lost}. Mend that record, or use another template") from None

    def documents(self) -> list[Document]:
        documents, pending, count, size = [], self.conversation.replies, len(self.messages), 0
        while pending:
            document, spans = self._document(count, pending)
            if spans:
                plain_spans = [Span(*map(document.plain_position, span)) for span in spans.values()]
                documents.append(Document(without_anchors(document.text), plain_spans))
                size += len(documents[-1].text)
            pending = [at for at in pending if at not in spans]
            if pending and size > MOST_CHARS:
                raise TooLong
            count = pending[-1] + 1 if pending else 0
        return documents[::-1]


def _without_empty_thought(text: str) -> str:
    before, tag, after = text.partition(END_THINK)
    return after if tag and before.strip() in ("", THINK) else text


def write_documents(conversation: Conversation, render: Renderer) -> list[Document]:
    """A template may look at how a message ends, or compare two. Such messages then go without anchors."""
    for plain_roles in ((), ("user",), ("user", "system", "developer")):
        with suppress(_Disturbed):
            return _Writer(conversation, render, plain_roles).documents()
    raise BadRecord("the chat template cuts or rewrites its texts, so that its replies cannot be found. Use another")
