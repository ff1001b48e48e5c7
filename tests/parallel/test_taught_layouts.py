"""Alignment, distillation, frozen tensors and rates give one process's numbers in every layout."""

import pytest
from layout_runs import MUON, assert_same
from teacher_cases import STUDENT, TEACHER, random_run

pytestmark = pytest.mark.slow
TP, PP, CP = (f"{kind}_parallel_size=2" for kind in ("tensor_model", "pipeline_model", "context"))
RATES = ["relative_lr=true", "lr=0.03", "lr_multipliers=[gdn.*=2,gdn.v_proj=0.3]"]


@pytest.fixture(scope="module")
def objectives(tmp_path_factory):
    same = random_run(tmp_path_factory.mktemp("same"), *TEACHER)
    other = ["hybrid_layer_pattern=*-K*-", "hidden_size=64", "vocab_size=600", "logits_scaling=2"]
    other = random_run(tmp_path_factory.mktemp("other"), *TEACHER, *other)
    experts = random_run(
        tmp_path_factory.mktemp("experts"), "model=ling_tiny", "hybrid_layer_pattern=+E+/+E", "vocab_size=200"
    )
    distill = [*STUDENT, "objective=distill", f"teacher={other}", "distill_ce_weight=0.25", *RATES]
    return {
        "align": [*STUDENT, "objective=align", f"teacher={same}", "freeze=[gdn.k_proj,mamba2.norm]", *RATES],
        "distill": distill,
        "frozen": [*distill, "freeze=[embedding,layers.[012].*,final_norm,layers.5.up_proj]", *MUON],
        "experts": ["model=ling_tiny", "hybrid_layer_pattern=KE/+E", "objective=distill", f"teacher={experts}"],
        "beside experts": ["model=ling_tiny", "hybrid_layer_pattern=+EK", "objective=align", f"teacher={experts}"],
    }


@pytest.mark.parametrize(
    ("objective", "ranks", "layout"),
    [
        ("align", 2, ["micro_batch_size=2", "overlap_param_gather=true", "ddp_bucket_size=20000"]),
        ("align", 2, [TP]),
        ("align", 4, [TP, "sequence_parallel=true", CP]),
        ("distill", 2, [TP]),
        ("distill", 4, [TP, "sequence_parallel=true", CP]),
        ("distill", 4, [PP, "micro_batch_size=2"]),
        ("distill", 2, [PP, "virtual_pipeline_model_parallel_size=2", "recompute_granularity=full"]),
        ("frozen", 4, [PP, "hybrid_layer_pattern=G-*|-M-", "recompute_granularity=full"]),
        ("experts", 2, ["expert_model_parallel_size=2", TP]),
        ("beside experts", 2, ["expert_model_parallel_size=2"]),
    ],
)
def test_a_layout_gives_the_numbers_of_one_process(objectives, objective, ranks, layout):
    assert_same(ranks, objectives[objective], layout)
