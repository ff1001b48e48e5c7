"""The corrections that give a run other losses than the release which saved it would have."""

from primus_hybrid import log
from primus_hybrid.config import Config
from primus_hybrid.config.objectives import OBJECTIVES
from primus_hybrid.planning.frozen import biases_frozen_with_routers

REVISION = 1
"""Checkpoints record it. Raise it with each release that has such a correction."""


def _causes(config: Config, has_conversations: bool) -> list[str]:
    model, causes = config.model, []
    has_experts = "E" in model.pattern.symbols
    if has_conversations and has_experts:
        causes.append("padding no longer counts in the experts' balance")
    if has_conversations and config.optimizer.clips_logits and model.pattern.has_attention:
        causes.append("QK-clip no longer measures padding")
    has_own_objective = config.training.objective not in OBJECTIVES
    may_be_masked = has_conversations or config.data.eod_mask_loss or has_own_objective
    if has_experts and model.moe_aux_loss_coeff and may_be_masked:
        causes.append("a loss mask no longer multiplies the auxiliary loss")
    if model.moe_router_bias_update_rate and biases_frozen_with_routers(config):
        causes.append("the expert bias of a frozen router no longer moves")
    return causes


def note_corrections(revision: int, config: Config, has_conversations: bool) -> None:
    """For a run that goes on from a checkpoint of this revision."""
    causes = "; ".join(_causes(config, has_conversations)) if revision < REVISION else ""
    if causes:
        log.note(f"From here on, the losses may differ from those of the release that saved this run: {causes}.")
