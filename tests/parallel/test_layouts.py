"""Every layout against one process from the same seed: losses, gradient norms and each gradient tensor."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import FAMILIES, PUBLIC_FAMILIES, on_ranks

from primus_hybrid import load_config

TP, PP = "tensor_model_parallel_size=2", "pipeline_model_parallel_size=2"
CP, EP = "context_parallel_size=2", "expert_model_parallel_size=2"
SP, RECOMPUTE = "sequence_parallel=true", "recompute_granularity=full"
INTERLEAVED = "virtual_pipeline_model_parallel_size=2"
BUCKETS = "ddp_bucket_size=30000"
"""As small beside these models as the default is beside real ones: the output head has a bucket to itself."""
LAYOUTS = {
    "micro-batch": (1, ["micro_batch_size=1"]),
    "recompute": (1, [RECOMPUTE]),
    "DP": (2, []),
    "DP-plain": (2, ["use_distributed_optimizer=false", "overlap_grad_reduce=false"]),
    "DP-late-gather": (2, ["overlap_param_gather=true", BUCKETS]),
    "TP": (2, [TP]),
    "TP-SP": (2, [TP, SP]),
    "PP": (2, [PP]),
    "PP-interleaved": (2, [PP, INTERLEAVED]),
    "CP": (2, [CP]),
    "EP": (2, [EP, BUCKETS, RECOMPUTE]),
    "TPxPP": (4, [TP, PP, RECOMPUTE]),
    "TPxCP": (4, [TP, CP, SP, RECOMPUTE]),
    "TPxEP": (4, [TP, EP]),
    "PPxEP": (4, [PP, EP, RECOMPUTE]),
    "CPxEP": (4, [CP, EP, "use_distributed_optimizer=false"]),
    "DPxPP-interleaved": (4, [PP, INTERLEAVED, "micro_batch_size=2", "overlap_param_gather=true", BUCKETS]),
    "DPxTP": (4, [TP, SP]),
}
MOE = ("kimi_linear_tiny", "ling_tiny", "qwen3_next_tiny", "nemotron_h_tiny", "granite_hybrid_tiny")
LENGTH = 64
COMMON = [f"seq_length={LENGTH}", "micro_batch_size=4", "eod_mask_loss=true", "clip_grad=0.5"]
# AdamW magnifies the rounding of gradients that lie near its epsilon. At the default of 1e-8, that alone moves a later
# gradient norm by up to 2e-5 on some CPUs, although the first gradients agree to 4e-6.
COMMON += ["adam_eps=1e-6"]


class PackedSamples:
    """Ragged documents, so that the ranks count unequal numbers of tokens. Two samples begin 37, 51 and 40 long."""

    samples_per_pass = 7

    def read(self, first, count):
        generators = [np.random.default_rng(index) for index in range(first, first + count)]
        tokens = np.stack([(g.integers(1, 4, LENGTH + 1).cumsum() + g.integers(257)) % 257 for g in generators])
        starts = np.stack([g.random(LENGTH + 1) < 0.06 for g in generators])
        for row in range(count):
            if (index := (first + row) % 8) < 2:
                starts[row] = np.arange(LENGTH + 1) == (37, 24)[index]
        return tokens, starts


def gather_gradients(model, optimizer):
    if optimizer.distributed:
        # Each rank holds the sum of its own share only.
        for chunk in optimizer.chunks:
            for buffer in chunk.buffers + chunk.expert_parallel_buffers:
                for bucket in buffer.buckets:
                    group = buffer.data_parallel_group
                    own = bucket.grad_data.chunk(group.size())[group.rank()].clone()
                    torch.distributed.all_gather_into_tensor(bucket.grad_data, own, group=group)
    return model.whole_tensors(lambda holder: getattr(holder, "main_grad", None))


def trajectory(overrides, steps=5):
    from primus_hybrid import build_model
    from primus_hybrid.compat.megatron import await_weights
    from primus_hybrid.model.optimizer import Optimizer
    from primus_hybrid.training.schedule import learning_rate
    from primus_hybrid.training.step import Stepper

    config = load_config("quickstart", [*COMMON, *overrides])
    model = build_model(config)
    optimizer = Optimizer(model)
    stepper = Stepper(model, optimizer, PackedSamples())
    gradients = {}

    def keep_first_gradients():
        gradients.update(gradients or gather_gradients(model, optimizer))

    rates = {step: learning_rate(config.optimizer, step) for step in range(1, steps + 1)}
    results = [stepper.train(step, rate, after_backward=keep_first_gradients) for step, rate in rates.items()]
    sizes = [(PackedSamples(), 5), (PackedSamples(), 3)]
    nats, tokens, text = stepper.validate(sizes, lambda tokens, _: tokens[:, 1:] % 4).T
    val_loss = [*nats / tokens, *tokens, *text]
    # A late gather ends when a weight is first used, and validation does not use MTP's.
    for module in (module for chunk in model.chunks for module in chunk.modules()):
        await_weights(module)
    copies = {(piece.name, piece.region.offset): piece.view(piece.holder).clone() for piece in model.pieces}
    return [SimpleNamespace(**vars(result)) for result in results], gradients, val_loss, copies


@cache
def one_process(*overrides):
    return on_ranks(1, trajectory, overrides)[0]


def assert_same(ranks, model_overrides, layout_overrides):
    expected, expected_gradients, expected_val_loss, _ = one_process(*model_overrides)
    outcomes = on_ranks(ranks, trajectory, [*model_overrides, *layout_overrides])
    results, gradients, val_loss, _ = outcomes[0]
    assert gradients.keys() == expected_gradients.keys()
    for name, right in expected_gradients.items():
        assert (gradients[name] - right).norm() <= 1e-4 * right.norm(), name
    for result, right in zip(results, expected, strict=True):
        assert result.loss == pytest.approx(right.loss, abs=1e-5)
        assert result.grad_norm == pytest.approx(right.grad_norm, rel=1e-5)
        assert result.extras == pytest.approx(right.extras, abs=1e-5)
    assert val_loss == pytest.approx(expected_val_loss, abs=1e-5)
    assert_replicas_identical(outcomes)


def assert_replicas_identical(outcomes):
    seen = {}
    for *_, copies in outcomes:
        for place, values in copies.items():
            assert torch.equal(seen.setdefault(place, values), values), place[0]


ONE_MORE = {
    "kda_tiny": "PP",
    "gdn_tiny": "CP",
    "mamba_tiny": "TP-SP",
    "hylo_llama_kda_tiny": "DP-plain",
    "hylo_llama_gdn_tiny": "TPxPP",
    "hylo_llama_mamba_tiny": "PP-interleaved",
    "kimi_linear_tiny": "CPxEP",
    "llama_tiny": "DP-late-gather",
}


def cases():
    """The richest model takes every layout, and each other family a few that hold every kind of parallelism.

    The quick tier leaves out the layouts of four ranks in which it runs the stack of all mixers below.
    """
    for name in LAYOUTS.keys() - {"TP"}:
        yield "ling_tiny", name, name not in ("TPxCP", "PPxEP", "DPxTP")
    for family in (family for family in [*FAMILIES, *PUBLIC_FAMILIES, "llama_tiny"] if family != "ling_tiny"):
        splits = family in ("hylo_llama_kda_tiny", "gdn_tiny", "mamba_tiny", "llama_tiny")
        yield family, "TPxEP" if family in MOE else "TP", splits
        yield family, "TPxCP", False
        yield family, "DPxPP-interleaved", False
    for family, name in ONE_MORE.items():
        yield family, name, family == "kda_tiny"


@pytest.mark.parametrize(
    ("family", "layout"),
    [pytest.param(*case, marks=[pytest.mark.slow] * (not quick)) for *case, quick in sorted(cases())],
)
def test_layout_matches_one_process(family, layout):
    ranks, overrides = LAYOUTS[layout]
    assert_same(ranks, [f"model={family}"], overrides)


MIXED = ["model=ling_tiny", "hybrid_layer_pattern=KEGM*-+/+E/+E", "untie_embeddings_and_output_weights=false"]
MIXED += ["mtp_loss_scaling_factor=3", "kda_gate_bias=true", "linear_num_value_heads=8", "linear_key_head_dim=16"]
MIXED += [
    "moe_swiglu_limits=[0.05,0,0.1]",
    "moe_shared_swiglu_limits=0.05",
    "rope_type=yarn",
    "rotary_scaling_factor=4",
]


@pytest.mark.parametrize("layout", ["TPxCP", "PPxEP", pytest.param("DPxPP-interleaved", marks=pytest.mark.slow)])
def test_every_mixer_in_one_tied_stack_with_two_strong_mtp_heads(layout):
    assert_same(LAYOUTS[layout][0], MIXED, LAYOUTS[layout][1])


OPTIONS = ["model=qwen3_next_tiny", "hybrid_layer_pattern=*EM*G-/*E", "attention_windows=[5,0,24]", "add_qkv_bias=true"]
OPTIONS += [
    "moe_latent_size=32",
    "moe_router_pre_softmax=true",
    "mamba_num_groups=1",
    "post_norm_attention_blocks=true",
]
OPTIONS += ["embedding_multiplier=3", "residual_multiplier=0.5", "logits_scaling=2", "qk_layernorm=false"]
OPTIONS += ["attention_multiplier=2"]
MUON = ["optimizer=muon", "qk_clip_threshold=0.1", "qk_clip_interval=2"]
"""The threshold is one that some heads pass from the start."""


def muon_cases():
    # The last three lie within TPxCP, DPxTP and DPxPP-interleaved.
    for name in LAYOUTS.keys() - {"TP", "DP-plain", "recompute", "TP-SP", "PP-interleaved"}:
        yield pytest.param(MIXED, name, marks=[pytest.mark.slow] * (name not in ("TPxCP", "PPxEP", "DPxTP")), id=name)
    yield pytest.param(OPTIONS, "TPxCP", id="options-TPxCP")
    yield pytest.param(OPTIONS, "PPxEP", marks=pytest.mark.slow, id="options-PPxEP")
    for family in ("hylo_llama_kda_tiny", "llama_tiny"):
        yield pytest.param([f"model={family}"], "TP", marks=pytest.mark.slow, id=f"{family}-TP")


@pytest.mark.parametrize(("model", "layout"), sorted(muon_cases(), key=lambda case: case.id))
def test_muon_and_qk_clip_match_one_process(model, layout):
    assert_same(LAYOUTS[layout][0], [*model, *MUON], [*LAYOUTS[layout][1], "use_distributed_optimizer=true"])
    assert one_process(*model, *MUON)[0][1].extras["max_attention_logit"] > 0.1


def in_small_rounds(overrides):
    from primus_hybrid.optim import exchange

    exchange.ROUND_VALUES = 20_000
    return trajectory(overrides)


def test_muon_gives_the_same_in_many_rounds_as_in_one():
    outcomes = on_ranks(4, in_small_rounds, [*MIXED, *MUON, TP, EP, BUCKETS])
    expected = one_process(*MIXED, *MUON)[0]
    assert [result.loss for result in outcomes[0][0]] == pytest.approx([it.loss for it in expected], abs=1e-5)
    assert_replicas_identical(outcomes)


@pytest.mark.parametrize("layout", ["micro-batch", "PPxEP", "TPxCP"])
@pytest.mark.parametrize("family", ["ling_tiny", pytest.param("qwen3_next_tiny", marks=pytest.mark.slow)])
def test_a_strong_auxiliary_loss_is_the_same_in_every_layout(family, layout):
    strong = [f"model={family}", "moe_aux_loss_coeff=1"]
    # With two rows among four ranks, the ranks share samples.
    assert_same(LAYOUTS[layout][0], strong, ["micro_batch_size=2"] * (layout == "TPxCP") + LAYOUTS[layout][1])
    with_it, without = (one_process(*overrides)[1]["layers.3.router"] for overrides in (strong, strong[:1]))
    assert (with_it - without).norm() > without.norm()


def test_documents_stay_apart_on_a_middle_stage():
    assert_same(
        3, ["hybrid_layer_pattern=-KGM+*-"], ["hybrid_layer_pattern=-|KGM+*|-", "pipeline_model_parallel_size=3"]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides", [[TP], [TP, SP], [PP, *MIXED], [TP, "precision=bf16"]], ids=["TP", "SP", "tied", "bf16"]
)
def test_replicas_are_identical_after_twenty_steps(overrides):
    assert_replicas_identical(on_ranks(2, trajectory, overrides, 20))


@pytest.mark.parametrize("layout", ["DP", pytest.param("TPxEP", marks=pytest.mark.slow)])
def test_bf16_follows_fp32(layout):
    ranks, overrides = LAYOUTS[layout]
    results = on_ranks(ranks, trajectory, ["model=ling_tiny", "precision=bf16", *overrides])[0][0]
    expected = one_process("model=ling_tiny")[0]
    assert [r.loss for r in results] == pytest.approx([r.loss for r in expected], abs=0.02)
    assert results[0].grad_norm == pytest.approx(expected[0].grad_norm, rel=0.02)
