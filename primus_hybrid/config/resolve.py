"""Filling in the settings that follow from others."""

import math
import re
from pathlib import Path

from primus_hybrid.config.schema import Config
from primus_hybrid.config.values import Values
from primus_hybrid.errors import UserError

SYNTHETIC_STEPS = 50
BYTE_VOCABULARY = 257


def default_run_dir(experiment: Path, values: Values, model: str | None) -> str:
    """Named so that another model or corpus starts its own run instead of colliding with an earlier one."""
    parts = [experiment.stem, model]
    paths = values.get("data.train_data_path")
    if values.get("data.mock_data") or not paths:
        parts.append("synthetic")
    elif not paths[-1].startswith("builtin:"):
        parts.append(Path(paths[-1]).name.split(".")[0])
    if load := values.get("checkpoint.load"):
        parts.append(f"from-{Path(load).name}")
    return "runs/" + re.sub(r"[^\w.-]+", "_", "-".join(filter(None, parts)))


def _resolve_data(config: Config) -> None:
    data = config.data
    if data.mock_data is None:
        data.mock_data = not data.train_data_path
    if data.mock_data and data.valid_data_path:
        config.notes.append("A run on synthetic tokens does not validate, so valid_data_path is not read.")
    if not data.mock_data and not data.train_data_path:
        raise UserError("mock_data is false, but there is no data. Give train_data_path=...")
    if not data.mock_data and data.tokenizer_model == "bytes" and not config.checkpoint.load:
        config.model.vocab_size = BYTE_VOCABULARY


def resolve_schedule(config: Config) -> None:
    """Turns tokens into steps. May be called again after the global batch changes."""
    training, optimizer = config.training, config.optimizer

    def steps(tokens: int) -> int:
        return math.ceil(tokens / config.tokens_per_step)

    def derive(section: object, name: str, value: float) -> None:
        if getattr(section, name) is None or name in config.defaulted:
            setattr(section, name, value)
            config.defaulted.add(name)

    whole = steps(training.train_tokens) if training.train_tokens else None
    if config.data.mock_data:
        derive(training, "train_iters", min(whole or SYNTHETIC_STEPS, SYNTHETIC_STEPS))
    elif whole:
        derive(training, "train_iters", whole)
    if training.train_iters is None:
        raise UserError("The run has no length. Give train_tokens or train_iters.")
    derive(optimizer, "min_lr", float(f"{optimizer.lr / 10:.12g}"))
    derive(optimizer, "lr_warmup_iters", steps(optimizer.lr_warmup_tokens))
    derive(optimizer, "lr_decay_iters", whole or training.train_iters)


def _resolve_layout(config: Config) -> None:
    parallel, pattern = config.parallel, config.model.pattern
    parallel.sequence_parallel = parallel.tensor_model_parallel_size > 1 and (
        parallel.sequence_parallel or "E" in pattern.symbols
    )
    # Asking for the overlapped gather is asking for the overlapped reduction, which it needs.
    if "overlap_grad_reduce" in config.defaulted and not config.hardware.safe_to_overlap:
        parallel.overlap_grad_reduce = parallel.overlap_param_gather or not parallel.use_distributed_optimizer


def resolve(config: Config) -> None:
    _resolve_data(config)
    resolve_schedule(config)
    _resolve_layout(config)
    if config.logging.profile_step_end is None:
        config.logging.profile_step_end = config.logging.profile_step_start
