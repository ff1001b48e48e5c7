"""The one way from stated values, the machine and the saved run to a whole config."""

import copy
from dataclasses import replace

from primus_hybrid.config.changes import dotted
from primus_hybrid.config.checks import check
from primus_hybrid.config.inheritance import earlier_run, kept_values
from primus_hybrid.config.interpolation import Reference
from primus_hybrid.config.keys import Section
from primus_hybrid.config.kinds import unused_options
from primus_hybrid.config.loaded import loaded_values
from primus_hybrid.config.origin import Origin, Provenance, Values
from primus_hybrid.config.resolve import Earlier, Resolver
from primus_hybrid.config.schema import ALIGN, BARE_NAMES, SECTIONS, SETTINGS, Config, default_value
from primus_hybrid.config.values import setting_name, setting_value
from primus_hybrid.errors import UserError

PROGRAM = "the program's config"
_FOUND_AND_KEPT = dotted("vocab_size tokenizer_model branch objective teacher transformer_impl")
"""These stay as they are when a saved config is read again. All else that is found counts as derived."""


def _assignments(config: Config) -> Values:
    """Whatever a program has set since the config was made, which counts as stated."""
    for name in vars(config).keys() & BARE_NAMES.keys():
        if not isinstance(getattr(config, name), Section):
            raise UserError(f"{PROGRAM}: set config.{BARE_NAMES[name]}, not config.{name}.")
    resolved = config.provenance.resolved if config.provenance else {}
    own = {}
    for section in SECTIONS:
        for setting, value in vars(part := getattr(config, section)).items():
            name = setting_name(f"{section}.{setting}", PROGRAM)
            if setting in part.assigned() or value != resolved.get(name, default_value(name)):
                own[name] = setting_value(name, value, PROGRAM)
    return own


def _as_recorded(origin: Origin, config: Config, earlier: Earlier | None) -> Origin:
    """A default that a saved config spelt out is stated after all if it was edited there."""
    if not earlier:
        return origin
    saved = earlier.config.values()
    edited = {name for name in origin.spelt_out if saved.get(name) != config[name]}
    return replace(origin, spelt_out=origin.spelt_out - edited)


def _kept_decay(config: Config, earlier: Earlier | None) -> list[str]:
    end, lengths = config.optimizer.lr_decay_iters, ("training.train_iters", "training.train_tokens")
    if not earlier or end != earlier.config.optimizer.lr_decay_iters or end == config.training.train_iters:
        return []
    has_moved = any(config[name] != earlier.config[name] for name in lengths)
    return [f"The decay still ends at step {end}; lr_decay_iters moves it."] * has_moved


def _idle_for_the_optimizer(origin: Origin, config: Config) -> list[str]:
    def stated(start: str) -> str:
        names = sorted(name for name in origin.claimed if name.startswith(f"optimizer.{start}"))
        return ", ".join(name.partition(".")[2] for name in names if config[name] is not False)

    notes = []
    if config.optimizer.optimizer != "muon" and (idle := stated("muon_")):
        notes.append(f"Without optimizer=muon, nothing reads {idle}.")
    if not config.model.pattern.has_attention and (idle := stated("qk_clip")):
        notes.append(f"The model has no + or * layer, so nothing reads {idle}.")
    elif not config.optimizer.clips_logits and (idle := stated("qk_clip_")):
        notes.append(f"Without qk_clip=true, nothing reads {idle}.")
    return notes


def _idle_settings(origin: Origin, config: Config) -> list[str]:
    data, notes = config.data, _idle_for_the_optimizer(origin, config)
    if data.mock_data and data.valid_data_path:
        notes.append("A run on synthetic tokens does not validate, so valid_data_path is not read.")
    elif data.valid_data_path and not config.training.eval_samples:
        notes.append("eval_iters is 0, so valid_data_path is not read.")
    if data.split and data.mock_data:
        notes.append("A run on synthetic tokens does not validate, so split has no effect.")
    elif any(data.split[1:2]) and not config.training.eval_samples:
        notes.append("eval_iters is 0, so the validation share of split is held out and not read.")
    if data.mock_data and data.train_data_path and "data.train_data_path" in origin.claimed:
        notes.append("mock_data is true, so train_data_path is not read.")
    unused = unused_options(config.model.hybrid_layer_pattern)
    if idle := sorted(option for option in unused if f"model.{option}" in origin.typed):
        notes.append(f"No layer of this model reads {', '.join(idle)}.")
    if config.training.objective == ALIGN and config.training.recompute_granularity:
        notes.append("objective=align holds one layer's activations at a time, so nothing is recomputed.")
    if late := [step for step in config.training.iterations_to_skip if step > (config.training.train_iters or 0)]:
        notes.append(f"iterations_to_skip names step {late[0]}, which lies after the run's last.")
    return notes


def finish(config: Config, found: Values | None = None, *, resume: bool = True) -> Config:
    """A frozen config, worked out afresh from what `config` was given.

    `found` is what the tokenizer, the planner and the ranks have decided. With `resume`, a run that is saved in
    `run_dir` keeps what it began with.
    """
    before, assigned = config.provenance or Provenance(Origin(), {}, frozenset()), _assignments(config)
    origin = before.origin.then(Origin(assigned).as_typed())
    found = {name: value for name, value in before.found.items() if name not in assigned} | (found or {})
    # The folder comes first, because it decides what else is kept.
    folder = {"checkpoint.run_dir": Resolver(origin.values)["run_dir"]}
    given, notes = origin.values | found | folder, list(origin.notes)
    if earlier := earlier_run(Resolver(given), resume):
        kept, said = kept_values(origin, earlier)
        given, notes = given | kept | found, notes + said
    if Resolver(given)["load"]:
        loaded, said = loaded_values(origin, given)
        given, notes = given | loaded | found, notes + said
    if isinstance(named := origin.values.get("checkpoint.run_dir"), Reference) and not found:
        again = Resolver(given | {"checkpoint.run_dir": named})["run_dir"]
        if again != folder["checkpoint.run_dir"] and (given.get("checkpoint.branch") or given.get("checkpoint.load")):
            raise UserError(
                f"run_dir={named.written} names a value that comes from the earlier run. State that value too."
            )
    resolver = Resolver(given, earlier)
    result = Config.of({name: resolver[name] for name in SETTINGS} | found)
    check(result)
    derived = (resolver.derived | {name for name in found if found[name] != origin.values.get(name)}) - _FOUND_AND_KEPT
    recorded = _as_recorded(origin, result, earlier)
    result.provenance = Provenance(recorded, copy.deepcopy(result.values()), frozenset(derived), found, before.teachers)
    result.notes = notes + _kept_decay(result, earlier) + _idle_settings(origin, result)
    for section in SECTIONS:
        getattr(result, section).lock()
    return result


def editable(config: Config) -> Config:
    """A copy on which each setting that is set counts as stated."""
    return copy.deepcopy(config)
