"""The ways in which records write one message, read into the one that chat templates take."""

import json
from collections.abc import Collection
from typing import Any

from primus_hybrid.data.formats import BadRecord

Message = dict[str, Any]

_ROLE_NAMES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "model", "bot", "ai", "chatgpt"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response"),
    "ipython": ("ipython",),
    "environment": ("environment",),
    # An assistant's message whose text is its calls, as JSON.
    "tool_call": ("tool_call", "function_call"),
}
ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in names}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_KEY_NAMES = {
    "role": ("role", "from", "speaker"),
    "content": ("content", "value", "text", "parts"),
    "reasoning_content": REASONING_KEYS,
    "tool_calls": ("tool_calls", "function_call"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")

LOSS_FLAGS = {
    **dict.fromkeys(["weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"], False),
    **dict.fromkeys(["train", "training", "trainable", "learn", "calculate_loss", "label", "kto_tag"], False),
    **dict.fromkeys(["masked", "mask"], True),
}
"""For each key, the value that says "do not learn this"."""
_PARTIAL_MASKS = ("train_detail", "training_detail")
_FLAG_VALUES = {
    **dict.fromkeys(["true", "yes", "1", "1.0"], True),
    **dict.fromkeys(["false", "no", "0", "0.0"], False),
}


def parse_flag(value: object) -> bool | None:
    """What a flag says, however a table spells it. None for a value that is no flag."""
    return _FLAG_VALUES.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def first_of(names: tuple[str, ...], fields: Collection[str]) -> str | None:
    return next((name for name in names if name in fields), None)


def without(name: str, fields: dict) -> dict:
    return {key: value for key, value in fields.items() if key != name}


def non_empty(fields: dict) -> dict:
    """Without what a table writes for a missing value."""
    return {name: value for name, value in fields.items() if value not in (None, "", [])}


def parse_json_text(value: Any) -> Any:
    """Tables often keep nested data as JSON text. Other text stays as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def json_objects(value: Any, what: str) -> list[dict]:
    """One object or a list of them, as JSON text or not."""
    value = parse_json_text(value)
    items = [parse_json_text(item) for item in value] if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise BadRecord(f"{what} are not a list of JSON objects. Mend that record")
    return items


def text_of(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        found = "no content" if content is None else f"{type(content).__name__} as its content"
        raise BadRecord(f"{where} has {found}. Give it text as 'content'")
    for part in content:
        kind = part.get("type", "text") if isinstance(part, dict) else type(part).__name__
        if kind not in _TEXT_PARTS or not isinstance(part.get("text"), str):
            raise BadRecord(f'{where} has a part of the type {kind}. Only {{"type": "text", "text": "..."}} is read')
        if part.get("thought"):
            raise BadRecord(f"{where} has a part that is a thought. Give that as the message's reasoning_content")
        if any(parse_flag(part.get(key)) == means_no_loss for key, means_no_loss in LOSS_FLAGS.items()):
            raise BadRecord(f"{where} marks one part as not to be learnt, but a reply is learnt whole or not at all")
    return "".join(part["text"] for part in content)


def has_role(written: object) -> bool:
    return isinstance(written, dict) and any(written.get(key) for key in _KEY_NAMES["role"])


def has_known_role(written: object) -> bool:
    return isinstance(written, dict) and any(str(written.get(key)).lower() in ROLES for key in _KEY_NAMES["role"])


def _with_usual_keys(written: dict) -> Message:
    message = {key: value for key, value in written.items() if value is not None}
    filled = non_empty(message)
    for usual, names in _KEY_NAMES.items():
        name = first_of(names, filled) or first_of(names, message)
        if name is None:
            continue
        value = message[name]
        message = {key: it for key, it in message.items() if key not in names or (key in filled and it != value)}
        if name in filled or usual == "content":
            message[usual] = value
    return message


def _take_loss_flags(message: Message, where: str) -> list[bool]:
    """Removes them from the message, and gives for each whether it asks for loss."""
    for key in _PARTIAL_MASKS:
        if message.get(key):
            raise BadRecord(f"{where} has {key}, but a reply is learnt whole or not at all. Give it a weight of 0 or 1")
    wishes = []
    for key, value in non_empty(message).items():
        # A label may also be a rating or a topic.
        if key not in LOSS_FLAGS or (key == "label" and parse_flag(value) is None):
            continue
        if parse_flag(value) is None:
            raise BadRecord(f"{where} has the {key} {value!r}. Give true or false, or 1 or 0")
        wishes.append(parse_flag(message.pop(key)) != LOSS_FLAGS[key])
    return wishes


def read_message(written: object, where: str) -> tuple[Message, bool | None]:
    """The message, and whether it is to be learnt. That is None if it does not say."""
    if not (isinstance(written, dict) and has_role(written)):
        raise BadRecord(f'{where} has no role. Each must look like {{"role": "user", "content": "..."}}')
    message = _with_usual_keys(written)
    role = ROLES.get(str(message["role"]).strip().lower())
    if role is None:
        raise BadRecord(f"{where} has the unknown role {message['role']!r}. Rename it to one of {', '.join(ROLES)}")
    wishes = _take_loss_flags(message, where)
    if role == "tool_call":
        role = "assistant"
        message |= {"content": "", "tool_calls": message.get("content")}
    if "tool_calls" in message:
        calls = json_objects(message.pop("tool_calls"), f"the tool_calls of {where}")
        message |= {"tool_calls": calls} if calls else {}
    if "reasoning_content" in message:
        message["reasoning_content"] = text_of(message["reasoning_content"], f"the reasoning of {where}")
    if first_of(("tool_calls", "function_calls", "reasoning_content"), message):
        message.setdefault("content", "")
    message |= {"role": role, "content": text_of(message.get("content"), where)}
    return message, all(wishes) if wishes else None
