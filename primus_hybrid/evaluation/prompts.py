"""What `generate` is asked: texts, conversations and tools, from the command line, from Python or from files."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from primus_hybrid import log
from primus_hybrid.data.chat.adapting import adapted
from primus_hybrid.data.chat.messages import LOSS_FLAGS, Message, first_of, has_role, json_objects, non_empty, without
from primus_hybrid.data.chat.records import (
    LISTS,
    PROMPTS,
    REPLIES,
    SYSTEMS,
    VARIABLES,
    Conversation,
    holds_messages,
    read_conversation,
)
from primus_hybrid.data.chat.replies import render_prompt
from primus_hybrid.data.chat.template import ChatTemplate
from primus_hybrid.data.formats import BadRecord
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.errors import UserError
from primus_hybrid.evaluation.records import read_records
from primus_hybrid.units import some

_ONLY_IN_CONVERSATIONS = (*LISTS, *SYSTEMS, *VARIABLES, "history")


@dataclass(frozen=True)
class Question:
    given: str | list[Message]
    """The text, or the messages of a conversation."""
    tokenizer: Tokenizer
    ids: list[int]
    stops: list[int]
    stop_text: str = ""
    """Ends a reply under a chat template that has no token for that."""
    echo: str = ""
    """What is printed before the new text."""

    @cached_property
    def _decoded_length(self) -> int:
        return len(self.tokenizer.decode(self.ids))

    def answer(self, new: list[int]) -> str:
        """Decoded with the prompt, because a decoder may take a space away from the beginning of a text."""
        whole = self.tokenizer.decode(self.ids + [token for token in new if token not in self.stops])
        text = whole[self._decoded_length :]
        return text.partition(self.stop_text)[0] if self.stop_text else text


def _unanswered(fields: dict[str, Any], name: str) -> Conversation:
    """The conversation in the field `name`, less its last replies. Training's reader needs a reply, so it gets one."""
    for_learning = fields.keys() & {*REPLIES, *LOSS_FLAGS}
    record = {key: value for key, value in fields.items() if key not in for_learning} | {"completion": "?"}
    conversation = read_conversation(record, (name, "completion"))
    *messages, _ = conversation.messages
    left_out = conversation.left_out | for_learning
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
        left_out.add("the last reply")
    if not any(message["role"] == "user" for message in messages):
        raise BadRecord("the conversation has no message of a user to answer. Add one")
    return Conversation(messages, conversation.variables, [], left_out)


def _tools_in(record: object) -> list[dict]:
    """A record is a tool's schema, a list of them, or an object that holds such a list."""
    is_holder = isinstance(record, dict) and first_of(("tools", "functions"), record)
    fields = record if isinstance(record, dict) and is_holder else {"tools": json_objects(record, "the tools")}
    tools = _unanswered(fields | {"prompt": "?"}, "prompt").variables.get("tools", [])
    for tool in tools:
        name = tool.get("function", tool).get("name")
        if not isinstance(name, str) or not name:
            raise BadRecord('a tool has no name. Each must look like {"type": "function", "function": {"name": ...}}')
    return tools


def _read_all[Item](source: str | Path | Sequence[Any], kind: str, read: Callable[[Any], Item]) -> list[Item]:
    if isinstance(source, str | Path):
        return read_records(source, read)
    items = []
    for index, record in enumerate([source] if isinstance(source, dict) else source):
        try:
            items.append(read(record))
        except BadRecord as cause:
            raise UserError(f"{kind}[{index}]: {cause}.") from None
    return items


def _name_of(source: object) -> str:
    return str(source) if isinstance(source, str | Path) else "The list"


def read_tools(source: str | Path | Sequence[dict]) -> list[dict]:
    tools = [tool for some_tools in _read_all(source, "tools", _tools_in) for tool in some_tools]
    if not tools:
        raise UserError(f"{_name_of(source)} holds no tools.")
    return tools


def _check_encodable(value: object) -> None:
    try:
        json.dumps(value, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError:
        raise BadRecord("it holds a character that is not valid UTF-8. Mend that text") from None


class PromptWriter:
    """`system` and `tools` go to each conversation that has none of its own. With `chat`, a text is a message."""

    def __init__(self, tokenizer: Tokenizer, chat: bool, system: str | None, tools: list[dict]) -> None:
        self._tokenizer, self._chat, self._system, self._tools = tokenizer, chat, system, tools
        self._left_out = Counter[str]()

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer)

    def from_text(self, text: str) -> Question:
        try:
            return self._question(text)
        except BadRecord as cause:
            raise UserError(f"Cannot make the prompt: {cause}.") from None

    def from_records(self, source: str | Path | Sequence[Any]) -> list[Question]:
        questions = _read_all(source, "prompts", self._question)
        if not questions:
            raise UserError(f"{_name_of(source)} holds no prompts.")
        if self._left_out:
            counts = [f"{name} ({count:,} of {len(questions):,})" for name, count in sorted(self._left_out.items())]
            log.note(f"Left out of the prompts: {some(counts, 20)}.")
        return questions

    def _question(self, record: object) -> Question:
        _check_encodable(record)
        if isinstance(record, str):
            return self._from_message(record) if self._chat else self._plain(record)
        if isinstance(record, list) and any(map(has_role, record)):
            record = {"messages": record}
        if not isinstance(record, dict):
            raise BadRecord('not a JSON object. Each record must look like {"prompt": "..."} or {"messages": [...]}')
        return self._from_fields({str(name).strip().lower(): value for name, value in non_empty(record).items()})

    def _from_fields(self, fields: dict[str, Any]) -> Question:
        if "text" in fields and not first_of((*LISTS, *PROMPTS), fields):
            fields["prompt"] = fields.pop("text")
        name = first_of((*LISTS, *PROMPTS), fields)
        if name is None:
            found = some(list(fields), 20) if fields else "none"
            raise BadRecord(f"no text in a field 'prompt', and no 'messages' (fields with a value: {found})")
        is_conversation = bool(first_of(_ONLY_IN_CONVERSATIONS, fields)) or holds_messages(fields, name)
        conversation = _unanswered(fields, name)
        self._left_out.update(conversation.left_out)
        if is_conversation:
            return self._reply_to(conversation)
        # The reader joins a question to its context. It drops white space that stands alone, which a prompt may be.
        text = conversation.messages[0]["content"] or fields[name]
        return self._from_message(text) if self._chat else self._plain(text)

    def _plain(self, text: str) -> Question:
        if self._system is not None or self._tools:
            raise BadRecord(f"{'--tools' if self._tools else '--system'} needs --chat")
        tokenizer = self._tokenizer
        ids = tokenizer.encode_prompt(text) or [tokenizer.eod]
        echo = tokenizer.decode([token for token in ids if token not in (tokenizer.eod, *tokenizer.start)])
        return Question(text, tokenizer, ids, tokenizer.stops, echo=echo)

    def _from_message(self, text: str) -> Question:
        return replace(self._reply_to(Conversation([{"role": "user", "content": text}])), given=text)

    def _reply_to(self, conversation: Conversation) -> Question:
        template, messages = self._template, conversation.messages
        if self._system is not None and any(message["role"] == "system" for message in messages):
            self._left_out["--system, for a system message of the record's own"] += 1
        elif self._system is not None:
            messages = [{"role": "system", "content": self._system}, *messages]
        if self._tools and "tools" in conversation.variables:
            self._left_out["--tools, for tools of the record's own"] += 1
        variables = non_empty({"tools": self._tools}) | conversation.variables
        whole = adapted(Conversation(messages, variables), template)
        text = render_prompt(whole.messages, template, variables)
        for name in variables:
            if self._is_ignored(name, whole, text):
                if name in ("tools", "documents"):
                    raise BadRecord(f"the chat template does not write {name}. Leave them out, or use another template")
                self._left_out[name] += 1
        return Question(
            conversation.messages, self._tokenizer, template.encode(text), template.stops, template.turn.stop_text
        )

    def _is_ignored(self, name: str, conversation: Conversation, text: str) -> bool:
        """Whether the template writes the same text without this variable."""
        try:
            return self._template.render(conversation.messages, without(name, conversation.variables), True) == text
        except BadRecord:
            return False
