"""What a launch may change about the run that it resumes or branches from. Nothing here imports torch."""

import shlex

from primus_hybrid.config import Config, read_run_config
from primus_hybrid.config.changes import ONLY_IN_A_BRANCH, Changes, changes_between, decides_losses, described, is_fixed
from primus_hybrid.config.finish import finish
from primus_hybrid.config.loaded import EXTENSION
from primus_hybrid.config.schema import ALIGN
from primus_hybrid.errors import UserError
from primus_hybrid.run import RunFolder
from primus_hybrid.shapes import ModelShape
from primus_hybrid.training.schedule import scheduled_rate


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
    (run, step), (other, other_step) = RunFolder.parse(first), RunFolder.parse(second)
    return run.is_same(other) and (step == other_step or None in (step, other_step))


def refuse_an_idle_source(config: Config) -> None:
    """A `load` or `branch` takes effect only where there is no run yet, so a run's second one would be ignored."""
    settings, run = config.checkpoint, config.run
    source = run if run.saved_steps() else settings.branch and RunFolder.parse(settings.branch)[0]
    if not source:
        return
    saved, typed = read_run_config(source), config.provenance.origin.typed if config.provenance else frozenset()
    for name in ("load", "branch") if source is run else ("load",):
        now, before = getattr(settings, name), getattr(saved.checkpoint, name)
        if now and RunFolder.parse(now)[0].is_same(run) and (now != before or f"checkpoint.{name}" in typed):
            raise UserError(
                f"{name}={now} names the run's own folder, {run}. To go back to a step, give "
                f"{shlex.quote(f'branch={now}')} and another run_dir. To resume the run, leave out {name}=."
            )
        if now and not _same_source(now, before):
            if source is not run:
                raise UserError("load= starts at step 1, and branch= goes on from a step. Give one of them.")
            raise UserError(
                f"{run} holds a run that did not begin with {name}={now}. Give another run_dir, or leave out {name}= "
                "to resume it."
            )


def _other_data(config: Config, saved: Config, now: dict[str, str], before: dict[str, str], blamed: bool) -> list[str]:
    causes: list[str] = []
    for kind, name in (("tokenizer", "data.tokenizer_model"), ("data", "data.train_data_path")):
        if before.get(kind) != now.get(kind):
            if saved[name] != config[name]:
                causes.append(described({name: (saved[name], config[name])}))
            elif not (causes or blamed):
                causes.append(f"the content of {name.partition('.')[2]} {config[name]} has changed")
    return causes


def allowed_changes(
    config: Config, run: RunFolder, step: int, saved: Config, fingerprints: dict[str, str], before: dict[str, str]
) -> Changes:
    """How `config` differs from `saved`, that of `run` at this step. `before` are the fingerprints of that step."""
    if not step:
        raise UserError(f"{run} holds imported or averaged weights, not a run to resume. {_use_load(run)}")
    changes, resumes = changes_between(saved, config), run.is_same(config.run)
    fixed = {name: pair for name, pair in changes.items() if is_fixed(name)}
    new_blend = "data.train_data_path" in changes and not config.data.mock_data
    if new_blend and not resumes:
        before = before | {"data": fingerprints["data"]} if fingerprints else before
    causes = [described(fixed)] * bool(fixed) + _other_data(config, saved, fingerprints, before, bool(fixed))
    if causes and not resumes:
        raise UserError(
            f"A branch of {run} goes on with its model, optimizer and samples, but {'; '.join(causes)}.\n"
            f"{_use_load(f'{run}@{step}')}"
        )
    if causes:
        blend = f"\n{_use_branch(run)} A branch may change the blend." * (new_blend and not fixed)
        raise UserError(f"{run} holds another run: {'; '.join(causes)}.\n{_use_load(run)}{blend}")
    if resumes and (refused := {name: pair for name, pair in changes.items() if name in ONLY_IN_A_BRANCH}):
        raise UserError(f"{run} holds another run: {described(refused)}.\n{_use_branch(run)}")
    skips = set(config.training.iterations_to_skip) - set(saved.training.iterations_to_skip)
    logged = {
        skip
        for skip in skips
        if skip <= step
        for record in run.metrics_file.read(skip - 1, skip)
        if record.get("skipped")
    }
    if past := sorted(skip for skip in skips - logged if skip <= step):
        raise UserError(
            f"iterations_to_skip names step {past[0]}, which {run} has applied. {_use_branch(run, past[0])}"
        )
    return {name: pair for name, pair in changes.items() if name not in ("checkpoint.load", "checkpoint.branch")}


def _passed_over(config: Config, changes: Changes) -> Changes:
    """What a resume would not take up, although a fresh run would have had other losses by it."""
    assert config.provenance
    batch, origin = "training.global_batch_size", config.provenance.origin
    fresh, asked = finish(config, resume=False), {}
    if batch in origin.stated and fresh[batch] != config[batch]:
        asked[batch] = config[batch], fresh[batch]
    last = config.training.train_iters or 0
    if any(scheduled_rate(fresh, step) != scheduled_rate(config, step) for step in (last, last // 2 + 1)):
        asked |= {name: changes[name] for name in ("training.train_tokens", "training.train_iters") if name in changes}
    return asked


def nothing_left(config: Config, run: RunFolder, done: int, changes: Changes) -> str:
    """What to say to a launch with no step to do. One that asks for other losses is refused."""
    if not run.is_same(config.run):
        raise UserError(
            f"The branch has no step to do: train_iters is {config.training.train_iters}. Give one above {done}."
        )
    if asked := {name: pair for name, pair in changes.items() if decides_losses(name)} | _passed_over(config, changes):
        raise UserError(
            f"{run} has already done its {done} steps with other settings: {described(asked)}.\n"
            f"{_use_branch(run, done)} With a larger train_iters, the run goes on under the new ones."
        )
    unsaved = changes_between(read_run_config(run), config)
    changes = {name: unsaved[name] for name in changes if name in unsaved}
    idle = f" So this changes nothing: {described(changes)}." if changes else ""
    return f"{run} has already done {done} steps. A larger train_iters goes on.{idle}"


def unsuited_state(source: Config, config: Config) -> tuple[str, str] | None:
    """The setting then and its value now, if they make the optimizer's state useless."""
    if (then := source.optimizer.optimizer) != (now := config.optimizer.optimizer):
        return f"optimizer={then}", now
    # The gradients of alignment have another scale than those of a loss at the head.
    if ((then := source.training.objective) == ALIGN) != ((now := config.training.objective) == ALIGN):
        return f"objective={then}", now
    return None


def _mismatch(config: Config, source: Config, unused: list[str]) -> str:
    """Why the loaded weights would compute something else here, apart from the settings that the user has stated."""
    if needed := [name for name in unused if not name.startswith("mtp.")]:
        return f"{len(needed)} of its tensors have no place here, {needed[0]} the first"
    stated = config.provenance.origin.claimed if config.provenance else frozenset()
    meant = stated | {"model.vocab_size", "model.init_method_std"}
    if config.model.rope_type in ("yarn", "llama3"):
        meant |= EXTENSION
    if config.model.pattern.trunk == source.model.pattern.trunk:
        meant |= {"model.hybrid_layer_pattern"}
    changes = {name: pair for name, pair in changes_between(source, config).items() if name not in meant}
    return described({name: pair for name, pair in changes.items() if name.startswith("model.") and is_fixed(name)})


def check_loaded(config: Config, source: Config, has_state: bool) -> list[str]:
    """Refuses a model that is not the loaded one. Gives notes."""
    ours, theirs = (ModelShape.from_model(model).tensors() for model in (config.model, source.model))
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
    notes = [f"{len(unused)} loaded tensors have no place in this model, {name} the first." for name in unused[:1]]
    if has_state and (pair := unsuited_state(source, config)) and not config.checkpoint.no_load_optim:
        notes.append(
            f"The loaded run was trained with {pair[0]}, so this one, with {pair[1]}, takes its weights alone."
        )
    return notes


def refuse_by_settings(config: Config) -> list[str]:
    """What a launch would refuse about its starting point, as far as that is known without the data. Gives notes."""
    settings = config.checkpoint
    source = settings.run_dir if config.run.saved_steps() else settings.branch or settings.load
    if not source:
        return []
    run, (step, *_) = RunFolder.locate(source)
    if source == settings.load:
        return check_loaded(config, read_run_config(run, step), has_state=bool(step))
    changes = allowed_changes(config, run, step, read_run_config(run, step), {}, {})
    return [nothing_left(config, run, step, changes)] if step >= (config.training.train_iters or 0) else []
