"""Alignment and distillation on the simulated GPU."""

import pytest
from simulated_runs import MARKS, planned_over_allocated, two_steps
from teacher_cases import random_run

pytestmark = MARKS
SIZES = ["hidden_size=1024", "ffn_hidden_size=2048", "vocab_size=32000", "num_attention_heads=16"]
STUDENT = ["hylo_llama_gdn_1B_BF16-pretrain", *SIZES, "hybrid_layer_pattern=+-G-", "mock_data=true"]
STUDENT += ["seq_length=4096", "micro_batch_size=8", "global_batch_size=64"]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    words = ["model=llama_1B", *SIZES, "hybrid_layer_pattern=*-*-"]
    return random_run(tmp_path_factory.mktemp("teacher"), *words, tokenizer=None)


@pytest.mark.parametrize(
    ("words", "exchanges"),
    [
        (["objective=align", "lr_multipliers=gdn.q_proj=2", "freeze=[gdn.k_proj,gdn.norm]"], 0),
        (["objective=distill"], 0),
        (["objective=distill", "precision=fp8", "freeze=[embedding,mlp.*]", "tensor_model_parallel_size=2"], 0),
        (["objective=distill", "pipeline_model_parallel_size=2"], 3),
    ],
    ids=["align", "distill", "frozen", "pipeline"],
)
def test_every_kernel_is_checked_and_the_plan_holds(teacher, words, exchanges):
    words = [*STUDENT, f"teacher={teacher}", *words]
    run = two_steps(*words, alone=8).assert_sound(exchanges=exchanges)
    assert 1.00 <= planned_over_allocated(run, *words, ranks=8) <= 1.10
