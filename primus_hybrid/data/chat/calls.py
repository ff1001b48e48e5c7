"""Tool calls, in the shape that a template takes. That is found by trying it on one call."""

import json
from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

from primus_hybrid.data.chat.anchors import ANCHOR
from primus_hybrid.data.chat.messages import Message, first_of, non_empty, parse_json_text, without
from primus_hybrid.data.formats import BadRecord

Render = Callable[[list[Message], dict[str, Any]], str]

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
"""As OpenAI, Llama, LangChain and Anthropic name them."""
_CALL_KEYS = ("name", "id", "call_id", "type", "index")

_NAME = "look_up"
_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "."}}, "required": ["word"]}
PROBE_TOOLS = {
    "tools": [{"type": "function", "function": {"name": _NAME, "description": ".", "parameters": _PARAMETERS}}]
}
PROBE_QUESTION = {"role": "user", "content": "?"}
PROBE_RESULT = {"role": "tool", "name": _NAME, "tool_call_id": "call00000", "content": ANCHOR}


def function_of(call: dict) -> dict:
    """The object with the call's name and arguments."""
    return call.get("function", call)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


_NOTATIONS: dict[str, Callable[[list[dict]], str]] = {
    '<tool_call>\n{"name": ': lambda calls: "\n".join(f"<tool_call>\n{_json(call)}\n</tool_call>" for call in calls),
    "<|tool_call|> followed by a JSON list": lambda calls: f"<|tool_call|>{_json(calls)}",
}
"""Some templates tell the model how to call a tool, and expect its calls in the content. Each instruction, obeyed."""


class CallShape(NamedTuple):
    is_nested: bool = True
    """The name and the arguments lie under `function`, as in OpenAI's format."""
    has_text_arguments: bool = False
    no_content: str | None = ""
    """The content of a reply that only calls."""
    notation: str = ""
    """The template's instruction, if the calls go into the content."""

    def _arguments(self, function: dict) -> str | dict:
        filled = non_empty(function)
        key = first_of(_ARGUMENT_KEYS, filled)
        unknown = sorted(filled.keys() - _CALL_KEYS)
        if unknown and not key:
            raise BadRecord(f"its call of {function['name']} has '{unknown[0]}' and no 'arguments'. Mend that record")
        given = filled[key] if key else {}
        arguments = parse_json_text(given)
        if not isinstance(arguments, dict):
            raise BadRecord(f"the arguments of its call of {function['name']} are not a JSON object. Mend that record")
        if not self.has_text_arguments:
            return arguments
        return given if isinstance(given, str) else _json(arguments)

    def _call(self, call: dict) -> dict:
        given = parse_json_text(function_of(call))
        if not isinstance(given, dict) or not isinstance(given.get("name"), str):
            raise BadRecord('a tool call has no name. Each must look like {"name": "...", "arguments": {...}}')
        function = {"name": given["name"], "arguments": self._arguments(given)}
        rest = {key: value for key, value in call.items() if key not in ("name", "function", *_ARGUMENT_KEYS)}
        # The record's order of keys is kept, because some templates write the whole call as JSON.
        as_given = {key: value for key, value in given.items() if key not in _ARGUMENT_KEYS[1:]} | function
        if not self.is_nested:
            return function | rest if "function" in call else as_given
        if "function" in call:
            return call | {"function": as_given, "type": call.get("type", "function")}
        return {"type": "function"} | rest | {"function": function}

    def applied_to(self, reply: Message) -> Message:
        calls = [self._call(call) for call in reply["tool_calls"]]
        if not self.notation:
            return reply | {"content": reply["content"] or self.no_content, "tool_calls": calls}
        written = _NOTATIONS[self.notation]([function_of(call) for call in calls])
        rest = without("tool_calls", reply)
        return rest | {"content": "\n".join(filter(None, [reply["content"], written]))}

    def probe(self, count: int = 1, argument: str = ANCHOR) -> Message:
        """A reply with so many calls, each of one argument."""
        function = {"name": _NAME, "arguments": {"word": argument}}
        calls = [{"id": f"call{number:05}", "function": function} for number in range(count)]
        return self.applied_to({"role": "assistant", "content": "", "tool_calls": calls})


def _is_written(shape: CallShape, render: Render) -> bool:
    """Text must not come out as a quoted string, nor an object in Python's notation."""
    try:
        text = render([PROBE_QUESTION, shape.probe()], PROBE_TOOLS)
    except BadRecord:
        return False
    arguments = {"word": ANCHOR}
    if shape.notation:
        return shape.notation in render([PROBE_QUESTION], PROBE_TOOLS)
    if shape.has_text_arguments:
        return _json(arguments) in text and repr(_json(arguments)) not in text
    return ANCHOR in text and repr(arguments) not in text


def call_shapes(render: Render) -> list[CallShape]:
    """Those that the template writes properly. Arguments as an object come first, as servers pass them."""
    choices = product((False, True), ("", None), (True, False))
    shapes = [CallShape(is_nested, as_text, no_content) for as_text, no_content, is_nested in choices]
    shapes += [CallShape(notation=instruction) for instruction in _NOTATIONS]
    return [shape for shape in shapes if _is_written(shape, render)]
