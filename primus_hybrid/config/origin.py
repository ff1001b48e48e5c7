"""What was said about a run and by whom, apart from all that follows from it."""

from dataclasses import dataclass, field, replace
from typing import Any

from primus_hybrid.config.model import ModelConfig

Values = dict[str, Any]
"""Settings by dotted name."""

PRESET_KEYS = {"model": "model.preset", "hardware": "hardware.profile"}
"""The groups of presets, and the setting that holds the name of the chosen one."""
BUDGET = "hardware.memory_budget_gib"
"""The one hardware setting that is the user's and never a profile's."""
ENVIRONMENT = "hardware.environment"
SUPERSEDES = {
    "training.train_tokens": "training.train_iters",
    "training.eval_iters": "training.eval_samples",
    "optimizer.lr_warmup_tokens": "optimizer.lr_warmup_iters",
    "data.train_data_path": "data.mock_data",
    "checkpoint.load": "checkpoint.branch",
}
"""Setting the first of a pair in a later source makes an earlier source's second one stale."""


@dataclass(frozen=True)
class Origin:
    """What one or more files, a command line or a program say. A value that is not stated is one of our defaults."""

    values: Values = field(default_factory=dict)
    presets: dict[str, str] = field(default_factory=dict)
    stated: frozenset[str] = frozenset()
    """The user's own. They beat the values that a run has saved."""
    typed: frozenset[str] = frozenset()
    """Those of them that the command line or a program gave."""
    spelt_out: frozenset[str] = frozenset()
    """Those of them that were defaults until a saved config spelt them out."""
    experiment: str = ""
    """The shipped experiment that the defaults come from."""
    by_name: bool = False
    """Whether it was named bare, so that the overlay of the GPU applies."""
    notes: tuple[str, ...] = ()
    exports: dict[str, str] = field(default_factory=dict)
    """A Primus file's variables."""

    @property
    def names(self) -> frozenset[str]:
        return frozenset(self.values) | {PRESET_KEYS[group] for group in self.presets}

    @property
    def claimed(self) -> frozenset[str]:
        return self.stated - self.spelt_out

    @property
    def for_any_hardware(self) -> frozenset[str]:
        """The hardware settings that stay when another profile takes the place of a saved one."""
        return frozenset({BUDGET}) | (self.claimed & {ENVIRONMENT})

    def as_stated(self) -> "Origin":
        return replace(self, stated=self.names)

    def as_typed(self) -> "Origin":
        return replace(self, stated=self.names, typed=self.names)

    def then(self, later: "Origin") -> "Origin":
        # A saved config spells out empty settings too, and those supersede nothing.
        stale = {SUPERSEDES[name] for name in SUPERSEDES.keys() & later.values.keys() - later.spelt_out}
        # It also spells a whole preset out, which would hide one that is chosen afterwards.
        for group in later.presets:
            if PRESET_KEYS[group] in self.values:
                stale |= {name for name in self.values if name.startswith(f"{group}.")} - self.for_any_hardware
        replaced = stale | later.names
        return Origin(
            {name: value for name, value in self.values.items() if name not in stale} | later.values,
            self.presets | later.presets,
            self.stated - replaced | later.stated,
            self.typed - replaced | later.typed,
            self.spelt_out - replaced | later.spelt_out,
            later.experiment or self.experiment,
            self.by_name or later.by_name,
            self.notes + later.notes,
            self.exports | later.exports,
        )


@dataclass(frozen=True)
class Provenance:
    """How a config's values came about."""

    origin: Origin
    resolved: Values
    """Every value as it was, to tell which ones a program has changed since."""
    derived: frozenset[str]
    found: Values = field(default_factory=dict)
    """What the tokenizer, the planner and the ranks have decided."""
    teachers: dict[str, ModelConfig] = field(default_factory=dict)
    """The model of the teacher by its name, once a launch has opened it."""
