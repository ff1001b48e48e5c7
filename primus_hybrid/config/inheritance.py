"""What a launch takes over from the run that it resumes or branches from."""

import shlex
from pathlib import Path

from primus_hybrid.config.changes import TEACHING, decides_losses, dotted, shown
from primus_hybrid.config.loaded import SET_BY_LOAD
from primus_hybrid.config.origin import SUPERSEDES, Origin, Values
from primus_hybrid.config.resolve import Earlier, Resolver
from primus_hybrid.config.saved import read_run_config
from primus_hybrid.config.schema import TAUGHT, default_value
from primus_hybrid.errors import UserError
from primus_hybrid.run import RunFolder

_FOLLOW_A_BRANCH = dotted(
    "train_data_path valid_data_path tokenizer_model text_field train_tokens train_iters eval_interval eval_iters "
    "eval_samples skip_bad_records trust_shards train_on_held_out max_skipped_steps max_spikes_in_a_row"
)
"""A branch takes these from its parent as well as all that decides the losses, whoever gave them there."""
_BEGINNINGS = dotted("load branch")
_FOR_ONE_GPU = dotted(
    "micro_batch_size max_micro_batch_size recompute_granularity recompute_modules recompute_first_layers"
)
_DERIVED_AGAIN = dotted("train_iters min_lr lr_warmup_iters lr_decay_iters")
_SETTLED_AT_THE_START = dotted("transformer_impl keep_scan_states")
"""They are inherited by rules of their own, in `resolve.py`."""
_OVERLAP, _BATCH, _PRESET = "parallel.overlap_grad_reduce", "training.global_batch_size", "model.preset"
_TOKENIZER, _OBJECTIVE = "data.tokenizer_model", "training.objective"


def earlier_run(given: Resolver, resume: bool) -> Earlier | None:
    run, branch = RunFolder(Path(given["run_dir"])), given["branch"]
    if (resume or branch) and run.saved_steps() and run.config_file.is_file():
        return Earlier(read_run_config(run))
    if not branch:
        return None
    parent, steps = RunFolder.locate(branch)
    if not steps[0]:
        load = shlex.quote(f"load={parent}")
        raise UserError(f"branch={branch}: those are weights, and not a step of a run. Use {load} instead.")
    return Earlier(read_run_config(parent, steps[0] + 1), steps[0])


def _candidates(origin: Origin, earlier: Earlier) -> set[str]:
    """The saved settings that beat this launch's. One that was stated then and is not now goes back to its default."""
    saved = earlier.config
    assert saved.provenance
    before = saved.provenance.origin
    names = set(before.spelt_out)
    if origin.experiment and before.experiment not in ("", origin.experiment):
        names = set()  # To name another experiment is to ask for its values.
    if earlier.branch_step:
        names |= {name for name in before.values if decides_losses(name) or name in _FOLLOW_A_BRANCH}
        names |= {name for name in before.values if name.startswith("model.")}
    names = (names - _SETTLED_AT_THE_START) | _BEGINNINGS
    if _OBJECTIVE in origin.stated and (objective := origin.values[_OBJECTIVE]) != saved.training.objective:
        names -= TEACHING - ({"training.teacher"} if objective in TAUGHT else set())
    if origin.values.get("hardware.profile") != saved.hardware.profile:
        names = {name for name in names - _FOR_ONE_GPU if not name.startswith("parallel.")}
    elif _OVERLAP in saved.derived:
        names.add(_OVERLAP)
    if origin.values.get("parallel.overlap_param_gather"):
        names.discard(_OVERLAP)
    names -= origin.stated | {SUPERSEDES[name] for name in SUPERSEDES.keys() & origin.claimed - _BEGINNINGS}
    if origin.values.get(_PRESET, default_value(_PRESET)) != saved.model.preset and _PRESET not in names:
        names = {name for name in names if not name.startswith("model.")}
    if not earlier.branch_step and _BATCH not in origin.typed:
        names.add(_BATCH)
    return {name for name in names - {"checkpoint.run_dir"} if not name.startswith(("hardware.", "annotation."))}


def _cool_down(origin: Origin, given: Values, earlier: Earlier) -> Values:
    """A branch that is given a WSD decay and a new last step decays until that step, whatever its parent planned."""
    decay, asked = "optimizer.lr_decay_iters", Resolver(given)
    names_a_decay = bool(origin.typed & dotted("lr_decay_style lr_wsd_decay_iters")) and decay not in origin.typed
    if not (names_a_decay and dotted("branch train_iters") <= origin.typed and asked["lr_decay_style"] == "WSD"):
        return {}
    if not earlier.branch_step:
        return {decay: earlier.config[decay]}
    return {decay: asked["train_iters"]} if asked["train_iters"] != earlier.config.training.train_iters else {}


def kept_values(origin: Origin, earlier: Earlier) -> tuple[Values, list[str]]:
    """The values to go on with, so that a default which has changed since applies to new runs only. And notes."""
    saved, names = earlier.config, _candidates(origin, earlier)
    assert saved.provenance
    kept = {name: saved[name] for name in saved.values() if name in names}
    dropped = saved.provenance.origin.claimed - origin.stated - names
    stale = {SUPERSEDES[name] for name in SUPERSEDES.keys() & dropped}
    kept |= dict.fromkeys(_DERIVED_AGAIN & saved.derived - origin.stated - stale)
    cooling = _cool_down(origin, origin.values | kept, earlier)
    if earlier.branch_step:
        return kept | cooling, []
    notes = []
    for name, value in kept.items():
        now = origin.values.get(name, default_value(name))
        quiet = name in _BEGINNINGS | saved.derived | {"model.vocab_size", _TOKENIZER} or saved.checkpoint.branch
        was_loaded = saved.checkpoint.load and (name.startswith("model.") or name in SET_BY_LOAD)
        if value != now and not quiet and not was_loaded:
            what = "global batch" if name == _BATCH else name.partition(".")[2]
            notes.append(f"The run keeps its {what} of {shown(value)}, not {shown(now)}.")
    return kept | cooling, notes
