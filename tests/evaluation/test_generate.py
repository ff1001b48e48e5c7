"""`generate` with many prompts, conversations and tools."""

import gzip
import json

import pytest
from chat_cases import TEMPLATES, tokenizer_with, turns, write_records
from convert_cases import random_run, tiny_config
from support import cli, losses, messages_of, on_ranks, plant
from transformers import AutoTokenizer

from primus_hybrid import UserError, generate, load_config, train
from primus_hybrid.data.tokenizer import load_tokenizer
from primus_hybrid.evaluation.prompts import PromptWriter, read_tools

FUNCTION = {"name": "add", "description": "Adds", "parameters": {"type": "object", "properties": {"é": {}}}}
TOOLS = [{"type": "function", "function": FUNCTION}, {"type": "function", "function": FUNCTION | {"name": "sum"}}]
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"é": 1}}}]}
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tokenizer_with(tmp_path_factory.mktemp("tokenizer"), TEMPLATES["tools"])


@pytest.fixture(scope="module")
def run(tmp_path_factory, folder):
    """It has no export, and many spare rows in its vocabulary."""
    settings = {"linear_allow_neg_eigval": True, "untie_embeddings_and_output_weights": True, "vocab_size": 600}
    config = tiny_config("hylo_llama_kda_tiny", "K+-", **settings)
    return random_run(tmp_path_factory.mktemp("generate") / "run", config, str(folder))


def writer(folder, chat=False, system=None, tools=()):
    return PromptWriter(load_tokenizer(str(folder)), chat, system, list(tools))


@pytest.mark.slow
def test_each_prompt_of_a_file_gets_the_answer_that_it_gets_alone(run, tmp_path, capsys):
    records = [{"prompt": "é"}, {"messages": turns("Why?")}, {"prompt": "A longer prompt"}, {"prompt": "é"}]
    file = write_records(tmp_path / "prompts.jsonl", records)
    found = json.loads(cli("generate", run, "--prompts", file, "--max-new-tokens", 9, "--seed", 3, "--json").ok.out)
    options = {"max_new_tokens": 9, "seed": 3}
    assert found[0] == generate(run, "é", **options) and found[2] == generate(run, "A longer prompt", **options)
    assert found[1] == generate(run, "Why?", chat=True, **options) | {"prompt": turns("Why?")}
    assert found[3]["token_ids"] != found[0]["token_ids"]
    assert max(token for result in found for token in result["token_ids"]) < 259
    assert generate(run, prompts=records, stream=True, **options) == found
    texts = [echo + result["text"] for echo, result in zip(["é", "", "A longer prompt", "é"], found, strict=True)]
    assert capsys.readouterr().out == "\n\n".join(texts) + "\n"


def generate_on_the_first(run):
    from primus_hybrid import build_model, load_config

    model = build_model(load_config("quickstart", ["model=gdn_tiny", "hardware=cpu", "tensor_model_parallel_size=2"]))
    result = generate(run, "a", max_new_tokens=5) if model.runtime.groups.tp.rank() == 0 else None
    model.whole_tensors()
    return result


@pytest.mark.slow
def test_one_rank_of_a_job_can_generate_alone(run):
    assert on_ranks(2, generate_on_the_first, run, seconds=120) == [generate(run, "a", max_new_tokens=5), None]


def with_a_broken_head():
    plant("primus_hybrid.evaluation.scorer._SomeTokens.logits", lambda *_: True, lambda it: it._all.fill_(float("nan")))


def test_mistakes_exit_2_and_logits_that_are_not_finite_give_no_text(run, tmp_path):
    (file := tmp_path / "prompts.jsonl").write_text('{"prompt": "a"}\n\n{"prompt": "b",}\n')
    assert not cli("generate", run, "--prompts", file, "--json").refused(f"{file}, line 3: not valid JSON").out
    tools = write_records(tmp_path / "tools.jsonl", TOOLS)
    cli("generate", run, "--prompt", "a", "--tools", tools).refused("--tools needs --chat")
    cli("generate", run, "--prompt", "a", "--json", prepare=with_a_broken_head).refused("not finite", code=1)


def test_conversations_and_tools_are_written_as_transformers_writes_them(folder):
    called = [*turns("1 + 1?"), CALL, {"role": "tool", "content": "2"}]
    as_text = json.loads(json.dumps(called).replace('{"\\u00e9": 1}', json.dumps('{"é": 1}')))
    cases = [
        ("Hi", [SYSTEM, *turns("Hi")], TOOLS),
        ({"Question": "Hi", "context": "Here", "answer": "No", "label": 0}, [SYSTEM, *turns("Hi\n\nHere")], TOOLS),
        ({"prompt": "Hi", "system": "Mine"}, [SYSTEM | {"content": "Mine"}, *turns("Hi")], TOOLS),
        ({"conversations": [{"from": "human", "value": "Hi"}]}, [SYSTEM, *turns("Hi")], TOOLS),
        ({"messages": turns("a", "b", "c", "d"), "tools": TOOLS[1:]}, [SYSTEM, *turns("a", "b", "c")], TOOLS[1:]),
        ({"prompt": "c", "history": [["a", "b"]]}, [SYSTEM, *turns("a", "b", "c")], TOOLS),
        (as_text, [SYSTEM, *called], TOOLS),
    ]
    ours, theirs, found = writer(folder, True, "Be brief.", TOOLS), AutoTokenizer.from_pretrained(folder), []
    [note] = messages_of(lambda: found.extend(ours.from_records([record for record, *_ in cases])))
    for question, (_, messages, tools) in zip(found, cases, strict=True):
        assert question.ids == theirs.apply_chat_template(messages, tools, add_generation_prompt=True)["input_ids"]
    assert all(words in note for words in ("answer (1 of 7)", "label (1", "the last reply (1", "--system", "--tools"))


@pytest.mark.parametrize(
    "name, content",
    [
        ("lines.jsonl", b'\xef\xbb\xbf{"prompt": " a\\n"}\r\n\r\n{"text": "\xc3\xa9"}'),
        ("no ending", b'" a\\n"\n"\xc3\xa9"\n'),
        ("array.json", json.dumps([{"prompt": " a\n"}, {"prompt": "é"}], indent=2).encode()),
        ("packed.jsonl.gz", gzip.compress(b'{"prompt": " a\\n"}\n{"prompt": "\\u00e9"}\n', mtime=0)),
    ],
    ids=["windows", "strings", "array", "gzip"],
)
def test_files_of_prompts_as_people_save_them(folder, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert [it.ids for it in writer(folder).from_records(tmp_path / name)] == [[256, *b" a\n"], [256, *"é".encode()]]


@pytest.mark.parametrize(
    "line, words",
    [
        (b'{"promt": "a"}', "line 2: no text in a field 'prompt'.*promt"),
        (b'{"prompt": ["a", "b"]}', "line 2: field 'prompt' holds list"),
        (b"7", "line 2: not a JSON object"),
        (b'{"prompt": "\xe9"}', "line 2: .* not valid UTF-8"),
        (b'{"prompt": "\\ud800"}', "line 2: .* not valid UTF-8"),
        (b'{"messages": [{"role": "robot", "content": "a"}]}', "line 2: message 1 has the unknown role"),
        (b'{"messages": [{"role": "assistant", "content": "a"}]}', "line 2: .* no message of a user"),
        (
            b'{"messages": [{"role": "user", "content": "a"}], "documents": [{"a": 1}]}',
            "line 2: .* not write documents",
        ),
    ],
)
def test_a_bad_line_is_named(folder, tmp_path, line, words):
    (file := tmp_path / "prompts.jsonl").write_bytes(b'{"prompt": "a"}\n' + line)
    with pytest.raises(UserError, match=f"prompts.jsonl, {words}"):
        writer(folder).from_records(file)


def test_files_of_tools(tmp_path):
    file, functions = tmp_path / "tools.json", [tool["function"] for tool in TOOLS]
    texts = [json.dumps(it, indent=indent) for it in (TOOLS, {"tools": TOOLS}) for indent in (None, 2)]
    for text in [*texts, json.dumps({"functions": functions}), "\n".join(map(json.dumps, TOOLS))]:
        file.write_text(text)
        assert read_tools(file) == TOOLS
    for text, words in (("[]", "holds no tools"), ('[{"a": 1}]', "record 1: a tool has no name"), ("[{", "not valid")):
        file.write_text(text)
        with pytest.raises(UserError, match=words):
            read_tools(file)


def test_a_template_that_would_pass_over_the_tools_is_refused(tmp_path):
    with pytest.raises(UserError, match="does not write tools"):
        writer(tokenizer_with(tmp_path), chat=True, tools=TOOLS).from_text("a")


def generate_and_then_train(folder):
    words = ["model=ling_tiny", "seq_length=32", "global_batch_size=4", "train_iters=1", "moe_aux_loss_coeff=0.01"]
    generate(folder / "run", "The", max_new_tokens=2)
    train(load_config("quickstart", [*words, f"run_dir={folder / 'later'}"]))


@pytest.mark.slow
def test_a_program_can_train_experts_after_it_has_generated(tmp_path):
    random_run(tmp_path / "run", tiny_config("ling_tiny"))
    on_ranks(1, generate_and_then_train, tmp_path)
    assert len(losses(tmp_path / "later")) == 1
