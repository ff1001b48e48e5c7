"""The planner's FLOPs and memory against what the operators really do."""

import itertools
import weakref

import pytest
import torch
import torch.nn.functional as F
from layout_runs import PRIMUS, objective_of
from support import FAMILIES, PUBLIC_FAMILIES, on_ranks
from teacher_cases import random_run
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from primus_hybrid import build_model, load_config
from primus_hybrid.planning.memory import MemoryModel
from primus_hybrid.planning.passes import step_flops


class LiveTensors(TorchDispatchMode):
    """The bytes of all storages that operators have returned and that are still alive, and their peak."""

    def __init__(self):
        super().__init__()
        self.sizes, self.live, self.peak = {}, 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in (result,) if isinstance(result, torch.Tensor) else tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and id(storage := tensor.untyped_storage()) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.live += storage.nbytes()
                weakref.finalize(storage, self.free, id(storage))
        self.peak = max(self.peak, self.live)
        return result

    def free(self, storage):
        self.live -= self.sizes.pop(storage)


def measured_peak(overrides):
    from primus_hybrid.data.samples import SyntheticSamples
    from primus_hybrid.model.optimizer import Optimizer
    from primus_hybrid.training.step import Stepper

    config = load_config("quickstart", overrides)
    samples = SyntheticSamples(config.model.vocab_size, config.training.seq_length, 0)
    with LiveTensors() as tensors:
        model = build_model(config)
        stepper = Stepper(model, Optimizer(model), samples, objective_of(model))
        tensors.peak = 0
        stepper.train(1, 1e-3)
    return tensors.peak


SIZES = {
    "short": ["seq_length=64", "micro_batch_size=1", "global_batch_size=4"],
    "long": ["seq_length=256", "micro_batch_size=2", "global_batch_size=4"],
    "wide": ["seq_length=128", "micro_batch_size=2", "global_batch_size=4", "hidden_size=256", "vocab_size=8000"],
}
SIZES["wide"] += ["ffn_hidden_size=768", "linear_key_head_dim=64", "linear_value_head_dim=64", "mamba_state_dim=64"]
VARIANTS = {
    "plain": (1, []),
    "recompute": (1, ["recompute_granularity=full"]),
    "TP": (2, ["tensor_model_parallel_size=2"]),
    "PP": (2, ["pipeline_model_parallel_size=2"]),
    "distributed-optimizer": (2, []),
}
LONG_CONTEXT = {
    "chunkwise": (2, ["context_parallel_size=2", "linear_cp_mode=chunkwise", "num_attention_heads=3"]),
    "selective": (1, ["recompute_granularity=selective", "recompute_modules=[mla,mlp]", "recompute_first_layers=6"]),
}
MUON = {"muon": (1, ["optimizer=muon"]), "muon-DP": (2, ["optimizer=muon"])}
MUON["muon-TP"] = (2, ["optimizer=muon", "tensor_model_parallel_size=2"])


def cases():
    """Each family meets each variant and each size, and each variant each size. The quick tier takes one a family."""
    sizes = list(SIZES)
    for (f, family), (v, variant) in itertools.product(enumerate([*FAMILIES, "llama_tiny"]), enumerate(VARIANTS)):
        quick = v == f % len(VARIANTS)
        yield pytest.param(family, sizes[(f + v) % len(sizes)], variant, marks=[] if quick else [pytest.mark.slow])
    for (f, family), (v, variant) in itertools.product(
        enumerate(["hylo_llama_kda_tiny", "ling_tiny"]), enumerate(MUON)
    ):
        yield pytest.param(family, ("short", "wide")[(f + v) % 2], variant, marks=pytest.mark.slow)
    for (f, family), (v, variant) in itertools.product(enumerate(PUBLIC_FAMILIES), enumerate(["plain", "TP"])):
        yield pytest.param(family, sizes[(f + v) % len(sizes)], variant, marks=pytest.mark.slow)
    for mixer, variant in [*itertools.product(["kda", "gdn", "mamba"], ["chunkwise"]), ("kda", "selective")]:
        yield pytest.param(f"hylo_llama_{mixer}_tiny", "long", variant, marks=pytest.mark.slow)


def predicted_over_measured(family, size, variant):
    ranks, layout = (VARIANTS | MUON | LONG_CONTEXT)[variant]
    overrides = [f"model={family}", "mock_data=true", *SIZES[size], *layout]
    config = load_config("quickstart", overrides)
    predicted = MemoryModel(config, ranks, gpu=False).peak(config.training.micro_batch_size).total
    return predicted / max(on_ranks(ranks, measured_peak, overrides))


@pytest.mark.parametrize(("family", "size", "variant"), list(cases()))
def test_predicted_memory_is_within_a_tenth_of_the_measured_peak(family, size, variant):
    assert predicted_over_measured(family, size, variant) == pytest.approx(1, abs=0.1)


@pytest.mark.slow
def test_so_is_that_of_the_layers_of_primus():
    overrides = [*PRIMUS, "mock_data=true", *SIZES["long"], "num_learned_positions=8192"]
    predicted = MemoryModel(load_config("quickstart", overrides), 1, gpu=False).peak(2).total
    assert predicted / max(on_ranks(1, measured_peak, overrides)) == pytest.approx(1, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "words"),
    [
        ("long", ["objective=align"]),
        ("wide", ["objective=distill"]),
        ("long", ["objective=distill", "freeze=[embedding,mlp.*,layers.0.*]"]),
        ("wide", ["objective=distill", "freeze=[embedding,gdn.q_proj]", "pipeline_model_parallel_size=2"]),
    ],
)
def test_so_is_that_with_a_teacher_and_frozen_tensors(tmp_path, size, words):
    teacher = random_run(tmp_path, "model=llama_tiny", *SIZES[size])
    overrides = ["model=hylo_llama_gdn_tiny", "mock_data=true", *SIZES[size], f"teacher={teacher}", *words]
    ranks = (config := load_config("quickstart", overrides)).parallel.ranks_per_replica
    predicted = MemoryModel(config, ranks, gpu=False).peak(config.training.micro_batch_size).total
    assert predicted / max(on_ranks(ranks, measured_peak, overrides)) == pytest.approx(1, abs=0.1)


def recurrence(q, k, v, decay, beta=None):
    """Token by token, with every contraction a matrix product, so that the counter sees it."""
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2)[..., None, :] for x in (q, k))
    state, outputs = torch.zeros(*v[:, 0].shape[:2], k.shape[-1], v.shape[-1], requires_grad=True), []
    for t in range(v.shape[1]):
        state, value = state * decay[:, t].exp().view(*state.shape[:2], -1, 1), v[:, t, :, None]
        if beta is not None:
            value = beta[:, t, :, None, None] * (value - k[:, t] @ state)
        state = state + k[:, t].mT @ value
        outputs.append((q[:, t] @ state)[:, :, 0])
    return torch.stack(outputs, 1)


def as_matrix_products(kernels):
    """The same functions without the extra work of chunking, or of attention's masked half."""

    def convolve(x, weight, bias, documents):
        # As a product, because torch's count of a convolution's backward pass ignores its groups.
        windows = F.pad(x, (0, 0, weight.shape[1] - 1, 0)).unfold(1, weight.shape[1], 1)
        return F.silu(torch.einsum("bscw,cw->bsc", windows, weight) + (0 if bias is None else bias))

    def delta_rule(q, k, v, decay, beta, documents, unit):
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        return recurrence(q * k.shape[-1] ** -0.5, k, v, decay, beta)

    def attend(q, k, v, scale, documents, window):
        q, k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2).transpose(1, 2) for x in (q, k, v))
        seen = [slice(max(t + 1 - window, 0) if window else 0, t + 1) for t in range(q.shape[2])]
        rows = [(q[:, :, t, None] @ k[:, :, s].mT * scale).softmax(-1) @ v[:, :, s] for t, s in enumerate(seen)]
        return torch.cat(rows, 2).transpose(1, 2)

    kernels.causal_conv, kernels.delta_rule, kernels.attention = convolve, delta_rule, attend
    kernels.state_space = lambda x, dt, a, b, c, d, _: recurrence(c, b, x * dt[..., None], dt * a) + d[:, None] * x


def counted_over_stated_flops(patterns):
    import numpy as np

    from primus_hybrid.model.batch import micro_batch

    ratios = {}
    for pattern, *overrides in patterns:
        settings = ["model=ling_tiny", f"hybrid_layer_pattern={pattern}", "kernel_backend=reference", *overrides]
        model = build_model(load_config("quickstart", [*settings, "mock_data=true", "vocab_size=128"]))
        tokens = np.arange(49)[None]
        batch = micro_batch(tokens, np.zeros(tokens.shape, bool), model.config, model.runtime)
        expected = model.losses(model.chunks[0], batch)[1]
        as_matrix_products(model.runtime.kernels)
        with FlopCounterMode(display=False) as counter:
            sums, losses = model.losses(model.chunks[0], batch)
            sums.sum().backward()
        torch.testing.assert_close(losses, expected)
        ratios[pattern, *overrides] = counter.get_total_flops() / 48 / model.shape.flops_per_token(48)
    return ratios


def test_flops_are_within_a_twentieth_of_an_operator_level_count():
    patterns = [[symbol * 2] for symbol in "KGM+*-E"]
    patterns += [["KK", "kda_two_stage_gates=true"], ["++", "q_lora_rank=64"], ["-/+E"]]
    patterns += [["**", "attention_windows=[7]", "attention_output_gate=true"], ["-E", "squared_relu=true"]]
    ratios = on_ranks(1, counted_over_stated_flops, patterns)[0]
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1), abs=0.05)


def counted_over_planned_step_flops(cases):
    import numpy as np

    from primus_hybrid.model.batch import micro_batch
    from primus_hybrid.model.objectives import run_stage
    from primus_hybrid.model.optimizer import Optimizer

    ratios, tokens = [], np.arange(49)[None]
    for overrides in cases:
        model = build_model(load_config("quickstart", [*overrides, "kernel_backend=reference", "seq_length=48"]))
        objective, chunk = objective_of(model), Optimizer(model).chunks[0]
        for runtime in (model.runtime, objective.teacher.runtime):
            as_matrix_products(runtime.kernels)
        batch = micro_batch(tokens, np.zeros(tokens.shape, bool), model.config, model.runtime)
        # torch does not count the product that adds to a weight's gradient in place.
        adding = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left[0] * left[1] * right[1]}
        with FlopCounterMode(display=False, custom_mapping=adding) as counter:
            total, _ = run_stage(objective, model, chunk, batch, train=True)
            total.backward() if total.requires_grad else None
        ratios.append(counter.get_total_flops() / 48 / step_flops(model.config))
    return ratios


@pytest.mark.slow
def test_so_are_those_of_a_step_with_a_teacher(tmp_path):
    sizes = ["model=llama_tiny", "vocab_size=1024", "mock_data=true"]
    student = [*sizes, "hybrid_layer_pattern=*-G-G-*-", f"teacher={random_run(tmp_path, *sizes)}"]
    cases = [["objective=align"], ["objective=distill"], ["objective=distill", "freeze=[embedding,mlp.*,layers.0.*]"]]
    ratios = on_ranks(1, counted_over_planned_step_flops, [student + case for case in cases])[0]
    assert ratios == pytest.approx([1] * len(cases), abs=0.05)
