"""The loss is what the model must write after a reply's own prompt, under templates with the habits of real ones."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from chat_cases import TEMPLATES, shown, turns
from tokenizer_cases import chat_tokenizer

from primus_hybrid.data.chat import documents, replies
from primus_hybrid.data.chat.records import read_conversation
from primus_hybrid.data.chat.template import ChatTemplate
from primus_hybrid.data.formats import BadRecord
from primus_hybrid.data.tokenizer import Tokenizer, load_tokenizer
from primus_hybrid.errors import UserError

SPECIAL = ["<eot>", "<user>", "<assistant>", "<tool>", "<return>", "<pause>", "<wait>"]
ARGUMENTS = "{{ call.function.arguments | tojson }}"


def written(reply="{{ m.content }}", ask="", arguments=ARGUMENTS, end="<eot>", other="{{ m.content }}<eot>"):
    """A template that is made of these parts."""
    calls = "{% for call in m.tool_calls %}<call>{{ call.function.name }}" + arguments + "</call>{% endfor %}"
    return (
        "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}" + reply + (calls if arguments else "")
        + end + "{% else %}" + other + "{% endif %}{% endfor %}"
        + "{% if add_generation_prompt %}<assistant>" + ask + "{% endif %}"
    )  # fmt: skip


def template_of(text, **settings):
    backend = load_tokenizer("bytes").chat_backend()
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens(["<call>", "</call>"])
    return ChatTemplate(Tokenizer("test", backend, "<|endoftext|>", {"chat_template": text} | settings))


def show(text, *messages, **fields):
    return shown({"messages": list(messages)} | fields, template_of(text))


def stops(text):
    tokenizer = template_of(text).stopping_tokenizer()
    return [tokenizer.decode([token]) for token in tokenizer.stops]


def user(content="Q"):
    return {"role": "user", "content": content}


def reply(content="A", **more):
    return {"role": "assistant", "content": content} | more


def calling(arguments=None, content="", **more):
    call = {"type": "function", "function": {"name": "f", "arguments": {"x": "é"} if arguments is None else arguments}}
    return reply(content, tool_calls=[call], **more)


RESULT = {"role": "tool", "content": "R"}
ASKED_AGAIN = "messages[loop.index:] | selectattr('role', 'eq', 'user') | list"
SWITCHED = "{{ '<think></think>' if enable_thinking is false }}"
LATEST_THOUGHTS = written(
    "{% if not " + ASKED_AGAIN + " %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}", SWITCHED
)
CUTS_THOUGHTS = written("{{ m.content.split('</think>')[-1] }}", "<think>\n")
HEADERS = written(end="", other="{{ m.content }}")


def test_earlier_thoughts_get_a_document_of_their_own_and_each_reply_is_learnt_once():
    first = [user("1"), calling(reasoning_content="a"), RESULT, reply("A", reasoning_content="b")]
    messages = [*first, user("2"), reply("B"), user("3"), reply("C", thinking="c")]
    assert show(LATEST_THOUGHTS, *messages) == [
        '<user>1<eot><assistant>[[<think>a</think><call>f{"x": "é"}</call><eot>]]<tool>R<eot>'
        "<assistant>[[<think>b</think>A<eot>]]",
        '<user>1<eot><assistant><call>f{"x": "é"}</call><eot><tool>R<eot><assistant>A<eot>'
        "<user>2<eot><assistant>[[B<eot>]]<user>3<eot><assistant>[[<think>c</think>C<eot>]]",
    ]


def test_a_question_after_the_last_reply_does_not_cost_it_its_thought():
    expected = ["<user>Q<eot><assistant>[[<think>a</think>A<eot>]]"]
    assert show(LATEST_THOUGHTS, user(), reply(reasoning="a"), user("unanswered")) == expected


@pytest.mark.parametrize("fields", [{"chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": "false"}])
def test_the_records_variables_reach_the_generation_prompt(fields):
    assert show(LATEST_THOUGHTS, user(), reply(), **fields) == ["<user>Q<eot><assistant><think></think>[[A<eot>]]"]
    assert show(LATEST_THOUGHTS, user(), reply()) == ["<user>Q<eot><assistant>[[<think></think>A<eot>]]"]
    conversation = read_conversation({"messages": turns("Q", "A")} | fields, ("messages",))
    assert replies.render(conversation, template_of(LATEST_THOUGHTS))[0].left_out == set()


def test_reasoning_switches_thinking_on_unless_the_record_switches_it_off():
    text = LATEST_THOUGHTS.replace(SWITCHED, "{{ '<think>' if enable_thinking else '<think></think>' }}")
    assert show(text, user(), reply(reasoning="a")) == ["<user>Q<eot><assistant><think>[[a</think>A<eot>]]"]
    with pytest.raises(BadRecord, match="closes the think block"):
        show(text, user(), reply(reasoning="a"), enable_thinking=False)


@pytest.mark.parametrize("asked", ["messages[-1].content.endswith('/quick')", "'/quick' in messages[0].content"])
def test_a_prompt_may_depend_on_any_message(asked):
    text = written("<think></think>{{ m.content }}", "{{ '<think></think>' if " + asked + " }}")
    (document,) = show(text, *turns("1 /quick", "A", "2 /quick", "B", "3 /quick", "C", "4 /quick", "D"))
    assert document.count("<think></think>[[") == 4


@pytest.mark.parametrize(
    "thinker",
    [reply("<think>\nwhy\n</think>\n\nA"), reply("why\n</think>\n\nA"), reply(reasoning_content="why")],
    ids=["block", "half a block", "field"],
)
def test_a_thought_that_the_template_cuts_follows_the_generation_prompt(thinker):
    learnt = "<assistant><think>\n[[why\n</think>\n\nA<eot>]]"
    assert show(CUTS_THOUGHTS, user(), thinker, user(), thinker) == [
        f"<user>Q<eot>{learnt}",
        f"<user>Q<eot><assistant>\n\nA<eot><user>Q<eot>{learnt}",
    ]


def test_reasoning_takes_the_form_that_the_template_writes():
    block = reply("<think>\nwhy\n</think>\n\nA")
    assert show(written(), user(), reply(thinking="why")) == show(written(), user(), block)
    assert show(LATEST_THOUGHTS, user(), block) == ["<user>Q<eot><assistant>[[<think>why</think>A<eot>]]"]
    opens = written("{{ '<think>' if loop.last }}{{ m.content }}", "<think>")
    assert show(opens, user(), block) == ["<user>Q<eot><assistant><think>[[\nwhy\n</think>\n\nA<eot>]]"]


@pytest.mark.parametrize("first", [reply("<thing>"), reply("<"), calling()])
def test_a_reply_that_begins_like_the_end_of_the_prompt_keeps_its_first_token(first):
    (document,) = show(CUTS_THOUGHTS, user(), first, user(), first)
    assert document.count("<assistant>[[<") == 2


def test_a_turn_may_end_with_the_next_header():
    assert show(HEADERS, user(), reply(), user(), calling(), RESULT, reply("B")) == [
        '<user>Q<assistant>[[A<user>]]Q<assistant>[[<call>f{"x": "é"}</call><tool>]]R<assistant>[[B<user>]]'
    ]
    assert show(HEADERS, user(), calling()) == ['<user>Q<assistant>[[<call>f{"x": "é"}</call><tool>]]']
    assert stops(HEADERS) == ["<user>", "<tool>", "<|endoftext|>"]


def test_a_token_that_also_ends_a_thought_stops_nothing():
    text = written(
        "{{ m.thinking + '<pause>' if m.thinking }}{{ m.content }}", end="{{ '<return>' if loop.last else '<pause>' }}"
    )
    text = text.replace("<{{ m.role }}>", "{{ m.role }}:").replace("<assistant>", "assistant:").replace("<eot>", "")
    assert stops(text) == ["<return>", "<|endoftext|>"]
    assert show(text, user(), reply(), user(), reply("B", thinking="b")) == [
        "user:Qassistant:[[A<return>]]",
        "user:Qassistant:A<pause>user:Qassistant:[[b<pause>B<return>]]",
    ]


def test_text_that_the_template_puts_after_a_tools_result_is_learnt_with_its_call():
    result = "{{ loop.nextitem.content if loop.nextitem and loop.nextitem.role == 'tool' }}"
    text = written("", end=result + "{{ m.content }}{{ '<wait>' if m.tool_calls and loop.last else '<eot>' }}")
    first, second = show(text, user(), calling(content="Let me see"), RESULT, reply())
    assert first == '<user>Q<eot><assistant>[[<call>f{"x": "é"}</call>Let me see<wait>]]'
    assert second.count("[[") == 1 and second.endswith("[[A<eot>]]") and "<wait>" in stops(text)


def test_a_system_message_that_only_the_prompt_has_is_kept():
    text = written(other="{{ messages[0].content if loop.last }}{{ m.content if m.role == 'user' }}<eot>")
    assert show(text, user(), reply(), system="S") == ["<system><eot><user>SQ<eot><assistant>[[A<eot>]]"]


def test_a_header_that_only_the_prompt_has_is_used():
    assert show(written(ask="{{ style }}"), user(), reply(), chat_template_kwargs={"style": "short:"}) == [
        "<user>Q<eot><assistant>short:[[A<eot>]]"
    ]


def test_a_greeting_is_learnt_if_the_template_has_a_prompt_for_it():
    messages, rest = [reply("Hi"), user(), reply()], "<user>Q<eot><assistant>[[A<eot>]]"
    assert show(written(), *messages) == [f"<assistant>[[Hi<eot>]]{rest}"]
    needs_a_message = "{{ 'S' if messages[0].role != 'system' }}" + written()
    assert show(needs_a_message, *messages) == [f"S<assistant>Hi<eot>{rest}"]
    (rendered,) = replies.render(read_conversation({"messages": messages}, ("messages",)), template_of(needs_a_message))
    assert rendered.left_out == {"loss before the first question"}


LOSSES = {
    "leaves out the text": (written("{{ m.content if not m.tool_calls }}"), calling(content="Let me see")),
    "leaves out the reasoning": (written("{{ m.thinking if m.tool_calls }}{{ m.content }}"), reply(thinking="a")),
    "leaves out some of the text": (written("{{ m.content.split('#')[-1] }}"), reply("one#two")),
    "leaves out the tool_calls": (
        written().replace("m.tool_calls", "(m.tool_calls or [])[:1]"),
        reply("", tool_calls=calling()["tool_calls"] * 2),
    ),
    "leaves out a call of f": (
        written().replace("m.tool_calls", "(m.tool_calls or [])[:1]"),
        reply("", tool_calls=calling({})["tool_calls"] * 2),
    ),
    "stops generation in the middle": (written("{{ m.content }}{{ '<eot>' if m.tool_calls }}"), calling(content="A")),
    "with no token that stops": (written(end="{{ '<eot>' if 'long' not in m.content }}"), reply("long")),
    "does not write tool_calls": (written(arguments=""), calling()),
    "are not a JSON object": (written(), calling("{broken")),
    "cuts or rewrites": (written("{{ m.content[:20] }}"), reply("a" * 15)),
}  # fmt: skip


@pytest.mark.parametrize("cause", LOSSES)
def test_what_cannot_be_learnt_whole_is_refused(cause):
    text, message = LOSSES[cause]
    with pytest.raises(BadRecord, match=cause):
        show(text, user(), message)


def test_documents_that_the_template_ignores_are_refused():
    with pytest.raises(BadRecord, match="does not write its documents"):
        show(written(), user(), reply(), documents=[{"text": "The facts"}])


def test_a_template_without_a_stop_token_is_never_skipped():
    with pytest.raises(UserError, match=r"follows a reply with '\[END\]'.*eos_token"):
        show("{% for m in messages %}{{ m.content }}[END]{% endfor %}", user(), reply())


ARGUMENT_HABITS = {
    "tojson": ARGUMENTS,
    "joins text": "{{ '' + call.function.arguments }}",
    "prints": "{{ call.function.arguments }}",
    "either": "{% set it = call.function.arguments %}{{ it if it is string else it | tojson }}",
    "items": "{% for k, v in call.function.arguments.items() %}{{ {k: v} | tojson }}{% endfor %}",
}


@pytest.mark.parametrize("habit", ARGUMENT_HABITS)
@pytest.mark.parametrize(
    "message",
    [
        calling(),
        calling('{"x": "é"}'),
        reply(None, function_call={"name": "f", "arguments": '{"x": "é"}'}),
        reply("", tool_calls=json.dumps([{"name": "f", "parameters": {"x": "é"}}])),
    ],
    ids=["object", "text", "function_call", "flat"],
)
def test_arguments_are_written_as_json_whatever_the_record_and_the_template_hold(habit, message):
    expected = ['<user>Q<eot><assistant>[[<call>f{"x": "é"}</call><eot>]]']
    assert show(written(arguments=ARGUMENT_HABITS[habit]), user(), message) == expected


def test_calls_go_into_the_content_where_the_template_asks_the_model_for_that():
    text = "{{ 'Write <tool_call>\\n{\"name\": ...' if tools }}" + written(arguments="")
    (document,) = show(text, user(), calling(), tools=[{"name": "f"}])
    assert document.endswith('[[<tool_call>\n{"name": "f", "arguments": {"x": "é"}}\n</tool_call><eot>]]')


def rendered_messages(monkeypatch, text, messages):
    counts, template = [], template_of(text)
    replies.render(read_conversation({"messages": messages}, ("messages",)), template)
    render = template.render
    monkeypatch.setattr(template, "render", lambda some, *rest: counts.append(len(some)) or render(some, *rest))
    assert len(replies.render(read_conversation({"messages": messages}, ("messages",)), template)) == 1
    return sum(counts)


@pytest.mark.parametrize("turn", [[user(), reply()], [calling(), RESULT]], ids=["text", "calls"])
def test_the_work_is_linear_in_the_turns(monkeypatch, turn):
    few, many = (rendered_messages(monkeypatch, CUTS_THOUGHTS, [user(), *turn * count, reply()]) for count in (10, 100))
    assert many < 11 * few


@pytest.mark.parametrize("limit", ["MOST_WORK", "MOST_CHARS"])
def test_the_cost_of_one_record_is_bounded(monkeypatch, limit):
    monkeypatch.setattr(documents, limit, 10_000)
    with pytest.raises(BadRecord, match="too many times"):
        show(LATEST_THOUGHTS, *[user(), reply(reasoning="a")] * 50)


DOCUMENTED = (Path(__file__).parents[2] / "docs/chat.md").read_text().split("```jinja\n")[1].split("\n```")[0]


@pytest.mark.parametrize("kind", ["bytes", "split_special_tokens"])
def test_a_tokenizer_that_reads_special_tokens_as_text_still_ends_a_turn_with_one(tmp_path, kind):
    if kind == "bytes":
        load_tokenizer("bytes").save(tmp_path)
    else:
        chat_tokenizer(tmp_path, split_special_tokens=True)
    (tmp_path / "chat_template.jinja").write_text(DOCUMENTED)
    template = ChatTemplate(tokenizer := load_tokenizer(str(tmp_path)))
    conversation = read_conversation({"messages": turns("Q", "A")}, ("messages",))
    ((ids, stretches),) = replies.encode(replies.render(conversation, template), template)
    assert ids.tolist()[-2:] == [ord("A"), tokenizer.eod] and stretches[1:].tolist() == [2, 0]
    assert template.encode(replies.render_prompt(turns("Q"), template)) == ids.tolist()[:-2]
    with pytest.raises(BadRecord, match="spells out"):
        shown({"messages": turns("Q", tokenizer.eod_token)}, template)

    template.stopping_tokenizer().save(tmp_path / "run")
    stock = transformers.AutoTokenizer.from_pretrained(tmp_path / "run")
    assert stock.apply_chat_template(turns("Q", "A"))["input_ids"] == ids.tolist()
    kept = load_tokenizer(str(tmp_path / "run"))
    assert kept.fingerprint == tokenizer.fingerprint and (kept.fingerprint == "bytes") == (kind == "bytes")
    assert kept.encode(kept.eod_token) == list(kept.eod_token.encode())


def test_a_template_may_lie_in_chat_template_json(tmp_path):
    (chat_tokenizer(tmp_path) / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": DOCUMENTED}))
    assert load_tokenizer(str(tmp_path)).settings["chat_template"] == DOCUMENTED


@pytest.mark.slow
def test_the_judge_of_templates_finds_nothing_wrong(tmp_path):
    for at, text in enumerate(TEMPLATES.values()):
        (tmp_path / f"{at}.jinja").write_text(text.replace("<|turn|>", "<|im_end|>"))
    tool = Path(__file__).parents[2] / "tools/check_chat_templates"
    done = subprocess.run([sys.executable, tool, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"three turns {len(TEMPLATES)} 0 0" in " ".join(done.stdout.split())


@pytest.mark.parametrize("key", ["parameters", "args", "input"])
def test_a_call_keeps_its_arguments_under_any_of_their_names(key):
    template = written(arguments="{{ call.function | tojson }}")
    for call in ({"name": "f", key: {"x": 1}}, {"function": {"name": "f", key: {"x": 1}}}):
        assert show(template, user(), reply("", tool_calls=[call])) == [
            '<user>Q<eot><assistant>[[<call>f{"name": "f", "arguments": {"x": 1}}</call><eot>]]'
        ]


def test_calls_that_would_be_learnt_empty_are_refused():
    with pytest.raises(BadRecord, match="has 'city' and no 'arguments'"):
        show(written(), user(), reply("", tool_calls=[{"name": "f", "city": "Oslo"}]))
    messages = user(), reply(None, function_calls="f(x=1)")
    with pytest.raises(BadRecord, match="does not write its function_calls"):
        show(written(), *messages)
    writes_them = written(reply="{{ m.content }}{{ m.function_calls }}")
    assert show(writes_them, *messages) == ["<user>Q<eot><assistant>[[f(x=1)<eot>]]"]
