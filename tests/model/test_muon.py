"""Muon against torch's on each matrix alone, and QK-clip against the logits that attention then sees."""

import re
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from fake_samples import FakeSamples
from support import on_ranks
from torch.utils.flop_counter import FlopCounterMode

from primus_hybrid import build_model, load_config
from primus_hybrid.checkpoint.region import Region
from primus_hybrid.kernels import Documents, logits
from primus_hybrid.optim.shard import FlatRange
from primus_hybrid.shapes.optimizer import newton_schulz_flops

EVERY_LAYER = ["model=ling_tiny", "hybrid_layer_pattern=KEGM*-+/+E", "num_query_groups=2", "q_lora_rank=64"]
EVERY_LAYER += ["kda_two_stage_gates=true", "seq_length=32", "global_batch_size=4", "micro_batch_size=4"]
WITH_ADAMW = (
    r"embedding|output|.*(norm|_conv|_bias|A_log|\.D|router|\.[ab]_proj|dt_proj)|(layers.6|mtp.0.layers.0).g_proj"
)
RATE, DECAY = 0.01, 0.1


class Packed(FakeSamples):
    def read(self, first, count):
        random = np.random.default_rng(first)
        return random.integers(257, size=(count, 33)), random.random((count, 33)) < 0.1


def stepper_of(*overrides):
    from primus_hybrid.model.optimizer import Optimizer
    from primus_hybrid.training.step import Stepper

    model = build_model(load_config("quickstart", overrides))
    return Stepper(model, Optimizer(model), Packed())


def masters(optimizer):
    return {part.name: runs["weight"].view(part.region.shape).clone() for part, _, runs in optimizer.local_states()}


def rows_of_each_matrix(name, rows, model):
    """Written from the layouts of Megatron's and DeepSeek's fused projections."""
    index = torch.arange(rows)
    if name.endswith("qkv_proj"):
        heads = index.view(model.num_query_groups, model.num_attention_heads // model.num_query_groups + 2, -1)
        return [heads[:, :-2].flatten(), heads[:, -2].flatten(), heads[:, -1].flatten()]
    if name.endswith("kv_b_proj"):
        heads = index.view(model.num_attention_heads, -1)
        return [heads[:, : model.qk_head_dim].flatten(), heads[:, model.qk_head_dim :].flatten()]
    return list(index.split([model.kv_lora_rank, model.qk_pos_emb_head_dim])) if name.endswith("kv_a_proj") else [index]


def alone_under_torch(start, gradients, make_optimizer):
    weight = start.clone()
    optimizer = make_optimizer([weight])
    for weight.grad in gradients:
        optimizer.step()
    return weight


def errors_against_torch(precision):
    """For each logical matrix and other tensor, after three steps on the same gradients: how far ours is from torch's
    without its cast to bf16, and how far torch's own is, over the distance moved."""
    stepper = stepper_of(*EVERY_LAYER, "optimizer=muon", "qk_clip=false", "clip_grad=0", f"precision={precision}")
    model, start, gradients = stepper.model, masters(stepper.optimizer), []
    for step in (1, 2, 3):
        stepper.train(step, RATE)
        gradients.append(model.whole_tensors(lambda param: getattr(param, "main_grad", None)))
    ours, errors = masters(stepper.optimizer), []
    for name in gradients[0]:
        if re.fullmatch(WITH_ADAMW, name):
            decay = DECAY * (start[name].ndim > 1)
            parts, rule = [...], partial(torch.optim.AdamW, lr=RATE, betas=(0.9, 0.95), weight_decay=decay)
        else:
            parts = rows_of_each_matrix(name, len(start[name]), model.config.model)
            rule = partial(torch.optim.Muon, lr=RATE, weight_decay=DECAY, adjust_lr_fn="match_rms_adamw")
        for rows in parts:
            job = start[name][rows], [of_a_step[name][rows] for of_a_step in gradients], rule
            with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
                exact = alone_under_torch(*job)
            moved = (exact - job[0]).norm()
            errors.append(
                (name, *(float((x - exact).norm() / moved) for x in (ours[name][rows], alone_under_torch(*job))))
            )
    return errors


def test_each_matrix_moves_as_torchs_muon_moves_it_alone():
    errors = on_ranks(1, errors_against_torch, "fp32")[0]
    assert sum(".experts." in name for name, *_ in errors) >= 48
    assert [(name, ours) for name, ours, _ in errors if not ours < 1e-4] == []


def normuon_errors():
    """torch's Muon gives the orthogonal update. NorMuon's paper (arXiv 2510.05491) says what becomes of it."""
    settings = ["optimizer=muon", "muon_normalize_rows=true", "qk_clip=false", "clip_grad=0", "weight_decay=0"]
    stepper = stepper_of(*EVERY_LAYER, *settings)
    model, start, gradients = stepper.model, masters(stepper.optimizer), []
    for step in (1, 2, 3):
        stepper.train(step, RATE)
        gradients.append(model.whole_tensors(lambda param: getattr(param, "main_grad", None)))
    ours, errors = masters(stepper.optimizer), []
    for name in (name for name in gradients[0] if not re.fullmatch(WITH_ADAMW, name)):
        for rows in rows_of_each_matrix(name, len(start[name]), model.config.model):
            update = torch.zeros_like(start[name][rows])
            muon = torch.optim.Muon([update], lr=RATE, weight_decay=0, adjust_lr_fn="match_rms_adamw")
            epsilon = 1e-8 * RATE * 0.2 * max(update.shape) ** 0.5  # torch's update has been scaled by this.
            expected = plain = second_moment = 0
            for of_a_step in gradients:
                update.zero_().grad = of_a_step[name][rows]
                with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
                    muon.step()
                second_moment = 0.95 * second_moment + 0.05 * update.double().square().mean(1, keepdim=True)
                normalised = update / (second_moment.sqrt() + epsilon)
                expected, plain = (
                    expected + (normalised * update.norm() / normalised.norm()).nan_to_num(),
                    plain + update,
                )
            moved = ours[name][rows] - start[name][rows]
            errors.append((name, *(float((moved - x).norm() / x.norm()) for x in (expected, plain))))
    return errors


def test_normuon_evens_out_the_rows_of_torchs_update_and_keeps_its_norm():
    errors = on_ranks(1, normuon_errors)[0]
    assert [(name, error) for name, error, _ in errors if not error < 1e-4] == []
    assert max(from_muon for *_, from_muon in errors) > 0.1


def test_in_bf16_it_rounds_no_worse_than_torchs():
    """The iteration magnifies rounding, so two runs in bf16 can be a tenth apart and are each held against fp32."""
    errors = on_ranks(1, errors_against_torch, "bf16")[0]
    assert [(name, ours, theirs) for name, ours, theirs in errors if not ours < 1.5 * theirs + 1e-4] == []


def counted_over_stated_flops():
    stepper = stepper_of(*EVERY_LAYER, "optimizer=muon", "muon_num_ns_steps=1")
    stepper.accumulate_gradients(1)
    norm = float(stepper.optimizer.grad_norm())
    with FlopCounterMode(display=False) as counter:
        stepper.optimizer.update(RATE, norm)
    stated = sum(newton_schulz_flops(spec) for spec in stepper.model.shape.specs().values() if spec.is_linear_map)
    return counter.get_total_flops() / stated


def test_the_planner_counts_the_flops_of_the_iteration():
    assert on_ranks(1, counted_over_stated_flops)[0] == pytest.approx(1)


def explicit_logits(q, k, scale, documents, window=10**6):
    """Each head's largest, from the whole score matrix."""
    k = k.repeat_interleave(q.shape[2] // k.shape[2], 2)
    document = documents.starts.cumsum(1)
    seen = (document[:, :, None] == document[:, None]).tril().triu(1 - window)
    return (torch.einsum("bthd,bshd->hbts", q, k) * scale)[:, seen].amax(1)


@pytest.mark.parametrize("scores_at_once", [1, 600, 2**24])
@pytest.mark.parametrize("share_of_starts", [0, 0.15])
def test_the_largest_logit_counts_only_the_pairs_that_attention_sees(monkeypatch, scores_at_once, share_of_starts):
    monkeypatch.setattr(logits, "SCORES_AT_ONCE", scores_at_once)
    generator = torch.Generator().manual_seed(0)
    q, k = (torch.randn(3, 37, heads, 8, generator=generator) for heads in (6, 2))
    starts = torch.rand(3, 37, generator=generator) < share_of_starts
    starts[:, 0] = True
    documents = Documents(starts, torch.device("cpu"))
    torch.testing.assert_close(logits.largest_logits(q, k, 0.3, documents), explicit_logits(q, k, 0.3, documents))
    torch.testing.assert_close(logits.largest_logits(q, k, 0.3, documents, 2), explicit_logits(q, k, 0.3, documents, 2))


def logits_around_a_clip(overrides):
    """Of one batch, before and after a step that changes nothing but by clipping half of the heads."""
    settings = ["seq_length=32", "global_batch_size=4", "micro_batch_size=4", "init_method_std=0.2", *overrides]

    def twice(*more):
        stepper, seen = stepper_of(*settings, *more), []
        kernels = stepper.model.runtime.kernels
        attend = type(kernels).attention.__get__(kernels)

        def attention(q, k, v, scale, documents, window):
            seen.append(explicit_logits(q.detach(), k.detach(), scale, documents))
            return attend(q, k, v, scale, documents, window)

        kernels.attention = attention
        results = [stepper.train(1, 0.0) for _ in range(2)]
        return *seen, results[0].extras

    threshold = float(twice()[0].quantile(0.5))
    return threshold, *twice("qk_clip=true", "qk_clip_interval=1", f"qk_clip_threshold={threshold}")


@pytest.mark.parametrize(
    "overrides",
    [["*-", "num_query_groups=4"], ["*-", "num_query_groups=2"], ["+-", "q_lora_rank=null"], ["+-", "q_lora_rank=32"]],
    ids=["own keys", "shared keys", "MLA", "MLA with a query latent"],
)
def test_qk_clip_brings_each_loud_head_to_the_threshold_and_leaves_the_others(overrides):
    words = [f"hybrid_layer_pattern={overrides[0]}", "num_attention_heads=4", *overrides[1:]]
    threshold, before, after, extras = on_ranks(1, logits_around_a_clip, words)[0]
    assert (before > threshold).sum() == 2
    torch.testing.assert_close(after, before.clamp(max=threshold))
    assert extras["max_attention_logit"] == pytest.approx(float(before.max()))


def keys_around_a_clip_with_frozen_queries():
    from primus_hybrid.model.optimizer import Optimizer
    from primus_hybrid.training.step import Stepper

    words = ["hybrid_layer_pattern=+-", "q_lora_rank=null", "seq_length=32", "optimizer=muon", "qk_clip_interval=1"]
    model = build_model(load_config("quickstart", [*words, "qk_clip_threshold=1e-3"]))
    next(part for part in model.param_slices if part.name == "layers.0.q_proj").param.requires_grad_(False)
    before = model.whole_tensors()["layers.0.kv_b_proj"]
    result = Stepper(model, Optimizer(model), Packed()).train(1, 0.0)
    return before, model.whole_tensors()["layers.0.kv_b_proj"], result.extras["max_attention_logit"]


def test_qk_clip_spares_the_keys_of_a_frozen_query():
    before, after, logit = on_ranks(1, keys_around_a_clip_with_frozen_queries)[0]
    assert logit > 1e-3 and after.equal(before)


@pytest.mark.parametrize("region", [Region((0, 3), (4, 3)), Region((2, 0), (2, 6))], ids=["columns", "rows"])
def test_a_place_names_any_run_of_a_block(region):
    matrix = torch.arange(24).view(4, 6)
    for first in range(region.size):
        for size in range(1, region.size - first + 1):
            views = FlatRange(region, first, size).views(matrix)
            assert torch.cat([view.flatten() for view in views]).equal(matrix[region.slices].flatten()[first:][:size])
