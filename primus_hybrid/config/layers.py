"""The three layers that a run's values come from. The last wins: ours, an earlier run's, and the user's."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from primus_hybrid import log

Values = dict[str, Any]
"""Settings by dotted name."""

PRESET = "model.preset"
PRESET_KEYS = {"model": PRESET, "hardware": "hardware.profile"}
"""The groups of presets, and the setting that holds the name of the chosen one."""
ENVIRONMENT = "hardware.environment"
WIDTH, BATCH = "model.width", "training.global_batch_size"
RUN_DIR, REMOTE_RUN_DIR = "checkpoint.run_dir", "checkpoint.remote_run_dir"
SUPERSEDES = {
    "training.train_tokens": "training.train_iters",
    "training.eval_iters": "training.eval_samples",
    "optimizer.lr_warmup_tokens": "optimizer.lr_warmup_iters",
    "optimizer.lr_wsd_decay_tokens": "optimizer.lr_wsd_decay_iters",
    BATCH: "training.step_batch_size_schedule",
    "data.train_data_path": "data.mock_data",
    "checkpoint.load": "checkpoint.branch",
}
"""Setting the first of a pair in a later source makes an earlier source's second one stale."""


def without(values: Values, names: set[str] | frozenset[str]) -> Values:
    return {name: value for name, value in values.items() if name not in names}


@dataclass(frozen=True)
class Layers:
    """What files, a command line and a program say, before anything is inherited or derived."""

    defaults: Values = field(default_factory=dict)
    """Ours: the presets, a shipped experiment and its overlay. Below them lies the schema."""
    saved: Values = field(default_factory=dict)
    """An earlier run's, if a config that it saved is among the files."""
    user: Values = field(default_factory=dict)
    """From the user's files, the command line and Python alike."""
    stated_in_saved: frozenset[str] = frozenset()
    """Those of `saved` that the user gave to that run."""
    saved_by: Path | None = None
    """The run folder that holds the saved config, if one does."""
    presets: dict[str, str] = field(default_factory=dict)
    """The chosen preset of each group, until its values are read."""
    experiment: str | None = ""
    """The shipped experiment that the defaults come from. None if a saved config does not say."""
    by_name: bool = False
    """Whether it was named without a path, so that the overlay of the GPU applies."""
    exports: dict[str, str] = field(default_factory=dict)
    """A Primus file's variables."""
    unscaled: Values = field(default_factory=dict)
    """The values that `width` scales, as they were before. The user's are here if an earlier source gave them."""

    @property
    def values(self) -> Values:
        return self.defaults | self.saved | self.user

    @property
    def stated(self) -> frozenset[str]:
        return frozenset(self.user) | self.stated_in_saved

    def saved_for_preset(self, group: str) -> set[str]:
        """The saved settings that spell out a preset, and so give way to another one."""
        the_users_own = {"hardware.memory_budget_gib"} | (self.stated & {ENVIRONMENT})
        return {name for name in self.saved if name.startswith(f"{group}.")} - the_users_own

    def then(self, later: "Layers") -> "Layers":
        """With a later source on top, whose values win whichever layer they belong to."""
        replaced = set(later.values)
        replaced |= {SUPERSEDES[name] for name in SUPERSEDES if name in later.stated or name in later.defaults}
        for group in later.presets:
            replaced |= self.saved_for_preset(group) | {PRESET_KEYS[group]}
        is_another_run = later.user.get(RUN_DIR, self.saved.get(RUN_DIR)) != self.saved.get(RUN_DIR)
        if is_another_run and self.saved.get(REMOTE_RUN_DIR) and REMOTE_RUN_DIR not in replaced:
            log.note("The saved remote_run_dir is left out, because it belongs to the saved run_dir.")
            replaced.add(REMOTE_RUN_DIR)
        unscaled = self.unscaled
        if WIDTH in later.user and not self.user.get(WIDTH):
            unscaled = {name: value for name, value in self.user.items() if name.startswith("model.")} | unscaled
        return Layers(
            defaults=without(self.defaults, replaced) | later.defaults,
            saved=without(self.saved, replaced) | later.saved,
            user=without(self.user, replaced) | later.user,
            stated_in_saved=(self.stated_in_saved - replaced) | later.stated_in_saved,
            saved_by=later.saved_by if later.saved else self.saved_by,
            presets=self.presets | later.presets,
            experiment=self.experiment if later.experiment == "" else later.experiment,
            by_name=self.by_name or later.by_name,
            exports=self.exports | later.exports,
            unscaled=without(unscaled, replaced) | later.unscaled,
        )


def chosen_preset(group: str, name: str, by_user: bool) -> Layers:
    """A model that the user chose is not replaced by that of a loaded run."""
    is_users_model = by_user and group == "model"
    return Layers(presets={group: name}, user={PRESET: name} if is_users_model else {})
