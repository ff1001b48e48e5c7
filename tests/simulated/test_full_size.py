"""Full-size models on the simulated GPU, and the planner's memory against what torch's allocator hands out."""

import re

import pytest
from simulated_runs import MARKS, Run, plan, planned_over_allocated, read_report, simulate, two_steps
from support import records

from primus_hybrid.config import catalog, load_config
from primus_hybrid.config.schema import FUSIONS

pytestmark = MARKS
MAIN = "hylo_llama_kda_1B_BF16-pretrain.yaml"
DENSE = [name for name in catalog.experiment_names() if re.search("(_1B_BF16|_1B_FP8|mamba_370M_BF16)-pretrain", name)]
CASES = [(name, True, "hopper_workaround=false") for name in DENSE]
"""The experiment, whether it takes the largest micro-batch that fits or one of 1, and a setting."""
CASES += [("hylo_llama_mamba_1B_BF16-pretrain", True, "hopper_workaround=true")]
CASES += [("mamba_370M_BF16-pretrain", False, "hopper_workaround=true")]
CASES += [("gdn_1B_BF16-pretrain", True, "keep_scan_states=true"), (MAIN, False, "keep_scan_states=true")]
CASES += [(MAIN, False, f"unfused=[{','.join(FUSIONS)}]")]


def test_the_main_command_launches_only_kernels_that_it_checked(tmp_path):
    words = ["train_iters=2", "global_batch_size=4", "save_checkpoints=false", f"run_dir={tmp_path / 'run'}"]
    result = simulate("--report", tmp_path / "report", "primus-cli", "train", "--config", MAIN, *words)
    run = Run(result, read_report(tmp_path / "report")).assert_sound()
    for part in ("kda", "conv_split", "layer_norm_bwd", "norm_kernel", "rope", "swiglu", "running_decay", "log_sum"):
        assert any(part in name for name in run.steps[0]["kernels"]), part
    assert 1.00 <= planned_over_allocated(run, MAIN, *words) <= 1.03
    assert "step 2/2  simulated" in result.out and "tokens/s" not in result.out
    assert [record["simulated"] for record in records(tmp_path / "run")] == [True, True]


@pytest.mark.parametrize(("name", "largest", "setting"), CASES)
def test_planned_memory_is_the_allocated_peak(name, largest, setting):
    size = plan(name, "mock_data=true", setting).max_micro_batch_size if largest else 1
    # With the planner's budget, the run makes the planner's choice about the scans' states.
    words = ["mock_data=true", "hardware=h100", setting, f"micro_batch_size={size}", f"global_batch_size={size}"]
    run = two_steps(name, *words).assert_sound()
    assert 1.00 <= planned_over_allocated(run, name, *words) <= 1.03


def test_a_micro_batch_beyond_the_gpus_memory_gets_advice():
    words = ["hybrid_layer_pattern=----", "micro_batch_size=64", "global_batch_size=64", "--force"]
    two_steps(MAIN, *words).result.refused("Out of memory at micro_batch_size=64", code=1)


def test_an_overlay_states_the_memory_that_the_allocator_hands_out():
    overlay = load_config("MI300X/gdn_300M_BF16-pretrain.yaml")
    words = ["hardware=h100", "keep_scan_states=true", "overlap_grad_reduce=false", "mock_data=true"]
    size = overlay.training.micro_batch_size
    words += [f"micro_batch_size={size}", f"global_batch_size={8 * size}"]
    run = two_steps("gdn_300M_BF16-pretrain", *words, alone=8).assert_sound()
    assert 1.00 <= overlay.annotation.peak_gib * 2**30 / run.peak <= 1.03
