"""What to say about a key that we do not have."""

import importlib.util
import re
from collections.abc import Iterable
from pathlib import Path

from primus_hybrid.config.keys import close_match

_PATTERN = "Give the layers as hybrid_layer_pattern, with one symbol for each."
_PRECISION = "Use precision=fp32, bf16 or fp8."
_RECOMPUTE = "Use recompute_granularity=full, and recompute_first_layers for only some layers."
INSTEAD = {
    "data_path": "Use train_data_path.",
    "test_data_path": "Measure it with `primus-cli eval RUN --data FILE`.",
    "save": "Checkpoints go into run_dir.",
    "tensorboard_dir": "The events go into run_dir.",
    "finetune": "Use load=RUN with no_load_optim=true.",
    "pretrained_checkpoint": "Use load=RUN.",
    "ckpt_step": "Use load=RUN@STEP or branch=RUN@STEP.",
    "ckpt_format": "Checkpoints have one format, which every layout reads.",
    "train_samples": "Use train_tokens or train_iters.",
    "lr_decay_samples": "Use lr_decay_iters.",
    "lr_wsd_decay_samples": "Use lr_wsd_decay_tokens or lr_wsd_decay_iters.",
    "lr_wsd_decay_style": "The decay of WSD is linear.",
    "rampup_batch_size": 'Use step_batch_size_schedule, as in "0:64 1B:128".',
    "tokenizer_type": "Use tokenizer_model.",
    "norm_epsilon": "Use layernorm_epsilon.",
    "position_embedding_type": "Use rope_type.",
    "qk_clip_alpha": "QK-clip shares its factor evenly between a head's own query and key.",
    **dict.fromkeys(("muon_nesterov", "muon_use_nesterov"), "Muon always has Nesterov momentum."),
    "exit_signal_handler": "A stop signal always saves.",
    **dict.fromkeys(("lr_warmup_samples", "lr_warmup_fraction"), "Use lr_warmup_tokens or lr_warmup_iters."),
    **dict.fromkeys(("num_layers", "hybrid_override_pattern", "hybrid_attention_ratio", "mtp_num_layers"), _PATTERN),
    **dict.fromkeys(("bf16", "fp16", "fp8", "fp8_format"), _PRECISION),
    **dict.fromkeys(("recompute_activations", "recompute_method", "recompute_num_layers"), _RECOMPUTE),
    **dict.fromkeys(("reset_position_ids", "reset_attention_mask"), "Use reset_at_documents."),
}
"""Megatron's keys whose job another key has here."""
_MEGATRON_SETTINGS = (
    *("transformer/transformer_config.py", "model_parallel_config.py", "optimizer/optimizer_config.py"),
    *("distributed/distributed_data_parallel_config.py", "datasets/blended_megatron_dataset_config.py"),
)


def _is_megatrons(name: str) -> bool:
    """Read from the installed source, because importing it takes seconds."""
    spec = importlib.util.find_spec("megatron")
    roots = (spec and spec.submodule_search_locations) or []
    files = (path for root in roots for file in _MEGATRON_SETTINGS if (path := Path(root, "core", file)).is_file())
    return any(re.search(rf"^    {re.escape(name)}: ", path.read_text("utf-8"), re.M) for path in files)


def advice(name: str, known: Iterable[str], spelling: dict[str, str] | None = None) -> str:
    """`spelling` gives the form in which to offer a known name."""
    guess = close_match(name, known)
    if guess != name and (name in INSTEAD or _is_megatrons(name)):
        return f"It is a key of Megatron's that has no place here. {INSTEAD.get(name, 'Remove it.')}"
    if guess:
        return f"Did you mean {(spelling or {}).get(guess, guess)}?"
    return "`primus-cli presets --keys` lists the keys."
