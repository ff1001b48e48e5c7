"""The balancing of experts under loss masks and padding."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from layout_runs import gather_gradients
from support import on_ranks

from primus_hybrid import load_config
from primus_hybrid.data.chat.packing import PADDING, TEXT, UNSCORED
from primus_hybrid.data.samples import Rows, Samples

LENGTHS = (33, 9, 20, 14)
"""Of the conversations in tokens. The first fills a sample of 32 positions exactly."""
COMMON = ["global_batch_size=4", "micro_batch_size=4", "init_method_std=0.3", "adam_eps=1e-6", "moe_aux_loss_coeff=0.5"]
WITH_BIAS = ["model=ling_tiny", "hybrid_layer_pattern=KE+E/+E", "moe_router_bias_update_rate=0.05"]
WITH_BIAS += ["qk_clip=true", "qk_clip_threshold=0.1", "qk_clip_interval=1"]


class Conversations(Samples):
    """One in each sample, whose last `reply` tokens carry loss."""

    samples_per_pass = len(LENGTHS)

    def __init__(self, seq_length, reply):
        self.seq_length, self.reply = seq_length, reply

    def row(self, index):
        size, places = LENGTHS[index % len(LENGTHS)], np.arange(self.seq_length + 1)
        tokens = np.full(len(places), 256)
        tokens[:size] = np.random.default_rng(index).integers(256, size=size)
        kinds = np.select([places >= size, places >= size - self.reply], [PADDING, TEXT], UNSCORED)
        return Rows(tokens, np.isin(places, (0, size)), kinds.astype(np.int8))

    def sample(self, index):
        return self.row(index)[:2]


def stepper_of(overrides, reply=4):
    from primus_hybrid import build_model
    from primus_hybrid.model.optimizer import Optimizer
    from primus_hybrid.training.step import Stepper

    model = build_model(load_config("quickstart", [*COMMON, *overrides]))
    return Stepper(model, Optimizer(model), Conversations(model.config.training.seq_length, reply))


def router_gradients(reply):
    """What the auxiliary loss adds to the router's gradient, and its value, by us and by transformers."""
    from transformers.models.qwen3_next.modeling_qwen3_next import load_balancing_loss_func

    gradients, inputs = [], []
    for coefficient in (0, 100):
        words = ["model=qwen3_next_tiny", "hybrid_layer_pattern=GE", "seq_length=40"]
        stepper = stepper_of([*words, f"moe_aux_loss_coeff={coefficient}"], reply)
        (router,) = stepper.model.routers
        router.register_forward_pre_hook(lambda _, given: inputs.append(given[0].detach()))
        logged = stepper.accumulate_gradients(1)[-2].item()
        gradients.append(gather_gradients(stepper.model, stepper.optimizer)["layers.1.router"])
    weight, model = router.weight.detach().requires_grad_(), stepper.config.model
    experts, top_k, theirs = model.num_experts, model.moe_router_topk, 0
    for logits, size in zip(F.linear(inputs[-1], weight).view(4, 40, experts), LENGTHS, strict=True):
        has_target = torch.arange(40)[None] < size - 1
        share = (size - 1) / (sum(LENGTHS) - len(LENGTHS))
        theirs += share * load_balancing_loss_func((logits,), experts, top_k, has_target) / top_k
    theirs.backward()
    return (gradients[1] - gradients[0]) / 100, weight.grad, logged, theirs.item()


@pytest.mark.parametrize("reply", [1, 8])
def test_the_auxiliary_loss_has_transformers_value_and_gradient_under_any_mask(reply):
    ours, theirs, logged, value = on_ranks(1, router_gradients, reply)[0]
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()
    assert logged == pytest.approx(value, rel=1e-5)


def figures(overrides):
    stepper = stepper_of([*WITH_BIAS, *overrides])
    results = [stepper.train(step, 1e-3) for step in (1, 2, 3)]
    return [figure for result in results for figure in (result.loss, result.grad_norm, *result.extras.values())]


@pytest.fixture(scope="module")
def least_padded():
    return on_ranks(1, figures, ["seq_length=32"])[0]


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, "micro_batch_size=1 recompute_granularity=full"),
        pytest.param(2, "micro_batch_size=2 expert_model_parallel_size=2", marks=pytest.mark.slow),
        pytest.param(2, "micro_batch_size=1 pipeline_model_parallel_size=2", marks=pytest.mark.slow),
        pytest.param(4, "micro_batch_size=1 context_parallel_size=4", marks=pytest.mark.slow),
        pytest.param(2, "context_parallel_size=2 expert_model_parallel_size=2", marks=pytest.mark.slow),
        pytest.param(4, "context_parallel_size=2 tensor_model_parallel_size=2", marks=pytest.mark.slow),
    ],
)
def test_padding_changes_no_figure_of_a_step_in_any_layout(least_padded, ranks, layout):
    padded = on_ranks(ranks, figures, ["seq_length=96", *layout.split()])[0]
    assert padded == pytest.approx(least_padded, rel=1e-4)


def bias_moves_when_the_first_router_is_frozen():
    from primus_hybrid import build_model
    from primus_hybrid.model.optimizer import Optimizer
    from primus_hybrid.training.step import Stepper

    model = build_model(load_config("quickstart", [*COMMON, *WITH_BIAS, "seq_length=32"]))
    model.routers[0].weight.requires_grad_(False)
    Stepper(model, Optimizer(model), Conversations(32, 4)).train(1, 1e-3)
    return [bool(router.expert_bias.any()) for router in model.routers]


def test_a_router_that_a_program_freezes_keeps_its_bias():
    assert on_ranks(1, bias_moves_when_the_first_router_is_frozen)[0] == [False, True, True]
