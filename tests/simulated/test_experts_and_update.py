"""Our grouped product, routing, AdamW and TunableOp's set-up on the simulated GPU."""

import re

import pytest
from simulated_runs import MARKS, TINY, planned_over_allocated, two_steps

pytestmark = MARKS
OURS = {"grouped_product_kernel", "grouped_weight_gradient_kernel", "routing_kernel", "adamw_kernel"}
NOT_HOPPER = "from primus_hybrid.kernels.gpu import experts\nexperts.has_grouped_mm = lambda *_: False\n"
COUNT_WORK = """
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction
from primus_hybrid.model.optimizer import Optimizer
from primus_hybrid.training.step import Stepper
counts, launch = [0, 0], JITFunction.run
class Counting(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        tensors = sum(getattr(x, "is_cuda", False) for x in tree_leaves([args, out]))
        if tensors and not function.is_view:
            counts[0] += 1
            counts[1] += tensors
        return out
def counted_launch(*args, **kwargs):
    counts[0] += 1
    return launch(*args, **kwargs)
JITFunction.run = counted_launch
def count(owner, name):
    real = getattr(owner, name)
    def counted(*args):
        counts[:] = 0, 0
        with Counting():
            result = real(*args)
        print(name, "made", *counts)
        return result
    setattr(owner, name, counted)
count(Stepper, "accumulate_gradients"), count(Optimizer, "update")
"""
ONE_LAYER = [*TINY, "model=ling_tiny", "hybrid_layer_pattern=E"]


def work(run, name):
    """Operations on the GPU in the last step, and their tensors: `cat` launches once more for every so many."""
    return tuple(map(int, re.findall(rf"{name} made (\d+) (\d+)", run.result.out)[-1]))


@pytest.mark.parametrize("ranks", [1, 8])
def test_a_moe_layers_launches_do_not_grow_with_its_experts(ranks):
    words = [*ONE_LAYER, f"global_batch_size={2 * ranks}", f"expert_model_parallel_size={min(ranks, 4)}"]
    few, many = (
        two_steps(*words, f"num_experts={count}", first=NOT_HOPPER + COUNT_WORK, alone=ranks if ranks > 1 else None)
        for count in (16, 64)
    )
    assert work(few.assert_sound(1), "gradients") == work(many.assert_sound(1), "gradients")
    assert set(many.steps[1]["kernels"]) >= OURS


def test_each_can_be_switched_off():
    words = [*ONE_LAYER, "global_batch_size=2", "unfused=[experts,routing,optimizer]"]
    few, many = (two_steps(*words, f"num_experts={count}", first=NOT_HOPPER + COUNT_WORK) for count in (16, 64))
    assert work(few.assert_sound(1), "gradients") < work(many.assert_sound(1), "gradients")
    assert not OURS & set(many.steps[1]["kernels"])


def test_the_updates_launches_do_not_grow_with_the_tensors():
    short, long = (
        two_steps(*TINY, "global_batch_size=16", f"hybrid_layer_pattern={pattern}", first=COUNT_WORK, alone=8)
        for pattern in ("-", "-" * 12)
    )
    assert work(short.assert_sound(), "update") == work(long.assert_sound(), "update")


@pytest.mark.parametrize("name", ["kimi_linear_48B_BF16-pretrain", "ling_3_flash_BF16-pretrain"])
def test_planned_memory_holds_for_layers_of_full_size(name):
    words = [name, "mock_data=true", "tokenizer_model=null", "vocab_size=32000", "hybrid_layer_pattern=KE+E"]
    words += ["moe_swiglu_limits=[]", "moe_shared_swiglu_limits=[]", "pipeline_model_parallel_size=1"]
    words += ["micro_batch_size=4", "global_batch_size=32"]
    run = two_steps(*words, first=NOT_HOPPER, alone=8).assert_sound(expert_layers=2)
    assert 1.00 <= planned_over_allocated(run, *words, ranks=8) <= 1.05


SAY_WHETHER_SCALED = """
from primus_hybrid.training.callbacks.diagnostics import Diagnostics
def say(_, training):
    print("scaled:", training.stepper.optimizer.chunks[0].pending_scale is None)
Diagnostics.after_backward = say
"""


def test_gradients_are_scaled_beforehand_in_the_steps_whose_figures_are_read():
    run = two_steps(*TINY, "hybrid_layer_pattern=-", "diagnostics_interval=2", first=SAY_WHETHER_SCALED)
    assert re.findall(r"scaled: (\w+)", run.result.ok.out) == ["False", "True"]


AS_ON_ROCM = """
import types, torch
from primus_hybrid.training.callbacks import gemm_tuning
from primus_hybrid.training.step import Stepper
gemm_tuning.torch = types.SimpleNamespace(version=types.SimpleNamespace(hip="7.0"), cuda=torch.cuda)
def train(*args, real=Stepper.train, tunable=torch.cuda.tunable):
    print("tuning:", tunable.is_enabled(), tunable.tuning_is_enabled(), tunable.get_filename().split("/")[-1])
    tunable.enable(False)  # The stand-in cannot time a product.
    result = real(*args)
    tunable.enable(True)
    return result
Stepper.train = train
"""


def test_torchs_tunableop_is_told_to_tune_in_the_first_step_that_runs():
    run = two_steps(*TINY, "hybrid_layer_pattern=-", "train_iters=3", "iterations_to_skip=[1]", first=AS_ON_ROCM)
    assert re.findall("tuning: (.*)", run.result.ok.out) == ["True True rank-0.csv", "True False rank-0.csv"]
