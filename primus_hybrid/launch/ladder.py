"""All that is decided, refused and recorded before a ladder's first run starts."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from primus_hybrid import log
from primus_hybrid.bucket import refuse_url
from primus_hybrid.config import Config, config_yaml
from primus_hybrid.config.changes import comparable, shown
from primus_hybrid.config.compose import read_layers, read_overrides
from primus_hybrid.config.derived import Resolver
from primus_hybrid.config.keys import LAUNCH
from primus_hybrid.config.ladder import (
    DECAY_SHARE,
    WidthRuns,
    check_experiment,
    check_rung_settings,
    chosen_lengths,
    ladder_runs,
    own_decay_share,
    total_tokens,
)
from primus_hybrid.config.layers import BATCH, RUN_DIR, Layers, Values
from primus_hybrid.config.overrides import split_overrides
from primus_hybrid.config.resolve import resolve_config
from primus_hybrid.config.schedules import BATCH_SCHEDULE
from primus_hybrid.config.schema import bare_name, on_change
from primus_hybrid.config.step_law import counted_parameters
from primus_hybrid.config.sweep import Combination, in_folder
from primus_hybrid.config.validation import other_measure
from primus_hybrid.errors import UserError
from primus_hybrid.launch.prepare import AssumedMachine, planned_ranks, prepare_run
from primus_hybrid.planning.forecast import forecast
from primus_hybrid.planning.layout import fewest_ranks, micro_batch_sizes
from primus_hybrid.planning.machine import profile_budget
from primus_hybrid.planning.passes import step_flops
from primus_hybrid.planning.plan import Plan, make_plan
from primus_hybrid.planning.vocabulary import note_assumed_vocabulary, with_expected_vocabulary
from primus_hybrid.run import RunFolder
from primus_hybrid.run.files import write_atomically
from primus_hybrid.run.ladder import EXPERIMENT_FILE, EXPERIMENT_RUN, RECORD_FILE, Cost, LadderRecord, Rung


@dataclass(frozen=True)
class LadderRequest:
    source: str
    overrides: Sequence[str]
    config_dir: Path | None
    widths: Sequence[int]
    lengths: Sequence[float] | None
    rung_overrides: Sequence[str]
    gpus: int | None
    """The experiment's."""


@dataclass(frozen=True)
class Ladder:
    folder: Path
    experiment: Config
    widths: list[WidthRuns]
    plans: dict[str, Plan]
    """By the name of each run."""
    record: LadderRecord

    @property
    def runs(self) -> list[Combination]:
        return [run for width in self.widths for run in width.runs]

    def with_caveats(self, caveats: Sequence[str]) -> "Ladder":
        return replace(self, record=replace(self.record, caveats=[*self.record.caveats, *caveats]))

    def write(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self.folder / EXPERIMENT_FILE, config_yaml(self.experiment))
            write_atomically(self.folder / RECORD_FILE, self.record.text())
        except OSError as error:
            raise UserError(f"Cannot write into run_dir {self.folder}: {error.strerror}. Give another.") from None


def cost_of(plan: Plan, tokens: int) -> Cost:
    hardware = plan.config.hardware.profile
    speed = forecast(plan, gpu=hardware != "cpu")
    return Cost(plan.ranks, hardware, tokens / speed.tokens_per_s / 3600, speed.spread, speed.assumption)


def usable_ranks(config: Config, offered: int) -> int:
    """The most that can share its batch, since a rung's `auto` batch may be smaller than a node."""
    unit = fewest_ranks(config)
    for ranks in range(offered - offered % unit, 0, -unit):
        sizes = micro_batch_sizes(config, ranks)
        if sizes and config.training.micro_batch_size in ("auto", *sizes):
            return ranks
    return offered


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _rung(name: str, config: Config) -> Rung:
    model, tokens = config.model, total_tokens(config)
    steps = config.training.train_iters or 0
    return Rung(name, model.hidden_size, counted_parameters(model), tokens, steps, tokens * step_flops(config))


def _folder(layers: Layers) -> Path:
    given = Resolver(layers.values)
    for name in ("load", "branch"):
        if given[name]:
            raise UserError(
                f"A ladder's rungs begin with random weights, so it cannot follow {name}=. Give {name}=null."
            )
    refuse_url(given["run_dir"], "run_dir")
    folder = Path(given["run_dir"] if RUN_DIR in layers.user else f"{given['run_dir']}-ladder")
    if RunFolder(folder).config_file.exists():
        raise UserError(f"run_dir {folder} holds a run. Give the ladder a run_dir of its own.")
    return folder


def _experiments_plan(layers: Layers, widths: Sequence[int], gpus: int | None) -> Plan:
    """As a new run, even if it has begun."""
    config = resolve_config(layers, None)
    check_experiment(config, widths)
    config = with_expected_vocabulary(config)
    note_assumed_vocabulary(config)
    ranks = planned_ranks(config, gpus)
    try:
        return make_plan(config, ranks, profile_budget(config, ranks), gpu=config.hardware.profile != "cpu")
    except UserError as error:
        raise UserError(f"The experiment itself, on --gpus {ranks}: {error}") from None


def _decisive(values: Values) -> Values:
    return {name: value for name, value in values.items() if on_change(name) != LAUNCH}


def _settings(experiment: Config, lengths: list[float], rung_settings: Values) -> Values:
    """By the words with which a user gives them."""
    settings = {bare_name(name): value for name, value in _decisive(comparable(experiment)).items()}
    settings |= {f"--rung {bare_name(name)}": value for name, value in _decisive(rung_settings).items()}
    return settings | {"--tokens-per-parameter": lengths}


def _changes(before: Values, now: Values) -> list[str]:
    """A key that only one release has is no change."""
    names = [name for name in before | now if name.startswith("--rung") or (name in before and name in now)]
    changed = [name for name in names if before.get(name) != now.get(name)]
    return [f"{name} was {shown(before.get(name))} and is {shown(now.get(name))}" for name in changed]


def _caveats(experiment: Config, rung_settings: Values) -> list[str]:
    caveats = []
    if own_decay_share(experiment) is None:
        caveats.append(
            f"The rungs hold their learning rate and decay over their last {DECAY_SHARE:.0%}, and the experiment has "
            "another schedule. The prediction is for the experiment under lr_decay_style=WSD."
        )
    if experiment.training.step_batch_size_schedule and not rung_settings.keys() & {BATCH, BATCH_SCHEDULE}:
        caveats.append("step_batch_size_schedule is not scaled, so a short rung has only its first batches.")
    if own := [f"{bare_name(name)}={shown(value)}" for name, value in rung_settings.items()]:
        caveats.append(f"Unlike the experiment, the rungs have {', '.join(own)}.")
    return caveats


def _check_folder(folder: Path, record: LadderRecord) -> None:
    """Refuses to replace a file of the user's, or to mix the rungs of two experiments."""
    earlier, file = LadderRecord.read(folder), folder / EXPERIMENT_FILE
    ours = [record.experiment_digest, *([earlier.experiment_digest] if earlier else [])]
    if file.exists() and _digest(file.read_bytes()) not in ours:
        raise UserError(
            f"The ladder would replace {file}, which is not as it wrote it. Move it, or give another run_dir."
        )
    begun = sorted(path.parent.name for path in folder.glob("width=*_stable/checkpoints"))
    queued = any(folder.glob("width=*_stable/job-*.yaml"))
    if not earlier or not (begun or queued):
        return
    if changes := _changes(earlier.settings, record.settings):
        raise UserError(f"{folder} holds another ladder: {'; '.join(changes)}. Give those values, or another run_dir.")
    if left_out := [name for name in begun if name not in record.stable_runs]:
        log.note(f"--widths leaves out {', '.join(left_out)}, and so will the report. Its files stay.")


def _plan(run: Combination, ranks: Callable[[Config], int]) -> Plan:
    try:
        with log.captured():  # The run says its notes when it starts.
            return prepare_run(run.layers, AssumedMachine(ranks))
    except UserError as error:
        raise UserError(f"{run.name}: {error}\n--rung KEY=VALUE changes a setting for the rungs alone.") from None


def prepare_ladder(request: LadderRequest, ranks: Callable[[Config], int]) -> Ladder:
    """Writes nothing, and opens no data. `ranks` gives those of a rung."""
    rung_settings = read_overrides(list(split_overrides(request.rung_overrides)), request.config_dir).user
    check_rung_settings(list(rung_settings))
    layers = read_layers(request.source, request.overrides, request.config_dir)
    folder = _folder(layers)
    place = Layers(user={RUN_DIR: str(folder)})
    layers = layers.then(place)
    plan = _experiments_plan(in_folder(layers, layers, EXPERIMENT_RUN), request.widths, request.gpus)
    experiment = plan.config

    lengths = chosen_lengths(experiment, request.lengths)
    rung_layers = read_layers(request.source, [*request.overrides, *request.rung_overrides], request.config_dir)
    rung_layers = rung_layers.then(Layers(user=rung_settings)).then(place)  # So a batch replaces a schedule.
    widths = ladder_runs(rung_layers, experiment, request.widths, lengths, rung_settings)
    plans = {run.name: _plan(run, ranks) for width in widths for run in width.runs}
    rungs = [_rung(run.name, plans[run.name].config) for width in widths for run in width.decays]
    if name := other_measure(resolve_config(layers, None), resolve_config(widths[0].stable.layers, None)):
        raise UserError(f"With --rung {name}, the rungs would validate on other text. Give valid_data_path.")

    record = LadderRecord(
        model=experiment.model.preset,
        experiment=_rung(EXPERIMENT_RUN, experiment),
        cost=cost_of(plan, total_tokens(experiment)),
        rungs=rungs,
        stable_runs=[width.stable.name for width in widths],
        caveats=_caveats(experiment, _decisive(rung_settings)),
        settings=_settings(experiment, lengths, rung_settings),
        experiment_digest=_digest(config_yaml(experiment).encode()),
    )
    _check_folder(folder, record)
    for caveat in record.caveats:
        log.note(caveat)
    return Ladder(folder, experiment, widths, plans, record)
