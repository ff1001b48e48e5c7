"""A checkpoint of Primus's as an earlier run of ours: the config that it ran under, and its manifest."""

import copy
from collections.abc import Callable
from typing import Any

from primus_hybrid import log
from primus_hybrid.config.derived import Resolver
from primus_hybrid.config.layers import PRESET, Layers
from primus_hybrid.config.primus_model import Args, model_settings
from primus_hybrid.config.schema import BARE_NAMES, SETTINGS, Config, Provenance, bare_name
from primus_hybrid.config.values import flatten
from primus_hybrid.errors import UserError
from primus_hybrid.primus_format import SavedRun, find_iteration, holds_checkpoints, read_saved_run
from primus_hybrid.primus_format.archive import reading
from primus_hybrid.run import RunFolder
from primus_hybrid.run.checkpoints import Manifest
from primus_hybrid.units import some

MEGATRON_EPSILON = 1e-5
_SAME_NAMES = (
    *("seq_length", "global_batch_size", "train_iters", "seed", "clip_grad", "eod_mask_loss"),
    *("eval_iters", "eval_interval", "iterations_to_skip", "valid_data_path"),
)
_DECAY_STYLES = SETTINGS["optimizer.lr_decay_style"].metadata["choices"]
_DIFFERENCES: dict[str, Callable[[Args], Any]] = {
    "there is no dropout": lambda args: args.get("hidden_dropout") or args.get("attention_dropout"),
    "the weight decay stays as it is": lambda args: args.get("weight_decay_incr_style") not in (None, "constant"),
    "the global batch stays as it is": lambda args: args.get("rampup_batch_size"),
    "the warm-up is a line from 0": lambda args: args.get("lr_warmup_init"),
    "the embedding has the same learning rate as the rest": lambda args: args.get("decoupled_lr"),
    "the final decay is linear": lambda args: (
        args.get("lr_decay_style") == "WSD" and args.get("lr_wsd_decay_style") not in (None, "linear")
    ),
    "attention crosses documents": lambda args: args.get("reset_attention_mask") or args.get("reset_position_ids"),
    "the loss follows eod_mask_loss, which Primus's fused loss ignored": lambda args: (
        args.get("eod_mask_loss") and args.get("fused_ce_mode")
    ),
    "there is no QK-clip unless qk_clip=true is given": lambda args: args.get("qk_clip"),
    "bf16 takes the place of fp16": lambda args: args.get("fp16"),
    "FP8 has this program's scaling": lambda args: args.get("fp8"),
}
"""What Primus did that a run here does not."""


def is_primus_folder(run: RunFolder) -> bool:
    """A run that went on here saves beside Primus's checkpoints, and from then on the folder means our own."""
    return not run.place and holds_checkpoints(run.path) and not run.saved_steps()


def open_saved_run(run: RunFolder, step: int | None) -> SavedRun:
    saved = read_saved_run(find_iteration(run.path, step))
    if step not in (None, saved.iteration):
        raise UserError(f"{saved.folder} holds iteration {saved.iteration}, not {step}.")
    return saved


def note_left_out(names: list[str]) -> None:
    if names:
        log.note(f"Left out of Primus's checkpoint, as the model does not read them: {some(names, 6)}.")


def _described(saved: SavedRun, layers: Layers | None) -> Args:
    """For a checkpoint without arguments, the config stands in for them. Its keys have Megatron's names."""
    if not (layers and PRESET in layers.stated):
        raise UserError(
            f"{saved.folder} holds no arguments, so its model is not known. Give its Primus file as --config."
        )
    given = Resolver(layers.values)
    args = {bare_name(name): given[name] for name in SETTINGS if not name.startswith("hardware.")}
    if "model.layernorm_epsilon" not in layers.stated:
        args["layernorm_epsilon"] = MEGATRON_EPSILON  # Primus does not read the one in its model files.
    return args | {"bf16": args["precision"] != "fp32", "tokenizer_type": "HuggingFaceTokenizer"}


def _schedule(saved: SavedRun, args: Args) -> Args:
    """Megatron's scheduler counts samples, and gives a step the learning rate of the samples before it."""
    scheduler, batch = saved.scheduler, args["global_batch_size"]
    names = ("lr", "min_lr", "lr_warmup_iters", "lr_decay_iters", "lr_decay_style", "weight_decay")
    settings = {name: args.get(name) for name in (*names, "lr_wsd_decay_iters")} | {"lr_lag_iters": 1}
    if args.get("lr_wsd_decay_samples"):
        settings["lr_wsd_decay_iters"] = round(args["lr_wsd_decay_samples"] / batch)
    if scheduler:
        settings |= {
            "lr": scheduler["max_lr"],
            "min_lr": scheduler["min_lr"],
            "lr_decay_style": scheduler["lr_decay_style"],
            "lr_warmup_iters": round(scheduler["lr_warmup_steps"] / batch),
            "lr_decay_iters": round(scheduler["lr_decay_steps"] / batch),
            "lr_lag_iters": saved.iteration + 1 - round(scheduler["num_steps"] / batch),
            "weight_decay": scheduler["end_wd"],
        }
    elif args.get("lr_warmup_fraction") or args.get("lr_warmup_samples") or args.get("lr_decay_samples"):
        decay = round((args.get("lr_decay_samples") or 0) / batch) or args["lr_decay_iters"] or args["train_iters"]
        warmup = (args.get("lr_warmup_fraction") or 0) * decay or args["lr_warmup_samples"] / batch
        settings |= {"lr_warmup_iters": round(warmup), "lr_decay_iters": decay}
    return settings | {"lr_decay_iters": settings["lr_decay_iters"] or args["train_iters"]}


def _tokenizer(args: Args) -> str | None:
    is_hugging_face = args.get("tokenizer_type") in ("HuggingFaceTokenizer", "Llama3Tokenizer")
    return args.get("tokenizer_model") if is_hugging_face else None


def _training(saved: SavedRun, args: Args) -> Args:
    beta1, beta2 = saved.adam.get("betas") or (args.get("adam_beta1"), args.get("adam_beta2"))
    is_16_bits = args.get("bf16") or args.get("fp16")
    paths = None if args.get("mock_data") else args.get("train_data_path") or args.get("data_path")
    return {
        **{name: args.get(name) for name in _SAME_NAMES},
        **_schedule(saved, args),
        "adam_beta1": beta1,
        "adam_beta2": beta2,
        "adam_eps": saved.adam.get("eps", args.get("adam_eps")),
        "precision": "fp8" if args.get("fp8") else "bf16" if is_16_bits else "fp32",
        "reset_at_documents": False,
        "mock_data": args.get("mock_data") or None,
        "train_data_path": paths,
        "split": args.get("split") if paths else None,
        "tokenizer_model": _tokenizer(args),
    }


def _differences(args: Args, config: Config, has_optimizer: bool) -> list[str]:
    found = [text for text, applies in _DIFFERENCES.items() if applies(args)]
    pattern = config.model.hybrid_layer_pattern
    if "K" in pattern and config.optimizer.weight_decay:
        found.append("KDA's A_log has no weight decay")
    if set(pattern) & set("KGM") and config.training.precision != "fp32":
        found.append("A_log and dt_bias are not rounded to bf16")
    if not has_optimizer:
        found.append("AdamW's moments start at zero, because the checkpoint has no optimizer")
    return found


def earlier_run(saved: SavedRun, layers: Layers | None = None, with_optimizer: bool = True) -> tuple[Config, Manifest]:
    """`layers` are those of the launch. Iteration 0 is mere weights."""
    args, step = saved.args or _described(saved, layers), saved.iteration
    with reading(saved.folder):
        settings = model_settings(saved.weights, args) | {"preset": "primus"}
        training = _training(saved, args) if step else {"tokenizer_model": _tokenizer(args)}
        steps_taken = int(saved.adam.get("step") or step) if saved.adam and with_optimizer and step else None
        samples = int(args.get("consumed_train_samples") or step * (args.get("global_batch_size") or 0))
    style = training.get("lr_decay_style")
    if style and style not in _DECAY_STYLES:
        del training["lr_decay_style"]
    given = {BARE_NAMES[name]: value for name, value in (settings | training).items() if value is not None}
    values = flatten(given, f"The arguments in {saved.folder}")
    config = Config.of(values)
    config.provenance = Provenance(Layers(saved=values), copy.deepcopy(config.values()))

    manifest = Manifest(step, steps_taken)
    differences = _differences(args, config, has_optimizer=steps_taken is not None)
    manifest.primus = {"step": step, "samples": samples, "differences": differences}
    if style and style not in _DECAY_STYLES:
        manifest.primus["unknown_decay_style"] = style
    tokens = f"{samples * config.training.seq_length:,} {'synthetic tokens' if config.data.mock_data else 'tokens'}"
    manifest.origins = [
        f"It was trained on {tokens} with AMD's Primus." if step else "Its weights were imported from AMD's Primus."
    ]
    return config, manifest
