"""Brings what older releases wrote into a run's folder to today's form, in memory. Reading never writes.

The rules here are those of their time, and do not follow later changes of the schema.
"""

import json
import math
from typing import Any

from primus_hybrid.run.files import UNFINISHED
from primus_hybrid.run.folder import RunFolder

_ADDED_SINCE = {
    "model.init_method": "primus",
    "parallel.linear_cp_mode": "headwise",
    "training.keep_scan_states": False,
}
"""What a run did before there was such a setting."""
_LEFT_TO_US_IN_FORMAT_1 = ("overlap_grad_reduce", "micro_batch_size", "max_micro_batch_size", "tokenizer_model")
"""Format 1 does not say which values the user stated. These and the model's count as defaults, so that they stay."""
_SYNTHETIC_STEPS = 50


def derived_entry(name: str, value: Any) -> str:
    return f"{name}={json.dumps(value)}"


def _derived_in_format_1(values: dict[str, Any]) -> list[str]:
    """A value counts as derived if it equals what would have been derived."""
    run: dict[str, Any] = {name.partition(".")[2]: value for name, value in values.items()}
    tokens_per_step = run.get("seq_length", 2048) * run.get("global_batch_size", 8)
    whole_schedule = math.ceil((run.get("train_tokens") or 0) / tokens_per_step)
    by_rule: dict[str, Any] = {
        "mock_data": not run.get("train_data_path"),
        "min_lr": float(f"{run.get('lr', 2e-4) / 10:.12g}"),
        "lr_warmup_iters": math.ceil(run.get("lr_warmup_tokens", 0) / tokens_per_step),
        "lr_decay_iters": whole_schedule or run.get("train_iters"),
        "profile_step_end": run.get("profile_step_start"),
    }
    if whole_schedule:
        by_rule["train_iters"] = min(whole_schedule, _SYNTHETIC_STEPS) if run.get("mock_data") else whole_schedule
    return [derived_entry(name, value) for name, value in by_rule.items() if name in run and run[name] == value]


def current_config(values: dict[str, Any], origin: dict[str, Any] | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values of a saved config by dotted name, and its section `origin`, as this release would have saved them."""
    if origin is None:
        names = [name.partition(".")[2] for name in values if not name.startswith(("model.", "optimizer."))]
        stated = [name for name in names if name not in _LEFT_TO_US_IN_FORMAT_1]
        if values.get("parallel.max_restarts") == 0:
            stated.remove("max_restarts")
        origin = {"experiment": None, "stated": stated, "derived": _derived_in_format_1(values)}
    if "model.init_method_std" in values:  # It is a whole config, and not a part of one.
        values = {**_ADDED_SINCE, **values}
    if "training.eval_samples" not in values and {"training.eval_iters", "training.global_batch_size"} <= set(values):
        samples: int = values["training.eval_iters"] * values["training.global_batch_size"]
        values = values | {"training.eval_samples": samples}
        origin = origin | {"derived": [*origin.get("derived", []), derived_entry("eval_samples", samples)]}
    predates_recovery = "checkpoint.remote_run_dir" not in values
    if (
        predates_recovery
        and values.get("parallel.max_restarts") == 0
        and "max_restarts" not in origin.get("stated", [])
    ):
        values = values | {"parallel.max_restarts": None}  # It was the default, and no choice of the user's.
    return values, origin


def has_saved(run: RunFolder, values: dict[str, Any]) -> bool:
    """Whether a run with these settings has ever saved. Format 1 left no note of that, but its metrics show it."""
    if run.last_save_file.exists():
        return True
    is_format_1 = b"\norigin:" not in run.config_file.read_bytes()
    last = run.metrics_file.last()
    if not (is_format_1 and last) or any(run.checkpoints_folder.glob(f"*{UNFINISHED}")):
        return False
    step, exit_interval = last["step"], values["training.exit_interval"]
    has_ended = step == values["training.train_iters"] or bool(exit_interval and step % exit_interval == 0)
    return values["checkpoint.save_checkpoints"] and (has_ended or step >= values["checkpoint.save_interval"])
