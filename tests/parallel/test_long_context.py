"""More context-parallel ranks than heads: recurrent layers pass their state, and attention shares its queries."""

import pytest
from layout_runs import MIXED, MUON, OPTIONS, assert_same, one_process, trajectory
from support import on_ranks, records, train

slow = pytest.mark.slow
RAGGED = ["seq_length=60", "micro_batch_size=2", "global_batch_size=4"]
"""Among these samples are documents that span three shares, and one that begins exactly where a share does."""
# Mamba2 keeps two heads, because the norm that follows would leave a lone head's `D` with a gradient of only rounding.
ONE_HEAD = {
    "gdn": ["model=gdn_tiny", "linear_num_key_heads=1"],
    "kda": ["model=hylo_llama_kda_tiny", "linear_num_key_heads=1", "linear_num_value_heads=1", "num_attention_heads=1"],
    "mamba": ["model=hylo_llama_mamba_tiny", "mamba_num_groups=1", "mamba_head_dim=128", "num_attention_heads=1"],
}
# A step of almost nothing leaves the state whole from share to share, so a mistake in passing it cannot fade away.
LONG_MEMORY = ["model=ling_tiny", "hybrid_layer_pattern=KGM", "kda_lower_bound=-0.01", "reset_at_documents=false"]


def across(ranks, mode="auto"):
    return [f"context_parallel_size={ranks}", f"linear_cp_mode={mode}"]


@slow
@pytest.mark.parametrize(("family", "ranks"), [("kda", 2), ("kda", 3), ("gdn", 4), ("mamba", 4)])
def test_one_head_among_several_ranks(family, ranks):
    assert_same(ranks, [*ONE_HEAD[family], *RAGGED], across(ranks, "chunkwise" if family == "mamba" else "auto"))


@slow
def test_two_key_heads_under_tp_and_cp():
    model = ["model=gdn_tiny", "linear_num_key_heads=2", *RAGGED]
    assert_same(4, model, [*across(2), "tensor_model_parallel_size=2"])


def test_every_mixer_with_mtp_and_muon_among_three_ranks():
    assert_same(3, [*MIXED, *MUON, *RAGGED], across(3))


@slow
@pytest.mark.parametrize(
    "layout",
    [across(3), [*across(2, "chunkwise"), "tensor_model_parallel_size=2", "recompute_granularity=full"], across(4)],
    ids=["three", "TP", "four"],
)
def test_windows_and_the_other_options(layout):
    model = [*OPTIONS, *MUON, *RAGGED, "linear_allow_neg_eigval=true"]
    assert_same(3 if layout == across(3) else 4, model, layout)


@slow
def test_a_state_that_crosses_every_rank():
    assert_same(4, [*LONG_MEMORY, "seq_length=60", "micro_batch_size=1", "global_batch_size=2"], across(4, "chunkwise"))


@slow
def test_a_state_passed_in_bf16_follows_fp32():
    words = [*LONG_MEMORY, "seq_length=60", "micro_batch_size=1", "global_batch_size=2"]
    (first, *_), gradients, *_ = on_ranks(3, trajectory, [*words, *across(3), "precision=bf16"], 1)[0]
    (right, *_), right_gradients, *_ = one_process(*words)
    assert first.loss == pytest.approx(right.loss, abs=0.02)
    for name, expected in right_gradients.items():
        assert (gradients[name] - expected).norm() <= 0.05 * expected.norm(), name


@slow
def test_the_figures_by_layer_are_one_processs(tmp_path):
    words = ["model=ling_tiny", "hybrid_layer_pattern=KGM+", "train_iters=1", "diagnostics_interval=1"]
    train(tmp_path / "one", *words).ok
    train(tmp_path / "two", *words, *across(2, "chunkwise"), "--nproc", 2).ok
    one, two = ({k: v for k, v in records(tmp_path / name)[0].items() if "/layers." in k} for name in ("one", "two"))
    assert "state_rms/layers.2" in one
    assert two == pytest.approx(one, rel=1e-4)
