"""The forms of a record, and its marks of what is not to be learnt."""

import json

import pytest
from chat_cases import turns

from primus_hybrid.data.chat.records import MOST_MESSAGES, form_in, read_conversation
from primus_hybrid.data.formats import BadRecord

SYSTEM = {"role": "system", "content": "S"}


def read(record):
    return read_conversation(record, form_in(record))


def share_gpt(*pairs):
    return {"conversations": [{"from": role, "value": text} for role, text in pairs]}


FORMS = {
    "Alpaca": ({"instruction": "Add", "input": "1 2", "output": "3"}, turns("Add\n\n1 2", "3")),
    "Alpaca without input": ({"instruction": "Q", "input": "", "output": "A"}, turns("Q", "A")),
    "an input that is a word of the instruction": (
        {"instruction": "Spell a word", "input": "word", "output": "A"},
        turns("Spell a word\n\nword", "A"),
    ),
    "a prompt that quotes the rest": (
        {"prompt": "Task:\nAdd\n1 2", "instruction": "Add", "input": "1 2", "output": "3"},
        turns("Task:\nAdd\n1 2", "3"),
    ),
    "Dolly": ({"instruction": "Who?", "context": "Ann did.", "response": "Ann"}, turns("Who?\n\nAnn did.", "Ann")),
    "capitals": ({"question": "Q", "Context": "C", "answer": "A", "LABEL": "true"}, turns("Q\n\nC", "A")),
    "a pair in capitals": ({"Instruction": "Q", "Output": "A"}, turns("Q", "A")),
    "exchanges in capitals": ({"conversation": [{"Input": "Q", "Output": "A"}]}, turns("Q", "A")),
    "OpenOrca": ({"system_prompt": "S", "question": "Q", "response": "A"}, [SYSTEM, *turns("Q", "A")]),
    "prompt and response": ({"prompt": "Q", "response": "A"}, turns("Q", "A")),
    "a number as the answer": ({"question": "Q", "answer": 0}, turns("Q", "0")),
    "JSON as the answer": ({"question": "Q", "answer": '[{"role": "cook"}]'}, turns("Q", '[{"role": "cook"}]')),
    "history": (
        {"system": "S", "history": [["1", "2"]], "instruction": "Q", "output": "A"},
        [SYSTEM, *turns("1", "2", "Q", "A")],
    ),
    "history as text": ({"history": '[["1", "2"]]', "query": "Q", "response": "A"}, turns("1", "2", "Q", "A")),
    "history of messages": ({"history": turns("1", "2"), "prompt": "Q", "response": "A"}, turns("1", "2", "Q", "A")),
    "exchanges": ({"conversation": [{"system": "S", "input": "Q", "output": "A"}]}, [SYSTEM, *turns("Q", "A")]),
    "roles in any case": (share_gpt(("SYSTEM", "S"), ("Human", "Q"), ("model", "A")), [SYSTEM, *turns("Q", "A")]),
    "USER and bot": (share_gpt(("USER", "Q"), ("bot", "A")), turns("Q", "A")),
    "a reply beside messages": ({"messages": turns("Q"), "response": "A"}, turns("Q", "A")),
    "lists as text": (
        {"prompt": json.dumps(turns("Q")), "completion": json.dumps(turns("Q", "A")[1:])},
        turns("Q", "A"),
    ),
    "empty cells": (
        {"messages": "", "prompt": "Q", "completion": "A", "history": "", "tools": "", "system": ""},
        turns("Q", "A"),
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_its_messages_and_uses_every_field(name):
    record, messages = FORMS[name]
    conversation = read(record)
    assert (conversation.messages, conversation.variables, conversation.left_out) == (messages, {}, set())
    assert conversation.replies == [at for at, it in enumerate(messages) if it["role"] == "assistant"]


def test_other_fields_are_named():
    record = {"problem": "Q", "solution": "A", "answer": "7", "label": "maths", "system": "S", "system_prompt": "T"}
    assert read(record).left_out == {"answer", "label", "system_prompt"}
    messages = [{"role": "user", "content": "Q", "train": True}, {"role": "assistant", "content": "A"}]
    assert read({"messages": messages}).left_out == {"loss outside replies"}


@pytest.mark.parametrize("mode", ["on", "off", "High", True])
def test_a_mode_of_reasoning_is_not_learnt_as_a_thought(mode):
    conversation = read({"input": turns("Q"), "output": "A", "reasoning": mode})
    assert (conversation.messages, conversation.left_out) == (turns("Q", "A"), {"reasoning"})
    assert read({"input": "Q", "output": "A", "reasoning": "On we go"}).messages[1]["reasoning_content"] == "On we go"


def test_calls_and_their_results_may_be_roles():
    call = {"name": "f", "arguments": {"x": 1}}
    pairs = [("human", "Q"), ("gpt", "Wait"), ("function_call", json.dumps(call)), ("observation", "R"), ("gpt", "A")]
    conversation = read(share_gpt(*pairs))
    assert conversation.messages[1:3] == [
        {"role": "assistant", "content": "Wait", "tool_calls": [call]},
        {"role": "tool", "content": "R"},
    ]
    assert conversation.replies == [1, 3]


SCHEMA = {"name": "f", "parameters": {"type": "object"}}
TOOL = {"type": "function", "function": SCHEMA}


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": json.dumps([TOOL])},
        {"tools": [json.dumps(TOOL)]},
        {"tools": [TOOL | {"function": SCHEMA | {"parameters": '{"type": "object"}'}}]},
        {"functions": [SCHEMA]},
        {"chat_template_kwargs": json.dumps({"tools": [TOOL]})},
    ],
)
def test_schemas_may_be_json_text(fields):
    assert read({"messages": turns("Q", "A")} | fields).variables == {"tools": [TOOL]}


NOT_TO_LEARN = [
    *({key: False} for key in ("loss", "training", "train", "label", "trainable")),
    *({"weight": value} for value in (0, 0.0, "0", "false", "False")),
    *({"masked": value} for value in (True, "TRUE", 1)),
    {"weight": 1, "loss": False},
]


@pytest.mark.parametrize("mark", NOT_TO_LEARN, ids=str)
def test_a_marked_reply_or_record_has_no_loss(mark):
    for record in ({"messages": turns("1", "2", "Q", "A")}, share_gpt(*[("human", "Q"), ("gpt", "A")] * 2)):
        next(iter(record.values()))[1].update(mark)
        assert read(record).replies == [3]
    with pytest.raises(BadRecord, match="marks it as not to be learnt"):
        read({"prompt": "Q", "completion": "A"} | mark)


@pytest.mark.parametrize("mark", [{"weight": 1.0}, {"masked": "false"}, {"label": True}, {"loss": None}, {"train": ""}])
def test_other_marks_leave_the_loss(mark):
    conversation = read({"messages": [*turns("Q"), {"role": "assistant", "content": "A"} | mark]} | mark)
    assert (conversation.replies, conversation.left_out) == ([1], set())


@pytest.mark.parametrize("field", ["prompt", "messages"])
def test_replies_in_a_prompt_have_no_loss(field):
    assert read({"system": "S", field: turns("1", "2", "Q"), "completion": "A"}).replies == [4]


BAD = {
    "has the weight 0.5": {"messages": [*turns("Q"), {"role": "assistant", "content": "A", "weight": 0.5}]},
    "has train_detail": {"messages": [*turns("Q"), {"role": "assistant", "content": "A", "train_detail": [{}]}]},
    "'loss_mask' holds a list": {"messages": turns("Q", "A"), "loss_mask": [0, 0]},
    "'choices' holds list": {"question": "Q", "choices": ["a", "b"], "answer": 1},
    "'context' is in none": {"prompt": turns("Q"), "context": "Facts", "completion": "A"},
    "'input' holds NaN": {"instruction": "Q", "input": float("nan"), "output": "A"},
    "Python's notation": {"prompt": str(turns("Q")), "completion": "A"},
    "not a list of JSON objects": share_gpt(("human", "Q"), ("function_call", "f(1)")),
    "a part that is a thought": {"messages": turns("Q", [{"text": "Hm", "thought": True}, {"text": "A"}])},
    "marks one part": {"messages": turns("Q", [{"text": "No", "train": False}, {"text": "A"}])},
    "<image> stands for the field 'images'": {"messages": turns("<image>What is it?", "A"), "images": ["cat.png"]},
    "options are in fields A, B": {"question": "Which?", "A": "This", "B": "That", "answer": "B"},
    "more than the limit": {"messages": turns("Q", "A") * MOST_MESSAGES},
}


@pytest.mark.parametrize("cause", BAD)
def test_what_has_no_clear_meaning_is_refused(cause):
    with pytest.raises(BadRecord, match=cause):
        read(BAD[cause])
