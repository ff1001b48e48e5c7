"""From a conversation to the ids of its documents, and to which of them carry loss."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from primus_hybrid.data.chat.adapting import adapted
from primus_hybrid.data.chat.anchors import AnchoredMessages, split_thought
from primus_hybrid.data.chat.documents import Document, Renderer, TooLong, write_documents
from primus_hybrid.data.chat.messages import Message, without
from primus_hybrid.data.chat.records import Conversation
from primus_hybrid.data.chat.spans import Span
from primus_hybrid.data.chat.template import ChatTemplate
from primus_hybrid.data.formats import BadRecord
from primus_hybrid.errors import UserError

_CHECKED_KEYS = {"role", "content", "reasoning_content", "tool_calls"}
"""Writing the documents has shown that the template keeps these."""
_NEEDED_FIELDS = {
    "documents": "Put them into a message, or remove them",
    "function_calls": "Give them as tool_calls, or use another template",
}
"""Without these the replies would be other ones, or make no sense. Each has its remedy."""


class Rendered(NamedTuple):
    text: str
    replies: list[Span]
    left_out: set[str]
    """The fields that make no difference to the text."""


def _unused_fields(conversation: Conversation, render: Renderer) -> set[str]:
    """The fields without which the template writes the same text, and the same prompt for the last reply."""
    messages, variables, last = conversation.messages, conversation.variables, conversation.replies[-1]
    keys = {key for message in messages for key, value in message.items() if value} - _CHECKED_KEYS
    if not keys and not variables:
        return set()
    text, prompt = render(messages, variables), render(messages[:last], variables, prompt=True)

    def is_same(messages: list[Message], variables: dict[str, Any]) -> bool:
        try:
            return render(messages, variables) == text and render(messages[:last], variables, prompt=True) == prompt
        except TooLong:
            raise
        except BadRecord:
            return False

    unused = {key for key in keys if is_same([without(key, message) for message in messages], variables)}
    return unused | {name for name in variables if is_same(messages, without(name, variables))}


def _loses_context(conversation: Conversation, documents: list[Document]) -> bool:
    """Whether the text beside the calls of a reply without loss is left out. That of another would be refused."""
    replies = set(conversation.replies)
    earlier = [it for at, it in enumerate(conversation.messages[: max(replies)]) if at not in replies]
    texts = {split_thought(it)[1].strip() for it in earlier if "tool_calls" in it and it["content"]}
    return any(text not in documents[-1].text for text in texts)


def _has_prompt(conversation: Conversation, at: int, render: Renderer) -> bool:
    messages, variables = conversation.messages, conversation.variables
    try:
        return render(messages, variables).startswith(render(messages[:at], variables, prompt=True))
    except TooLong:
        raise
    except BadRecord:
        return False


def _without_unprompted(conversation: Conversation, render: Renderer) -> Conversation:
    """Many templates have no generation prompt for a greeting before the first question. It is then only context."""
    roles = [message["role"] for message in conversation.messages]
    asked = roles.index("user") if "user" in roles else 0
    prompted = [at for at in conversation.replies if at >= asked or _has_prompt(conversation, at, render)]
    if not prompted or prompted == conversation.replies:
        return conversation
    return replace(conversation, replies=prompted, left_out={*conversation.left_out, "loss before the first question"})


def _check_spelt_tokens(conversation: Conversation, template: ChatTemplate) -> None:
    """Once the template is filled in, a token in a message cannot be told from one of the template's own."""
    tokenizer = template.tokenizer
    if tokenizer.settings.get("sanitize_control_tokens"):
        forbidden, reason = list(template.markup.values()), "sanitize_control_tokens forbids"
    elif tokenizer.backend.encode_special_tokens:
        added = template.backend.get_added_tokens_decoder().values()
        forbidden, reason = [it.content for it in added if it.special], f"{tokenizer.name} keeps out of any text"
    else:
        return
    written = json.dumps([conversation.messages, conversation.variables], ensure_ascii=False)
    for token in forbidden:
        if token in written:
            raise BadRecord(f"it spells out the token {token}, which {reason}. Mend that record")


def _check_turns_end(template: ChatTemplate) -> None:
    if not template.turn.ends:
        raise UserError(
            f"The chat template of {template.tokenizer.name} follows a reply with {template.turn.stop_text!r} and with "
            "no special token, so a model would never learn to stop. Let it write {{ eos_token }} after each reply."
        )


def render_prompt(messages: list[Message], template: ChatTemplate, variables: dict[str, Any] | None = None) -> str:
    """The text up to where the assistant is to begin."""
    _check_spelt_tokens(Conversation(messages, variables or {}), template)
    anchored = AnchoredMessages(messages)
    text = template.render(anchored.messages, variables, prompt=True)
    for at, parts in enumerate(anchored.parts):
        if any(part.anchor not in text for part in parts):
            raise BadRecord(f"the chat template leaves out message {at + 1}, of the role {messages[at]['role']}")
    return template.render(messages, variables, prompt=True)


def render(conversation: Conversation, template: ChatTemplate) -> list[Rendered]:
    """The documents that hold its replies."""
    _check_turns_end(template)
    renderer = Renderer(template)
    try:
        _check_spelt_tokens(conversation, template)
        conversation = _without_unprompted(adapted(conversation, template), renderer)
        documents = write_documents(conversation, renderer)
        unused = _unused_fields(conversation, renderer)
    except RecursionError:
        raise BadRecord("its data is nested too deeply. Mend or remove that record") from None
    for name, remedy in _NEEDED_FIELDS.items():
        if name in unused:
            raise BadRecord(f"the chat template does not write its {name}. {remedy}")
    if _loses_context(conversation, documents):
        unused.add("content beside tool_calls")
    return [Rendered(text, replies, conversation.left_out | unused) for text, replies in documents]


def _stretches(encoding: tokenizers.Encoding, ids: np.ndarray, spans: list[Span], template: ChatTemplate) -> np.ndarray:
    """Turns spans of characters into the lengths of the runs of tokens without and with loss."""

    def place_of(token: int) -> Span:
        return Span(*encoding.token_to_chars(token) or (0, 0))

    def end_of(token: int) -> int:
        return place_of(token).end

    cuts, tokens = [0], range(len(ids))
    for begin, end in spans:
        first, last = bisect_right(tokens, begin, key=end_of), bisect_left(tokens, end, key=end_of)
        # A token of the header may swallow the space with which a reply begins.
        if first < last and ids[first] in template.markup and place_of(first).begin < begin:
            first += 1
        if last == len(ids) or ids[last] not in template.stops:
            raise UserError(
                f"The tokenizer {template.tokenizer.name} reads the token that ends a reply as plain text after some "
                "words. In its tokenizer.json, set single_word and normalized to false for that token."
            )
        cuts += [max(first, cuts[-1], 1), last + 1]
    return np.diff([*cuts, len(ids)])


def encode(rendered: Sequence[Rendered], template: ChatTemplate) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each document its ids, and the lengths of its stretches: without loss, with loss, without, and so on."""
    results = []
    encodings = template.backend.encode_batch([it.text for it in rendered], add_special_tokens=False)
    for document, encoding in zip(rendered, encodings, strict=True):
        ids = np.array(encoding.ids, np.int32)
        results.append((ids, _stretches(encoding, ids, document.replies, template)))
    return results
