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
from primus_hybrid.data.chat.spans import Lost, PromptEnd, Span, check_present, reply_begin, reply_span
from primus_hybrid.data.chat.template import ChatTemplate
from primus_hybrid.data.formats import BadRecord

MOST_WORK = 2**28
"""The most characters that the template may read and write for one record."""
WORK_PER_MESSAGE = 256
MOST_CHARS = 2**25
"""The most characters that the documents of one record may have together."""


class Document(NamedTuple):
    text: str
    replies: list[Span]


class TooLong(BadRecord):
    def __init__(self) -> None:
        super().__init__("the chat template would have to write it out too many times. Split it into shorter ones")


class _AnchorsChangeText(Exception):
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
    """Writes the documents of one conversation. `at` is always the index of a message."""

    def __init__(self, conversation: Conversation, render: Renderer, plain_roles: tuple[str, ...]) -> None:
        self.conversation, self.messages, self.render = conversation, conversation.messages, render
        self.template = render.template
        self.anchored = AnchoredMessages(self.messages, plain_roles)
        roles = [message["role"] for message in self.messages]
        self._num_instructions = len(list(takewhile(lambda role: role in ("system", "developer"), roles)))
        questions = [at if role == "user" else 0 for at, role in enumerate(roles)]
        self._last_question = list(accumulate(questions, max))
        """For each message, the index of the latest user message up to it."""
        self._exact_prompt_ends: dict[int, PromptEnd] = {}
        self._earlier_prompt_ends: dict[int, PromptEnd] = {}
        self._excerpts_suffice: bool | None = None

    def _text(self, plain: list[Message], anchored: list[Message], prompt: bool = False) -> str:
        """Renders the anchored messages, and checks that the anchors change nothing else in the text."""
        expected = self.render(plain, self.conversation.variables, prompt)
        text = self.render(anchored, self.conversation.variables, prompt)
        if without_anchors(text) != expected:
            raise _AnchorsChangeText
        return text

    def _prompt(self, chosen: list[int] | range) -> str:
        return self._text([self.messages[at] for at in chosen], [self.anchored.messages[at] for at in chosen], True)

    def _exact_prompt_end(self, at: int) -> PromptEnd:
        if at not in self._exact_prompt_ends:
            self._exact_prompt_ends[at] = PromptEnd.of(self._prompt(range(at)))
        return self._exact_prompt_ends[at]

    def _excerpt(self, at: int) -> list[int]:
        """What a generation prompt usually depends on: the instructions, the question, and the latest messages."""
        first = max(at - 1, 0)
        while first > 0 and not (self.anchored.parts[first] and self.messages[first]["role"] in ("user", "assistant")):
            first -= 1
        instructions = range(min(self._num_instructions, first))
        latest = range(first, at)
        return sorted({*instructions, self._last_question[first], *latest} - {at})

    def _excerpt_prompt_end(self, at: int) -> PromptEnd | None:
        try:
            return PromptEnd.of(self._prompt(self._excerpt(at)))
        except TooLong:
            raise
        except BadRecord:
            return None

    def _earlier_prompt_end(self, at: int) -> PromptEnd:
        """Renders only an excerpt, so that the work is linear in the turns, if that is exact for the last reply."""
        if self._excerpts_suffice is None:
            last = self.conversation.replies[-1]
            self._excerpts_suffice = self._excerpt_prompt_end(last) == self._exact_prompt_end(last)
        if at not in self._earlier_prompt_ends:
            excerpted = self._excerpt_prompt_end(at) if self._excerpts_suffice else None
            self._earlier_prompt_ends[at] = excerpted or self._exact_prompt_end(at)
        return self._earlier_prompt_ends[at]

    def _with_end(self, text: str, last: Message) -> AnchoredText:
        """Appends the stop token that some templates write only once another message follows."""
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
        prompt_end = PromptEnd.of(prompt)
        rest = whole.text[self._answer_begin(whole, at, prompt_end) :]
        if prompt_end.opens_thought:
            thought = thought.lstrip().removeprefix(THINK) or END_THINK
            thought = thought.lstrip() if prompt[-1].isspace() else thought
        if thought:
            rest = _without_empty_thought(rest)
        return self._with_end(prompt + thought + rest, plain)

    def _answer_begin(self, whole: AnchoredText, at: int, prompt_end: PromptEnd) -> int:
        """Where the prompt ends, or else where the reply's own text begins."""
        try:
            return reply_begin(whole, prompt_end)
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
        """The span of each pending reply that the document holds. Raises `Lost` if it loses its last message."""
        self._check_messages(document, count)
        spans, end = {}, 0
        for at in pending:
            is_last = at == count - 1
            try:
                check_present(document, self.anchored.parts[at])
                prompt_end = self._exact_prompt_end(at) if is_last else self._earlier_prompt_end(at)
                span = reply_span(
                    document, self.messages[at], self.anchored.parts[at], prompt_end, self.template.stop_pattern
                )
                if span.begin < end:
                    raise Lost("writes a reply out of order")
            except Lost as lost:
                if is_last:
                    raise Lost(f"{lost} (message {at + 1})") from None
            else:
                spans[at], end = span, span.end
        return spans

    def _document(self, count: int, pending: list[int]) -> tuple[AnchoredText, dict[int, Span]]:
        """The document of the first `count` messages, and the spans of the pending replies in it."""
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
        """Begins with all messages, and then cuts them after the last reply that is still to be learnt."""
        documents, size = [], 0
        pending, count = self.conversation.replies, len(self.messages)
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
        with suppress(_AnchorsChangeText):
            return _Writer(conversation, render, plain_roles).documents()
    raise BadRecord("the chat template cuts or rewrites its texts, so that its replies cannot be found. Use another")
