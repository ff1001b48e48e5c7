"""Faults that other trainers have had, on one process."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import on_ranks, train

from primus_hybrid import build_model, load_config

EVERY_LAYER = ["model=ling_tiny", "hybrid_layer_pattern=KGM+*-E", "init_method_std=0.1"]


def model_with(*overrides):
    return build_model(load_config("quickstart", overrides))


def neighbours_effect():
    changes = {}
    for symbol in "KGM+*":
        model = model_with(f"hybrid_layer_pattern={symbol}-{symbol}", "init_method_std=0.1")
        generator = torch.Generator().manual_seed(0)
        for length in (1, 3, 63, 64, 65):
            first, other, second = (torch.randint(257, (1, n), generator=generator) for n in (length, length, 70))
            starts = torch.arange(length + 70)[None] == length
            alone = model.logits(second)
            packed = [model.logits(torch.cat([a, second], 1), starts)[:, length:] for a in (first, other)]
            leaking = model.logits(torch.cat([first, second], 1))[:, length:]
            changes[symbol, length] = [(logits - alone).abs().max().item() for logits in (*packed, leaking)]
    return changes


def test_a_document_does_not_see_the_one_before():
    for case, (first, other, without_boundary) in on_ranks(1, neighbours_effect)[0].items():
        assert max(first, other) < 1e-4 < 1e-2 < without_boundary, case


def through_the_loader(path, reset):
    from primus_hybrid.model.batch import micro_batch
    from primus_hybrid.training.corpus import open_corpus

    model = model_with(*EVERY_LAYER, f"train_data_path={path}", "seq_length=100", f"reset_at_documents={reset}")
    tokens, starts = open_corpus(model.config).train.read(0, 2)
    packed = model.losses(model.chunks[0], micro_batch(tokens, starts, model.config, model.runtime))[1].view(2, -1)
    errors = []
    for row in range(2):
        # Found from the text itself, not from the loader's own marks.
        ends = [0, *(np.flatnonzero(tokens[row, :-2] == 256) + 1), 100]
        for start, end in zip(ends, ends[1:], strict=False):  # noqa: RUF007
            sample = torch.from_numpy(tokens[row, start : end + 1])
            alone = F.cross_entropy(model.logits(sample[None, :-1])[0], sample[1:], reduction="none")
            errors.append((packed[row, start:end] - alone).abs().max().item())
    return errors


def test_documents_are_isolated_through_the_real_loader(tmp_path):
    path = tmp_path / "corpus.jsonl"
    path.write_text("".join(f'{{"text": "{"abcdefgh"[n % 8] * n}"}}\n' for n in (1, 2, 62, 63, 64, 9, 20, 5)))
    errors = on_ranks(1, through_the_loader, path, True)[0]
    assert len(errors) > 3
    assert max(errors) < 1e-4
    assert max(on_ranks(1, through_the_loader, path, False)[0]) > 1e-2


def packed_and_lone_mtp_sums():
    from primus_hybrid.model.batch import micro_batch

    model = model_with("model=ling_tiny", "hybrid_layer_pattern=K-/+E/+E", "init_method_std=0.1", "eod_mask_loss=true")
    tokens = np.random.default_rng(0).integers(257, size=(1, 61))
    cuts = [0, 1, 3, 20, 61]
    starts = np.isin(np.arange(61), cuts)[None]

    def sums(start, end):
        batch = micro_batch(tokens[:, start:end], starts[:, start:end], model.config, model.runtime)
        return torch.stack([model.losses(model.chunks[0], batch)[0].detach(), batch.weights.sum(1)])

    return sums(0, 61), sums(1, 3) + sums(3, 20) + sums(20, 61)


def test_mtp_targets_stop_at_a_documents_end():
    packed, alone = on_ranks(1, packed_and_lone_mtp_sums)[0]
    assert packed[1].tolist() == [1 + 16 + 40, 15 + 39, 14 + 38]
    torch.testing.assert_close(packed, alone)


def mtp_loss_and_its_definition():
    from primus_hybrid.model.batch import micro_batch

    model = model_with("hybrid_layer_pattern=-/-", "init_method_std=0.1")
    w = {name: tensor.requires_grad_() for name, tensor in model.whole_tensors().items()}
    tokens = torch.randint(257, (21,), generator=torch.Generator().manual_seed(0))
    batch = micro_batch(tokens[None].numpy(), np.zeros((1, 21), bool), model.config, model.runtime)
    ours = model.losses(model.chunks[0], batch)[0][1]
    ours.backward()

    def norm(x, name):
        return F.rms_norm(x, (128,), w[name], 1e-6)

    def mlp(x, at):
        y = norm(x, f"{at}.norm")
        return x + (F.silu(y @ w[f"{at}.gate_proj"].T) * (y @ w[f"{at}.up_proj"].T)) @ w[f"{at}.down_proj"].T

    trunk = norm(mlp(w["embedding"][tokens[:-2]], "layers.0"), "final_norm")
    joined = torch.cat([norm(w["embedding"][tokens[1:-1]], "mtp.0.enorm"), norm(trunk, "mtp.0.hnorm")], -1)
    state = norm(mlp(joined @ w["mtp.0.eh_proj"].T, "mtp.0.layers.0"), "mtp.0.final_norm")
    defined = F.cross_entropy(state @ w["embedding"].T, tokens[2:], reduction="sum")
    defined.backward()
    gradients = model.whole_tensors(lambda param: param.grad)
    return (
        ours.item(),
        defined.item(),
        {name: ((gradients[name] - w[name].grad).norm() / w[name].grad.norm()).item() for name in w},
    )


def test_the_mtp_head_is_lings():
    """transformers ignores MTP weights, so the judge is the published definition, written out."""
    ours, defined, errors = on_ranks(1, mtp_loss_and_its_definition)[0]
    assert ours == pytest.approx(defined, rel=1e-5)
    assert max(errors.values()) < 1e-4


def initial_weights(*overrides):
    return model_with(*EVERY_LAYER, *overrides).whole_tensors()


def test_initial_weights_depend_on_seed_and_name_alone_and_lie_in_their_ranges():
    weights = on_ranks(1, initial_weights)[0]
    split = on_ranks(4, initial_weights, "tensor_model_parallel_size=2", "pipeline_model_parallel_size=2")[0]
    assert all(torch.equal(split[name], tensor) for name, tensor in weights.items())
    assert not torch.equal(on_ranks(1, initial_weights, "seed=1")[0]["embedding"], weights["embedding"])
    for layer, (least, most) in enumerate([(0.003, 0.3), (0.003, 0.3), (0.001, 0.1)]):
        rates, steps = weights[f"layers.{layer}.A_log"].exp(), F.softplus(weights[f"layers.{layer}.dt_bias"])
        assert 1 <= rates.min() < rates.max() <= 16
        assert least <= steps.min() < steps.max() <= most
    assert weights["layers.5.up_proj"].std() == pytest.approx(0.1, rel=0.02)
    deviations = {"0.o_proj": 0.01, "1.v_conv": 0.1, "2.o_proj": 0.1, "2.x_conv": 0.29, "3.o_proj": 0.01}
    assert {name: weights[f"layers.{name}"].std() for name in deviations} == pytest.approx(deviations, rel=0.1)


def saved_weights(run):
    from primus_hybrid.checkpoint import open_checkpoint

    checkpoint = open_checkpoint(run)
    return {name: checkpoint.read(name) for name in checkpoint.specs}


def test_weight_decay_spares_norms_and_decay_parameters(tmp_path):
    for decay in (0, 10):
        train(tmp_path / str(decay), *EVERY_LAYER, "kda_gate_bias=true", "train_iters=1", f"weight_decay={decay}").ok
    without, strong = saved_weights(tmp_path / "0"), saved_weights(tmp_path / "10")
    for name, tensor in without.items():
        assert torch.equal(tensor, strong[name]) == (tensor.dim() == 1), name


def bf16_types():
    model = model_with(*EVERY_LAYER, "precision=bf16")
    return {piece.name for piece in model.param_slices if piece.param.dtype == torch.float32}, model.routers[
        0
    ].local_tokens_per_expert.dtype


def test_decay_parameters_and_router_state_keep_fp32_in_a_bf16_run(tmp_path):
    in_fp32, counts = on_ranks(1, bf16_types)[0]
    assert {name.split(".")[-1] for name in in_fp32} == {"A_log", "dt_bias", "D", "expert_bias"}
    assert counts == torch.int64
    train(tmp_path, *EVERY_LAYER, "precision=bf16", "train_iters=3").ok
    weights = saved_weights(tmp_path)
    for name in [*in_fp32, "embedding"]:
        assert not torch.equal(weights[name], weights[name].bfloat16().float()), name


def steps_beside_plain_pytorch():
    from primus_hybrid.data.samples import SyntheticSamples
    from primus_hybrid.model.optimizer import Optimizer
    from primus_hybrid.training.step import Stepper

    settings = ["hybrid_layer_pattern=K-", "seq_length=24", "micro_batch_size=2", "eod_mask_loss=true", "clip_grad=0.3"]
    model, plain, samples = model_with(*settings), model_with(*settings), SyntheticSamples(257, 24, 0)
    stepper = Stepper(model, Optimizer(model), samples)
    groups = [
        {"params": [p for p in plain.parameters() if p.dim() == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)
    ]
    adam = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.95))
    ours, theirs = [], []
    for step in range(4):
        result = stepper.train(step + 1, 1e-3)
        tokens, starts = map(torch.from_numpy, samples.read(8 * step, 8))
        counts = ~starts[:, 1:]
        loss = F.cross_entropy(plain.logits(tokens[:, :-1], starts[:, :-1])[counts], tokens[:, 1:][counts])
        adam.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.3)
        adam.step()
        ours += [result.loss, result.grad_norm]
        theirs += [loss.item(), norm.item()]
    return ours, theirs


def test_accumulation_masking_clipping_and_adamw_equal_a_plain_loop():
    ours, theirs = on_ranks(1, steps_beside_plain_pytorch)[0]
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert ours[0] == pytest.approx(math.log(257), abs=0.1)


def auxiliary_losses():
    from transformers.models.qwen3_next.modeling_qwen3_next import load_balancing_loss_func

    from primus_hybrid.compat.megatron import Router
    from primus_hybrid.model.batch import micro_batch

    model = model_with("model=qwen3_next_tiny", "hybrid_layer_pattern=GE", "init_method_std=0.3", "seq_length=24")
    (router,) = (module for module in model.chunks[0].modules() if isinstance(module, Router))
    seen, tokens = [], np.random.default_rng(0).integers(257, size=(3, 25))
    router.register_forward_pre_hook(lambda _, given: seen.append(F.linear(given[0], router.weight)))
    model.losses(model.chunks[0], micro_batch(tokens, np.zeros(tokens.shape, bool), model.config, model.runtime))
    experts, top_k = model.config.model.num_experts, model.config.model.moe_router_topk
    theirs = [load_balancing_loss_func((row,), experts, top_k) / top_k for row in seen[0].view(3, 24, experts)]
    return float(router.aux_loss_sum) / 72, float(sum(theirs) / 3)


@pytest.mark.slow
def test_the_auxiliary_loss_is_that_of_transformers_for_each_sample_over_the_experts_per_token():
    ours, theirs = on_ranks(1, auxiliary_losses)[0]
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert ours > 1.01  # Perfect balance gives 1.
