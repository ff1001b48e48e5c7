"""From an experiment to its ladder: for each width one stable run, and a decay that branches from it at each length."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from primus_hybrid import log
from primus_hybrid.config.changes import shown
from primus_hybrid.config.layers import WIDTH, Layers, Values, without
from primus_hybrid.config.proportions import SIZES
from primus_hybrid.config.resolve import resolve_config
from primus_hybrid.config.schema import BARE_NAMES, BY_THE_RULE, Config, bare_name, default_value, dotted
from primus_hybrid.config.step_law import counted_parameters
from primus_hybrid.config.sweep import Combination, in_folder
from primus_hybrid.config.validation import SAME_MEASURE, require_validation
from primus_hybrid.config.width import widened
from primus_hybrid.errors import UserError

FEWEST_WIDTHS = FEWEST_LENGTHS = 3
DEFAULT_LENGTHS = (0.5, 1, 2)
"""Multiples of the experiment's own tokens per parameter."""
DECAY_SHARE, LONGEST_DECAY_SHARE = 0.2, 0.5
LONGEST_WARMUP_SHARE = 0.2
"""Of a width's shortest rung."""
FEW_STEPS = 100
_SCHEDULE = dotted(
    "train_tokens train_iters lr_decay_style lr_decay_iters lr_wsd_decay_tokens lr_wsd_decay_iters lr_warmup_iters "
    "lr_warmup_tokens"
)
_BASE_WIDTH = "model.mup_base_hidden_size"
"""It must not follow a rung's width, as it would if it referred to `hidden_size`."""
_PLACES = dotted("run_dir remote_run_dir keep_steps load branch")
_NOT_TAKEN = dotted(
    "tensor_model_parallel_size pipeline_model_parallel_size virtual_pipeline_model_parallel_size "
    "context_parallel_size expert_model_parallel_size micro_batch_size save_checkpoints save_retain_interval "
    "keep_steps iterations_to_skip wandb_exp_name"
)
"""They belong to the experiment's own size, steps or name. A rung has their defaults."""


@dataclass(frozen=True)
class WidthRuns:
    width: int
    stable: Combination
    decays: list[Combination]

    @property
    def runs(self) -> list[Combination]:
        return [self.stable, *self.decays]


def _with(layers: Layers, **values: object) -> Layers:
    return layers.then(Layers(user={BARE_NAMES[name]: value for name, value in values.items()}))


def total_tokens(config: Config) -> int:
    return config.tokens_after(config.training.train_iters or 0)


def check_experiment(experiment: Config, widths: Sequence[int]) -> None:
    if len(set(widths)) < max(len(widths), FEWEST_WIDTHS):
        raise UserError(f"A fit needs at least {FEWEST_WIDTHS} widths. Give that many to --widths, and each once.")
    own = experiment.model.hidden_size
    if max(widths) >= own:
        raise UserError(
            f"--widths has {max(widths)}, but the experiment itself is only {own} wide. Give smaller widths, or make "
            "the experiment wider with width=N."
        )
    require_validation(experiment, "A ladder")
    if experiment.data.blend_schedule:
        raise UserError(
            "A stable run serves several lengths, so it cannot follow blend_schedule. Give blend_schedule=null, "
            "and the ladder is for the blend of train_data_path."
        )


def check_rung_settings(names: Sequence[str]) -> None:
    """`names` are those of `--rung`."""
    for name in names:
        is_the_ladders = name in _SCHEDULE | _PLACES or name == "checkpoint.save_checkpoints"
        if is_the_ladders:
            raise UserError(f"--rung cannot set {bare_name(name)}, which the ladder decides. Leave it out.")
        if name.startswith("model.") or name in (*SAME_MEASURE, "training.eval_iters", "data.blend_schedule"):
            raise UserError(
                f"--rung cannot set {bare_name(name)}, which the rungs share with the experiment. Give it without "
                "--rung."
            )


def chosen_lengths(experiment: Config, stated: Sequence[float] | None) -> list[float]:
    """In tokens per parameter, the shortest first."""
    if not stated:
        own = total_tokens(experiment) / counted_parameters(experiment.model)
        return [float(f"{own * multiple:.2g}") for multiple in DEFAULT_LENGTHS]
    if len(set(stated)) < max(len(stated), FEWEST_LENGTHS):
        raise UserError(
            f"A fit needs at least {FEWEST_LENGTHS} lengths. Give that many to --tokens-per-parameter, and each once."
        )
    return sorted(stated)


def own_decay_share(experiment: Config) -> float | None:
    """The share of its tokens over which it decays, if a branch can do the same."""
    optimizer, last = experiment.optimizer, experiment.training.train_iters or 0
    if optimizer.lr_decay_style != "WSD" or optimizer.lr_decay_iters != last:
        return None
    if not optimizer.lr_wsd_decay_iters:
        return DECAY_SHARE
    stable_tokens = experiment.tokens_after(max(last - optimizer.lr_wsd_decay_iters, 0))
    share = 1 - stable_tokens / total_tokens(experiment)
    return share if share <= LONGEST_DECAY_SHARE else None


def _scalable(layers: Layers, experiment: Config) -> Layers:
    """With the experiment's sizes as a preset's, so that `width` scales them all, wherever they were given."""
    names = {*SIZES, WIDTH, _BASE_WIDTH}
    return replace(
        layers,
        defaults=without(layers.defaults, names) | {name: experiment[name] for name in names - {WIDTH}},
        saved=without(layers.saved, names),
        user=without(layers.user, names),
        stated_in_saved=layers.stated_in_saved - names,
        unscaled={},
    )


def _common(layers: Layers, experiment: Config, rung_settings: Values) -> Layers:
    """What all widths share. Its length is a placeholder."""
    left = [name for name in sorted(_NOT_TAKEN - rung_settings.keys()) if experiment[name] != default_value(name)]
    if left:
        words = ", ".join(f"{bare_name(name)}={shown(experiment[name])}" for name in left)
        log.note(f"The rungs do not take the experiment's {words}. --rung KEY=VALUE gives them a layout of their own.")
    defaults = {name: default_value(name) for name in (*left, *_SCHEDULE)}
    common = _scalable(layers, experiment).then(Layers(user=defaults))
    return _with(common, train_iters=None, train_tokens=1, eval_samples=experiment.training.eval_samples)


def _steps(sized: Config, lengths: Sequence[float], decay_share: float) -> list[tuple[int, int]]:
    """For each length, the step at which it leaves the stable run, and its last."""
    timeline, seq_length = sized.timeline, sized.training.seq_length
    steps: list[tuple[int, int]] = []
    for length in lengths:
        last = timeline.step_of(math.ceil(length * counted_parameters(sized.model) / seq_length))
        stable_samples = math.floor(timeline.samples(last) * (1 - decay_share))
        leaves = timeline.step_of(stable_samples + 1) - 1
        if leaves < 1 or (steps and last == steps[-1][1]):
            raise UserError(
                f"At width {sized.model.hidden_size}, {length:g} tokens per parameter are {last:,} step(s), which is "
                "too few for a rung of its own. Give a larger --tokens-per-parameter, or --rung global_batch_size=N."
            )
        steps.append((leaves, last))
    return steps


def _width_runs(common: Layers, experiment: Config, width: int, lengths: Sequence[float]) -> WidthRuns:
    layers = widened(_with(common, width=width))
    parameters = counted_parameters(resolve_config(layers, None).model)
    # One stable run serves all lengths, so whatever is `auto` is asked once, for their middle.
    middle = math.ceil(statistics.geometric_mean(lengths) * parameters)
    sized = resolve_config(_with(layers, train_tokens=middle), None)
    layers = layers.then(Layers(user={name: sized[name] for name in BY_THE_RULE if name in sized.derived}))

    steps = _steps(sized, lengths, own_decay_share(experiment) or DECAY_SHARE)
    shortest = steps[0][1]
    if shortest < FEW_STEPS:
        log.warn(
            f"The shortest rung of width {width} has only {shortest} steps, and may not follow a scaling law. "
            "A larger --tokens-per-parameter or a smaller --rung global_batch_size=N gives it more."
        )
    warmup = min(experiment.optimizer.lr_warmup_iters or 0, math.ceil(LONGEST_WARMUP_SHARE * shortest), steps[0][0])
    layers = _with(layers, train_tokens=None, lr_warmup_iters=warmup)

    def run(name: str, **schedule: object) -> Combination:
        return Combination(name, in_folder(_with(layers, **schedule), common, name))

    milestones = sorted({leaves for leaves, _ in steps})
    stable = run(f"width={width}_stable", lr_decay_style="constant", train_iters=milestones[-1], keep_steps=milestones)
    decays = []
    for leaves, last in steps:
        schedule = {"train_iters": last, "lr_decay_iters": last, "lr_wsd_decay_iters": last - leaves}
        decay = run(f"width={width}_tokens={sized.tokens_after(last)}", lr_decay_style="WSD", **schedule)
        decays.append(replace(decay, parent=(stable.folder, leaves)))
    return WidthRuns(width, stable, decays)


def ladder_runs(
    layers: Layers, experiment: Config, widths: Sequence[int], lengths: Sequence[float], rung_settings: Values
) -> list[WidthRuns]:
    """`layers` are the experiment's with the `rung_settings`, and their `run_dir` is the ladder's folder."""
    common = _common(layers, experiment, rung_settings)
    return [_width_runs(common, experiment, width, lengths) for width in sorted(widths)]
