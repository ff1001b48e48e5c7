"""Parallel layouts on the simulated GPU, as rank 0 of eight unless a test starts all its ranks."""

import pytest
from simulated_runs import MARKS, TINY, plan, planned_over_allocated, read_report, simulate, two_steps

from primus_hybrid.run import RunFolder

pytestmark = MARKS
TP, CP, PP = (f"{kind}_parallel_size=2" for kind in ("tensor_model", "context", "pipeline_model"))
LAYOUTS = {
    "dp": [],
    "tp": [TP],
    "sp": [TP, "sequence_parallel=true"],
    "cp": [CP],
    "state": [
        "context_parallel_size=8",
        "linear_cp_mode=chunkwise",
        "num_attention_heads=4",
        "reset_at_documents=false",
    ],
    "pp": [PP],
    "interleaved": [PP, "virtual_pipeline_model_parallel_size=2"],
    "recompute": ["recompute_granularity=full"],
    "selective": ["recompute_granularity=selective", "recompute_modules=[kda,mlp]", "recompute_first_layers=8"],
    "gather": ["overlap_param_gather=true"],
    "fp8": ["precision=fp8"],
    "fp8-sp": ["precision=fp8", TP, "sequence_parallel=true"],
    "all": [TP, CP, PP, "sequence_parallel=true", "recompute_granularity=full"],
}
WIDE = [
    "hylo_llama_kda_1B_BF16-pretrain",
    "mock_data=true",
    "vocab_size=32000",
    "seq_length=4096",
    "micro_batch_size=8",
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout(layout):
    words = [*WIDE, "hybrid_layer_pattern=+KMG*-+KMG*-", "global_batch_size=64", *LAYOUTS[layout]]
    run = two_steps(*words, alone=8).assert_sound(exchanges={"pp": 3, "all": 9}.get(layout, 0))
    assert 1.00 <= planned_over_allocated(run, *words, ranks=8) <= 1.05


def test_128k_tokens_among_more_ranks_than_heads():
    words = ["hylo_llama_mamba_3B_BF16-128K-pretrain", "global_batch_size=1"]
    run = two_steps(*words, alone=32).assert_sound()
    assert 1.00 <= planned_over_allocated(run, *words, ranks=32) <= 1.03


def test_interleaved_stages_of_unequal_size_are_planned_by_their_schedule():
    words = [*WIDE, "hybrid_layer_pattern=---|---|-|-", "global_batch_size=256", *LAYOUTS["interleaved"]]
    run = two_steps(*words, alone=8).assert_sound()
    assert 1.00 <= planned_over_allocated(run, *words, ranks=8) <= 1.05


@pytest.mark.parametrize("words", [[], [TP], ["recompute_granularity=full"]], ids=["ep", "tp", "recompute"])
def test_expert_parallelism(words):
    batch = f"global_batch_size={8 if TP in words else 16}"
    run = two_steps(*TINY, "model=ling_tiny", "expert_model_parallel_size=4", batch, *words, alone=8)
    run.assert_sound(expert_layers=6 if "recompute_granularity=full" in words else 3)


def test_two_ranks_save_in_the_background_and_resume_in_another_layout(tmp_path):
    words = [
        "primus-cli",
        "train",
        "--config",
        *TINY,
        "save_interval=1",
        "train_iters=3",
        f"run_dir={tmp_path / 'run'}",
    ]
    simulate("--gpus", 2, "--report", tmp_path / "report", *words, PP, "exit_interval=2").ok
    steps = read_report(tmp_path / "report")
    assert sorted((step["rank"], step["step"], step["unchecked"]) for step in steps) == [
        (rank, step, []) for rank in (0, 1) for step in (1, 2)
    ]
    assert RunFolder(tmp_path / "run").saved_steps() == [1, 2]
    resumed = two_steps(*words[3:], "save_checkpoints=true")
    assert [step["step"] for step in resumed.steps] == [3], resumed.result.out


@pytest.mark.parametrize(("ranks", "layout"), [(1, []), (8, []), (8, [TP, CP])], ids=["one", "dp", "tp-cp"])
def test_muon_and_qk_clip_make_the_host_wait_no_more(ranks, layout):
    words = [*WIDE, "hybrid_layer_pattern=+KMG*-+KMG*-", f"global_batch_size={8 * ranks}", *layout]
    words += ["optimizer=muon", "qk_clip_interval=1"]
    run = two_steps(*words, alone=ranks if ranks > 1 else None).assert_sound()
    planned = plan(*words, ranks=ranks).memory
    # The plan is for a rank whose share lies in the embedding, with its second moment. Rank 0's may not.
    second_moments = planned.optimizer / 3 * (ranks > 1)
    assert run.peak <= planned.total <= 1.05 * run.peak + second_moments
