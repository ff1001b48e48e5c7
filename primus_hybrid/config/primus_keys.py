"""What each key of a Primus hybrid experiment means here. A key that is in no table has the same name and meaning."""

from pathlib import Path
from typing import Any

from primus_hybrid.errors import UserError

LLAMA_TOKENIZER = "meta-llama/Llama-3.2-1B"
TOKENIZERS = {"mamba_370M": "EleutherAI/gpt-neox-20b"}
TRAINER_DEFAULTS: dict[str, Any] = {
    "adam_beta2": 0.999,
    "weight_decay": 0,
    "lr": 2e-5,
    "min_lr": 0,
    "lr_warmup_iters": 40,
    "seq_length": 1024,
    "global_batch_size": 16,
    "eval_iters": 0,
    "no_load_optim": True,
    "log_interval": 1,
    "distributed_timeout_minutes": 60,
    "reset_at_documents": False,
    "init_method": "primus",
}
"""Primus's values where an experiment is silent and ours differ."""
SPECS = {
    "kda_hybrid_stack_spec": ("K", 0, True),
    "kda_hybrid_stack_spec_no_te": ("K", 0, True),
    "gdn_hybrid_stack_spec": ("G", 0, True),
    "gdn_hybrid_stack_spec_no_te": ("G", 0, True),
    "hybrid_stack_spec": ("M", 1, True),
    "mamba_hybrid_stack_spec_no_te": ("M", 2, True),
    "mamba_stack_spec": ("M", 2, False),
}
"""The mixer, Mamba2's expand, and whether the stack has MLPs."""
MEGATRON_LINEAR_SIZES = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
FIXED: dict[str, tuple[Any, ...]] = {
    "swiglu": (True,),
    "add_bias_linear": (False,),
    "is_hybrid_model": (True,),
    "hidden_dropout": (0,),
    "attention_dropout": (0,),
    "use_short_conv": (True,),
    "position_embedding_type": ("none", "rope", "learned_absolute"),
    "group_query_attention": (False,),
    "num_query_groups": (),
    "fla_cache_dir": (),
    "fp16": (False,),
    "model_type": ("mamba",),
    "tokenizer_type": ("HuggingFaceTokenizer", "Llama3Tokenizer", "NullTokenizer"),
}
"""Any other value but null would ask for maths that we do not compute."""
NO_EFFECT = (
    *("use_megatron_fsdp", "use_torch_fsdp2", "data_parallel_sharding_strategy", "ddp_average_in_collective"),
    *("gradient_accumulation_fusion", "bias_swiglu_fusion", "no_persist_layer_norm", "num_workers"),
    *("create_attention_mask_in_dataloader", "empty_unused_memory_level", "barrier_with_L1_time"),
    *("check_for_nan_in_loss_and_grad", "log_avg_skip_iterations", "log_avg_reset_interval", "stderr_sink_level"),
    *("tensorboard_dir", "tensorboard_log_interval", "use_pytorch_profiler", "ckpt_format", "no_save_optim"),
    *("no_save_rng", "no_load_rng", "disable_last_saving", "test_data_path", "fla_mla_attn"),
    *("enable_primus_turbo", "empty_cache_interval", "extends"),
    *("norm_epsilon", "mamba_expand", "bases", "add_position_embedding"),
    *("use_rotary_position_embeddings", "backend_path", "export_config", "keep_explicit_save_path"),
    *("te_ce_overwrite_input", "cross_entropy_loss_fusion", "cross_entropy_fusion_impl", "kda_in_proj_pad_multiple"),
    *("disable_mlflow", "generate_tracelens_report", "disable_compile_dependencies", "disable_profiler_activity_cpu"),
    *("dataloader_mp_context", "pp_warmup", "log_throughput", "log_max_attention_logit", "auto_detect_ckpt_format"),
    *("dist_ckpt_optim_fully_reshardable", "no_fp8_weight_transpose_cache"),
)
NO_EFFECT_FAMILIES = ("use_fla_", "use_turbo_", "fused_ce_", "mlflow_", "torch_profiler_", "use_rocm_mem_", "manual_gc")
"""Beginnings of the names of switches for Primus's kernels and logs. Each of its releases adds some."""
STACK = ("spec", "num_layers", "hybrid_attention_ratio", "hybrid_override_pattern", "multi_latent_attention")
YARN = ("rotary_scaling_factor", "mscale", "mscale_all_dim", "original_max_position_embeddings")
RENAMED = (
    *("save", "finetune", "auto_continue_train", "bf16", "fp8", "profile"),
    *("wandb_project", "disable_wandb", "disable_tensorboard"),
)
SPECIAL = frozenset((*FIXED, *NO_EFFECT, *STACK, *YARN, *RENAMED))

_LAYER_NORM = "RMSNorm instead of LayerNorm"
_ONE_LATENT_NORM = "one norm on each MLA latent instead of two"
_NO_GATE_BIAS = "no bias on KDA's output gate"
DIFFERENCES = {
    "kda_300M": _NO_GATE_BIAS,
    "kda_1B": f"{_LAYER_NORM}, epsilon 1e-6 instead of 1e-5, and {_NO_GATE_BIAS}",
    "gdn_1B": "epsilon 1e-6, as Primus's model file says, where Primus uses 1e-5 unless layernorm_epsilon is set",
    "mamba_370M": f"{_LAYER_NORM}, no learned positions, no dropout, and no depth scaling of the initial weights",
    "hylo_llama_gdn_1B": f"MLA in one block of four where Primus has none, and {_LAYER_NORM}",
    "hylo_llama_kda_1B": f"{_LAYER_NORM}, {_ONE_LATENT_NORM}, and {_NO_GATE_BIAS}",
    "hylo_llama_mamba_300M": "a pre-norm before each Mamba2 layer, which Primus leaves out",
    "hylo_llama_mamba_1B": f"{_LAYER_NORM}, and {_ONE_LATENT_NORM}",
    "hylo_llama_mamba_3B": _ONE_LATENT_NORM,
    "hylo_llama_mamba_8B": f"an MLP width of 14336 instead of 14436, and {_ONE_LATENT_NORM}",
}


def _has_no_effect(name: str) -> bool:
    return name in NO_EFFECT or name.startswith(NO_EFFECT_FAMILIES)


def is_special(name: str) -> bool:
    """Whether this is a key of Primus's that has another meaning here, or none."""
    return name in SPECIAL or _has_no_effect(name)


def run_folder_defaults(path: Path) -> dict[str, str]:
    return {"workspace": "output", "work_group": "amd", "user_name": "root", "exp_name": path.stem}


def plain(value: Any) -> Any:
    """A value from YAML, a variable or the command line, as None, a bool, a float or itself."""
    words = {"true": True, "false": False, "null": None, "None": None, "": None}
    text = str(value)
    if text in words or text.lower() in ("true", "false"):
        return words.get(text, words.get(text.lower()))
    try:
        return float(text)
    except ValueError:
        return value


def _logs_to_wandb(flat: dict[str, Any]) -> bool:
    """Primus's experiments name a project, but it logs there only when told to."""
    return plain(flat.get("disable_wandb")) is False


def without_effect(flat: dict[str, Any]) -> list[str]:
    idle = [name for name in flat if _has_no_effect(name)]
    if "wandb_project" in flat and not _logs_to_wandb(flat):
        idle.append("wandb_project (without disable_wandb: false)")
    return idle


def renamed(flat: dict[str, Any], where: str, preset: dict[str, Any]) -> dict[str, Any]:
    """Our settings for the keys that Primus spells or means differently."""
    given = {name: plain(value) for name, value in flat.items()}
    for name, allowed in FIXED.items():
        if given.get(name) not in (None, *allowed):
            remedy = (
                f"Use {' or '.join(str(value).lower() if value in (0, 1) else value for value in allowed)}"
                if allowed
                else "Remove it"
            )
            raise UserError(f"{where}: {name}: {flat[name]} would change the maths, and is not supported. {remedy}.")
    settings: dict[str, Any] = {}
    if given.get("rotary_scaling_factor") not in (None, 1):
        yarn = {name: flat[name] for name in YARN if given.get(name) is not None}
        settings |= {"rope_type": "yarn", "mscale_all_dim": 1} | yarn
    if given.get("position_embedding_type") == "learned_absolute":
        settings["num_learned_positions"] = flat.get("max_position_embeddings") or preset["max_position_embeddings"]
    if "save" in given:
        settings["save_checkpoints"] = given["save"] is not None
    if given.get("finetune") or (given.get("finetune") is False and given.get("no_load_optim") is None):
        settings["no_load_optim"] = given["finetune"]
    if given.get("fp8") or given.get("bf16") is False:
        settings["precision"] = "fp8" if given.get("fp8") else "fp32"
    if given.get("profile"):
        settings |= {
            name: flat.get(name, step) for name, step in (("profile_step_start", 10), ("profile_step_end", 12))
        }
    elif "profile" in given:
        settings |= {"profile_step_start": None, "profile_step_end": None}
    if _logs_to_wandb(flat):
        settings["wandb_project"] = flat.get("wandb_project") or "primus"
    if "disable_tensorboard" in given:
        settings["tensorboard"] = not given["disable_tensorboard"]
    if given.get("use_megatron_fsdp") or given.get("use_torch_fsdp2"):
        settings["use_distributed_optimizer"] = True
    return settings
