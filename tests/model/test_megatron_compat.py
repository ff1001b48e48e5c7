"""Our use of Megatron-Core. A test named `still_needed` fails once upstream no longer needs that workaround."""

import dataclasses

import pytest
import torch
from support import on_ranks

from primus_hybrid import build_model, load_config


def model_with(*overrides):
    return build_model(load_config("quickstart", overrides))


def error_without(owner, name, *overrides):
    import pkgutil

    setattr(pkgutil.resolve_name(owner), name, lambda *args: None)
    try:
        model_with(*overrides)
    except Exception as error:
        return type(error).__name__


def test_the_cpu_redirects_are_still_needed():
    assert on_ranks(1, error_without, "primus_hybrid.compat.cpu", "install")[0] in ("RuntimeError", "AssertionError")


def test_the_mtp_workaround_is_still_needed():
    place = ("primus_hybrid.recipe.runtime", "allow_mtp_without_transformer_engine")
    assert on_ranks(1, error_without, *place, "model=ling_tiny") == ["TypeError"]


def test_dropping_the_unused_head_is_still_needed():
    tied = ["hybrid_layer_pattern=K-/-", "pipeline_model_parallel_size=2"]
    assert on_ranks(2, error_without, "primus_hybrid.recipe.model", "drop_unused_head", *tied) == [
        None,
        "AssertionError",
    ]


def head_is_still_being_gathered():
    from primus_hybrid.data.samples import synthetic_samples
    from primus_hybrid.recipe import model as recipe
    from primus_hybrid.recipe.optimizer import Optimizer
    from primus_hybrid.training.step import Stepper

    seen = []
    late = ["overlap_param_gather=true", "ddp_bucket_size=1000", "untie_embeddings_and_output_weights=true"]
    model = model_with(*late, "hybrid_layer_pattern=-", "seq_length=8")
    stepper = Stepper(model, optimizer := Optimizer(model), synthetic_samples(257, 8, 0))
    buckets, wait = optimizer.chunks[0].param_to_bucket_group, recipe.await_weights
    recipe.await_weights = lambda head: (seen.append(buckets[head.weight].param_gather_handle is not None), wait(head))
    stepper.train(1, 1e-3)
    return seen


def test_waiting_for_the_output_head_is_still_needed():
    assert on_ranks(2, head_is_still_being_gathered) == [[True], [True]]


def torch_is_untouched():
    before = torch.zeros, torch.cuda.current_device, torch.Tensor.to
    model_with()
    return before == (torch.zeros, torch.cuda.current_device, torch.Tensor.to)


def test_the_cpu_redirects_leave_torchs_own_functions_alone():
    assert on_ranks(1, torch_is_untouched) == [True]


def through_megatrons_checkpoints(folder, save, *overrides):
    from megatron.core import dist_checkpointing

    model = model_with("model=ling_tiny", "hybrid_layer_pattern=KGM+*-E", *overrides)
    chunk = model.chunks[0]
    state = chunk.sharded_state_dict(metadata={"dp_cp_group": model.runtime.groups.dp_cp})
    state = {name: value for name, value in state.items() if "_extra_state" not in name}
    if save:
        dist_checkpointing.save(state, folder)
    else:
        chunk.load_state_dict(dist_checkpointing.load(state, folder), strict=False)
    return model.whole_tensors()


def test_the_sharded_state_dicts_reshard_through_megatrons_own_checkpoints(tmp_path):
    saved = on_ranks(2, through_megatrons_checkpoints, str(tmp_path), True, "tensor_model_parallel_size=2")[0]
    loaded = on_ranks(1, through_megatrons_checkpoints, str(tmp_path), False, "seed=9")[0]
    assert all(torch.equal(loaded[name], tensor) for name, tensor in saved.items())


def with_a_stand_in_engine():
    """Megatron's local modules behind the interface of its Transformer Engine provider."""
    from functools import partial
    from types import SimpleNamespace

    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

    from primus_hybrid.recipe.model import ParallelModel

    class Grouped(torch.nn.Module):
        def __init__(self, count, inputs, outputs, **_):
            super().__init__()
            for index in range(count):
                setattr(self, f"weight{index}", torch.nn.Parameter(torch.empty(outputs, inputs)))

        def forward(self, x, sizes):
            assert all(size % 16 == 0 for size in sizes)
            return torch.cat([part @ getattr(self, f"weight{i}").T for i, part in enumerate(x.split(sizes))]), None

    engine = SimpleNamespace(
        column_parallel_linear=lambda: ColumnParallelLinear,
        row_parallel_linear=lambda: RowParallelLinear,
        layer_norm=lambda rms_norm: lambda config, hidden_size, eps: torch.nn.RMSNorm(hidden_size, eps),
        grouped_mlp_modules=lambda grouped: partial(dict, submodules=SimpleNamespace(linear_fc1=Grouped)),
    )
    local = model_with("model=ling_tiny", "init_method_std=0.1")
    other = ParallelModel(local.config, dataclasses.replace(local.runtime, engine=engine))
    other.fill(other.initial_values)
    for module in other.chunks[0].modules():
        if hasattr(module, "alignment"):
            module.alignment = 16  # As under FP8.
    tokens = torch.arange(80).view(2, 40)
    for model in (local, other):
        model.logits(tokens).square().mean().backward()
    return [model.whole_tensors(lambda holder: holder.grad) for model in (local, other)]


def test_the_transformer_engine_wiring_gives_the_same_gradients():
    local, other = on_ranks(1, with_a_stand_in_engine)[0]
    assert other.keys() == local.keys()
    for name, gradient in local.items():
        assert (other[name] - gradient).norm() <= 1e-4 * gradient.norm(), name


def check_before_training(broken):
    from primus_hybrid import RunError
    from primus_hybrid.recipe.kernel_check import require_right_kernels

    model = model_with("model=ling_tiny", "hybrid_layer_pattern=KGM+E", "seq_length=40", "micro_batch_size=2")
    kernels = model.runtime.kernels
    if broken:
        right = kernels.state_space
        # The output is right, and every gradient a tenth too large.
        kernels.state_space = lambda *args: (y := right(*args)) + 0.1 * (y - y.detach())
    try:
        require_right_kernels(model.config, model.runtime)
    except RunError as error:
        return str(error)


@pytest.mark.parametrize("broken", [False, True])
def test_a_wrong_gradient_stops_a_run_before_its_first_step(broken):
    (message,) = on_ranks(1, check_before_training, broken)
    assert "state_space on 2 x 40 x 8 x 32 (gradient" in message if broken else message is None
