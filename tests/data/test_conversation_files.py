"""The same conversations give the same tokens and masks in every kind of file."""

import csv
import json
from pathlib import Path

import pytest
from support import warnings_of

from primus_hybrid.config import load_config
from primus_hybrid.config.resolve import finish
from primus_hybrid.data import corpus
from primus_hybrid.data.indexed import IndexedReader
from primus_hybrid.data.prepare import prepare
from primus_hybrid.data.tokenizer import load_tokenizer
from primus_hybrid.errors import UserError
from primus_hybrid.training.corpus import open_corpus

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.fixture
def tokenizer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    load_tokenizer("openai-community/gpt2").with_settings({"chat_template": TEMPLATE}).save("tok")
    return load_tokenizer("tok")


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def with_a_call(name, arguments):
    tool = {"name": name, "parameters": {"properties": {key: {"default": None} for key in arguments}}}
    call = turn("assistant", "", tool_calls=[{"function": {"name": name, "arguments": arguments}}])
    return {"tools": [tool], "messages": [turn("user", "Go"), call, turn("tool", '{"a": 1}'), turn("assistant", "42")]}


CORPORA = {
    "keys that vary": [with_a_call("rain", {"city": "Tromsø/Nord", "unit": None}), with_a_call("add", {"a": [1, 2.5]})],
    "dates and nulls": [
        {"tools": [{"name": name, "since": "2024-05-01", "default": None}], "prompt": "2024-01-02", "completion": name}
        for name in "ab"
    ],
    "text and parts": [
        {"messages": [turn("user", question), turn("assistant", [{"type": "text", "text": "Yes"}])]}
        for question in ("42", '{"a": 1}', "Plain")
    ],
    "capitals": [{"Question": question, "Answer": "Yes"} for question in "ab"],
    "weights": [{"messages": [turn("user", "?"), turn("assistant", "No", weight=0), turn("assistant", "Yes")]}] * 2,
}


def write_lines(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def prepared(name, tokenizer, **options):
    """Each document's text, in stretches without and with loss."""
    prepare([name], "out", tokenizer, overwrite=True, **options)
    reader, documents = IndexedReader(Path("out")), []
    for document in range(reader.num_documents):
        start, stop = reader.document_start(document), reader.document_start(document + 1)
        lengths, stretches = reader.stretches(document), []
        for length in [stop - start] if lengths is None else filter(None, lengths.tolist()):
            stretches.append(tokenizer.decode(reader.tokens(start, length)))
            start += length
        documents.append(stretches)
    return documents


@pytest.mark.parametrize("name", CORPORA)
def test_every_kind_of_file_gives_what_json_lines_give(tokenizer, name):
    import datasets

    records = CORPORA[name]
    expected = prepared(write_lines("a.jsonl", records), tokenizer)
    Path("a.json").write_text(json.dumps(records, indent=1))
    table = datasets.load_dataset("json", data_files="a.jsonl", split="train", cache_dir="cache")
    table.to_parquet("a.parquet")
    table.save_to_disk("saved")
    with open("a.csv", "w", newline="") as file:
        cells = ([it if isinstance(it, str) else json.dumps(it) for it in record.values()] for record in records)
        csv.writer(file).writerows([records[0], *cells])
    assert len(expected) == len(records) and "\\" not in "".join(expected[0])
    for other in ("a.json", "a.parquet", "saved", "a.csv"):
        assert prepared(other, tokenizer) == expected, other


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_text_beside_a_conversation_is_read_only_when_it_is_chosen(tokenizer, name):
    import pyarrow as pa
    import pyarrow.parquet as pq

    def read(text, **options):
        records = [{"text": text, "messages": [turn("user", "?"), turn("assistant", "Yes")]}]
        pq.write_table(pa.Table.from_pylist(records), "a.parquet")
        write_lines("a.jsonl", records)
        return prepared(name, tokenizer, **options)

    conversation = [["user:?<|endoftext|>assistant:", "Yes<|endoftext|>"]]
    assert read("") == read(" ") == read("Title", text_field="messages") == conversation
    assert read("Title", text_field="text") == [["Title<|endoftext|>"]]
    with pytest.raises(UserError, match="Say which to read"):
        read("Title", skip_bad_records=True)


def test_a_column_that_is_named_as_the_text_is_read_as_plain_text(tokenizer):
    Path("a.csv").write_text("Question,Response\nWhy?,Because\n")
    assert prepared("a.csv", tokenizer, text_field="Response") == [["Because<|endoftext|>"]]


def test_a_chosen_field_may_hold_its_messages_as_json_text(tokenizer):
    messages = json.dumps([turn("user", "?"), turn("assistant", "Yes")])
    assert prepared(write_lines("a.jsonl", [{"dialog": messages}]), tokenizer, text_field="dialog") == [
        ["user:?<|endoftext|>assistant:", "Yes<|endoftext|>"]
    ]


def test_a_conversation_past_the_limit_is_a_bad_record(tokenizer, monkeypatch):
    monkeypatch.setattr(corpus, "MAX_UNDIVIDED_BYTES", 100)
    with pytest.raises(UserError, match="line 1: the conversation is longer than the limit of 100 bytes"):
        prepared(write_lines("a.jsonl", [{"prompt": "?", "completion": "é" * 50}]), tokenizer)


@pytest.mark.parametrize(("long", "is_refused"), [(2, False), (3, True)])
def test_more_than_a_tenth_of_conversations_are_cut_only_on_request(tokenizer, long, is_refused):
    write_lines("a.jsonl", [{"prompt": "?", "completion": "word " * (90 if at < long else 1)} for at in range(20)])
    words = ["train_data_path=a.jsonl", "tokenizer_model=tok", "seq_length=32"]
    for choice in ("cut", "drop") if is_refused else ("auto",):
        (warning,) = warnings_of(
            open_corpus, finish(load_config("quickstart", [*words, f"long_conversations={choice}"]))
        )
        assert f"{long} {'dropped' if choice == 'drop' else 'cut'}, of 20" in warning
    if is_refused:
        with pytest.raises(UserError, match=r"3 of 20 conversations are longer.*long_conversations=cut"):
            open_corpus(finish(load_config("quickstart", words)))
