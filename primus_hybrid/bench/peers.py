"""The same model and step in other people's code: transformers' classes on a CPU, and FLA's on a GPU."""

import contextlib
import dataclasses
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from primus_hybrid.bench.device import activation_type, open_device, open_kernels, seconds_for
from primus_hybrid.compat.quiet import import_megatron
from primus_hybrid.config import Config, ModelConfig
from primus_hybrid.convert.hf.configs import hf_config, model_class
from primus_hybrid.convert.targets import exact_classes
from primus_hybrid.data.samples import SyntheticSamples
from primus_hybrid.shapes import ModelShape

if TYPE_CHECKING:
    from primus_hybrid.training.callbacks.gemm_tuning import GemmTuning

SIZE_TOLERANCE = 0.005
"""A peer may differ by a bias or a norm, but one that is really another size is no peer."""


def _parameters(peer: nn.Module) -> int:
    return sum(weight.numel() for weight in peer.parameters())


def is_the_size_of(peer: nn.Module, model: ModelConfig) -> bool:
    return abs(_parameters(peer) / ModelShape.from_model(model).parameters() - 1) <= SIZE_TOLERANCE


def transformers_model(model: ModelConfig) -> nn.Module | None:
    if "K" in model.pattern.symbols and model.kda_two_stage_gates:
        # The class with low-rank gates has no RoPE. Leaving it out only saves the peer work.
        model = dataclasses.replace(model, rope_type="none")
    kinds = exact_classes(model)
    return model_class(kinds[0])(hf_config(model, kinds[0])) if kinds else None


def fla_model(model: ModelConfig) -> nn.Module | None:
    """FLA has classes for pure KDA and pure Gated DeltaNet. Its fused norms, SwiGLU and linear loss are all on."""
    from fla import models
    from fla.modules import FusedLinearCrossEntropyLoss

    pattern = model.pattern.symbols
    blocks = len(pattern) // 2
    settings = {
        "hidden_size": model.hidden_size,
        "intermediate_size": model.ffn_hidden_size,
        "num_hidden_layers": blocks,
        "num_heads": model.linear_num_key_heads,
        "num_v_heads": model.linear_num_value_heads,
        "head_dim": model.linear_key_head_dim,
        "expand_v": model.linear_value_head_dim / model.linear_key_head_dim,
        "conv_size": model.linear_conv_kernel_dim,
        "norm_eps": model.layernorm_epsilon,
        "vocab_size": model.vocab_size,
        "tie_word_embeddings": not model.untie_embeddings_and_output_weights,
    }
    if pattern == "K-" * blocks:
        bounded = {"safe_gate": True, "lower_bound": model.kda_lower_bound} if model.kda_safe_gate else {}
        # This class takes `fuse_cross_entropy` to mean the linear loss, which never holds all the logits.
        peer = models.KDAForCausalLM(models.KDAConfig(**settings, **bounded, fuse_cross_entropy=True))
    elif pattern == "G-" * blocks:
        fused = {"fuse_cross_entropy": False, "fuse_linear_cross_entropy": True}
        peer = models.GatedDeltaNetForCausalLM(models.GatedDeltaNetConfig(**settings, **fused))
    else:
        return None
    # By default this loss widens both factors of the head's gradient to fp32, and so takes one of the step's largest
    # products off the tensor cores. Ours multiplies them in bf16.
    peer.criterion = FusedLinearCrossEntropyLoss(accumulate_grad_in_fp32=False)
    return peer


class PeerTrainer:
    """Does what our step does: fp32 master weights, clipping and fused AdamW."""

    def __init__(self, model: nn.Module, config: Config, device: torch.device) -> None:
        self.model, self.device, self.clip = model.train(), device, config.optimizer.clip_grad
        self.samples = SyntheticSamples(config.model.vocab_size, config.training.seq_length, config.training.seed)
        self.weights = list(model.parameters())
        self.masters: list[Tensor] = [weight.detach().float() for weight in self.weights]
        settings = config.optimizer
        betas = settings.adam_beta1, settings.adam_beta2
        self.optimizer = torch.optim.AdamW(
            self.masters, settings.lr, betas, settings.adam_eps, settings.weight_decay, fused=True
        )

    def step(self, micro_batches: Tensor) -> float:
        self.model.zero_grad()
        for tokens in micro_batches:
            loss = self.model(input_ids=tokens, labels=tokens, use_cache=False).loss
            (loss / len(micro_batches)).backward()
        for master, weight in zip(self.masters, self.weights, strict=True):
            master.grad = None if weight.grad is None else weight.grad.float()
        if self.clip:
            nn.utils.clip_grad_norm_(self.masters, self.clip)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.weights[0].dtype != torch.float32:
            with torch.no_grad():
                torch._foreach_copy_(list(self.weights), self.masters)
        return loss.item()

    def run(
        self, rows: int, accumulation: int, steps: int, warmup_steps: int, tunings: Sequence["GemmTuning"]
    ) -> dict[str, Any]:
        losses: list[float] = []
        speeds = []
        for tuning in tunings:
            tuning.begin()
        for step in range(steps):
            tokens = torch.from_numpy(self.samples.read(step * rows * accumulation, rows * accumulation)[0][:, :-1])
            batch = tokens.long().reshape(accumulation, rows, -1).to(self.device)
            seconds = seconds_for(lambda batch=batch: losses.append(self.step(batch)), self.device)  # type: ignore[misc]
            speeds.append(batch.numel() / seconds)
            for tuning in tunings:
                tuning.end()
        return {"micro_batch_size": rows, "tokens_per_s": statistics.median(speeds[warmup_steps:]), "losses": losses}


def _tuned_gemms(config: Config, device: torch.device) -> contextlib.AbstractContextManager[list["GemmTuning"]]:
    """The trainer's use of TunableOp, which only ROCm has. Its module imports Megatron-Core."""
    if device.type != "cuda" or not torch.version.hip:
        return contextlib.nullcontext([])
    import_megatron(cpu=False)
    from primus_hybrid.training.callbacks.gemm_tuning import tuned_gemms

    return tuned_gemms(config)


def measure(
    config: Config, rows: int, accumulation: int, steps: int, warmup_steps: int, search: bool
) -> dict[str, Any] | None:
    """None if there is no such class. With `search`, the better of the largest batch that fits and half of that."""
    device = open_device(config)  # With the allocator's settings that we give ourselves.
    open_kernels(config)  # FLA's models get the same guards on Triton's autotuner as ours.
    torch.manual_seed(config.training.seed)
    with device:
        model = fla_model(config.model) if device.type == "cuda" else transformers_model(config.model)
    if model is None or not is_the_size_of(model, config.model):
        return None
    trainer = PeerTrainer(model.to(activation_type(config)), config, device)
    results: list[dict[str, Any]] = []
    while rows and len(results) < (2 if search else 1):
        try:
            with _tuned_gemms(config, device) as tunings:
                results.append(trainer.run(rows, accumulation, steps, warmup_steps, tunings))
            rows //= 2
        except torch.OutOfMemoryError:
            if not search or rows == 1:
                raise
            rows = rows * 3 // 4
    best = max(results, key=lambda result: result["tokens_per_s"])
    library = "FLA" if device.type == "cuda" else "transformers"
    return best | {
        "name": f"{library} {type(model).__name__}",
        "parameters": _parameters(model),
        "losses": results[0]["losses"],
    }
