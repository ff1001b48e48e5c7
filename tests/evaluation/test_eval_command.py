"""`eval` with recall and tasks, on runs and on exports."""

import importlib.util
import json
import sys

import numpy as np
import pytest
from local_tasks import KINDS, write_task
from safetensors.numpy import load_file, save_file
from support import ROOT, cli, on_ranks, train

import primus_hybrid

SMALL = ["hidden_size=32", "ffn_hidden_size=64", "seq_length=64", "train_iters=2", "init_method_std=0.3"]
needs_lm_eval = pytest.mark.skipif(not importlib.util.find_spec("lm_eval"), reason="uv sync --group lm-eval")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluated") / "run"
    train(folder, *SMALL, "hybrid_layer_pattern=K-+-").ok
    return folder


def without_lm_eval():
    sys.modules["lm_eval"] = None


def test_recall_is_printed_and_mistakes_are_named(run):
    rows = json.loads(cli("eval", run, "--recall", "--max-samples", "2", "--json").ok.out)["recall"]
    assert [(row["task"], row["distance"], row["answers"]) for row in rows] == [
        *(("lookup", 16, 8), ("lookup", 32, 8), ("copy", 16, 24), ("copy", 32, 24))
    ]
    cli("eval", run).refused("--recall")
    cli("eval", run, "--recall", "--seq-length", "40").refused("at least 48")
    cli("eval", run, "--text", "ab", "--seed", "1").refused("--seed needs --recall")
    cli("eval", run, "--recall", "--apply-chat-template").refused("--apply-chat-template needs --tasks")
    assert "--max-samples does not apply" in cli("eval", run, "--text", "ab", "--max-samples", "1").ok.err
    cli("eval", run, "--tasks", "piqa", prepare=without_lm_eval).refused("pip install lm-eval")


@pytest.mark.slow
def test_an_exported_folder_scores_as_its_run_does(run, tmp_path):
    cli("convert", run, "--to", "hf", "--out", tmp_path / "hf", "--no-verify").ok
    options = ["--text", "The class of an object", "--recall", "--seq-length", "64", "--json"]
    ours, exported = (json.loads(cli("eval", source, *options).ok.out) for source in (run, tmp_path / "hf"))
    assert exported["logprobs"] == pytest.approx(ours["logprobs"], abs=1e-4)
    assert exported["recall"] == ours["recall"] and any(row["accuracy"] for row in ours["recall"])
    tensors = load_file(file := tmp_path / "hf/model.safetensors")
    save_file(tensors | {"mtp.norm.weight": np.ones(32, np.float32)}, file)
    for words in (["eval", "--text", "ab"], ["generate", "--prompt", "ab", "--max-new-tokens", "1"]):
        assert "mtp" in cli(words[0], tmp_path / "hf", *words[1:]).ok.err
    (tmp_path / "hf/tokenizer.json").unlink()
    cli("eval", tmp_path / "hf", "--recall").refused("tokenizer")


@needs_lm_eval
@pytest.mark.slow
@pytest.mark.parametrize("key", ["doc_to_text", "doc_to_target"])
def test_an_empty_key_of_a_task_is_named(run, tmp_path, key):
    cli("eval", run, "--tasks", write_task(tmp_path, "choice", **{key: None})).refused(key)


def both_back_ends(folder, tasks, start, chat):
    """With random weights, since a briefly trained model writes little but spaces."""
    sys.path.append(str(ROOT / "tests/convert"))
    import lm_eval
    from chat_cases import TEMPLATES
    from convert_cases import random_run, tiny_config
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    from primus_hybrid.data.chat.template import ChatTemplate
    from primus_hybrid.data.tokenizer import Tokenizer, load_tokenizer
    from primus_hybrid.data.tokenizer.core import set_start

    config = tiny_config(
        "hylo_llama_gdn_tiny", "G-+-", hidden_size=32, ffn_hidden_size=64, vocab_size=259 if chat else 257 + start
    )
    run, backend = random_run(folder / "run", config), load_tokenizer("bytes").backend
    if start:
        backend = type(backend).from_str(backend.to_str())
        backend.add_special_tokens(["<s>"])
        set_start(backend, [257])
        Tokenizer("started", backend, "<|endoftext|>").save(run / "tokenizer")
    if chat:
        # It reads a special token in a plain text as letters, as a run on bytes does.
        backend = type(backend).from_str(backend.to_str())
        backend.add_special_tokens(["<|start|>", "<|turn|>"])
        backend.encode_special_tokens = True
        plain = Tokenizer("chatting", backend, "<|endoftext|>", {"chat_template": TEMPLATES["chatml"]})
        ChatTemplate(plain).stopping_tokenizer().save(run / "tokenizer")
    primus_hybrid.export(run, folder / "hf", verify=False)
    theirs = HFLM(str(folder / "hf"), trust_remote_code=True, max_length=48, device="cpu", dtype="float32")
    options = {"task_manager": TaskManager(include_defaults=False), "bootstrap_iters": 0, "apply_chat_template": chat}
    models = primus_hybrid.lm_eval_model(run, seq_length=48), theirs
    found = [lm_eval.simple_evaluate(model, tasks=tasks, **options)["samples"] for model in models]
    scores = lm_eval.simple_evaluate(theirs, tasks=tasks, num_fewshot=1, **options)["results"]
    answers = [{task: [row["resps"] for row in rows] for task, rows in samples.items()} for samples in found]
    ours = primus_hybrid.evaluate(run, tasks=tasks, seq_length=48, num_fewshot=1, apply_chat_template=chat)
    return *answers, ours["tasks"], scores


def flat(value):
    return [x for part in value for x in flat(part)] if isinstance(value, list | tuple) else [value]


@needs_lm_eval
@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", ["plain", "start token", "chat template"])
def test_tasks_score_as_lm_evals_own_back_end_does_on_the_export(tmp_path, tokenizer):
    # That back end cannot generate from an empty prompt.
    changes = {"writing": {"doc_to_text": "{{question}}:"}}
    if chat := tokenizer == "chat template":
        changes["last_word"] = {"gen_prefix": "It is"}
    tasks = [write_task(tmp_path, kind, **changes.get(kind, {})) for kind in KINDS]
    [(ours, theirs, our_scores, their_scores)] = on_ranks(
        1, both_back_ends, tmp_path, tasks, tokenizer == "start token", chat
    )
    assert len(set(flat(theirs["writing"]))) > 3
    for kind in KINDS:
        answers = flat(theirs[kind])
        assert flat(ours[kind]) == [pytest.approx(x, rel=1e-5) if isinstance(x, float) else x for x in answers], kind
        expected = {
            entry["metric"]: their_scores[kind][f"{entry['metric']},none"] for entry in KINDS[kind]["metric_list"]
        }
        assert our_scores[kind] == pytest.approx(expected, rel=1e-4)
