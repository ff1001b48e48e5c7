"""From real training steps, through the commands, to stock transformers in a fresh process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from convert_cases import FAMILIES
from support import ROOT, on_ranks, train, training
from test_gguf import needs_llama_cpp
from test_import import THEIR_CONFIGS, their_model

from primus_hybrid.cli import main
from primus_hybrid.convert.destination import drafting

TEXT = "The naïve way to define a class <|endoftext|> is with the class statement, as this sentence shows."
SHORT_RUN = ["train_iters=3", "lr_warmup_iters=0"]


@pytest.fixture(autouse=True)
def private_module_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))


@pytest.fixture
def cli(capsys):
    """The command in this process, which has paid for importing transformers already."""

    def run(*words):
        capsys.readouterr()
        assert main([str(word) for word in words]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out) if "--json" in words else None

    return run


def check_in_stock_transformers(cli, runs: dict[Path, str]) -> None:
    # Loading a KDA model imports FLA, which then answers for `mamba2`. So that one goes first.
    order = sorted(runs, key=lambda run: runs[run] != "mamba2")
    for run in order:
        result = cli("convert", run, "--to", "hf", "--out", f"{run}-hf", "--dtype", "fp32", "--json")
        assert result["max_logit_difference"] < 1e-4
    script = Path(__file__).with_name("stock_transformers.py")
    found = json.loads(subprocess.check_output([sys.executable, script, TEXT, *(f"{run}-hf" for run in order)]))
    for run, model_type in runs.items():
        ours, theirs = cli("eval", run, "--text", TEXT, "--json"), found[f"{run}-hf"]
        assert (theirs["model_type"], theirs["token_ids"]) == (model_type, ours["token_ids"])
        assert theirs["logprobs"] == pytest.approx(ours["logprobs"], abs=1e-4), run
        assert theirs["cache_error"] < 1e-4, run
        assert theirs["loaded_sums"] == pytest.approx(theirs["stored_sums"], rel=1e-12), run


SAVED_BY = {
    "tensor": ["kda_tiny", "gdn_tiny", "mamba_tiny", "llama_tiny", "ling_tiny"],
    "pipeline": ["hylo_llama_gdn_tiny", "hylo_llama_mamba_tiny", "ling_tiny"],
    "expert": ["kimi_linear_tiny", "ling_tiny"],
}
"""Tensor parallelism splits every kind of layer. A family that is not named here trains in one process."""


@pytest.mark.slow
def test_every_family_after_training_in_some_layout(tmp_path, cli):
    runs = {}
    for layout, presets in SAVED_BY.items():
        for preset in presets:
            runs[run := tmp_path / f"{preset}-{layout}"] = FAMILIES[preset]
            words = training(run, *SHORT_RUN, f"model={preset}", f"{layout}_model_parallel_size=2")
            assert on_ranks(2, main, words) == [0, 0]
    for preset in sorted(FAMILIES.keys() - set().union(*SAVED_BY.values())):
        runs[tmp_path / preset] = FAMILIES[preset]
        assert train(tmp_path / preset, *SHORT_RUN, f"model={preset}").ok
    check_in_stock_transformers(cli, runs)
    generated = cli("generate", tmp_path / "ling_tiny-expert", "--prompt", "a", "--max-new-tokens", 3, "--json")
    assert len(generated["token_ids"]) == 3


@pytest.mark.parametrize(
    "model_type",
    [name if name == "bailing_hybrid" else pytest.param(name, marks=pytest.mark.slow) for name in THEIR_CONFIGS],
)
def test_an_imported_model_trains_on(tmp_path, cli, model_type):
    their_model(tmp_path / "theirs", model_type)
    cli("convert", tmp_path / "theirs", "--to", "checkpoint", "--out", tmp_path / "start", "--tokenizer", "bytes")
    assert train(tmp_path / "run", *SHORT_RUN, f"load={tmp_path / 'start'}", "lr=1e-3", "min_lr=1e-3").ok
    before, after = (cli("eval", tmp_path / name, "--text", TEXT, "--json")["loss"] for name in ("start", "run"))
    assert after < before - 0.05


@pytest.mark.slow
@needs_llama_cpp
def test_a_bf16_run_reaches_every_gguf_type(tmp_path, cli):
    assert train(tmp_path / "run", *SHORT_RUN, "model=ling_tiny", "precision=bf16").ok
    sizes = []
    for dtype in ("fp32", "bf16", "q8_0", "mxfp4"):
        out = tmp_path / f"{dtype}.gguf"
        words = [tmp_path / "run", "--to", "gguf", "--out", out, "--dtype", dtype, "--json"]
        if dtype == "fp32":
            result = json.loads(subprocess.check_output([sys.executable, ROOT / "tools/convert", *words]))
        else:
            result = cli("convert", *words)
        assert result["verification"].startswith("Verified")
        sizes.append(os.path.getsize(out))
    assert sizes == sorted(set(sizes), reverse=True)


@pytest.mark.slow
def test_the_recipe_scores_its_export(tmp_path):
    pytest.importorskip("lm_eval", reason="needs lm-eval: uv sync --group lm-eval")
    corpus = ROOT / "tests/data/format_1/corpus.jsonl"
    out, mine = tmp_path / "${seed}", json.dumps({"id": 1, "text": "Words that are held out. " * 4}) + "\n"
    (data := out / "data").mkdir(parents=True)
    (data / "corpus.jsonl").write_bytes(corpus.read_bytes())
    (held_out := data / "unseen.jsonl").write_text(mine)
    words = [data, "--held-out", held_out, "--out", out, "train_iters=3", "seq_length=32", "hardware=cpu"]
    subprocess.run([sys.executable, ROOT / "recipes/corpus_to_model.py", *words], check=True)
    assert held_out.read_text() == mine
    assert json.loads((data / "train.meta.json").read_text())["inputs"] == ["corpus.jsonl"]
    scores = json.loads((out / "scores.json").read_text())
    assert 0 < scores["held_out"]["bits_per_byte,none"] < 9


@pytest.mark.slow
def test_the_recipe_does_not_replace_the_export_of_another_run(tmp_path):
    pytest.importorskip("lm_eval", reason="needs lm-eval: uv sync --group lm-eval")
    with drafting(tmp_path / "hf", "hf", overwrite=False) as result:
        result.mkdir()
        (result / "config.json").write_text("{}")
    words = ["train.jsonl", "--held-out", "test.jsonl", "--out", tmp_path]
    done = subprocess.run([sys.executable, ROOT / "recipes/corpus_to_model.py", *words], capture_output=True, text=True)
    assert done.returncode == 2 and "is of another model" in done.stderr
