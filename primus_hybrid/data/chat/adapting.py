"""Hands a conversation's reasoning and tool calls to a template in the form that it writes."""

import functools
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from primus_hybrid.data.chat.anchors import END_THINK, THINK, reasoning_of, split_thought
from primus_hybrid.data.chat.calls import PROBE_QUESTION
from primus_hybrid.data.chat.documents import Renderer, write_documents
from primus_hybrid.data.chat.messages import Message, without
from primus_hybrid.data.chat.records import Conversation
from primus_hybrid.data.chat.template import ChatTemplate
from primus_hybrid.data.formats import BadRecord

THINKING_SWITCHES: tuple[dict[str, Any], ...] = (
    {},
    {"enable_thinking": True},
    {"thinking": True},
    {"thinking_mode": "thinking"},
)
"""The variables with which generation prompts leave room for reasoning."""


class _Thinking(NamedTuple):
    """How a template takes reasoning."""

    switch: dict[str, Any]
    """One of `THINKING_SWITCHES`."""
    reads_field: bool
    """It writes a message's `reasoning_content`."""
    reads_block: bool
    """A think block may stay in the content."""


def _with_think_block(reply: Message) -> Message:
    rest = without("reasoning_content", reply)
    return rest | {"content": f"{THINK}\n{reasoning_of(reply)}\n{END_THINK}\n\n{reply['content']}"}


def _with_reasoning_field(reply: Message) -> Message:
    return reply | {"reasoning_content": reasoning_of(reply), "content": split_thought(reply)[1].lstrip("\n")}


def _is_written(reply: Message, variables: dict[str, Any], template: ChatTemplate) -> bool:
    try:
        write_documents(Conversation([PROBE_QUESTION, reply], variables, [1]), Renderer(template))
    except BadRecord:
        return False
    return True


def _keeps_block(reply: Message, variables: dict[str, Any], template: ChatTemplate) -> bool:
    """Whether the template keeps a think block in the content, and puts no empty one of its own before it."""
    try:
        text = template.render([PROBE_QUESTION, reply], variables)
        prompt = template.render([PROBE_QUESTION], variables, prompt=True)
    except BadRecord:
        return False
    return reasoning_of(reply) in text and text.count(END_THINK) <= prompt.count(END_THINK) + 1


@functools.lru_cache(4)
def _thinking(template: ChatTemplate) -> _Thinking:
    """Probes how the template takes reasoning. Some write it only where a call follows, so that is tried too."""
    reasoning = {"reasoning_content": "Because."}
    answers = [{"role": "assistant", "content": "Yes."}, *(it.probe(argument="No.") for it in template.call_shapes[:1])]
    inline = _with_think_block(answers[0] | reasoning)
    for answer, switch in product(answers, THINKING_SWITCHES):
        if _is_written(answer | reasoning, switch, template):
            return _Thinking(switch, True, _keeps_block(inline, switch, template))
    switch = next((switch for switch in THINKING_SWITCHES if _is_written(inline, switch, template)), {})
    return _Thinking(switch, False, True)


def _with_reasoning(reply: Message, thinking: _Thinking) -> Message:
    if "reasoning_content" not in reply:
        return reply if thinking.reads_block else _with_reasoning_field(reply)
    if thinking.reads_field:
        return reply
    # Some records give the same reasoning in both ways.
    without_field = without("reasoning_content", reply)
    return without_field if reasoning_of(without_field) == reasoning_of(reply) else _with_think_block(reply)


def _with_calls(reply: Message, template: ChatTemplate) -> Message:
    if not template.call_shapes:
        raise BadRecord("the chat template does not write tool_calls. Use one that does, or remove that record")
    best, is_nested = template.call_shapes[0], "function" in reply["tool_calls"][0]
    as_given = best._replace(is_nested=is_nested)
    return (as_given if as_given in template.call_shapes else best).applied_to(reply)


def adapted(conversation: Conversation, template: ChatTemplate) -> Conversation:
    messages, variables, replies = [], conversation.variables, set(conversation.replies)
    for at, message in enumerate(conversation.messages):
        if message["role"] == "assistant" and (reasoning_of(message) or split_thought(message)[0]):
            thinking = _thinking(template)
            if at in replies and reasoning_of(message):
                variables = thinking.switch | variables
            message = _with_reasoning(message, thinking)
        messages.append(_with_calls(message, template) if "tool_calls" in message else message)
    return replace(conversation, messages=messages, variables=variables)
