"""The learning rates of new mixers, and the training after calibration. Free of torch."""

from collections.abc import Sequence
from dataclasses import dataclass

from primus_hybrid.config import ModelConfig
from primus_hybrid.config.kinds import KINDS
from primus_hybrid.config.objectives import ALIGN, DISTILL
from primus_hybrid.shapes import ModelShape

RATE = 0.01
"""The largest step of a value, as a share of its tensor's root mean square, with one sample a step."""
BETAS = (0.8, 0.95)
_RECURRENT = {
    **dict.fromkeys(("q_proj", "k_proj", "B_proj", "C_proj"), 3.0),
    **dict.fromkeys(("v_proj", "x_proj", "o_proj"), 0.6),
    **dict.fromkeys(("g_proj", "z_proj"), 1.4),
    **dict.fromkeys(("b_proj", *(f"{name}_conv" for name in "qkvxBC")), 4.0),
    **dict.fromkeys(("a_proj", "f_proj", "dt_proj"), 10.0),
}
_ATTENTION = {"+": 0.3, "*": 0.1}
"""Attention starts close to the teacher's, and a recurrent mixer's rate would throw that away."""


def multiplier(symbol: str, tensor: str) -> float:
    return _ATTENTION.get(symbol) or _RECURRENT.get(tensor, 1.0)


def lr_multipliers(model: ModelConfig, symbols: str) -> list[str]:
    """The same for the trainer, for these kinds of mixer in a model."""
    layers = dict(zip(model.pattern.trunk, ModelShape.from_model(model).layers, strict=True))
    return [
        f"{KINDS[symbol].name.lower()}.{tensor}={multiplier(symbol, tensor)}"
        for symbol in symbols
        if symbol in layers
        for tensor in (["*"] if symbol in _ATTENTION else layers[symbol].specs)
        if multiplier(symbol, tensor) != 1
    ]


@dataclass(frozen=True)
class TokenBudget:
    align_tokens: int = 102_400
    distill_tokens: int = 92_160
    distill_length: int = 1024


@dataclass(frozen=True)
class TrainingStage:
    name: str
    """That of its objective."""
    seq_length: int
    tokens: int
    lr: float
    """Relative to each tensor's size."""

    def settings(self, model: ModelConfig, changed: str, sinks: Sequence[int], devices: int) -> dict[str, object]:
        """`changed` holds the symbols of the mixers that are not the teacher's. Nothing else is trained.

        `sinks` are the places in the pattern of the mixers that make a first token stand out. The KL does not notice
        them drift until that fails for some token, and then its whole document is lost. So only alignment trains them.
        """
        others, steps = sorted(set(model.pattern.trunk) - set(changed)), self.tokens // (self.seq_length * devices)
        # With their norms frozen, the new mixers need no gradient of their input in alignment.
        frozen = ["embedding", "final_norm", "layers.*.norm"]
        if model.untie_embeddings_and_output_weights:
            frozen.append("output")
        new = {index for index, symbol in enumerate(model.pattern.trunk) if symbol in changed}
        if self.name == DISTILL and new - set(sinks):
            frozen += [f"layers.{index}.*" for index in sinks if index in new]
        return {
            "objective": self.name,
            **({"distill_ce_weight": 0.1} if self.name == DISTILL else {}),
            "seq_length": self.seq_length,
            "global_batch_size": devices,
            "micro_batch_size": 1,
            "train_tokens": self.tokens,
            "repeat_share": 0.2,
            "freeze": [*frozen, *(f"{KINDS[symbol].name.lower()}.*" for symbol in others)],
            "no_load_optim": True,
            "relative_lr": True,
            "lr": self.lr,
            "lr_multipliers": lr_multipliers(model, changed),
            "lr_warmup_iters": min(5, steps // 2),
            "lr_decay_style": "linear",
            "adam_beta1": BETAS[0],
            "adam_beta2": BETAS[1],
            # A mixer's error is a small share of the stream, and its gradients are far below the usual epsilon.
            "adam_eps": 1e-12,
            "weight_decay": 0,
            "eval_samples": 4,
            "save_interval": max(steps // 4, 1),
            "keep_last": 1,
        }


def stages(budget: TokenBudget, seq_length: int) -> list[TrainingStage]:
    """Alignment gains more from further steps than from further tokens, so its samples are short."""
    planned = [
        TrainingStage(ALIGN, seq_length, budget.align_tokens, 0.007),
        TrainingStage(DISTILL, budget.distill_length, budget.distill_tokens, 0.003),
    ]
    return [stage for stage in planned if stage.tokens]
