"""`freeze`, `lr_multipliers` and `relative_lr`."""

import sys
from functools import partial

import pytest
import torch
from support import losses, on_ranks, train
from teacher_cases import moved, random_run, weights

from primus_hybrid import UserError, load_config
from primus_hybrid.checkpoint import open_checkpoint
from primus_hybrid.planning.checks import check_run

MODEL = ["model=ling_tiny", "hybrid_layer_pattern=G-+E", "ffn_hidden_size=64", "num_experts=8"]
FREEZE = "freeze=[embedding,gdn.k_*,mlp.*,*.expert_bias,moe.experts.1.*,layers.2.q_proj]"
CLIP = ["qk_clip=true", "qk_clip_threshold=0.01", "qk_clip_interval=1"]
ONE_STEP = ["train_iters=1", "lr_warmup_iters=1", "lr=0.01", "clip_grad=0"]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return random_run(tmp_path_factory.mktemp("start"), *MODEL)


def is_frozen(name):
    whole = ("embedding", "layers.0.k_proj", "layers.0.k_conv", "layers.2.q_proj", "layers.3.expert_bias")
    return name in whole or name.startswith(("layers.1.", "layers.3.experts.1."))


@pytest.mark.parametrize(
    "words",
    [
        ["recompute_granularity=full"],
        pytest.param(["optimizer=muon", "--nproc", 2], marks=pytest.mark.slow),
        pytest.param(["precision=bf16"], marks=pytest.mark.slow),
    ],
)
def test_frozen_tensors_keep_every_bit_and_have_no_state(tmp_path, start, words):
    train(tmp_path, f"load={start}", "train_iters=2", FREEZE, *CLIP, *words).ok
    checkpoint = open_checkpoint(tmp_path)
    moving = {name for name in checkpoint.specs if not is_frozen(name)}
    assert moved(start, tmp_path) == moving == set(filter(checkpoint.has_state, checkpoint.specs))


def first_gradients(*overrides):
    from layout_runs import trajectory

    results, gradients, *_ = trajectory([*MODEL, *overrides], steps=1)
    return results[0].grad_norm, gradients


def free_and_frozen():
    return first_gradients(), first_gradients(FREEZE)


def test_the_others_keep_their_gradients_and_alone_make_the_norm():
    (_, free), (norm, frozen) = on_ranks(1, free_and_frozen)[0]
    assert not {"embedding", "layers.1.up_proj", "layers.1.norm"} & frozen.keys()
    moving = [name for name in free if not is_frozen(name)]
    torch.testing.assert_close([frozen[name] for name in moving], [free[name] for name in moving])
    assert norm == pytest.approx(sum(free[name].double().square().sum() for name in moving).sqrt().item(), rel=1e-5)


def test_each_tensor_moves_by_its_own_factor(tmp_path):
    start = random_run(tmp_path / "start", "model=gdn_tiny", "hybrid_layer_pattern=G-", "ffn_hidden_size=64")
    rates = ["relative_lr=true", "lr_multipliers=[gdn.*=2,layers.0.k_*=0.5]", "freeze=gdn.v_proj"]
    for name, own in {"plain": [], "own": rates}.items():
        train(tmp_path / name, f"load={start}", *ONE_STEP, "optimizer=muon", *own).ok
    before, plain, own = map(weights, (start, tmp_path / "plain", tmp_path / "own"))
    for name, old in before.items():
        factor = {"layers.0.k_proj": 0.5, "layers.0.k_conv": 0.5, "layers.0.v_proj": 0}.get(name, 1 + ("s.0." in name))
        expected = old + (plain[name] - old) * factor * old.square().mean().sqrt()
        torch.testing.assert_close(own[name], expected, rtol=1e-6, atol=1e-7, msg=name)


@pytest.mark.slow
def test_a_tensor_that_thaws_starts_its_moments_afresh_and_resumes_exactly(tmp_path, start):
    first, whole, cut = (tmp_path / name for name in ("first", "whole", "cut"))
    train(first, f"load={start}", "train_iters=3", "freeze=[gdn.k_proj,mlp.*]").ok
    train(first, f"load={start}", "train_iters=4", "freeze=[]").refused("freeze was", "branch=")
    words = [f"load={first}", "train_iters=3", "lr=0.01", "lr_warmup_iters=1", "weight_decay=0", "adam_eps=1e-20"]
    train(whole, *words).ok
    train(cut, *words, "exit_interval=1").ok
    # AdamW's first step moves every value by the rate.
    steps = {name: (weights(cut)[name] - weights(first)[name]).abs() for name in ("layers.0.k_proj", "layers.0.q_proj")}
    assert steps["layers.0.k_proj"].aminmax() == pytest.approx((0.01, 0.01), rel=1e-3)
    assert steps["layers.0.q_proj"].median() < 0.008
    train(cut, *words).ok
    assert losses(cut) == losses(whole)
    assert not moved(cut, whole)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("freeze=layers.*.up_prj", r"matches no tensor. The nearest name is layers.1.up_proj"),
        ("freeze=[kda.*]", "kinds of layer are gdn, mlp, mla, moe"),
        ("lr_multipliers=gdn.qproj=2", "The nearest name is gdn.q_proj"),
        ("lr_multipliers=gdn.q_proj", "is not PATTERN=FACTOR"),
        ("lr_multipliers=gdn.*=0", "freeze holds a tensor still"),
        ("freeze=*", "leaves nothing to train"),
    ],
)
def test_a_pattern_that_cannot_be_meant_is_refused(word, message):
    with pytest.raises(UserError, match=message):
        check_run(load_config("quickstart", [*MODEL, word]), 1)


def gradients_after_a_callback_froze_the_embedding(*overrides, with_workaround=True):
    from layout_runs import PackedSamples

    from primus_hybrid import build_model
    from primus_hybrid.model.optimizer import Optimizer
    from primus_hybrid.training.step import Stepper

    if not with_workaround:
        sys.modules["primus_hybrid.model.model"].recompute_after_frozen_embedding = lambda chunk: None
    model = build_model(config := load_config("quickstart", [*MODEL, "seq_length=32", *overrides]))
    model.chunks[0].embedding.requires_grad_(False)
    Stepper(model, Optimizer(model), PackedSamples(config)).accumulate_gradients(1)
    return model.whole_tensors(lambda param: getattr(param, "main_grad", None))


@pytest.mark.slow
def test_recompute_loses_no_gradient_after_an_embedding_that_a_callback_froze():
    plain = on_ranks(1, gradients_after_a_callback_froze_the_embedding)[0]
    again = on_ranks(1, gradients_after_a_callback_froze_the_embedding, "recompute_granularity=full")[0]
    torch.testing.assert_close(again, plain)
    bare = partial(gradients_after_a_callback_froze_the_embedding, with_workaround=False)
    assert not on_ranks(1, bare, "recompute_granularity=full")[0]["layers.0.o_proj"].any(), "no longer needed"
