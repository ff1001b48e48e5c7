"""The rules by which a setting that is not given follows from others."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from primus_hybrid.config import step_law
from primus_hybrid.config.checks import check_model
from primus_hybrid.config.interpolation import Reference
from primus_hybrid.config.layers import Values
from primus_hybrid.config.proportions import at_base_width
from primus_hybrid.config.schedules import batch_schedule
from primus_hybrid.config.schema import BARE_NAMES, SETTINGS, Config, Start, bare_name, default_value
from primus_hybrid.config.timeline import Timeline
from primus_hybrid.data.blend import name_and_path, root_of
from primus_hybrid.errors import UserError

SYNTHETIC_STEPS = 50
BYTE_VOCABULARY = 257


class Resolver:
    """Works each setting out when it is first asked for, by its bare or dotted name."""

    def __init__(self, given: Values, start: Start | None = None, stated: frozenset[str] = frozenset()) -> None:
        self.given = given
        self.stated = stated
        self.start = start
        self.earlier = start.config if start and start.continues else None
        """The config of the run that this one resumes or branches from."""
        self.branch_step = start.step if start and start.kind == "branch" else None
        self.derived: set[str] = set()
        self._done: Values = {}
        self._open: list[str] = []

    def __getitem__(self, name: str) -> Any:
        name = BARE_NAMES.get(name, name)
        if name in self._open:
            circle = " -> ".join(bare_name(other) for other in (*self._open[self._open.index(name) :], name))
            raise UserError(f"These settings follow from each other in a circle: {circle}. Give one of them a value.")
        if name not in self._done:
            self._open.append(name)
            self._done[name] = self._work_out(name)
            self._open.pop()
        return self._done[name]

    def _work_out(self, name: str) -> Any:
        value, bare = self.given.get(name, default_value(name)), bare_name(name)
        if isinstance(value, Reference):
            value = value.resolve(name, self.__getitem__)
        if bare == "global_batch_size" and self["step_batch_size_schedule"]:
            return batch_schedule(self["step_batch_size_schedule"], self["seq_length"])[-1][1]
        if bare in _WHEN_AUTO and value == "auto":
            earlier = self.earlier
            ruled = earlier[name] if earlier and name in earlier.derived else _WHEN_AUTO[bare](self)
        elif bare in _CORRECTIONS:
            ruled = _CORRECTIONS[bare](self, value)
        else:
            ruled = _WHEN_EMPTY[bare](self) if value is None and bare in _WHEN_EMPTY else value
        if ruled != value or (bare == "overlap_grad_reduce" and name not in self.given):
            self.derived.add(name)
        return ruled

    @property
    def timeline(self) -> Timeline:
        schedule = self["step_batch_size_schedule"]
        return Timeline.of(self["earlier_batches"], self["global_batch_size"], schedule, self["seq_length"])

    @property
    def has_new_batches(self) -> bool:
        """Whether it asks for other global batches than the earlier run did."""
        names = ("training.global_batch_size", "training.step_batch_size_schedule")
        return self.earlier is not None and any(self[name] != self.earlier[name] for name in names)

    def steps(self, tokens: int) -> int:
        return self.timeline.step_of(math.ceil(tokens / self["seq_length"]))

    def whole_schedule(self) -> int | None:
        return self.steps(self["train_tokens"]) if self["train_tokens"] else None


def _train_iters(run: Resolver) -> int:
    whole = run.whole_schedule()
    if run["mock_data"]:
        return min(whole or SYNTHETIC_STEPS, SYNTHETIC_STEPS)
    if whole is None:
        raise UserError("The run has no length. Give train_tokens or train_iters.")
    return whole


def _lr_decay_iters(run: Resolver) -> int:
    """A run keeps the end of its decay. A branch moves it by another budget of tokens, or another batch."""
    planned = run.whole_schedule() or run["train_iters"]
    earlier = run.earlier
    if not (earlier and earlier.optimizer.lr_decay_iters):
        return planned
    is_new_budget = run["train_tokens"] != earlier.training.train_tokens or run.has_new_batches
    if run.branch_step and run["train_tokens"] and is_new_budget:
        return planned
    return earlier.optimizer.lr_decay_iters


def _keeps_token_schedule(run: Resolver, _: bool) -> bool:
    """Another `train_tokens` does not move the end of the decay, and so must not change its curve."""
    earlier, end = run.earlier, run["lr_decay_iters"]
    if not (earlier and earlier.has_token_schedule and end == earlier.optimizer.lr_decay_iters):
        return False
    return end != run.whole_schedule() and run.timeline.samples(end) == earlier.timeline.samples(end)


def _lr_wsd_decay_iters(run: Resolver) -> int | None:
    """The fewest last steps that hold the tokens."""
    if not run["lr_wsd_decay_tokens"]:
        return None
    end, timeline = run["lr_decay_iters"], run.timeline
    stable_samples = max(timeline.samples(end) - math.ceil(run["lr_wsd_decay_tokens"] / run["seq_length"]), 0)
    stable_steps = timeline.step_of(stable_samples + 1) - 1
    return end - stable_steps


def _earlier_batches(run: Resolver, _: list[int]) -> list[int]:
    if not run.earlier:
        return []
    if run.branch_step and run.has_new_batches:
        return run.earlier.timeline.flat_until(run.branch_step)
    return run.earlier.training.earlier_batches


def _overlap_grad_reduce(run: Resolver, value: bool) -> bool:
    if "parallel.overlap_grad_reduce" in run.given or run["safe_to_overlap"]:
        return value
    # Asking for the overlapped gather is asking for the overlapped reduction, which it needs.
    return run["overlap_param_gather"] or not run["use_distributed_optimizer"]


def _sequence_parallel(run: Resolver, value: bool) -> bool:
    return run["tensor_model_parallel_size"] > 1 and (value or "E" in run["hybrid_layer_pattern"])


def _vocab_size(run: Resolver, value: int) -> int:
    """Trained weights have their rows, and a new run has its tokenizer's. The user may ask a new run for more."""
    asked = value if "model.vocab_size" in run.stated and not run.earlier else 0
    if run.start and (run["load"] or run.start.began_in_primus or not run["mock_data"]):
        return max(asked, run.start.config.model.vocab_size)
    reads_bytes = not run["mock_data"] and run["tokenizer_model"] == "bytes"
    return max(asked, BYTE_VOCABULARY) if reads_bytes else value


def _transformer_impl(run: Resolver, value: str) -> str:
    """Version 0.1.0 saved `auto` itself and not its outcome. Only such a run still has `auto` afterwards."""
    if value != "auto":
        return value
    return run.earlier.training.transformer_impl if run.earlier else "local"


def _keep_scan_states(run: Resolver, value: bool | str) -> bool | str:
    """A run that went without them stays so. One that kept them asks the planner again, as its layout may be new."""
    if "training.keep_scan_states" in run.given or not run.earlier:
        return value
    saved = run.earlier
    return False if saved.training.keep_scan_states is False and saved.hardware.profile == run["profile"] else value


def _eval_samples(run: Resolver) -> int:
    return run["eval_iters"] * run.timeline.batch_of(1)


def _auto_batch(run: Resolver) -> int:
    if not run["train_tokens"]:
        raise UserError("global_batch_size=auto follows from the run's tokens. Give train_tokens, such as 10B.")
    return step_law.global_batch_size(run["train_tokens"], run["seq_length"])


def _auto_lr(run: Resolver) -> float:
    model = Config.of({name: run[name] for name in SETTINGS if name.startswith("model.")}).model
    check_model(model)
    tokens = run["train_tokens"] or run.timeline.samples(run["train_iters"]) * run["seq_length"]
    return step_law.learning_rate(step_law.counted_parameters(at_base_width(model)), tokens)


_WHEN_AUTO: dict[str, Callable[[Resolver], Any]] = {
    "global_batch_size": _auto_batch,
    "lr": _auto_lr,
    "weight_decay": lambda _: step_law.WEIGHT_DECAY,
}
"""Asked once. A resume and a branch keep the answer."""
_WHEN_EMPTY: dict[str, Callable[[Resolver], Any]] = {
    "mock_data": lambda run: not run["train_data_path"],
    "train_iters": _train_iters,
    "eval_samples": _eval_samples,
    "min_lr": lambda run: float(f"{run['lr'] / 10:.12g}"),
    "lr_warmup_iters": lambda run: run.steps(run["lr_warmup_tokens"]),
    "lr_decay_iters": _lr_decay_iters,
    "lr_wsd_decay_iters": _lr_wsd_decay_iters,
    "profile_step_end": lambda run: run["profile_step_start"],
}
_CORRECTIONS: dict[str, Callable[[Resolver, Any], Any]] = {
    "vocab_size": _vocab_size,
    "loaded_context_length": lambda run, value: value if run["load"] else None,
    "earlier_batches": _earlier_batches,
    "keeps_token_schedule": _keeps_token_schedule,
    "sequence_parallel": _sequence_parallel,
    "transformer_impl": _transformer_impl,
    "keep_scan_states": _keep_scan_states,
    "overlap_grad_reduce": _overlap_grad_reduce,
}


def default_run_dir(experiment: Path, run: Resolver, model: str | None) -> str:
    """Named so that another model, optimizer or corpus starts its own run instead of colliding with an earlier one."""
    parts = [experiment.stem, model, run["optimizer"] if run["optimizer"] != "adam" else None]
    if run["mock_data"] or not (paths := run["train_data_path"]):
        parts.append("synthetic")
    elif not paths[-1].startswith("builtin:"):
        name, path = name_and_path(paths[-1])
        parts.append(name or root_of(path).name.split(".")[0])
    if source := run["branch"] or run["load"]:
        parts.append(f"from-{Path(source).name}")
    return "runs/" + re.sub(r"[^\w.-]+", "_", "-".join(filter(None, parts)))
