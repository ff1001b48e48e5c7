"""What a launch may change about the run that it resumes or branches from. Nothing here imports torch."""

import math
import shlex

from primus_hybrid import log
from primus_hybrid.config import Config
from primus_hybrid.config.changes import Changes, changes_between, described, is_fixed
from primus_hybrid.config.inheritance import asked_values
from primus_hybrid.config.keys import BRANCH
from primus_hybrid.config.layers import Layers, without
from primus_hybrid.config.loading import EXTENSION, SCALINGS
from primus_hybrid.config.primus_run import note_left_out, open_saved_run
from primus_hybrid.config.resolve import resolve_config
from primus_hybrid.config.saved import trained_config
from primus_hybrid.config.schema import BY_THE_RULE, Start, bare_name, decides_losses, is_path, on_change
from primus_hybrid.errors import UserError
from primus_hybrid.primus_format.names import sections
from primus_hybrid.run import RunFolder
from primus_hybrid.shapes import ModelShape
from primus_hybrid.training.schedule import scheduled_rate

LARGEST_JUMP = 0.05
"""The share by which annealing may move the learning rate at once."""


def _use_load(source: object) -> str:
    return (
        f"To start a new run from its weights, give {shlex.quote(f'load={source}')} and another run_dir; "
        "to start afresh, another run_dir."
    )


def _use_branch(run: RunFolder, before: int | None = None) -> str:
    steps = [step for step in run.saved_steps() if step and (before is None or step < before)]
    if not steps:
        return "No step before that is saved for a branch=, so start afresh in another run_dir."
    return (
        f"To go on from a saved step with other settings, give {shlex.quote(f'branch={run}@{steps[-1]}')} and another "
        "run_dir; to start afresh, another run_dir."
    )


def _same_source(first: str | None, second: str | None) -> bool:
    if not (first and second):
        return first == second
    (run, step), (other, other_step) = RunFolder.named(first), RunFolder.named(second)
    return run.is_same(other) and (step == other_step or None in (step, other_step))


def _check_sources(config: Config, start: Start | None) -> None:
    """A `load` or `branch` takes effect only where there is no run yet, so a run's second one would be ignored."""
    run, user = config.run, config.provenance.layers.user
    for name in ("load", "branch"):
        key = f"checkpoint.{name}"
        source = config[key]
        if source == "" and not (start and start.kind == "resume"):
            raise UserError(f"{name} is empty, as an unset variable leaves it. Give a run, or {name}=null for none.")
        if not (source and start) or start.kind == name:
            continue
        before = start.config[key]
        if RunFolder.named(source)[0].is_same(run) and (source != before or key in user):
            raise UserError(
                f"{name}={source} names the run's own folder, {run}. To go back to a step, give "
                f"{shlex.quote(f'branch={source}')} and another run_dir. To resume the run, leave out {name}=."
            )
        if _same_source(source, before):
            continue
        if start.kind == "branch":
            raise UserError("load= starts at step 1, and branch= goes on from a step. Give one of them.")
        raise UserError(
            f"{run} holds a run that did not begin with {name}={source}. Give another run_dir, or leave out {name}= "
            "to resume it."
        )


def _another_run(start: Start, cause: str) -> UserError:
    if start.kind == "branch":
        return UserError(
            f"A branch of {start.run} goes on with its model, optimizer and samples, but {cause}.\n{_use_load(start)}"
        )
    return UserError(f"{start.run} holds another run: {cause}.\n{_use_load(start.run)}")


def check_contents(config: Config, start: Start, now: dict[str, str], before: dict[str, str]) -> None:
    """Refuses other data or another tokenizer, by their fingerprints. A branch may change the blend."""
    changes = changes_between(trained_config(start), config)
    has_new_blend = bool(changes.keys() & {"data.train_data_path", "data.blend_schedule"}) and not config.data.mock_data
    for kind, name in (("tokenizer", "data.tokenizer_model"), ("data", "data.train_data_path")):
        is_new_blend = kind == "data" and has_new_blend
        if before.get(kind) == now.get(kind) or (is_new_blend and start.kind == "branch"):
            continue
        cause = f"the content of {bare_name(name)} {config[name]} has changed"
        error = _another_run(start, described({name: changes[name]}) if name in changes else cause)
        if is_new_blend:
            raise UserError(f"{error}\n{_use_branch(start.run)} A branch may change the blend.")
        raise error


def _check_skips(config: Config, start: Start, trained: Config) -> None:
    for step in sorted(set(config.training.iterations_to_skip) - set(trained.training.iterations_to_skip)):
        records = start.run.metrics_file.read(step - 1, step)
        if step <= start.step and not any(record.get("skipped") for record in records):
            raise UserError(
                f"iterations_to_skip names step {step}, which {start.run} has applied. {_use_branch(start.run, step)}"
            )


def _states_end_of_decay(config: Config, start: Start) -> bool:
    """Whether the user has given it to this branch, and not only to its parent."""
    name, layers = "optimizer.lr_decay_iters", config.provenance.layers
    return name in layers.stated and bool(asked_values(layers, start).get(name))


def _check_annealing(config: Config, start: Start) -> None:
    """A branch's new decay must begin at its parent's learning rate, unless the user has set its end or its peak."""
    ours, parents = config.optimizer, start.config.optimizer
    length = f"optimizer.lr_wsd_decay_{'tokens' if 'optimizer.lr_wsd_decay_iters' in config.derived else 'iters'}"
    has_new_length = config[length] not in (None, start.config[length])
    steps_left = (config.training.train_iters or 0) - start.step
    rate = scheduled_rate(start.config, start.step)
    remedy = f"To decay from there, give lr_decay_style=WSD lr_wsd_decay_iters={steps_left}"
    if rate < parents.lr:
        remedy += f" lr={rate:.4g} min_lr={min(parents.min_lr or 0, rate / 10):.4g} lr_warmup_iters=0"
    if has_new_length and ours.lr_decay_style != "WSD":
        raise UserError(
            f"{bare_name(length)} has no effect on the {ours.lr_decay_style} schedule of {start.run}, whose learning "
            f"rate is {rate:.3g} at step {start.step}. {remedy}."
        )
    has_new_last_step = config.training.train_iters != start.config.training.train_iters
    last_rate = scheduled_rate(config, start.step + steps_left)
    has_own_end = _states_end_of_decay(config, start)
    never_decays = math.isclose(last_rate, ours.lr) and ours.lr != ours.min_lr
    if has_new_length and never_decays and (has_new_last_step or not has_own_end):
        raise UserError(
            f"The branch would end before its decay begins, because lr_decay_iters is {ours.lr_decay_iters}. "
            f"Give lr_decay_iters={config.training.train_iters}."
        )
    is_annealing = has_new_length or (has_new_last_step and "optimizer.lr_decay_iters" not in config.derived)
    # A decay of so many tokens before a fixed step begins elsewhere under another batch.
    decays_by_tokens = "optimizer.lr_wsd_decay_iters" in config.derived and not config.has_token_schedule
    has_moved_decay = decays_by_tokens and config.timeline != start.config.timeline
    if not (is_annealing or has_moved_decay) or has_own_end or ours.lr != parents.lr:
        return
    new_rate = scheduled_rate(config, start.step)
    drops = new_rate < (1 - LARGEST_JUMP) * rate
    rises = new_rate > (1 + LARGEST_JUMP) * rate and (has_moved_decay or ours.lr_decay_style != parents.lr_decay_style)
    if drops or rises:
        raise UserError(
            f"The learning rate would jump from {rate:.3g} to {new_rate:.3g} at step {start.step}. {remedy}. "
            f"To keep the jump, give lr_decay_iters={ours.lr_decay_iters}."
        )


def _check_finished(config: Config, start: Start, changes: Changes) -> None:
    """A launch with no step to do is refused if it asks for other losses than the run has."""
    if start.kind == "branch":
        raise UserError(
            f"The branch has no step to do: train_iters is {config.training.train_iters}. Give one above {start.step}."
        )
    asked = {name: pair for name, pair in changes.items() if decides_losses(name)}
    lengths = {name: pair for name, pair in changes.items() if bare_name(name) in ("train_tokens", "train_iters")}
    if lengths:
        # A resume keeps the end of its decay, where a new run of this length would have had another.
        kept = without(config.values(), config.derived - set(BY_THE_RULE) | {"checkpoint.load", "checkpoint.branch"})
        new_run = resolve_config(Layers(saved=kept), None)
        last = config.training.train_iters or 0
        if any(scheduled_rate(new_run, step) != scheduled_rate(config, step) for step in (last, last // 2 + 1)):
            asked |= lengths
    if asked:
        raise UserError(
            f"{start.run} has already done its {start.step} steps with other settings: {described(asked)}.\n"
            f"{_use_branch(start.run, start.step)} With a larger train_iters, the run goes on under the new ones."
        )


def changes_since(start: Start, config: Config) -> Changes:
    """How the config differs from that under which the checkpoint's step ran."""
    changes = changes_between(trained_config(start), config)
    return without(changes, {"checkpoint.load", "checkpoint.branch"})


def check_changes(config: Config, start: Start) -> None:
    """Refuses what each setting's `on_change` does not allow in a resume or a branch."""
    if not start.step:
        raise UserError(f"{start.run} holds imported or averaged weights, not a run to resume. {_use_load(start.run)}")
    changes = changes_since(start, config)
    fixed = {name: pair for name, pair in changes.items() if is_fixed(name)}
    if start.is_primus_step:  # The order of the data begins here, so whatever decides it is still free.
        fixed = {name: pair for name, pair in fixed.items() if not name.startswith(("data.", "training.seed"))}
    if fixed:
        raise _another_run(start, described(fixed))
    for_a_branch = {name: pair for name, pair in changes.items() if on_change(name) == BRANCH and not is_path(name)}
    if for_a_branch and start.kind == "resume":
        raise UserError(f"{start.run} holds another run: {described(for_a_branch)}.\n{_use_branch(start.run)}")
    if start.kind == "branch" and config.checkpoint.no_load_optim and not start.config.checkpoint.no_load_optim:
        raise UserError(
            f"A branch keeps its parent's optimizer state. Leave out no_load_optim, or give "
            f"{shlex.quote(f'load={start}')} in place of branch=."
        )
    _check_skips(config, start, trained_config(start))
    if start.step >= (config.training.train_iters or 0):
        _check_finished(config, start, changes)
    elif start.kind == "branch":
        _check_annealing(config, start)


def unsuited_state(source: Config, config: Config) -> tuple[str, str] | None:
    """The setting then and its value now, if they make the optimizer's state useless."""
    if source.optimizer.optimizer != config.optimizer.optimizer:
        return f"optimizer={source.optimizer.optimizer}", config.optimizer.optimizer
    # The gradients of alignment have another scale than those of a loss at the head.
    if source.training.needs.layerwise != config.training.needs.layerwise:
        return f"objective={source.training.objective}", config.training.objective
    return None


def _mismatch(config: Config, source: Config, unused: list[str]) -> str:
    """Why the loaded weights would compute something else here, apart from the settings that the user has stated."""
    if needed := [name for name in unused if not name.startswith("mtp.")]:
        return f"{len(needed)} of its tensors have no place here, {needed[0]} the first"
    meant = config.stated | {"model.vocab_size", "model.init_method_std"}
    if config.model.rope_type in SCALINGS:
        meant |= EXTENSION
    if config.model.pattern.trunk == source.model.pattern.trunk:
        meant |= {"model.hybrid_layer_pattern"}
    changes = {name: pair for name, pair in changes_between(source, config).items() if name not in meant}
    return described({name: pair for name, pair in changes.items() if name.startswith("model.") and is_fixed(name)})


def _check_loaded(config: Config, start: Start) -> None:
    """Refuses a model that is not the loaded one."""
    source = trained_config(start)
    grown = source.model.with_settings(vocab_size=config.model.vocab_size)
    ours, theirs = (ModelShape.from_model(model).tensors() for model in (config.model, grown))
    for name, spec in ours.items():
        if name not in theirs or theirs[name].shape != spec.shape:
            found = f"has the shape {theirs[name].shape}" if name in theirs else "is missing"
            raise UserError(
                f"load={config.checkpoint.load} does not fit this model: {name} {found}, and {spec.shape} is needed. "
                "Leave out model= and the sizes, and the model is the loaded one."
            )
    unused = [name for name in theirs if name not in ours]
    mismatch = _mismatch(config, source, unused)
    if mismatch and not config.checkpoint.allow_model_mismatch:
        raise UserError(
            f"This is not the model of load={config.checkpoint.load}: {mismatch}.\nLeave out model= and the model's "
            "settings to go on with the loaded one, or give allow_model_mismatch=true."
        )
    if unused:
        log.note(f"{len(unused)} loaded tensors have no place in this model, {unused[0]} the first.")
    pair = unsuited_state(source, config)
    if pair and start.step and not config.checkpoint.no_load_optim:
        log.note(f"The loaded run was trained with {pair[0]}, so this one, with {pair[1]}, takes its weights alone.")


def _check_primus(config: Config, start: Start) -> None:
    """Refuses tensors that do not make up the model and its optimizer, before any rank starts."""
    assert start.manifest
    if start.reads_primus_files:
        shapes = {name: spec.shape for name, spec in ModelShape.from_model(start.config.model).tensors().items()}
        saved = open_saved_run(start.run, start.step)
        note_left_out([*sections(saved.weights, shapes)[1], *saved.left_out])
        if start.manifest.optimizer_steps and not config.declines_optimizer_state:
            saved.state()
    style = start.manifest.primus.get("unknown_decay_style")
    if style and start.continues and "optimizer.lr_decay_style" not in config.stated:
        raise UserError(f"{start} has the schedule {style}, which does not exist here. Give another lr_decay_style.")


def check_start(config: Config) -> None:
    """All that the settings alone show to be wrong with where the run starts."""
    start = config.start
    _check_sources(config, start)
    if start and start.is_primus_step:
        _check_primus(config, start)
    if start and start.kind == "load":
        _check_loaded(config, start)
    elif start:
        check_changes(config, start)
