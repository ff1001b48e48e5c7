"""The forms in which a record holds a conversation, read into the one that chat templates take."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from primus_hybrid.data.formats import BadRecord

Message = dict[str, Any]

FORMS = (("messages",), ("conversations",), ("prompt", "completion"))
FOR_THE_TEMPLATE = ("tools", "documents", "chat_template_kwargs")
FIELDS = (*(name for form in FORMS for name in form), "system", *FOR_THE_TEMPLATE)
ROLES = {role: role for role in ("system", "user", "assistant", "tool", "developer", "ipython")}
ROLES |= {"human": "user", "gpt": "assistant"}
_SHAREGPT = {"from": "role", "value": "content"}


@dataclass
class Conversation:
    messages: list[Message]
    variables: dict[str, Any] = field(default_factory=dict)
    """What the template is given beside the messages, such as `tools`."""
    replies: list[int] = field(default_factory=list)
    """The messages that carry loss."""
    left_out: set[str] = field(default_factory=set)
    """The record's fields that are no part of it."""


def form_in(fields: Collection[str]) -> tuple[str, ...]:
    """The fields that hold a conversation, or none."""
    return next((form for form in FORMS if all(name in fields for name in form)), ())


def _structured(record: dict, name: str, kind: type) -> Any:
    """Tables often keep nested data as JSON text."""
    value = record[name]
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadRecord(f"field '{name}' holds text, not a {kind.__name__}. Mend or remove that record") from None
    if not isinstance(value, kind):
        raise BadRecord(f"field '{name}' holds {type(value).__name__}, not a {kind.__name__}. Mend that record")
    return value


def _text(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        found = "no content" if content is None else f"{type(content).__name__} as its content"
        raise BadRecord(f"{where} has {found}. Give it text as 'content'")
    for part in content:
        kind = part.get("type", "text") if isinstance(part, dict) else type(part).__name__
        if kind != "text" or not isinstance(part.get("text"), str):
            raise BadRecord(f'{where} has a part of the type {kind}. Only {{"type": "text", "text": "..."}} is read')
    return "".join(part["text"] for part in content)


def _message(written: object, number: int) -> Message:
    where = f"message {number}"
    if not isinstance(written, dict) or not (written.get("role") or written.get("from")):
        raise BadRecord(f'{where} has no role. Each must look like {{"role": "user", "content": "..."}}')
    names = {} if written.get("role") else _SHAREGPT
    message: Message = {names.get(key) or key: value for key, value in written.items() if value is not None}
    if not isinstance(role := message["role"], str) or role not in ROLES:
        raise BadRecord(f"{where} has the unknown role {role!r}. Rename it to one of {', '.join(ROLES)}")
    if message.get("weight", 1) not in (0, 1):
        raise BadRecord(f"{where} has the weight {message['weight']!r}. Give 0 for no loss, or 1")
    calls = message.get("tool_calls", [])
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise BadRecord(f"the tool_calls of {where} are not a list of objects. Mend that record")
    content = message.get("content", "" if calls else None)
    return message | {"role": ROLES[role], "content": _text(content, where)}


def _written_messages(record: dict, form: tuple[str, ...]) -> list:
    if len(form) == 1:
        return _structured(record, form[0], list)
    written: list = []
    for name, role in zip(form, ("user", "assistant"), strict=True):
        is_text = isinstance(record[name], str)
        written += [{"role": role, "content": record[name]}] if is_text else _structured(record, name, list)
    return written


def read_conversation(record: dict, form: tuple[str, ...]) -> Conversation:
    given = {name: value for name, value in record.items() if value is not None}
    messages = [_message(it, number) for number, it in enumerate(_written_messages(given, form), start=1)]
    used = {*form, *FOR_THE_TEMPLATE}
    if given.get("system") and not any(message["role"] == "system" for message in messages):
        messages.insert(0, {"role": "system", "content": _text(given["system"], "the field 'system'")})
        used.add("system")
    weights = [message.pop("weight", 1) for message in messages]
    if not (replies := [at for at, message in enumerate(messages) if message["role"] == "assistant" and weights[at]]):
        raise BadRecord("the conversation has no assistant reply to learn from. Mend or remove that record")
    variables = {name: _structured(given, name, list) for name in ("tools", "documents") if given.get(name)}
    if given.get("chat_template_kwargs"):
        variables |= _structured(given, "chat_template_kwargs", dict)
    return Conversation(messages, variables, replies, given.keys() - used)
