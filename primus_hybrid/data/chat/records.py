"""The forms in which a record holds a conversation, read into the one that chat templates take."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from primus_hybrid.data.chat.messages import (
    LOSS_FLAGS,
    REASONING_KEYS,
    Message,
    first_of,
    has_known_role,
    has_role,
    json_objects,
    non_empty,
    parse_flag,
    parse_json_text,
    read_message,
    text_of,
)
from primus_hybrid.data.formats import BadRecord

LISTS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "instruction", "question", "query", "problem", "input")
REPLIES = ("completion", "response", "output", "solution", "answer")
CONTEXTS = ("context", "passage", "choices", "options")
"""A prompt makes no sense without these, so they become part of it."""
SYSTEMS = ("system", "system_prompt", "system_message")
VARIABLES = ("tools", "functions", "documents", "enable_thinking", "reasoning_effort", "chat_template_kwargs")
FIELDS = (*LISTS, *PROMPTS, *REPLIES, *CONTEXTS, *SYSTEMS, "history", *VARIABLES, *REASONING_KEYS, *LOSS_FLAGS)
_REASONING_MODES = ("on", "off", "true", "false", "low", "medium", "high")
"""Some datasets, such as Llama-Nemotron's, say in a field `reasoning` how the reply was made."""
_MEDIA = {"<image>": ("image", "images"), "<video>": ("video", "videos"), "<audio>": ("audio", "audios")}
"""Each placeholder in a message, and the fields that hold what it stands for."""
MOST_MESSAGES = 10_000
_PYTHON_MESSAGES = re.compile(r"\[\{'(role|content|from)': ")


@dataclass
class Conversation:
    messages: list[Message] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)
    """What the template is given beside the messages, such as `tools`."""
    replies: list[int] = field(default_factory=list)
    """The messages that carry loss."""
    left_out: set[str] = field(default_factory=set)
    """The record's fields that are no part of it."""

    def add(self, written: list, has_loss: bool = True) -> None:
        """Appends messages as a record writes them."""
        if len(self.messages) + len(written) > MOST_MESSAGES:
            raise BadRecord(f"it has more than the limit of {MOST_MESSAGES:,} messages. Split it")
        for entry in written:
            message, is_wanted = read_message(entry, f"message {len(self.messages) + 1}")
            is_reply = message["role"] == "assistant"
            if is_wanted and not is_reply:
                self.left_out.add("loss outside replies")
            self._append(message, is_reply and has_loss and is_wanted is not False)

    def _append(self, message: Message, is_learnt: bool) -> None:
        """Calls that directly follow a reply belong to it."""
        last = len(self.messages) - 1
        only_calls = non_empty(message).keys() == {"role", "tool_calls"}
        follows_reply = last >= 0 and self.messages[last]["role"] == "assistant"
        is_last_learnt = self.replies[-1:] == [last]
        if only_calls and follows_reply and is_learnt == is_last_learnt:
            self.messages[last].setdefault("tool_calls", []).extend(message["tool_calls"])
            return
        if is_learnt:
            self.replies.append(last + 1)
        self.messages.append(message)


def form_in(fields: Collection[str]) -> tuple[str, ...]:
    """The field that holds a list of messages, or those of a prompt and its reply, or none. In lower case."""
    names = {name.strip().lower() for name in fields}
    if listed := first_of(LISTS, names):
        return (listed,)
    prompt, reply = first_of(PROMPTS, names), first_of(REPLIES, names)
    return (prompt, reply) if prompt and reply else ()


def _structured(value: Any, name: str, kind: type) -> Any:
    value = parse_json_text(value)
    if not isinstance(value, kind):
        found = "text" if isinstance(value, str) else type(value).__name__
        raise BadRecord(f"field '{name}' holds {found}, not a {kind.__name__}. Mend or remove that record")
    return value


def _text(value: object, name: str) -> str:
    if isinstance(value, float) and math.isnan(value):
        raise BadRecord(f"field '{name}' holds NaN, not text. Write a missing value as null")
    if type(value) not in (str, int, float):
        raise BadRecord(
            f"field '{name}' holds {type(value).__name__}, not text. Write it out as the model is to see it"
        )
    return str(value)


def holds_messages(fields: dict, name: str) -> bool:
    """Whether the field holds a list of messages in the place of text."""
    value = parse_json_text(fields.get(name))
    if isinstance(value, str) and _PYTHON_MESSAGES.match(value):
        raise BadRecord(f"field '{name}' holds messages in Python's notation. Save them as JSON")
    return isinstance(value, list) and any(has_known_role(parse_json_text(entry)) for entry in value)


def _take_question(fields: dict) -> Message:
    """The prompt with all that belongs to it. A field that it already quotes is not written again."""
    paragraphs: list[str] = []
    for name in (*PROMPTS, *CONTEXTS):
        text = _text(fields.pop(name, ""), name)
        is_quoted = any(f"\n{text.strip()}\n" in f"\n{paragraph}\n" for paragraph in paragraphs)
        if text.strip() and not is_quoted:
            paragraphs.append(text)
    return {"role": "user", "content": "\n\n".join(paragraphs)}


def _take_answer(fields: dict, name: str) -> Message:
    answer = {"role": "assistant", "content": _text(fields.pop(name, ""), name)}
    for key in REASONING_KEYS:
        if key in fields and str(fields[key]).strip().lower() not in _REASONING_MODES:
            answer[key] = fields.pop(key)
    if "tool_calls" in fields:
        answer["tool_calls"] = fields.pop("tool_calls")
    return answer


def _entry_as_messages(entry: Any) -> list:
    """An entry of a list is a message, or an exchange: a pair of texts, or an object with a prompt and a reply."""
    entry = parse_json_text(entry)
    if isinstance(entry, list) and len(entry) == 2:
        return [{"role": "user", "content": entry[0]}, {"role": "assistant", "content": entry[1]}]
    if not isinstance(entry, dict) or has_role(entry) or len(form_in(entry)) != 2:
        return [entry]
    rest = _with_usual_names(non_empty(entry))
    system = [{"role": "system", "content": rest.pop(name)} for name in SYSTEMS if name in rest]
    question, answer = _take_question(rest), _take_answer(rest, form_in(entry)[1])
    others = {key: value for key, value in rest.items() if key not in REASONING_KEYS}
    return [*system, question, others | answer]


def _take_list(fields: dict, name: str) -> list:
    entries = _structured(fields.pop(name, []), name, list)
    return [message for entry in entries for message in _entry_as_messages(entry)]


def _take_exchange(conversation: Conversation, fields: dict, prompt: str, reply: str) -> None:
    """Replies in a prompt are context, as in TRL."""
    if prompt in LISTS or holds_messages(fields, prompt):
        conversation.add(_take_list(fields, prompt), has_loss=False)
        _check_quoted(conversation, fields)
    else:
        _check_no_lettered_options(fields)
        conversation.add([_take_question(fields)])
    conversation.add(_take_list(fields, reply) if holds_messages(fields, reply) else [_take_answer(fields, reply)])


def _ends_with_question(messages: list) -> bool:
    return bool(messages) and read_message(messages[-1], f"message {len(messages)}")[0]["role"] != "assistant"


def _take_turns(conversation: Conversation, fields: dict, form: tuple[str, ...]) -> None:
    """Replies in a history are learnt, as in LLaMA-Factory."""
    if len(form) == 2:
        conversation.add(_take_list(fields, "history"))
        _take_exchange(conversation, fields, *form)
        return
    reply = first_of(REPLIES, fields)
    if reply and form[0] in LISTS and _ends_with_question(_take_list(dict(fields), form[0])):
        _take_exchange(conversation, fields, form[0], reply)
    else:
        conversation.add(_take_list(fields, form[0]))


def _check_quoted(conversation: Conversation, fields: dict) -> None:
    """Nothing says which message of a prompt its context belongs to."""
    for name in ("input", *CONTEXTS):
        text = str(fields.get(name, "")).strip()
        if text and not any(text in message["content"] for message in conversation.messages):
            raise BadRecord(f"field '{name}' is in none of the prompt's messages. Put it into one, or remove it")


def _check_no_media(conversation: Conversation, fields: dict) -> None:
    for placeholder, names in _MEDIA.items():
        name = first_of(names, fields)
        if name and any(placeholder in message["content"] for message in conversation.messages):
            raise BadRecord(
                f"its {placeholder} stands for the field '{name}', and only text is read. Remove that record"
            )


def _check_no_lettered_options(fields: dict) -> None:
    """An answer such as "B" would be learnt without the options that it chooses from."""
    if {"a", "b"} <= {name.strip().lower() for name in fields}:
        raise BadRecord("its options are in fields A, B and so on. Write them into the question")


def _take_system(conversation: Conversation, fields: dict) -> None:
    name = first_of(SYSTEMS, fields)
    if name and not any(message["role"] == "system" for message in conversation.messages):
        conversation.messages.insert(0, {"role": "system", "content": text_of(fields.pop(name), f"field '{name}'")})
        conversation.replies = [at + 1 for at in conversation.replies]


def _tool(schema: dict) -> dict:
    if "function" in schema:
        return schema | {"function": _tool(_structured(schema["function"], "function", dict))}
    return schema | {"parameters": parse_json_text(schema["parameters"])} if "parameters" in schema else schema


def _take_variables(fields: dict) -> dict[str, Any]:
    variables = {name: fields.pop(name) for name in VARIABLES if name in fields}
    variables |= _structured(variables.pop("chat_template_kwargs", {}), "chat_template_kwargs", dict)
    tools, functions, documents = (
        json_objects(variables.pop(name, None) or [], f"the {name}") for name in ("tools", "functions", "documents")
    )
    tools += [{"type": "function", "function": function} for function in functions]
    variables |= non_empty({"tools": [_tool(schema) for schema in tools], "documents": documents})
    if parse_flag(variables.get("enable_thinking")) is not None:
        variables["enable_thinking"] = parse_flag(variables["enable_thinking"])
    return {name: value for name, value in variables.items() if value is not None}


def _take_loss_flags(fields: dict) -> None:
    """Refuses a record that is marked as not to be learnt as a whole, as in KTO's data."""
    for name in [name for name in LOSS_FLAGS if name in fields]:
        value = parse_json_text(fields[name])
        if parse_flag(value) == LOSS_FLAGS[name]:
            raise BadRecord(
                f"its {name} is {value!r}, which marks it as not to be learnt. Remove such records, or rename that "
                "field if it means something else"
            )
        if isinstance(value, list) and name != "label":
            raise BadRecord(f"field '{name}' holds a list. Give each reply that is not to be learnt a weight of 0")
        if parse_flag(value) is not None:
            del fields[name]


def _with_usual_names(fields: dict) -> dict:
    """A known field counts in any case, so that a `Context` or a `Label` is not lost."""
    renamed = dict(fields)
    for name in fields:
        usual = name.strip().lower()
        if usual in FIELDS and usual not in renamed:
            renamed[usual] = renamed.pop(name)
    return renamed


def read_conversation(record: dict, form: tuple[str, ...]) -> Conversation:
    """Each step takes the fields that it reads out of a copy, so that those which remain can be named."""
    fields, conversation = _with_usual_names(non_empty(record)), Conversation()
    if not all(name in fields for name in form):
        # In a table of several forms, the cells of the others are empty.
        form = form_in(fields) or form
    _take_loss_flags(fields)
    _take_turns(conversation, fields, form)
    _take_system(conversation, fields)
    _check_no_media(conversation, fields)
    if not conversation.replies:
        raise BadRecord("the conversation has no assistant reply to learn from. Mend or remove that record")
    conversation.variables = _take_variables(fields)
    conversation.left_out |= fields.keys()
    return conversation
