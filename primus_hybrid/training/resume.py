"""What a resumed run keeps, and what it may not change."""

import dataclasses
from pathlib import Path

from primus_hybrid.config import Config, read_run_config
from primus_hybrid.config.resolve import resolve_schedule
from primus_hybrid.errors import UserError

MAY_CHANGE = {
    "preset",
    "max_position_embeddings",
    "moe_router_bias_update_rate",
    "moe_aux_loss_coeff",
    "mtp_loss_scaling_factor",
}
"""Model settings that leave the function of the saved weights as it is."""
USE_LOAD = "To start a new run from its weights, give load={0} and another run_dir; to start afresh, another run_dir."


def _model_settings(config: Config) -> dict[str, object]:
    settings = {k: v for k, v in dataclasses.asdict(config.model).items() if k not in MAY_CHANGE}
    return settings | {"hybrid_layer_pattern": config.model.hybrid_layer_pattern.replace("|", "")}


def _keep_overlay_sizes(config: Config, saved: Config) -> None:
    """An overlay's micro-batch is for one kind of GPU, so a run that moves to another takes that one's."""
    name = "micro_batch_size" if config.annotation.source else "max_micro_batch_size"
    now, before = getattr(config.training, name), getattr(saved.training, name)
    same_gpu = config.hardware.profile == saved.hardware.profile
    if same_gpu and name in config.defaulted and now and before and now != before:
        setattr(config.training, name, before)
        config.notes.append(f"The run keeps its {name} of {before}, not {now}.")


def keep_saved_schedule(config: Config) -> None:
    """Gives a resumed run its saved batch sizes, overlap and decay length, unless others were asked for."""
    run_dir = Path(config.checkpoint.run_dir)
    if not any(run_dir.glob("checkpoints/step_*[0-9]")):
        return
    saved = read_run_config(run_dir)
    batch = saved.training.global_batch_size
    if batch != config.training.global_batch_size and "global_batch_size" in config.defaulted:
        config.notes.append(f"The run keeps its global batch of {batch}, not {config.training.global_batch_size}.")
        config.training.global_batch_size = batch
        resolve_schedule(config)
    _keep_overlay_sizes(config, saved)
    if "overlap_grad_reduce" in config.defaulted and not config.parallel.overlap_param_gather:
        config.parallel.overlap_grad_reduce = saved.parallel.overlap_grad_reduce
    if "lr_decay_iters" in config.defaulted and config.optimizer.lr_decay_iters != saved.optimizer.lr_decay_iters:
        config.optimizer.lr_decay_iters = saved.optimizer.lr_decay_iters
        config.notes.append(f"The decay still ends at step {saved.optimizer.lr_decay_iters}; lr_decay_iters moves it.")


def refuse_another_run(config: Config, saved: Config, fingerprints: dict[str, str], before: dict[str, str]) -> None:
    """`before` are the fingerprints in the run's checkpoint."""

    def identity(config: Config) -> dict[str, object]:
        return _model_settings(config) | {
            name: getattr(section, name)
            for section, names in (
                (config.training, ("seed", "seq_length", "global_batch_size")),
                (config.data, ("mock_data", "reset_at_documents", "eod_mask_loss")),
            )
            for name in names
        }

    old = identity(saved)
    changes = [
        f"{name} was {old[name]} and is {value}" for name, value in identity(config).items() if old[name] != value
    ]
    for kind, name in (("tokenizer", "tokenizer_model"), ("data", "train_data_path")):
        if before.get(kind) != fingerprints[kind]:
            was, now = getattr(saved.data, name), getattr(config.data, name)
            if was != now:
                changes.append(f"{name} was {was} and is {now}")
            elif not changes:
                changes.append(f"the content of {name} {now} has changed")
    if changes:
        run_dir = config.checkpoint.run_dir
        raise UserError(f"{run_dir} holds another run: {'; '.join(changes)}.\n{USE_LOAD.format(run_dir)}")
