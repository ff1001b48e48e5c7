"""What a user should know about a run's schedules and its `auto` values."""

from primus_hybrid import log
from primus_hybrid.config import Config, step_law
from primus_hybrid.config.layers import BATCH
from primus_hybrid.config.schedules import BATCH_SCHEDULE, BLEND_SCHEDULE, batch_schedule, blend_schedule
from primus_hybrid.config.schema import BY_THE_RULE, bare_name
from primus_hybrid.data.blend import parse_blend
from primus_hybrid.planning.recipe import rule_values
from primus_hybrid.units import count


def _note_unreached_entries(config: Config, name: str, firsts: list[int]) -> None:
    """`firsts` are the samples from which the entries hold."""
    timeline, training = config.timeline, config.training
    steps = [timeline.step_of(first) for first in firsts]
    for first, step, next_step in zip(firsts, steps, [*steps[1:], None], strict=True):
        entry = f"The entry of {bare_name(name)} at {count(first * training.seq_length)} tokens"
        if step >= (training.train_iters or 0):
            log.note(f"{entry} lies after the start of the run's last step.")
            return
        if step == next_step:
            log.note(f"{entry} gets no step, because the next one is due as soon.")


def _note_batch_schedule(config: Config, text: str) -> None:
    layers = config.provenance.layers
    given = (layers.saved | layers.user).get(BATCH, config[BATCH])
    if given != config[BATCH]:
        log.note(f"step_batch_size_schedule gives the batches, so global_batch_size={given} is not read.")
    entries = batch_schedule(text, config.training.seq_length)
    _note_unreached_entries(config, BATCH_SCHEDULE, [first for first, _ in entries])


def _note_blend_schedule(config: Config, text: str) -> None:
    if config.data.mock_data:
        log.note("A run on synthetic tokens has no blend, so blend_schedule is not read.")
        return
    entries = blend_schedule(text, config.training.seq_length)
    _note_unreached_entries(config, BLEND_SCHEDULE, [first for first, _ in entries])
    paths, start = config.data.train_data_path, config.start
    are_new_paths = not (start and start.continues) or paths != start.config.data.train_data_path
    is_replaced_at_once = config.blend_changes[0][0] <= config.steps_done
    if are_new_paths and is_replaced_at_once and parse_blend(paths)[0].weight is not None:
        log.note("An entry of blend_schedule holds from the first step on, so train_data_path's weights are not read.")


def _note_auto_values(config: Config) -> None:
    """Only when they are decided."""
    start = config.start
    kept = start.config.derived if start and start.continues else frozenset()
    chosen = [name for name in BY_THE_RULE if name in config.derived - kept]
    if not chosen:
        return
    rule = rule_values(config)
    values = ", ".join(f"{bare_name(name)}={config[name]}" for name in chosen)
    log.note(f"{rule.name} gives {values} for {count(rule.parameters)} parameters and {count(rule.tokens)} tokens.")
    if not rule.in_range:
        models, budgets = (" to ".join(map(count, it)) for it in (step_law.FITTED_PARAMETERS, step_law.FITTED_TOKENS))
        log.note(f"That is outside the {models} parameters and {budgets} tokens that it was fitted on.")
    if config.checkpoint.load:
        log.note(f"{rule.name} is for training from random weights. A loaded model may need a lower lr.")
    batch = config.training.global_batch_size
    is_far = not rule.global_batch_size / 2 <= batch <= rule.global_batch_size * 2
    if "optimizer.lr" in chosen and is_far and not config.data.mock_data:
        log.note(
            f"Its learning rate is for a global batch of about {rule.global_batch_size}, and the run's is {batch}."
        )


def note_recipe(config: Config) -> None:
    if config.training.step_batch_size_schedule:
        _note_batch_schedule(config, config.training.step_batch_size_schedule)
    if config.data.blend_schedule:
        _note_blend_schedule(config, config.data.blend_schedule)
    _note_auto_values(config)
