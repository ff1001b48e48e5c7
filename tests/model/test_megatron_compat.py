"""Our use of Megatron-Core. A test named `still_needed` fails once upstream no longer needs that workaround."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from support import ROOT, on_ranks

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
    place = ("primus_hybrid.model.runtime", "allow_mtp_without_transformer_engine")
    assert on_ranks(1, error_without, *place, "model=ling_tiny") == ["TypeError"]


def test_dropping_the_unused_head_is_still_needed():
    tied = ["hybrid_layer_pattern=K-/-", "pipeline_model_parallel_size=2"]
    assert on_ranks(2, error_without, "primus_hybrid.model.model", "drop_unused_head", *tied) == [
        None,
        "AssertionError",
    ]


def head_is_still_being_gathered():
    from primus_hybrid.data.samples import SyntheticSamples
    from primus_hybrid.model import model as recipe
    from primus_hybrid.model.optimizer import Optimizer
    from primus_hybrid.training.step import Stepper

    seen = []
    late = ["overlap_param_gather=true", "ddp_bucket_size=1000", "untie_embeddings_and_output_weights=true"]
    model = model_with(*late, "hybrid_layer_pattern=-", "seq_length=8")
    stepper = Stepper(model, optimizer := Optimizer(model), SyntheticSamples(257, 8, 0))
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


def padded_expert_products():
    from primus_hybrid.layers.feed_forward import TransformerEngineGroupedLinear

    def product(x, sizes):
        seen.extend(sizes)
        return torch.cat([part @ matrix.T for part, matrix in zip(x.split(sizes), weight, strict=True)]), None

    seen, counts = [], torch.tensor([5, 0, 16, 19])
    x, weight = torch.randn(40, 8, requires_grad=True), torch.randn(4, 3, 8, requires_grad=True)
    padded = TransformerEngineGroupedLinear.forward(SimpleNamespace(alignment=16, linear=product), x, counts)
    plain = torch.einsum("ti,toi->to", x, weight.repeat_interleave(counts, 0))
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.square().sum(), [x, weight])] for y in (padded, plain)))
    return seen


def test_padding_each_experts_tokens_for_fp8_changes_no_value():
    assert on_ranks(1, padded_expert_products) == [[16, 0, 16, 32]]


def imported_by_megatron(folder):
    code = "import sys; from primus_hybrid.compat.quiet import import_megatron; import_megatron(cpu=True);"
    code += "import primus_hybrid.model.model; assert 'mamba_ssm' not in sys.modules"
    return subprocess.run([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": f"{folder}:{ROOT}"}).returncode


@pytest.mark.slow
def test_an_installed_mamba_ssm_is_never_imported(tmp_path):
    (tmp_path / "mamba_ssm.py").write_text("import os\nos._exit(9)\n")
    assert imported_by_megatron(tmp_path) == 0


def expert_linears_beside_an_engine():
    from unittest import mock

    from primus_hybrid.layers import feed_forward
    from primus_hybrid.shapes.feed_forward import MLPShape

    found = []
    for hip, fp8, unfused in [(None, None, []), ("7.0", None, []), ("7.0", "hybrid", []), ("7.0", None, ["experts"])]:
        context = mock.MagicMock(megatron=mock.Mock(fp8=fp8, params_dtype=torch.bfloat16))
        context.kernels = SimpleNamespace(fuses=lambda name, off=unfused: name not in off)
        with mock.patch.object(torch.version, "hip", hip):
            experts = feed_forward.Experts(2, MLPShape(8, 8), context)
        found.append(isinstance(experts.in_proj, feed_forward.GroupedLinear))
    return found


def test_on_rocm_the_experts_take_transformer_engine_only_for_fp8():
    assert on_ranks(1, expert_linears_beside_an_engine) == [[False, True, False, False]]
