"""The training that follows calibration, for steps of one sample a device. Free of torch."""

from collections.abc import Sequence
from dataclasses import dataclass

from primus_hybrid.config import ModelConfig
from primus_hybrid.config.kinds import KINDS
from primus_hybrid.config.schema import ALIGN, DISTILL
from primus_hybrid.upcycle.rates import BETAS, lr_multipliers


@dataclass(frozen=True)
class Budget:
    align_tokens: int = 102_400
    distill_tokens: int = 92_160
    distill_length: int = 1024


@dataclass(frozen=True)
class Stage:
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
        frozen = ["embedding", "final_norm", "layers.*.norm", *["output"] * model.untie_embeddings_and_output_weights]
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


def stages(budget: Budget, seq_length: int) -> list[Stage]:
    """Alignment gains more from further steps than from further tokens, so its samples are short."""
    planned = [
        Stage(ALIGN, seq_length, budget.align_tokens, 0.007),
        Stage(DISTILL, budget.distill_length, budget.distill_tokens, 0.003),
    ]
    return [stage for stage in planned if stage.tokens]
