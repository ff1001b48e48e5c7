"""Whole runs under muP with a growing batch: in other layouts, going on from a step, and as exports."""

import json

import pytest
import torch
from safetensors.torch import load_file
from support import cli, losses, on_ranks, records, train

from primus_hybrid.config import read_run_config

pytestmark = pytest.mark.slow

SCHEDULED = [
    *("use_mup=true", "mup_base_hidden_size=32", "train_tokens=1024", "step_batch_size_schedule=0:4 200:8"),
    *("lr=1e-2", "adam_eps=1e-6", "z_loss_coeff=1e-3", "save_interval=1", "eval_samples=4"),
]
"""Two steps of 4 samples, and three of 8. For the epsilon, see `layout_runs.COMMON`."""
TIED = "untie_embeddings_and_output_weights=false"
EVERY_LAYER = [
    *("model=ling_tiny", "hybrid_layer_pattern=KEGM*-+/+E", "kda_two_stage_gates=true", "num_experts=8"),
    *(TIED, "optimizer=muon", "qk_clip_threshold=0.1", "qk_clip_interval=2"),
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mup") / "run"
    train(folder, *SCHEDULED, *EVERY_LAYER).ok
    assert [record["tokens"] for record in records(folder)] == [128, 256, 512, 768, 1024]
    return folder


@pytest.mark.parametrize("kind", ["tensor_model", "pipeline_model", "context"])
def test_another_layout_has_the_same_losses(run, kind, tmp_path):
    train(tmp_path / "run", *SCHEDULED, *EVERY_LAYER, f"{kind}_parallel_size=2", "--nproc", 2).ok
    assert losses(tmp_path / "run") == pytest.approx(losses(run), abs=1e-5)


def test_a_branch_and_a_load_keep_it(run, tmp_path):
    train(tmp_path / "branch", f"branch={run}@1", "step_batch_size_schedule=0:4 200:8").ok
    assert losses(tmp_path / "branch") == losses(run)
    assert "muP from a base width of 32" in train(tmp_path / "load", f"load={run}", "train_iters=1").ok.out
    assert read_run_config(tmp_path / "load").model.mup_base_hidden_size == 32
    train(tmp_path / "off", f"branch={run}@1", "use_mup=false", "mup_base_hidden_size=null").refused("use_mup")


def class_and_both_logits(run, export):
    from transformers import AutoModelForCausalLM

    from primus_hybrid.checkpoint import open_checkpoint
    from primus_hybrid.model.loading import model_of

    tokens = torch.arange(40, 104)[None]
    theirs = AutoModelForCausalLM.from_pretrained(export, dtype=torch.float32, trust_remote_code=True)
    with torch.no_grad():
        return type(theirs).__name__, theirs(tokens).logits, model_of(open_checkpoint(run), cpu=True).logits(tokens)


def assert_exported_as(class_name, run, export):
    cli("convert", run, "--to", "hf", "--out", export, "--no-verify").ok
    found, theirs, ours = on_ranks(1, class_and_both_logits, run, export)[0]
    assert found == class_name
    torch.testing.assert_close(theirs, ours, rtol=0, atol=1e-4)


def test_its_export_has_the_same_logits(run, tmp_path):
    assert_exported_as("PrimusHybridForCausalLM", run, tmp_path / "export")


def test_a_tied_model_keeps_its_stock_class(tmp_path):
    train(tmp_path / "run", *SCHEDULED, "model=llama_tiny", TIED).ok
    assert_exported_as("LlamaForCausalLM", tmp_path / "run", tmp_path / "export")
    assert json.loads((tmp_path / "export/config.json").read_text())["tie_word_embeddings"]


def test_a_class_that_stores_a_scale_less_one_holds_the_small_final_scale_in_bf16(tmp_path):
    run = tmp_path / "run"
    train(run, *SCHEDULED, "model=qwen3_5_tiny", TIED, "mup_base_hidden_size=2").ok
    assert_exported_as("Qwen3_5ForCausalLM", run, tmp_path / "export")
    stored = load_file(tmp_path / "export/model.safetensors")["model.norm.weight"]
    # A server loads it in bf16.
    torch.testing.assert_close(1 + stored.bfloat16().float(), 1 + stored, rtol=2**-8, atol=0)
