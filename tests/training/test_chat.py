"""Training, evaluating and talking to a model on conversations."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
import transformers
from chat_cases import TEMPLATES, by_transformers, numbered, tokenizer_with, turns, untagged, write_records
from support import cli, losses, on_ranks, records, train
from tokenizer_cases import SMOLLM2, write_jsonl

from primus_hybrid import evaluate, export, generate, load_config
from primus_hybrid.config.resolve import finish
from primus_hybrid.data.samples import Rows
from primus_hybrid.errors import UserError
from primus_hybrid.model.targets import masked, targets
from primus_hybrid.training.corpus import open_corpus
from primus_hybrid.training.step_samples import step_samples

TINY = ["model=llama_tiny", "hybrid_layer_pattern=*-", "hidden_size=32", "ffn_hidden_size=32", "seq_length=127"]


def nats_by_transformers(model, conversations):
    """Each conversation on its own: the summed loss, and the tokens that have one."""
    total = count = 0
    for ids, mask in conversations:
        labels = torch.tensor([[token if counts else -100 for token, counts in zip(ids, mask, strict=True)]])
        with torch.no_grad():
            total += model(torch.tensor([ids]), labels=labels).loss.item() * sum(mask)
        count += sum(mask)
    return total, count


def reply_of_the_pipeline(folder, question, most):
    talk = transformers.pipeline("text-generation", str(folder), dtype=torch.float32)
    return talk(turns(question), max_new_tokens=most, do_sample=False)[0]["generated_text"][-1]["content"]


def test_a_head_of_mtp_learns_the_replies_of_its_own_conversation():
    config = load_config("quickstart", ["model=ling_tiny", "reset_at_documents=false"])
    tokens, starts = np.arange(16).reshape(2, 8), np.array([[1, 0, 0, 0, 1, 0, 0, 1]] * 2, bool)
    scored = np.array([[0, 0, 1, 1, 0, 1, 1, 0], [1] * 8], bool)
    labels, weights = targets(tokens, starts, config)
    learnt = [labels[head][masked(weights, starts, scored)[head] > 0].tolist() for head in (0, 1)]
    assert learnt == [[2, 3, 5, 6, *range(9, 16)], [2, 3, 6, *range(10, 16)]]


def test_a_tiny_model_from_conversations_to_a_reply(tmp_path, monkeypatch):
    """Its tokenizer does not stop at the end of a turn, and its template has no generation tags."""
    monkeypatch.chdir(tmp_path)
    folder = tokenizer_with(tmp_path / "tokenizer", untagged(TEMPLATES["chatml"]))
    write_records(tmp_path / "chat.jsonl", [{"messages": turns(f"q{number}", "yes")} for number in range(50)])
    write_records(tmp_path / "valid.jsonl", held_out := numbered(12))
    words = [
        "tokenizer_model=tokenizer",
        "train_data_path=chat.jsonl",
        "valid_data_path=valid.jsonl",
        "eval_samples=99",
    ]
    said = train("run", *TINY, *words, "train_iters=25", "lr=2e-2", "reset_at_documents=false").ok.out
    assert "chat.jsonl: conversations: 50" in said and "Conversations are isolated" in said
    export("run", "hf", verify=False)
    conversations = by_transformers(folder, held_out)
    nats, count = nats_by_transformers(transformers.AutoModelForCausalLM.from_pretrained("hf"), conversations)
    size = sum(len(it["content"]) for record in held_out for it in record["messages"] if it["role"] == "assistant")
    expected, last = pytest.approx([nats / count, nats / math.log(2) / size], rel=1e-5), records("run")[-1]
    result = evaluate("run", data="valid.jsonl")
    assert [result["loss"], result["bits_per_byte"]] == expected and result["tokens"] == count
    assert [last["val_loss"], last["val_bits_per_byte"]] == expected
    reply = generate("run", "q7", chat=True, temperature=0)
    assert (reply["text"], reply["token_ids"][-1]) == ("yes", 258) and reply_of_the_pipeline("hf", "q7", 20) == "yes"
    assert cli("generate", "run", "--chat", "--prompt", "q7", "--temperature", "0").ok.out == "yes\n"
    shown = cli("batch", "run@3").ok.out
    assert "of which the 4 in [[ ]] carry loss" in shown and "assistant\n    [[yes<|turn|>]]" in shown

    config = tmp_path / "run/tokenizer/tokenizer_config.json"
    settings = json.loads(config.read_text())
    ends_in_text = settings["chat_template"].replace("{{ m.content }}<|turn|>{% if true", "{{ m.content }}es{% if true")
    config.write_text(json.dumps(settings | {"chat_template": ends_in_text}))
    assert generate("run", "q7", chat=True, temperature=0)["text"] == "y"
    config.write_text(json.dumps(settings | {"chat_template": None}))
    with pytest.raises(UserError, match="has no chat template"):
        generate("run", "q7", chat=True)


def on_another_day():
    from primus_hybrid.training import corpus

    corpus.today = lambda: "2001-02-03"


@pytest.mark.slow
def test_a_base_model_gets_a_template_and_its_run_resumes_on_another_day(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tokenizer_with(tmp_path / "chat", TEMPLATES["trims, dates and begins with a token"]), "base")
    (tmp_path / "base/chat_template.jinja").unlink()
    write_records(tmp_path / "talk.jsonl", numbered(40))
    write_jsonl(tmp_path / "web.jsonl", [f"text {number} " * 9 for number in range(40)])
    train("base-run", *TINY, "tokenizer_model=base", "train_data_path=web.jsonl", "train_iters=1").ok
    words = [*TINY, "load=base-run", "train_data_path=[2,talk.jsonl,1,web.jsonl]", "repeat_share=0.25", "train_iters=4"]
    train("none", *words).refused("talk.jsonl, line 1", "no chat template", "tokenizer_model=")
    words.append("tokenizer_model=chat")
    train("whole", *words, prepare=on_another_day).ok
    train("parts", *words, "exit_interval=2", prepare=on_another_day).ok
    train("parts", *words, f"data_cache_path={tmp_path / 'new cache'}").ok
    assert losses("parts") == losses("whole")
    train("taught", *words, "objective=distill", "teacher=whole", "exit_interval=1", prepare=on_another_day).ok
    assert records("taught")[0]["ce_loss"] == pytest.approx(losses("whole")[0], rel=1e-6)
    samples = step_samples("parts@4")["samples"]
    assert sorted(it["source"] for it in samples) == ["generated repeats", "talk.jsonl", "talk.jsonl", "web.jsonl"]
    assert all(("03 Feb 2001" in it["text"]) == ("loss_mask" in it) == (it["source"] == "talk.jsonl") for it in samples)


def test_alignment_counts_the_prompts_and_not_the_padding():
    kinds = np.array([[0, 0, 1, 2, 0, 0, 1, 2, 0, 0], [1] * 10], np.int8)
    starts = np.array([[1, 0, 0, 0, 1, 0, 0, 0, 1, 0]] * 2, bool)
    rows = Rows(np.zeros(kinds.shape, int), starts, kinds).with_prompts()
    weights = masked(np.ones((1, 2, 9), np.float32), rows.starts, rows.scored)
    assert weights[0].tolist() == [[1, 1, 1, 0, 1, 1, 1, 0, 0], [1] * 9]


def two_steps(words):
    from primus_hybrid import build_model
    from primus_hybrid.data.tokenizer.sizes import TextSizes
    from primus_hybrid.model.optimizer import Optimizer
    from primus_hybrid.training.step import Stepper

    corpus = open_corpus(finish(config := load_config("quickstart", words)))
    stepper = Stepper(model := build_model(config), Optimizer(model), corpus.train)
    steps = [stepper.train(step, 1e-3) for step in (1, 2)]
    figures = [figure for it in steps for figure in (it.loss, it.grad_norm, it.extras["mtp_loss"])]
    return figures + stepper.validate(corpus.valid, TextSizes(corpus.tokenizer).of_targets)[0].tolist()


@pytest.mark.slow
def test_the_layout_changes_nothing(tmp_path):
    data = write_records(tmp_path / "a.jsonl", numbered(60))
    words = ["model=qwen3_5_tiny", "hybrid_layer_pattern=G-*-/*-", "vocab_size=259", "seq_length=128", "split=8,2"]
    words += [f"tokenizer_model={tokenizer_with(tmp_path / 'tokenizer')}", f"train_data_path={data}"]
    words += ["global_batch_size=4", "micro_batch_size=1", "eval_samples=3", "adam_eps=1e-6"]
    (alone,) = on_ranks(1, two_steps, words)
    for layout in (["context_parallel_size=2"], ["tensor_model_parallel_size=2", "pipeline_model_parallel_size=2"]):
        assert on_ranks(4, two_steps, words + layout)[0] == pytest.approx(alone, rel=1e-5)


@pytest.mark.slow
def test_smollm2_has_the_loss_of_transformers_and_learns_a_reply(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    question, answer = "What is the capital of France?", "Ask a pelican."
    held_out = [
        {"messages": turns(question, "Paris.", "Say Paris.", "Paris.")},
        {"messages": [{"role": "system", "content": "Be brief."}, *turns("2 + 2?", "It is 4.\n")]},
        {"messages": turns("Name a colour", " naïve blue 🙂")},
    ]
    write_records(tmp_path / "valid.jsonl", held_out)
    write_records(tmp_path / "chat.jsonl", [{"prompt": question, "completion": answer}])
    export(SMOLLM2, "imported", to="checkpoint", verify=False)

    tokenizer, conversations = transformers.AutoTokenizer.from_pretrained(SMOLLM2), []
    for messages in (record["messages"] for record in held_out):
        mask = np.zeros(len(ids := tokenizer.apply_chat_template(messages)["input_ids"]), int)
        for at in (at for at, message in enumerate(messages) if message["role"] == "assistant"):
            begin = len(tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True)["input_ids"])
            mask[begin : ids.index(tokenizer.convert_tokens_to_ids("<|im_end|>"), begin) + 1] = 1
        conversations.append((ids, mask.tolist()))
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    nats, count = nats_by_transformers(model, conversations)
    result = evaluate("imported", data="valid.jsonl", seq_length=160)
    assert result["tokens"] == count and result["loss"] == pytest.approx(nats / count, abs=1e-3)

    assert "Paris" in generate("imported", question, chat=True, temperature=0, max_new_tokens=10)["text"]
    words = ["seq_length=48", "global_batch_size=1", "micro_batch_size=1", "train_iters=4", "lr=2e-4"]
    train("tuned", "load=imported", "train_data_path=chat.jsonl", *words, "lr_warmup_iters=0").ok
    export("tuned", "hf", verify=False)
    assert reply_of_the_pipeline("hf", question, 20) == answer
