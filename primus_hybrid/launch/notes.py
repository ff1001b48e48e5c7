"""What a user should know about a config: what it has inherited, and which of their settings nothing reads."""

from primus_hybrid import log
from primus_hybrid.config import Config
from primus_hybrid.config.changes import changes_between, shown
from primus_hybrid.config.compose import experiments_batch
from primus_hybrid.config.inheritance import inherited_values
from primus_hybrid.config.kinds import unused_options
from primus_hybrid.config.layers import BATCH, PRESET
from primus_hybrid.config.loading import SCALINGS, has_imported_bias
from primus_hybrid.config.schema import Start, bare_name, decides_losses, default_value
from primus_hybrid.launch.recipe_notes import note_recipe
from primus_hybrid.planning.frozen import idle_multipliers
from primus_hybrid.primus_format import holds_checkpoints

SHORT_WARMUP_STEPS = 100
SHORT_WARMUP_SHARE = 0.002
"""A warm-up is short if it is below both."""
_NEEDS = {
    "eval_recall_samples": "eval_recall",
    "eval_task_samples": "eval_tasks",
    "eval_num_fewshot": "eval_tasks",
}


def _note_kept_values(config: Config, start: Start) -> None:
    """Where this launch's own words would have given other losses."""
    layers = config.provenance.layers
    if config.checkpoint.branch:
        return  # Its words never said what it took from its parent.
    is_own_model = not config.checkpoint.load and layers.values.get(PRESET) == config.model.preset
    for name, value in inherited_values(layers, start).items():
        is_from_a_model = name.startswith("model.") or name.startswith("optimizer.qk_clip")
        if name == "model.vocab_size" or (is_from_a_model and not is_own_model):
            continue
        otherwise = layers.values.get(name, default_value(name))
        if (name, value, otherwise) == ("data.long_conversations", "cut", "auto"):
            continue  # Both give the same samples.
        if name == BATCH and config.training.step_batch_size_schedule:
            continue
        if value != otherwise and (decides_losses(name) or name == "training.train_iters"):
            log.note(f"The run keeps its {bare_name(name)} of {shown(config[name])}, not {shown(otherwise)}.")


def _note_loaded_model(config: Config, start: Start) -> None:
    model, source = config.model, start.config.model
    if PRESET not in config.provenance.layers.user:
        log.note(f"The model ({source.preset}) is that of {start.run}.")
    if has_imported_bias(start.config) and "model.moe_router_bias_update_rate" not in config.stated:
        log.note("The imported expert bias stands still. moe_router_bias_update_rate=1e-3 would balance by it.")
    is_extended = (model.rope_type, model.rotary_scaling_factor) != (source.rope_type, source.rotary_scaling_factor)
    if is_extended and model.rope_type in SCALINGS:
        log.note(
            f"{SCALINGS[model.rope_type]} extends {model.original_max_position_embeddings} positions, and exports "
            f"will state {model.max_position_embeddings}."
        )


def _note_primus(config: Config, start: Start) -> None:
    assert start.manifest
    if start.continues:
        differences = "; ".join(["the kernels round differently", *start.manifest.primus["differences"]])
        log.note(f"This goes on from Primus's iteration {start.step} in {start.run}. From here on, {differences}.")
    elif start.step:
        log.note(f"This starts at step 1 from Primus's iteration {start.step}. branch= would go on with its schedule.")
    layers = config.provenance.layers
    if PRESET in layers.user:
        preset = Config.of(layers.values)
        changes = {name: new for name, (_, new) in changes_between(preset, config).items() if name.startswith("model.")}
        as_built = ", ".join(f"{bare_name(name)}={shown(value)}" for name, value in changes.items())
        if as_built:
            log.note(f"The model is the one that Primus built. Unlike {config.model.preset}, it has {as_built}.")


def _note_schedule(config: Config) -> None:
    training, start = config.training, config.start
    warmup, end = config.optimizer.lr_warmup_iters or 0, config.optimizer.lr_decay_iters or 0
    if start and start.continues:
        before = start.config
        length = (training.train_iters, training.train_tokens)
        has_new_length = length != (before.training.train_iters, before.training.train_tokens)
        if has_new_length and end == before.optimizer.lr_decay_iters and end != training.train_iters:
            log.note(f"The decay still ends at step {end}; lr_decay_iters moves it.")
        return
    is_ours = not config.stated & {"optimizer.lr_warmup_iters", "optimizer.lr_warmup_tokens"}
    if is_ours and 0 < warmup < min(SHORT_WARMUP_STEPS, SHORT_WARMUP_SHARE * end) and not config.data.mock_data:
        log.warn(
            f"The warm-up is only {warmup} of {end:,} steps, because the experiment's is for another batch and length. "
            "lr_warmup_iters sets it."
        )
    batch = experiments_batch(config.provenance.layers)
    is_the_overlays = BATCH not in config.derived and not training.step_batch_size_schedule
    if is_the_overlays and batch not in (None, training.global_batch_size):
        log.note(
            f"global_batch_size={training.global_batch_size} is the GPU overlay's, which only synthetic tokens get. "
            f"With train_data_path it is {batch}."
        )


def _note_unused_optimizer_settings(config: Config) -> None:
    def stated(prefix: str) -> str:
        names = sorted(name for name in config.stated if name.startswith(f"optimizer.{prefix}"))
        return ", ".join(bare_name(name) for name in names if config[name] is not False and config[name] is not None)

    optimizer = config.optimizer
    if optimizer.optimizer != "muon" and stated("muon_"):
        log.note(f"Without optimizer=muon, nothing reads {stated('muon_')}.")
    if not config.model.pattern.has_attention and stated("qk_clip"):
        log.note(f"The model has no + or * layer, so nothing reads {stated('qk_clip')}.")
    elif not optimizer.clips_logits and stated("qk_clip_"):
        log.note(f"Without qk_clip=true, nothing reads {stated('qk_clip_')}.")
    if optimizer.lr_decay_style != "WSD" and stated("lr_wsd_"):
        log.note(f"Without lr_decay_style=WSD, nothing reads {stated('lr_wsd_')}.")
    elif stated("lr_wsd_decay_tokens") and "optimizer.lr_wsd_decay_iters" not in config.derived:
        log.note("lr_wsd_decay_iters is given, so lr_wsd_decay_tokens is not read.")
    for text in idle_multipliers(config):
        log.note(text)


def _note_unused_data_settings(config: Config) -> None:
    data, validates = config.data, bool(config.training.eval_samples)
    if data.mock_data and data.valid_data_path:
        log.note("A run on synthetic tokens does not validate, so valid_data_path is not read.")
    elif data.valid_data_path and not validates:
        log.note("eval_iters is 0, so valid_data_path is not read.")
    if data.mock_data and data.split:
        log.note("A run on synthetic tokens does not validate, so split has no effect.")
    elif any(data.split[1:2]) and not validates:
        log.note("eval_iters is 0, so the validation share of split is held out and not read.")
    if data.mock_data and data.train_data_path and "data.train_data_path" in config.stated:
        log.note("mock_data is true, so train_data_path is not read.")


def _note_other_unused_settings(config: Config) -> None:
    training, user = config.training, config.provenance.layers.user
    options = [name for name in unused_options(config.model.hybrid_layer_pattern) if f"model.{name}" in user]
    if options:
        log.note(f"No layer of this model reads {', '.join(sorted(options))}.")
    for name, needed in _NEEDS.items():
        if f"training.{name}" in config.stated and not getattr(training, needed):
            log.note(f"Without {needed}, nothing reads {name}.")
    if training.needs.layerwise and training.recompute_granularity:
        log.note("objective=align holds one layer's activations at a time, so nothing is recomputed.")
    late = [step for step in training.iterations_to_skip if step > (training.train_iters or 0)]
    if late:
        log.note(f"iterations_to_skip names step {late[0]}, which lies after the run's last.")


def _note_scaled_sizes(config: Config) -> None:
    layers = config.provenance.layers
    scaled = [name for name, size in layers.unscaled.items() if layers.user.get(name, size) != size]
    if scaled:
        sizes = ", ".join(f"{bare_name(name)} from {layers.unscaled[name]} to {config[name]}" for name in scaled)
        log.note(f"width={config.model.width} scales the sizes that you gave before it: {sizes}.")


def note_settings(config: Config) -> None:
    start = config.start
    if start and start.kind == "resume":
        if holds_checkpoints(start.run.path) and not start.began_in_primus:
            log.warn(f"This run did not go on from Primus's checkpoints in {start.run}. Another run_dir can.")
        _note_kept_values(config, start)
    if start and start.is_primus_step:
        _note_primus(config, start)
    if start and start.kind == "load":
        _note_loaded_model(config, start)
    _note_scaled_sizes(config)
    _note_schedule(config)
    note_recipe(config)
    _note_unused_optimizer_settings(config)
    _note_unused_data_settings(config)
    _note_other_unused_settings(config)
