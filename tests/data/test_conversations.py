"""From records to packed samples, judged by transformers' `apply_chat_template`."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chat_cases import (
    TEMPLATES,
    by_transformers,
    documents_of,
    numbered,
    tokenizer_with,
    turns,
    untagged,
    write_records,
)
from support import messages_of, warnings_of
from tokenizer_cases import write_jsonl

from primus_hybrid.data.parts import prepare_parts
from primus_hybrid.data.prepare import prepare
from primus_hybrid.data.samples import BlendedSamples, packed
from primus_hybrid.data.sources import Sources
from primus_hybrid.data.tokenizer import load_tokenizer
from primus_hybrid.data.tokenizing import Reading
from primus_hybrid.errors import UserError

SYSTEM = {"role": "system", "content": "Say yes."}
HARD = [
    {"messages": [SYSTEM, *turns("Say yes", "yes", "yes", "yes")]},
    {"messages": turns(" assistant\n", "  naïve 🙂 \n", "again", "<think>why</think>because")},
    {"messages": turns("a", "one", "b", "two<|turn|>three", "c", "", "unanswered")},
    {"messages": turns("q7Zx0Kv9w", "q7Zx0Kv9w")},
]
EARLY_THOUGHT = {"messages": turns("a", "<think>early</think>one", "b", "two")}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"x": 1}}}
WITH_TOOLS = {
    "tools": [{"type": "function", "function": {"name": "add"}}],
    "messages": [
        *turns("1?"),
        {"role": "assistant", "content": None, "tool_calls": [CALL, CALL]},
        {"role": "tool", "content": "1"},
        {"role": "assistant", "content": "1"},
    ],
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tokenizer_with(tmp_path / "tokenizer")


def opened(*words, length=400, seed=0, field="text", skip=False, day=None, share=0, **options):
    sources = Sources([str(word) for word in words], "train", **options)
    sources.open(load_tokenizer("tokenizer"), field, skip, day)
    return BlendedSamples(packed(sources.sources, share, length, seed)), sources


def read(*words, **options):
    return sorted(documents_of(opened(*words, **options)[0]))


@pytest.mark.parametrize("tags", [str, untagged], ids=["with tags", "without"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_and_masks_are_those_of_transformers(tmp_path, folder, name, tags):
    tokenizer_with(folder, tags(TEMPLATES[name]))
    records = [*HARD, WITH_TOOLS] if name == "tools" else HARD
    if name != "keeps the last thought alone":
        records = [*records, EARLY_THOUGHT]
    samples, _ = opened(write_records(tmp_path / "a.jsonl", records))
    assert sorted(documents_of(samples)) == sorted(by_transformers(folder, records, TEMPLATES[name]))
    assert not warnings_of(opened, tmp_path / "a.jsonl")


FORMS = {
    "ShareGPT": {
        "conversations": [
            {"from": role, "value": text} for role, text in (("system", "Say yes."), ("human", "Q"), ("gpt", "A"))
        ]
    },
    "strings": {"system": "Say yes.", "prompt": "Q", "completion": "A"},
    "lists": {"prompt": [SYSTEM, *turns("Q")], "completion": turns("Q", "A")[1:]},
    "parts": {
        "messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in [SYSTEM, *turns("Q", "A")]]
    },
    "JSON text": {"messages": json.dumps([SYSTEM, *turns("Q", "A")])},
    "no text": {"text": None, "messages": [SYSTEM, *turns("Q", "A")]},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_in_every_format_is_the_same_conversation(tmp_path, folder, form):
    expected, table = (
        by_transformers(folder, [{"messages": [SYSTEM, *turns("Q", "A")]}]),
        pa.Table.from_pylist([FORMS[form]]),
    )
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(json.dumps(FORMS[form]).encode()))
    pq.write_table(table, "a.parquet")
    with pa.ipc.new_stream("a.arrow", table.schema) as writer:
        writer.write(table)
    assert read("a.jsonl.gz") == read("a.parquet") == read("a.arrow") == expected


def test_a_table_adds_no_nulls_to_tools(folder):
    tokenizer_with(folder, TEMPLATES["tools"])
    other = json.loads(json.dumps(WITH_TOOLS).replace('"x"', '"y"'))
    pq.write_table(pa.Table.from_pylist([WITH_TOOLS, other]), "a.parquet")
    assert read("a.parquet") == sorted(by_transformers(folder, [WITH_TOOLS, other], TEMPLATES["tools"]))


@pytest.mark.parametrize("name", ["both.jsonl", "both.parquet"])
def test_text_beside_a_conversation_is_read_only_by_choice(tmp_path, folder, name):
    records = [record | {"text": f"plain {at}"} for at, record in enumerate(numbered(3))]
    write_records(tmp_path / "both.jsonl", records)
    pq.write_table(pa.Table.from_pylist(records), "both.parquet")
    tokenizer = load_tokenizer("tokenizer")
    with pytest.raises(UserError, match="Say which to read"):
        prepare([name], "both", tokenizer, skip_bad_records=True)
    (note,) = messages_of(prepare, [name], "both", tokenizer, text_field="text")
    prepare([write_jsonl(tmp_path / "plain.jsonl", [it["text"] for it in records])], "plain", tokenizer)
    assert all(
        (tmp_path / f"both{end}").read_bytes() == (tmp_path / f"plain{end}").read_bytes() for end in (".bin", ".idx")
    )
    assert "left out: 3" in note and "text_field=messages" in note and note in messages_of(opened, name)[0]
    assert read(name, field="messages") == sorted(by_transformers(folder, records))


def test_what_the_template_does_not_write_is_named_and_weight_0_has_no_loss(tmp_path):
    messages = turns("a", "wrong", "b", "right")
    messages[1] |= {"weight": 0, "name": "Ann"}
    samples, _ = opened(write_records(tmp_path / "a.jsonl", [{"id": 7, "tools": [{"a": 1}], "messages": messages}]))
    ((ids, mask),) = documents_of(samples)
    assert load_tokenizer("tokenizer").decode(np.compress(mask, ids)) == "right<|turn|>"
    assert "id (1), name (1), tools (1)" in messages_of(opened, tmp_path / "a.jsonl")[0]


BAD = {
    "unknown role 'judge'": {"conversations": [{"from": "human", "value": "a"}, {"from": "judge", "value": "b"}]},
    "no assistant reply": {"messages": turns("a")},
    "message 1 has no role": {"messages": ["a", "b"]},
    "message 2 has no content": {"messages": turns("a", None)},
    "part of the type image": {"messages": turns([{"type": "image"}], "b")},
    "holds dict, not a list": {"messages": {"role": "user"}},
    "does not write tool_calls": WITH_TOOLS,
    "leaves out message 1, of the role developer": {"messages": [SYSTEM | {"role": "developer"}, *turns("a", "b")]},
    r"refuses it \(No system\)": {"messages": [SYSTEM, *turns("a", "b")]},
    "not valid UTF-8": {"messages": turns("a", "\ud800")},
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_conversation_is_named_by_its_line_or_skipped(tmp_path, folder, cause):
    template = TEMPLATES["chatml"].replace("in messages %}", "in messages if m.role != 'developer' %}")
    tokenizer_with(folder, "{{ raise_exception('No system') if messages[0].role == 'system' }}" + template)
    write_records(tmp_path / "a.jsonl", [*numbered(1), BAD[cause]])
    with pytest.raises(UserError, match=rf"a\.jsonl, line 2: .*{cause}"):
        opened("a.jsonl")
    assert read("a.jsonl", skip=True) == by_transformers(folder, numbered(1))


def test_a_missing_or_broken_template_is_never_skipped(tmp_path, folder):
    write_records(tmp_path / "a.jsonl", [{"text": "plain"}, *numbered(1)])
    with pytest.raises(UserError, match=r"a\.jsonl, line 2 is a conversation.*no chat template.*chat_template\.jinja"):
        prepare(["a.jsonl"], "out", load_tokenizer("bytes"), skip_bad_records=True)
    tokenizer_with(folder, "{% for %}")
    with pytest.raises(UserError, match=r"line 2 .* cannot write a plain conversation"):
        opened("a.jsonl", skip=True)


def test_each_pass_has_every_conversation_once_and_whole_in_an_order_of_the_seed(tmp_path, folder):
    write_records(tmp_path / "a.jsonl", records := numbered(200))
    (samples, _), expected = opened("a.jsonl", length=255), sorted(by_transformers(folder, records))
    first, second = (documents_of(samples, at * samples.samples_per_pass) for at in (0, 10**9))
    assert sorted(first) == sorted(second) == expected and first != second
    assert (
        first
        == documents_of(opened("a.jsonl", length=255)[0])
        != documents_of(opened("a.jsonl", length=255, seed=1)[0])
    )
    assert sum(len(ids) for ids, _ in expected) > 0.9 * 256 * samples.samples_per_pass
    numbers = [it.number for index in range(samples.samples_per_pass) for it in samples.place(index).documents]
    assert by_transformers(folder, [records[number - 1] for number in numbers]) == first
    assert read("a.jsonl", split=[9, 1], share=1) == sorted(by_transformers(folder, records[180:]))
    assert read("a.jsonl", split=[9, 1]) == sorted(by_transformers(folder, records[:180]))


def test_long_conversations_are_cut_or_dropped_and_counted(tmp_path, folder):
    records = [{"messages": turns("q" * asked, "a" * said)} for asked, said in ((1, 19), (1, 20), (1, 50), (50, 1))]
    write_records(tmp_path / "a.jsonl", records)
    fits, *long, _ = by_transformers(folder, records)
    length = len(fits[0]) - 1
    samples, _ = opened("a.jsonl", length=length)
    assert sorted(documents_of(samples)) == sorted([fits, *((ids[: length + 1], it[: length + 1]) for ids, it in long)])
    assert "2 cut and 1 dropped, of 4" in warnings_of(samples.sources[0].report_packing)[0]
    samples, _ = opened("a.jsonl", length=length, long_conversations="drop")
    assert documents_of(samples) == [fits] and ": 3 dropped, of 4" in warnings_of(samples.sources[0].report_packing)[0]
    with pytest.raises(UserError, match=f"All 4 conversations .* One of {length + 31} holds them all"):
        opened("a.jsonl", length=length - 1, long_conversations="drop")


def test_plain_text_among_conversations_loses_no_token(tmp_path, folder):
    text = "".join(map(chr, range(65, 91))) * 10
    write_records(tmp_path / "a.jsonl", [{"text": text}, *numbered(2)])
    conversations = by_transformers(folder, numbered(2))
    others = [document for document in read("a.jsonl", length=100) if document not in conversations]
    assert len(others) + 2 == len(read("a.jsonl", length=100))
    assert sorted(np.concatenate([np.compress(mask, ids) for ids, mask in others])) == sorted([*text.encode(), 257])


def test_prepared_conversations_keep_their_mask_and_their_template(tmp_path, folder):
    write_records(tmp_path / "a.jsonl", records := numbered(20))
    expected, tokenizer = by_transformers(folder, records), load_tokenizer("tokenizer")
    summary = prepare(["a.jsonl"], "whole", tokenizer)
    assert (summary["conversations"], summary["reply_tokens"]) == (20, sum(sum(mask) for _, mask in expected))
    assert sum(prepare_parts(["a.jsonl"], "parts", Reading(tokenizer), job, 2)["conversations"] for job in (0, 1)) == 20
    assert read("whole") == read("parts") == read("a.jsonl") == sorted(expected)
    tokenizer_with(folder, other := TEMPLATES["adds an end token after the last turn"])
    assert read("a.jsonl") == sorted(by_transformers(folder, records, other))
    with pytest.raises(UserError, match="prepared with a chat template that"):
        opened("whole")
    (tmp_path / "whole.meta.json").unlink()
    with pytest.raises(UserError, match=r"holds conversations, and needs whole\.meta\.json"):
        opened("whole")


def test_the_mask_is_part_of_the_fingerprint(tmp_path):
    messages = turns("a", "b", "c", "d")
    before = opened(write_records(tmp_path / "a.jsonl", [{"messages": messages}]))[0]
    messages[1]["weight"] = 0
    after = opened(write_records(tmp_path / "b.jsonl", [{"messages": messages}]))[0]
    assert np.array_equal(before.read(0, 1)[0], after.read(0, 1)[0]) and before.fingerprint != after.fingerprint
