"""The figures of each layer, and the z-loss."""

import pytest
import torch
from fla.ops.kda.naive import naive_recurrent_kda
from fla.ops.simple_gla.naive import naive_recurrent_simple_gla
from support import on_ranks, records, train

from primus_hybrid import build_model, load_config
from primus_hybrid.checkpoint import open_checkpoint
from primus_hybrid.kernels.states import delta_rule_state, state_space_state

MODEL = ["model=ling_tiny", "hybrid_layer_pattern=KGM+E/-", "hidden_size=64", "adam_eps=1e-6", "z_loss_coeff=0.01"]
RUN = [*MODEL, "train_iters=2", "save_interval=1", "diagnostics_interval=2"]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    train(run := tmp_path_factory.mktemp("alone"), *RUN).ok
    return run


def by_layer(record, kind):
    return {name.partition("/")[2]: value for name, value in record.items() if name.startswith(f"{kind}/")}


def test_the_figures_are_those_of_the_weights_and_add_up(alone, tmp_path):
    first, second = records(alone)
    assert not by_layer(first, "grad_norm")
    assert sum(norm**2 for norm in by_layer(second, "grad_norm").values()) ** 0.5 == pytest.approx(second["grad_norm"])
    before = open_checkpoint(f"{alone}@1")
    weights = torch.cat([before.read(name).flatten() for name in before.specs if name.startswith("layers.2.")])
    assert second["weight_norm/layers.2"] == pytest.approx(weights.double().norm().item())
    assert list(by_layer(second, "decay")) == list(by_layer(second, "state_rms")) == [f"layers.{n}" for n in range(3)]
    assert all(0 < kept < 1 for kept in by_layer(second, "decay").values())
    assert by_layer(second, "expert_load") == {"layers.4": pytest.approx(second["expert_load"])}
    assert "mtp.0.layers.0" in by_layer(second, "output_rms")
    train(tmp_path, *RUN, "diagnostics_interval=0").ok
    assert records(tmp_path)[1]["grad_norm"] == second["grad_norm"]


@pytest.mark.parametrize(
    "layout",
    [
        "--nproc=2 tensor_model_parallel_size=2 recompute_granularity=full",
        pytest.param("--nproc=2 expert_model_parallel_size=2", marks=pytest.mark.slow),
        pytest.param("--nproc=4 context_parallel_size=2 pipeline_model_parallel_size=2", marks=pytest.mark.slow),
    ],
)
def test_no_layout_changes_them(alone, tmp_path, layout):
    train(tmp_path, *RUN, *layout.split()).ok
    expected, found = (
        {k: v for k, v in records(run)[1].items() if "/" in k or "loss" in k} for run in (alone, tmp_path)
    )
    assert found == pytest.approx(expected, rel=5e-5)


def test_the_states_are_those_of_flas_references():
    generator = torch.Generator().manual_seed(0)
    q, k, v, decay = (torch.randn(37, 2, width, generator=generator) for width in (8, 8, 4, 8))
    k, decay, beta = torch.nn.functional.normalize(k, dim=-1), -decay.abs() / 9, torch.rand(37, 2, generator=generator)
    _, state = naive_recurrent_kda(*(x[None] for x in (q, k, v, decay, beta)), output_final_state=True)
    torch.testing.assert_close(delta_rule_state(q, k, v, decay, beta).transpose(0, 1), state[0], atol=1e-5, rtol=1e-4)
    a = -torch.tensor([0.1, 0.5])
    _, state = naive_recurrent_simple_gla(*(x[None] for x in (q, k, v * beta[..., None], beta * a)))
    torch.testing.assert_close(state_space_state(v, beta, a, k, q).transpose(0, 1), state[0], atol=1e-5, rtol=1e-4)


def z_loss_gradients():
    from primus_hybrid.data.samples import SyntheticSamples
    from primus_hybrid.model.optimizer import Optimizer
    from primus_hybrid.training.step import Stepper

    words = ["hybrid_layer_pattern=K-", "z_loss_coeff=0.5", "seq_length=16", "global_batch_size=4", "hardware=cpu"]
    config, samples = load_config("quickstart", [*words, "reset_at_documents=false"]), SyntheticSamples(257, 16, 0)
    plain, tokens = build_model(config), torch.from_numpy(samples.read(0, 4)[0])
    logits = plain.logits(tokens[:, :-1]).flatten(0, 1)
    loss, z_loss = (
        torch.nn.functional.cross_entropy(logits, tokens[:, 1:].flatten()),
        logits.logsumexp(-1).square().mean(),
    )
    (loss + 0.5 * z_loss).backward()
    model, found = build_model(config), {}
    result = Stepper(model, Optimizer(model), samples).train(
        1, 0, after_backward=lambda: found.update(model.whole_tensors(lambda weight: weight.main_grad))
    )
    assert (result.loss, result.extras["z_loss"]) == pytest.approx((loss.item(), z_loss.item()))
    torch.testing.assert_close(found, plain.whole_tensors(lambda weight: weight.grad), atol=1e-5, rtol=1e-4)


def test_the_z_loss_has_the_gradients_that_autograd_gives():
    on_ranks(1, z_loss_gradients)
