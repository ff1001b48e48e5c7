"""Every layout against one process from the same seed: losses, gradient norms and each gradient tensor."""

import pytest
from layout_runs import MIXED, MUON, OPTIONS, PRIMUS, assert_replicas_identical, assert_same, one_process, trajectory
from support import FAMILIES, PUBLIC_FAMILIES, on_ranks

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
    "CPxEP": (4, [CP, EP]),
    "CPxEP-plain": (4, [CP, EP, "use_distributed_optimizer=false"]),
    "DPxPP-interleaved": (4, [PP, INTERLEAVED, "micro_batch_size=2", "overlap_param_gather=true", BUCKETS]),
    "DPxTP": (4, [TP, SP]),
}
QUICK = ("micro-batch", "DP-plain", "DP-late-gather", "TP", "PP-interleaved", "CP", "EP", "TPxPP")
DENSE = [*MIXED, "hybrid_layer_pattern=KGM*-+", "moe_swiglu_limits=[]", "moe_shared_swiglu_limits=[]"]
"""Experts turn sequence parallelism on, so this stack takes the layout without it."""
FAMILY_LAYOUTS = [
    ("kda_tiny", "PP"),
    ("gdn_tiny", "TPxCP"),
    ("mamba_tiny", "TP-SP"),
    ("hylo_llama_kda_tiny", "TPxCP"),
    ("hylo_llama_gdn_tiny", "TPxPP"),
    ("hylo_llama_mamba_tiny", "PP-interleaved"),
    ("kimi_linear_tiny", "TPxEP"),
    ("ling_tiny", "DPxPP-interleaved"),
    ("llama_tiny", "DP-late-gather"),
    ("qwen3_5_tiny", "TP"),
    ("qwen3_next_tiny", "TPxCP"),
    ("nemotron_h_tiny", "TPxEP"),
    ("granite_hybrid_tiny", "TPxCP"),
    # Its norms over all heads and after a sublayer are summed in other ways with sequence parallelism and without.
    ("olmo_hybrid_tiny", "TP"),
    ("olmo_hybrid_tiny", "TPxCP"),
]


def assert_same_under_muon(model, layout):
    ranks, overrides = LAYOUTS[layout]
    assert_same(ranks, [*model, *MUON], overrides)
    assert one_process(*model, *MUON)[0][1].extras["max_attention_logit"] > 0.1


@pytest.mark.parametrize(
    "layout", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in LAYOUTS]
)
def test_the_stack_of_all_mixers_matches_one_process(layout):
    """It is tied and has two strong MTP heads. Muon with QK-clip trains it, and leaves some of its tensors to AdamW."""
    ranks, overrides = LAYOUTS[layout]
    if "use_distributed_optimizer=false" in overrides:  # Muon needs the distributed optimizer.
        assert_same(ranks, MIXED, overrides)
    else:
        assert_same_under_muon(DENSE if layout == "TP" else MIXED, layout)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["TPxCP", "PPxEP"])
def test_the_stack_of_rare_options_matches_one_process(layout):
    assert_same_under_muon(OPTIONS, layout)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "model", "layout"),
    [
        (4, [], [TP, CP, SP, RECOMPUTE, "linear_cp_mode=chunkwise"]),
        (4, [], [PP, INTERLEAVED, EP, "micro_batch_size=2", "overlap_param_gather=true", BUCKETS]),
        (4, ["hybrid_layer_pattern=KM+*G", "qk_layernorm_across_heads=true"], [TP, CP, "linear_cp_mode=headwise"]),
    ],
    ids=["TPxCP", "PPxEP", "TPxCP without SP"],
)
def test_the_layers_of_primus_match_one_process(ranks, model, layout):
    assert_same(ranks, [*PRIMUS, *model, *MUON], layout)


def test_every_family_has_a_layout():
    assert {family for family, _ in FAMILY_LAYOUTS} == {*FAMILIES, *PUBLIC_FAMILIES, "llama_tiny"}


@pytest.mark.slow
@pytest.mark.parametrize(("family", "layout"), FAMILY_LAYOUTS)
def test_a_family_matches_one_process(family, layout):
    ranks, overrides = LAYOUTS[layout]
    assert_same(ranks, [f"model={family}"], overrides)


def in_small_rounds(overrides):
    from primus_hybrid.optim import exchange

    exchange.ROUND_VALUES = 20_000
    return trajectory(overrides)


@pytest.mark.slow
def test_normuon_gives_the_same_in_many_rounds_as_in_one():
    model = [*MIXED, *MUON, "muon_normalize_rows=true"]
    outcomes = on_ranks(4, in_small_rounds, [*model, TP, EP, BUCKETS])
    expected = one_process(*model)[0]
    assert [result.loss for result in outcomes[0][0]] == pytest.approx([it.loss for it in expected], abs=1e-5)
    assert_replicas_identical(outcomes)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("ling_tiny", "micro-batch"),
        pytest.param("ling_tiny", "PPxEP", marks=pytest.mark.slow),
        pytest.param("ling_tiny", "TPxCP", marks=pytest.mark.slow),
        pytest.param("qwen3_next_tiny", "TPxCP", marks=pytest.mark.slow),
    ],
)
def test_a_strong_auxiliary_loss_is_the_same_in_every_layout(family, layout):
    strong = [f"model={family}", "moe_aux_loss_coeff=1"]
    # With two rows among four ranks, the ranks share samples.
    assert_same(LAYOUTS[layout][0], strong, ["micro_batch_size=2"] * (layout == "TPxCP") + LAYOUTS[layout][1])
    with_it, without = (one_process(*overrides)[1]["layers.3.router"] for overrides in (strong, strong[:1]))
    assert (with_it - without).norm() > without.norm()


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, ["recompute_granularity=selective", "recompute_modules=[kda,mla,moe]"]),
        pytest.param(2, [PP, RECOMPUTE, "recompute_first_layers=2"], marks=pytest.mark.slow),
    ],
    ids=["by kind", "the first layers"],
)
def test_selective_recompute_changes_no_number(ranks, layout):
    assert_same(ranks, MIXED, layout)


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
