"""Every kind of layer on the simulated GPU: all its kernels are checked first, and the host does not wait for it."""

import pytest
from simulated_runs import MARKS, TINY, two_steps
from support import FAMILIES, PUBLIC_FAMILIES, ROOT

pytestmark = MARKS
EXPERT_LAYERS = {
    "kimi_linear_tiny": 3,
    "ling_tiny": 3,
    "qwen3_next_tiny": 4,
    "nemotron_h_tiny": 2,
    "granite_hybrid_tiny": 4,
}
ONE_MICRO_BATCH = "global_batch_size=2"


@pytest.mark.parametrize("model", [*FAMILIES, *PUBLIC_FAMILIES, "llama_tiny"])
def test_each_family(model):
    two_steps(*TINY, ONE_MICRO_BATCH, f"model={model}").assert_sound(EXPERT_LAYERS.get(model, 0))


@pytest.mark.parametrize(
    "words",
    [
        ["precision=fp32"],
        ["precision=fp8"],
        ["seq_length=77", "micro_batch_size=1"],
        ["mock_data=false"],
        ["reset_at_documents=false"],
        ["attention_windows=[24]"],
        ["normalization=LayerNorm", "mla_second_latent_norm=true", "num_learned_positions=4096"],
        ["unfused=[convolution]"],
        ["unfused=[gates,residual,rope,loss]"],
    ],
    ids=" ".join,
)
def test_other_types_lengths_and_real_text(words):
    two_steps(*TINY, "hybrid_layer_pattern=KGM+*-", *words).assert_sound()


def test_a_registered_mixer_is_checked_at_its_own_width():
    register = f"import runpy; runpy.run_path({str(ROOT / 'recipes/custom_mixer.py')!r})"
    run = two_steps(*TINY, "hybrid_layer_pattern=C-", first=register).assert_sound()
    assert any("conv1d" in name for name in run.steps[0]["kernels"])


def checking(change):
    """Code that makes the check see each use through `change`."""
    return f"""
import torch
from dataclasses import replace
from primus_hybrid.model import kernel_check
def changed(use):
    return replace(use, arguments=tuple((name, {change}) for name, x in use.arguments))
find = kernel_check.kernel_uses
kernel_check.kernel_uses = lambda *args: [changed(use) for use in find(*args)]
"""


@pytest.mark.parametrize(
    ("change", "missed"),
    [
        ("replace(x, dtype=torch.bfloat16) if name == 'beta' else x", "kda"),
        ("replace(x, packed=False) if name == 'documents' else x", "kda"),
        ("2.0 if name == 'limit' else x", "swiglu"),
    ],
    ids=["type", "packing", "setting"],
)
def test_a_check_of_almost_the_same_call_is_found_out(change, missed):
    run = two_steps(*TINY, "hybrid_layer_pattern=K-", first=checking(change))
    assert any(missed in name for name in run.steps[0]["unchecked"])
    assert "UNCHECKED" in run.result.ok.out


def test_a_wait_inside_a_layer_is_found_out():
    first = "from primus_hybrid.layers.feed_forward import MLP\nforward = MLP.forward\n"
    first += "def peek(self, x, documents):\n    x.sum().item()\n    return forward(self, x)\nMLP.forward = peek"
    run = two_steps(*TINY, ONE_MICRO_BATCH, "hybrid_layer_pattern=--", first=first)
    assert run.steps[1]["waits"]["<string>.peek"] == 2


def test_the_hopper_workaround_keeps_the_host_going():
    run = two_steps(*TINY, "model=mamba_tiny", "hopper_workaround=true").assert_sound()
    assert any("chunk_gla" in name for name in run.steps[0]["kernels"])


def test_keeping_the_running_sums_from_waiting_is_still_needed():
    undo = "from fla.ops.utils import cumsum, index\nfrom primus_hybrid.compat import fla_quirks\n"
    undo += "cumsum.prepare_chunk_indices = fla_quirks._chunks_from_the_host = index.prepare_chunk_indices"
    run = two_steps(*TINY, "model=mamba_tiny", "hopper_workaround=true", first=undo)
    assert "repeats can not be negative" in run.result.out  # It read the offsets from the device, which holds none.


ON_AN_OLDER_TRITON = """
import sys
from fla import utils
from primus_hybrid.kernels import load_kernels
for module in [module for name, module in sys.modules.items() if name.startswith("fla")]:
    if "TRITON_ABOVE_3_7_1" in vars(module):
        module.TRITON_ABOVE_3_7_1 = False
assert load_kernels("fla").broadcast_decay
"""


def test_on_hopper_with_an_older_triton_only_mamba2_needs_the_workaround():
    two_steps(*TINY, "hybrid_layer_pattern=KG", "hopper_workaround=false", first=ON_AN_OLDER_TRITON).assert_sound()
    two_steps(*TINY, "hybrid_layer_pattern=M", first=ON_AN_OLDER_TRITON).assert_sound()
    refused = two_steps(*TINY, "hybrid_layer_pattern=M", "hopper_workaround=false", first=ON_AN_OLDER_TRITON)
    refused.result.refused("state_space", "Triton", code=1)


def test_validation_runs(tmp_path):
    words = [
        "mock_data=false",
        "valid_data_path=builtin:pydoc",
        "train_on_held_out=true",
        "train_iters=2",
        "eval_interval=1",
        "eval_iters=1",
    ]
    two_steps(*TINY, *words, f"run_dir={tmp_path}").assert_sound()
    assert "val_loss" in (tmp_path / "metrics.jsonl").read_text()


def test_the_figures_by_layer_and_the_z_loss_need_no_unchecked_kernel(tmp_path):
    words = ["model=ling_tiny", "hybrid_layer_pattern=KGME", "diagnostics_interval=1", "z_loss_coeff=1e-4"]
    run = two_steps(*TINY, *words, f"run_dir={tmp_path}")
    run.result.ok
    assert [step["unchecked"] for step in run.steps] == [[], []]
    assert "state_rms/layers.2" in (tmp_path / "metrics.jsonl").read_text()
