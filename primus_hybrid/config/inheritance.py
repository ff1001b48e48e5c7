"""What a resume or a branch takes over from the earlier run."""

from primus_hybrid.config.derived import Resolver
from primus_hybrid.config.keys import LAUNCH
from primus_hybrid.config.layers import BATCH, PRESET, REMOTE_RUN_DIR, RUN_DIR, SUPERSEDES, Layers, Values, without
from primus_hybrid.config.loading import DECIDED_BY_LOAD
from primus_hybrid.config.objectives import needs_of
from primus_hybrid.config.schedules import BATCH_SCHEDULE, BLEND_SCHEDULE
from primus_hybrid.config.schema import BARE_NAMES, Config, Start, on_change
from primus_hybrid.run import RunFolder

_NEVER_INHERITED = ("hardware.", "annotation.", RUN_DIR, REMOTE_RUN_DIR, "training.keep_scan_states")


def _of_the_launch(values: Values) -> Values:
    return {name: value for name, value in values.items() if on_change(name) == LAUNCH}


def _of_the_model(values: Values) -> Values:
    return {name: value for name, value in values.items() if name.startswith("model.")}


def _names_another_experiment(layers: Layers, earlier: Config) -> bool:
    before = earlier.provenance.layers.experiment
    return bool(layers.experiment) and before is not None and before != layers.experiment


def _saved_values(layers: Layers) -> Values:
    """What a saved config among the files asks of a run that began from a checkpoint.

    A parent's config tells its branch how to launch, but not where to stop. The rest is the checkpoint's to say.
    Beside `load`, it does not undo what the first launch took from the loaded run.
    """
    branch = layers.user.get("checkpoint.branch")
    if layers.saved_by and isinstance(branch, str) and RunFolder.named(branch)[0].is_same(RunFolder(layers.saved_by)):
        return without(_of_the_launch(layers.saved), {"training.exit_interval"})
    if layers.user.get("checkpoint.load"):
        return without(layers.saved, DECIDED_BY_LOAD - layers.stated)
    return layers.saved


def asked_values(layers: Layers, start: Start) -> Values:
    """The values that beat the earlier run's. To name another experiment or model is to ask for its values."""
    asked = _saved_values(layers) | layers.user
    if start.kind == "resume" and _names_another_experiment(layers, start.config):
        return layers.defaults | asked
    if layers.user.get(PRESET, start.config.model.preset) != start.config.model.preset:
        return _of_the_model(layers.defaults) | asked
    return asked


def inherited_values(layers: Layers, start: Start) -> Values:
    """All but the settings of a launch. With the same experiment on the same kind of GPU, also their defaults."""
    earlier, asked = start.config, asked_values(layers, start)
    values = earlier.provenance.layers.saved
    is_same_gpu = layers.values.get("hardware.profile") == earlier.hardware.profile
    if is_same_gpu and not _names_another_experiment(layers, earlier):
        dropped = {name for name in _of_the_launch(values) if name in earlier.stated}
    else:
        dropped = set(_of_the_launch(values))
    dropped |= {name for name in values if name.startswith(_NEVER_INHERITED)}

    changed = {name for name, value in asked.items() if value != earlier[name]}
    dropped |= {SUPERSEDES[name] for name in changed if name in SUPERSEDES}
    if BATCH in asked:  # Even if it is the last of the schedule.
        dropped.add(BATCH_SCHEDULE)
    if start.kind == "branch" and "data.train_data_path" in changed:
        dropped.add(BLEND_SCHEDULE)
    if PRESET in changed:
        dropped |= set(_of_the_model(values))
    if "training.objective" in changed:
        dropped.add("training.distill_ce_weight")
        if not needs_of(asked["training.objective"]).teacher:
            dropped.add("training.teacher")
    return without(values, dropped | set(asked))


def _asks_for_a_decay(layers: Layers, given: Resolver, parent: Config) -> bool:
    steps = BARE_NAMES["lr_wsd_decay_iters"]
    length = steps if given.given.get(steps) or not given["lr_wsd_decay_tokens"] else BARE_NAMES["lr_wsd_decay_tokens"]
    names = [BARE_NAMES["lr_decay_style"], length]
    is_changed = any(given[name] != parent[name] for name in names)
    is_restated = given["lr_decay_style"] == "WSD" and any(name in layers.user for name in names)
    return is_changed or is_restated


def continued_values(layers: Layers, start: Start) -> Values:
    """The three layers as one. A default of ours that has changed since a run began applies to new runs only."""
    asked = asked_values(layers, start)
    values = _of_the_launch(layers.defaults) | inherited_values(layers, start) | asked
    if start.kind == "branch":  # A Primus file gives it as a default, which a resume passes over.
        values["checkpoint.branch"] = layers.values["checkpoint.branch"]
    if start.kind == "branch" and not asked.get("optimizer.lr_decay_iters"):
        # An annealing branch decays until its own last step, whatever its parent planned.
        given, parent = Resolver(values, start), start.config
        last_step = values.get("training.train_iters") and given["train_iters"]
        if last_step and last_step != parent.training.train_iters and _asks_for_a_decay(layers, given, parent):
            values["optimizer.lr_decay_iters"] = last_step
    return values
