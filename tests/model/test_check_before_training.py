"""The check before step 1 meets each kernel as the model's layers call it."""

import runpy

import pytest
import torch
from support import ROOT, on_ranks

from primus_hybrid import RunError, build_model, load_config

ALL_LAYERS = ["model=ling_tiny", "hybrid_layer_pattern=KGM+*-E"]


def complaint(words, method=None, when=None):
    """Where `when` holds for its arguments, `method` gives the right output and gradients a tenth too large."""
    from primus_hybrid.model.kernel_check import require_right_kernels

    runpy.run_path(str(ROOT / "recipes/custom_mixer.py"))
    model = build_model(load_config("quickstart", ["seq_length=40", "micro_batch_size=2", *words]))
    kernels = model.runtime.kernels
    if method:
        right, applies = getattr(kernels, method), eval(f"lambda *args: {when}")

        def wrong(*args):
            y = right(*args)
            return y + 0.1 * (y - y.detach()) if applies(*args) else y

        setattr(kernels, method, wrong)
    state = torch.get_rng_state()
    try:
        require_right_kernels(model.config, model.runtime)
    except RunError as error:
        return str(error)
    assert torch.equal(torch.get_rng_state(), state)


def packed_uses(words, packs):
    from primus_hybrid.model.kernel_check import kernel_uses

    model = build_model(load_config("quickstart", ["seq_length=40", "reset_at_documents=false", *words]))
    return len(set(map(repr, kernel_uses(model.config, model.runtime, None, packs))))


def test_packed_rows_are_checked_wherever_a_run_meets_them():
    cases = (([], False), ([], True), (["eval_recall=true"], False))
    plain, conversations, evaluated = (on_ranks(1, packed_uses, *case)[0] for case in cases)
    assert plain < conversations == evaluated


@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        (1, []),
        (1, ["precision=bf16"]),
        (2, ["tensor_model_parallel_size=2", "expert_model_parallel_size=2"]),
        (2, ["context_parallel_size=2"]),
        (2, ["pipeline_model_parallel_size=2"]),
    ],
)
def test_right_kernels_pass(ranks, words):
    assert on_ranks(ranks, complaint, [*ALL_LAYERS, *words]) == [None] * ranks


@pytest.mark.parametrize(
    ("words", "method", "when", "named"),
    [
        (["model=mamba_tiny"], "state_space", "not args[-1].packed", "state_space on 2 x 40 x 8 x 32 (gradient"),
        (["hybrid_layer_pattern=K"], "delta_rule", "args[5].packed", ", packed (gradient"),
        (["hybrid_layer_pattern=K", "precision=bf16"], "delta_rule", "args[4].dtype == torch.float32", "delta_rule"),
        (["hybrid_layer_pattern=+", "kv_lora_rank=24"], "rms_norm", "args[0].shape[-1] == 24", "80 x 1 x 24"),
        (["hybrid_layer_pattern=-", "ffn_hidden_size=52"], "swiglu", "args[0].shape[-1] == 104", "swiglu"),
        (["hybrid_layer_pattern=C"], "causal_conv", "not args[0].is_contiguous()", "causal_conv"),
    ],
    ids=["whole rows", "packed", "type", "latent width", "mlp width", "registered mixer's strides"],
)
def test_a_fault_that_only_this_models_call_meets_stops_the_run(words, method, when, named):
    assert named in on_ranks(1, complaint, words, method, when)[0]


def complaint_of_a_lost_state(words):
    from primus_hybrid.kernels.chunked import ChunkedKernels

    right = ChunkedKernels.state_space_from
    ChunkedKernels.state_space_from = lambda self, state, *inputs: right(self, state.clone(), *inputs)
    return complaint(words)


def test_a_run_with_tasks_checks_the_scans_that_decode():
    words = ["hybrid_layer_pattern=KM+G", "eval_tasks=[any]", "pipeline_model_parallel_size=2"]
    first, second = on_ranks(2, complaint_of_a_lost_state, words)
    assert "state_space_from" in first and "delta_rule" not in first and second is None


def test_a_run_that_does_not_pack_is_not_stopped_by_the_packed_kernels():
    words = ["hybrid_layer_pattern=K", "reset_at_documents=false"]
    assert on_ranks(1, complaint, words, "delta_rule", "args[5].packed") == [None]
