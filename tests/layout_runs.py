"""A few steps in some layout, held against one process from the same seed. The ranks talk as NCCL may at worst."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fake_samples import FakeSamples
from nccl_ordering import worst_nccl_ordering
from support import on_ranks

from primus_hybrid import load_config

MIXED = ["model=ling_tiny", "hybrid_layer_pattern=KEGM*-+/+E/+E", "untie_embeddings_and_output_weights=false"]
MIXED += ["mtp_loss_scaling_factor=3", "kda_gate_bias=true", "linear_num_value_heads=8", "linear_key_head_dim=16"]
MIXED += [
    "moe_swiglu_limits=[0.05,0,0.1]",
    "moe_shared_swiglu_limits=0.05",
    "rope_type=yarn",
    "rotary_scaling_factor=4",
]
OPTIONS = ["model=qwen3_next_tiny", "hybrid_layer_pattern=*EM*G-/*E", "attention_windows=[5,0,24]", "add_qkv_bias=true"]
OPTIONS += [
    "moe_latent_size=32",
    "moe_router_pre_softmax=true",
    "mamba_num_groups=1",
    "post_norm_attention_blocks=true",
]
OPTIONS += ["embedding_multiplier=3", "residual_multiplier=0.5", "logits_scaling=2", "qk_layernorm=false"]
OPTIONS += ["attention_multiplier=2"]
PRIMUS = ["model=hylo_llama_kda_tiny", "hybrid_layer_pattern=KM+EG*M-", "normalization=LayerNorm", "qk_layernorm=true"]
PRIMUS += ["mla_second_latent_norm=true", "mamba_pre_norm=false", "mamba_layernorm_epsilon=1e-3"]
PRIMUS += ["num_learned_positions=96", "num_experts=4", "moe_ffn_hidden_size=32"]
"""The layers that only Primus's own models have."""
MUON = ["optimizer=muon", "qk_clip_threshold=0.1", "qk_clip_interval=2"]
"""The threshold is one that some heads pass from the start."""
COMMON = ["seq_length=64", "micro_batch_size=4", "eod_mask_loss=true", "clip_grad=0.5"]
# AdamW magnifies the rounding of gradients that lie near its epsilon. At the default of 1e-8, that alone moves a later
# gradient norm by up to 2e-5 on some CPUs, although the first gradients agree to 4e-6.
COMMON += ["adam_eps=1e-6"]


class PackedSamples(FakeSamples):
    """Ragged documents, so that the ranks count unequal numbers of tokens. Two samples begin 37, 51 and 40 long."""

    samples_per_pass = 7

    def __init__(self, config):
        self.length = config.training.seq_length + 1

    def read(self, first, count):
        length = self.length
        generators = [np.random.default_rng(index) for index in range(first, first + count)]
        tokens = np.stack([(g.integers(1, 4, length).cumsum() + g.integers(257)) % 257 for g in generators])
        starts = np.stack([g.random(length) < 0.06 for g in generators])
        for row in range(count):
            if (index := (first + row) % 8) < 2:
                starts[row] = np.arange(length) == (37, 24)[index]
        return tokens, starts


def gather_gradients(model, optimizer):
    if optimizer.distributed:
        # Each rank holds the sum of its own share only.
        for chunk in optimizer.chunks:
            for buffer in chunk.buffers + chunk.expert_parallel_buffers:
                for bucket in buffer.buckets:
                    group = buffer.data_parallel_group
                    own = bucket.grad_data.chunk(group.size())[group.rank()].clone()
                    torch.distributed.all_gather_into_tensor(bucket.grad_data, own, group=group)
    return model.whole_tensors(lambda param: getattr(param, "main_grad", None))


def objective_of(model):
    from primus_hybrid.checkpoint import open_checkpoint
    from primus_hybrid.model.build import TAUGHT_OBJECTIVES
    from primus_hybrid.model.teacher import Teacher

    if not model.config.training.teacher:
        return None
    checkpoint = open_checkpoint(model.config.training.teacher)
    teacher = Teacher(checkpoint.config.model, checkpoint.read, "").build(model.config, model.runtime)
    return TAUGHT_OBJECTIVES[model.config.training.objective](model.config, teacher)


@worst_nccl_ordering()
def trajectory(overrides, steps=5):
    from primus_hybrid import build_model
    from primus_hybrid.compat.megatron import await_weights
    from primus_hybrid.model.optimizer import Optimizer
    from primus_hybrid.training.schedule import learning_rate
    from primus_hybrid.training.step import Stepper

    config = load_config("quickstart", [*COMMON, *overrides])
    model = build_model(config)
    optimizer = Optimizer(model)
    stepper = Stepper(model, optimizer, PackedSamples(config), objective_of(model))
    gradients = {}

    def keep_first_gradients():
        gradients.update(gradients or gather_gradients(model, optimizer))

    rates = {step: learning_rate(config.optimizer, step) for step in range(1, steps + 1)}
    results = [stepper.train(step, rate, after_backward=keep_first_gradients) for step, rate in rates.items()]
    sizes = [(PackedSamples(config), 5), (PackedSamples(config), 3)]
    nats, tokens, text = stepper.validate(sizes, lambda tokens, _: tokens[:, 1:] % 4).T
    val_loss = [*nats / tokens, *tokens, *text]
    # A late gather ends when a weight is first used, and validation does not use MTP's.
    for module in (module for chunk in model.chunks for module in chunk.modules()):
        await_weights(module)
    copies = {(piece.name, piece.region.offset): piece.view(piece.param).clone() for piece in model.param_slices}
    return [SimpleNamespace(**vars(result)) for result in results], gradients, val_loss, copies


@cache
def one_process(*overrides):
    return on_ranks(1, trajectory, overrides)[0]


def assert_same(ranks, model_overrides, layout_overrides):
    expected, expected_gradients, expected_val_loss, _ = one_process(*model_overrides)
    outcomes = on_ranks(ranks, trajectory, [*model_overrides, *layout_overrides])
    results, gradients, val_loss, _ = outcomes[0]
    assert gradients.keys() == expected_gradients.keys()
    for name, right in expected_gradients.items():
        assert (gradients[name] - right).norm() <= 1e-4 * right.norm(), name
    for result, right in zip(results, expected, strict=True):
        assert result.loss == pytest.approx(right.loss, abs=1e-5)
        assert result.grad_norm == pytest.approx(right.grad_norm, rel=1e-5)
        assert result.extras == pytest.approx(right.extras, abs=1e-5)
    assert val_loss == pytest.approx(expected_val_loss, abs=1e-5)
    assert_replicas_identical(outcomes)


def assert_replicas_identical(outcomes):
    seen = {}
    for *_, copies in outcomes:
        for place, values in copies.items():
            assert torch.equal(seen.setdefault(place, values), values), place[0]
