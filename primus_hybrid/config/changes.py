"""What it means when a setting differs between two launches of a run, or between its nodes."""

import json
from typing import Any

from primus_hybrid.config.kinds import unused_options
from primus_hybrid.config.origin import Values
from primus_hybrid.config.schema import BARE_NAMES, Config

Changes = dict[str, tuple[Any, Any]]
"""The value before and the value now, by dotted name."""


def dotted(names: str) -> frozenset[str]:
    return frozenset(BARE_NAMES[name] for name in names.split())


_LABELS = dotted("preset max_position_embeddings init_method")
_WEIGHTS_OF_LOSSES = dotted("moe_router_bias_update_rate moe_aux_loss_coeff mtp_loss_scaling_factor")
_SAMPLES = dotted("seed seq_length split mock_data reset_at_documents eod_mask_loss long_conversations repeat_share")
_UPDATES = dotted("precision iterations_to_skip spike_sigma spike_window z_loss_coeff no_load_optim")
TEACHING = dotted("teacher distill_ce_weight")
ONLY_IN_A_BRANCH = dotted("global_batch_size objective freeze relative_lr")
_FOR_ESTIMATES = dotted(
    "assumed_mfu memory_gb_per_s matmul_efficiency attention_efficiency scan_efficiency pointwise_efficiency"
)
_UNREPORTED = _FOR_ESTIMATES | dotted(
    "run_dir earlier_batches loaded_context_length allow_model_mismatch detected environment"
)


def is_fixed(name: str) -> bool:
    """Whether another value would make it another model, other samples or another state. No branch may change it."""
    of_the_model = name.startswith("model.") and name not in _LABELS | _WEIGHTS_OF_LOSSES
    return of_the_model or name in _SAMPLES or name == "optimizer.optimizer"


def decides_losses(name: str) -> bool:
    others = _WEIGHTS_OF_LOSSES | _UPDATES | TEACHING | ONLY_IN_A_BRANCH
    return is_fixed(name) or name.startswith("optimizer.") or name in others


def comparable(config: Config) -> Values:
    """The settings that say something about the run. Stage marks belong to the layout."""
    pattern = config.model.hybrid_layer_pattern
    unused = {f"model.{option}" for option in unused_options(pattern)}
    values = {
        name: value
        for name, value in config.values().items()
        if name not in _UNREPORTED | unused and not name.startswith("annotation.")
    }
    if config.data.long_conversations == "auto":  # Both give the same samples.
        values["data.long_conversations"] = "cut"
    return values | {"model.hybrid_layer_pattern": pattern.replace("|", "")}


def changes_between(before: Config, now: Config) -> Changes:
    old, new = comparable(before), comparable(now)
    changed = {name: (old[name], value) for name, value in new.items() if old.get(name, value) != value}
    # Another profile or preset stands for all of its values.
    if "hardware.profile" in changed:
        return {name: pair for name, pair in changed.items() if name == "hardware.profile" or "hardware." not in name}
    return changed


def shown(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 200 else f"{text[:150]}...{text[-40:]}"


def described(changes: Changes) -> str:
    return "; ".join(
        f"{name.partition('.')[2]} was {shown(old)} and is {shown(new)}" for name, (old, new) in changes.items()
    )
