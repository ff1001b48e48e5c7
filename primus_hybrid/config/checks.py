"""Combinations of settings that cannot work on any number of devices."""

from collections.abc import Sequence

from primus_hybrid.bucket import Location, refuse_url
from primus_hybrid.config.kinds import KINDS
from primus_hybrid.config.model import ModelConfig
from primus_hybrid.config.schedules import BATCH_SCHEDULE, BLEND_SCHEDULE, blend_schedule
from primus_hybrid.config.schema import Config, bare_name
from primus_hybrid.data.blend import parse_blend
from primus_hybrid.errors import UserError
from primus_hybrid.units import some


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise UserError(message)


def _multiple(name: str, value: int, other: str, divisor: int) -> None:
    _require(value % divisor == 0, f"{name} ({value}) must be a multiple of {other} ({divisor}).")


def _one_or_each(model: ModelConfig, name: str, symbol: str) -> None:
    given, layers = len(getattr(model, name)), model.pattern.symbols.count(symbol)
    _require(
        given in (0, 1, layers), f"{name} has {given} values. Give one, or one for each of {layers} {symbol} layers."
    )


def _check_experts(model: ModelConfig) -> None:
    groups, used = model.moe_router_num_groups, model.moe_router_group_topk
    _multiple("num_experts", model.num_experts, "moe_router_num_groups", groups)
    _require(used <= groups, f"moe_router_group_topk ({used}) must be at most moe_router_num_groups ({groups}).")
    reachable = model.num_experts // groups * used
    _require(
        used <= model.moe_router_topk <= reachable,
        f"moe_router_topk ({model.moe_router_topk}) must lie between the {used} groups that a token uses and the "
        f"{reachable} experts in them.",
    )
    for name in ("moe_swiglu_limits", "moe_shared_swiglu_limits"):
        _one_or_each(model, name, "E")
        _require(not (model.squared_relu and any(getattr(model, name))), f"{name} needs SwiGLU: squared_relu=false.")
    softmax = model.moe_router_score_function == "softmax"
    _require(
        softmax or not model.moe_router_pre_softmax, "moe_router_pre_softmax needs moe_router_score_function=softmax."
    )
    _require(not softmax or used == groups, "Routing within groups needs moe_router_score_function=sigmoid.")
    _require(
        bool(model.moe_shared_expert_intermediate_size) or not model.moe_shared_expert_gate,
        "moe_shared_expert_gate needs a shared expert. Give moe_shared_expert_intermediate_size.",
    )


def _check_attention(model: ModelConfig) -> None:
    heads = model.num_attention_heads
    _multiple("num_attention_heads", heads, "num_query_groups", model.num_query_groups or heads)
    if model.kv_channels is None:
        _multiple("hidden_size", model.hidden_size, "2 x num_attention_heads", 2 * heads)
    _require((model.kv_channels or 0) % 2 == 0, "kv_channels must be even: RoPE rotates pairs.")
    channels = model.kv_channels or model.hidden_size // heads
    rotated = int(channels * model.rotary_percent)
    _require(
        0 < rotated <= channels and rotated % 2 == 0,
        f"rotary_percent={model.rotary_percent:g} would rotate {rotated} of a head's {channels} channels. "
        "Give a share of at most 1 that makes an even number.",
    )
    _require(
        model.qk_layernorm or not model.qk_layernorm_across_heads, "qk_layernorm_across_heads needs qk_layernorm=true."
    )
    _one_or_each(model, "attention_windows", "*")


def _check_mup(model: ModelConfig) -> None:
    base = model.mup_base_hidden_size
    _require(
        bool(base) or not model.use_mup,
        "use_mup needs mup_base_hidden_size=N, the width at which the learning rate was tuned.",
    )
    _require(
        model.use_mup or not base,
        f"mup_base_hidden_size={base} has no effect without muP. Give use_mup=true, or mup_base_hidden_size=null.",
    )


def check_model(model: ModelConfig) -> None:
    _check_mup(model)
    symbols = set(model.pattern.symbols)
    if symbols & {"K", "G"}:
        _multiple(
            "linear_num_value_heads", model.linear_num_value_heads, "linear_num_key_heads", model.linear_num_key_heads
        )
    if "M" in symbols and model.mamba_num_heads:
        _multiple("mamba_num_heads", model.mamba_num_heads, "mamba_num_groups", model.mamba_num_groups)
    elif "M" in symbols:
        _multiple(
            "mamba_expand x hidden_size",
            model.mamba_expand * model.hidden_size,
            "mamba_head_dim x mamba_num_groups",
            model.mamba_head_dim * model.mamba_num_groups,
        )
    if "+" in symbols:
        _require(model.qk_pos_emb_head_dim % 2 == 0, "qk_pos_emb_head_dim must be even: RoPE rotates pairs.")
    if "*" in symbols:
        _check_attention(model)
    if "E" in symbols:
        _check_experts(model)
    _require(
        model.rope_type != "yarn" or model.mscale == 1 or model.mscale_all_dim > 0,
        "mscale without mscale_all_dim means different things to Megatron and transformers. Give both, or mscale=1.",
    )
    _require(
        model.rope_type in ("yarn", "llama3") or model.rotary_scaling_factor == 1,
        "rotary_scaling_factor has no effect without rope_type=yarn or llama3. Set one, or leave the factor at 1.",
    )
    _require(model.low_freq_factor < model.high_freq_factor, "low_freq_factor must be below high_freq_factor.")


def _check_recompute(config: Config) -> None:
    training = config.training
    _require(
        (training.recompute_granularity == "selective") == bool(training.recompute_modules),
        "recompute_granularity=selective and recompute_modules go together, as in 'recompute_modules=[mlp]'. "
        "Give both, or neither ('recompute_modules=[]').",
    )
    _require(
        bool(training.recompute_granularity or not training.recompute_first_layers),
        "recompute_first_layers needs recompute_granularity=full or selective.",
    )
    present = sorted({KINDS[symbol].name.lower() for symbol in config.model.pattern.symbols})
    for name in training.recompute_modules:
        _require(name in present, f"recompute_modules names {name}, but this model has {', '.join(present)}.")


def _check_teacher(config: Config) -> None:
    training = config.training
    objective, needs = training.objective, training.needs
    _require(
        not needs.teacher or bool(training.teacher),
        f"objective={objective} needs teacher=SOURCE: a run, a transformers folder or a Hub name.",
    )
    _require(
        needs.teacher or not training.teacher,
        f"objective={objective} reads no teacher. Give objective=align or objective=distill, or teacher=null.",
    )
    _require(training.distill_ce_weight <= 1, f"distill_ce_weight is {training.distill_ce_weight}, and 1 is the most.")
    _require(
        needs.teacher_logits or not training.distill_ce_weight,
        f"objective={objective} does not read distill_ce_weight. Give objective=distill, or distill_ce_weight=0.",
    )
    _require(
        not needs.teacher or not training.z_loss_coeff,
        f"objective={objective} has no z-loss. Give z_loss_coeff=0.",
    )
    _require(
        not needs.layerwise or not config.model.pattern.mtp_depth,
        "objective=align trains no multi-token prediction. Leave the blocks after / out of hybrid_layer_pattern.",
    )


def check_split(split: Sequence[float]) -> None:
    _require(
        not split or (len(split) <= 3 and split[0] > 0),
        "split is up to three shares, for training, validation and holding out, as in 99,1,0. The first is above 0.",
    )


def _check_places(config: Config) -> None:
    for name in ("checkpoint.run_dir", "data.data_cache_path", "logging.record_kernel_shapes"):
        refuse_url(config[name] or "", bare_name(name))
    remote = config.checkpoint.remote_run_dir
    if remote is not None:
        _require(remote != "", "remote_run_dir is empty, as an unset variable leaves it. Give a URL, or null for none.")
        _require(bool(Location.parse(remote).key), f"remote_run_dir needs a folder of its own, as in {remote}/my-run.")
        _require(config.checkpoint.save_checkpoints, "With save_checkpoints=false, remote_run_dir gets nothing.")


def _check_schedules(config: Config) -> None:
    for name in (BATCH_SCHEDULE, BLEND_SCHEDULE):
        _require(config[name] != "", f"{bare_name(name)} is empty, as an unset variable leaves it. Give null for none.")
    if not config.data.blend_schedule:
        return
    entries = blend_schedule(config.data.blend_schedule, config.training.seq_length)
    if config.data.mock_data:
        return
    sources = [source.name for source in parse_blend(config.data.train_data_path)]
    for name in (name for _, weights in entries for name in weights):
        _require(
            name in sources,
            f"blend_schedule names {name}, but the sources of train_data_path are {some(sources)}. Add it there as "
            f"{name}=PATH, with the weight 0 if it begins later.",
        )


def check(config: Config) -> None:
    check_model(config.model)
    _check_places(config)
    _check_teacher(config)
    _check_recompute(config)
    optimizer, parallel, logging = config.optimizer, config.parallel, config.logging
    _require(
        bool(config.data.mock_data or config.data.train_data_path),
        "mock_data is false, but there is no data. Give train_data_path=...",
    )
    _require(
        bool(config.data.mock_data) or all(config.data.train_data_path),
        "train_data_path is empty, as an unset variable leaves it. Give the data, or mock_data=true for synthetic "
        "tokens.",
    )
    _check_schedules(config)
    split = config.data.split
    check_split(split)
    _require(
        not (split and config.data.valid_data_path),
        "split and valid_data_path both say what to validate on. Give one of them.",
    )
    _require(
        (optimizer.min_lr or 0) <= optimizer.lr,
        f"min_lr ({optimizer.min_lr}) is above lr ({optimizer.lr}). Lower it, or leave it out for a tenth of lr.",
    )
    has_experts = "E" in config.model.pattern.symbols
    _require(
        has_experts or parallel.expert_model_parallel_size == 1,
        "expert_model_parallel_size is above 1, but the model has no E layers. Use 1, or a MoE model like ling_tiny.",
    )
    _require(
        not parallel.overlap_param_gather or (parallel.use_distributed_optimizer and parallel.overlap_grad_reduce),
        "overlap_param_gather needs use_distributed_optimizer=true and overlap_grad_reduce=true.",
    )
    _require(
        optimizer.optimizer != "muon" or parallel.use_distributed_optimizer,
        "optimizer=muon shares its work out as the distributed optimizer does. Give use_distributed_optimizer=true.",
    )
    _require(
        logging.profile_step_end is None or 1 <= (logging.profile_step_start or 0) <= logging.profile_step_end,
        "profile_step_end needs a profile_step_start that is not after it.",
    )
