"""Gradients that go straight to `main_grad`, which matrices FP8 takes, and how the weights start."""

from unittest import mock

import numpy as np
import pytest
import torch
from fake_samples import FakeSamples
from support import cli, losses, on_ranks, train

from primus_hybrid import Objective, build_model, load_config
from primus_hybrid.kernels.check import relative_error

EVERY_LAYER = ["model=ling_tiny", "hybrid_layer_pattern=KGM+*-E/+-", "hardware=cpu", "seq_length=16"]
EVERY_LAYER += ["global_batch_size=4", "micro_batch_size=2", "untie_embeddings_and_output_weights=false"]


class Random(FakeSamples):
    def read(self, first, count):
        return np.random.default_rng(first).integers(257, size=(count, 17)), np.zeros((count, 17), bool)


def gradients(words, objective=None):
    model = build_model(load_config("quickstart", [*EVERY_LAYER, *words]))
    from primus_hybrid.model.optimizer import Optimizer
    from primus_hybrid.training.step import Stepper

    Stepper(model, Optimizer(model), Random(), objective).accumulate_gradients(1)
    return model.whole_tensors(lambda weight: getattr(weight, "main_grad", None))


class ScaledWithLogits(Objective):
    """The tied table gets its gradient in three ways, one of them through autograd."""

    def loss(self, head, batch):
        total, sums = super().loss(head, batch)
        return 3 * total + head.logits().square().sum(), sums


def worst_difference(words, objective):
    direct, plain = (gradients([*words, *more], objective) for more in ([], ["unfused=[weight_gradients]"]))
    assert direct.keys() == plain.keys() and all(gradient.any() for gradient in direct.values())
    return max(relative_error(direct[name], plain[name]) for name in plain)


@pytest.mark.parametrize(
    ("ranks", "words", "objective"),
    [(1, [], None), (2, ["use_distributed_optimizer=false", "ddp_bucket_size=30000"], ScaledWithLogits())],
    ids=["shipped", "own objective, overlapped"],
)
def test_direct_gradients_are_those_that_megatron_adds_up(ranks, words, objective):
    assert max(on_ranks(ranks, worst_difference, words, objective)) < 1e-5


def test_a_loss_that_is_scaled_against_the_promise_stops_the_run():
    plain = Objective.loss
    with (
        mock.patch.object(Objective, "loss", lambda *arguments: (2 * plain(*arguments)[0], {})),
        pytest.raises(RuntimeError, match="scaled after"),
    ):
        gradients([])


def test_decays_routers_routed_experts_and_the_head_stay_out_of_fp8():
    model = build_model(load_config("quickstart", [*EVERY_LAYER, "precision=fp8", "hybrid_layer_pattern=KGME"]))
    rows = {module.weight: module.fp8_rows for module in model.modules() if hasattr(module, "fp8_rows")}
    narrow = {it.name for it in model.param_slices if it.start < rows.get(it.param, 0) * it.param.shape[-1]}
    expected = {0: "q k v g o", 1: "q k v g o", 2: "z x B C o"}
    names = {f"layers.{layer}.{name}_proj" for layer, names in expected.items() for name in names.split()}
    assert narrow == names | {f"layers.3.shared_experts.{name}_proj" for name in ("gate", "up", "down")}


def test_emulated_fp8_trains_resumes_and_says_what_it_is(tmp_path):
    words = ["hybrid_layer_pattern=+-K-", "train_iters=4", "eval_iters=0"]
    train(tmp_path / "bf16", *words, "precision=bf16").ok
    assert "FP8 is emulated" in train(tmp_path / "fp8", *words, "precision=fp8", "exit_interval=2").ok.out
    cli("train", "--config", tmp_path / "fp8").ok
    assert losses(tmp_path / "fp8") != losses(tmp_path / "bf16") == pytest.approx(losses(tmp_path / "fp8"), abs=0.02)


@pytest.mark.parametrize(("method", "least", "most"), [("quiet", 0, 0.25), ("primus", 3, 10)])
def test_what_kda_adds_to_the_embedding_at_first(method, least, most):
    words = ["hardware=cpu", "hybrid_layer_pattern=K", f"init_method={method}"]
    model, ratios = build_model(load_config("quickstart", words)), []
    (layer,) = model.chunks[0].decoder.layers
    layer.register_forward_hook(
        lambda _, __, given, out: ratios.append(relative_error(out.detach(), given["hidden_states"].detach())),
        with_kwargs=True,
    )
    model.logits(torch.arange(64)[None])
    assert least < ratios[0] < most
