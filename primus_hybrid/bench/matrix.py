"""A matrix file, expanded into cases."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from primus_hybrid.config import Config, load_config
from primus_hybrid.config.catalog import PRESETS
from primus_hybrid.config.files import read_yaml
from primus_hybrid.config.keys import nearest
from primus_hybrid.errors import UserError
from primus_hybrid.planning.layout import check_layout, data_parallel_size, fewest_ranks
from primus_hybrid.planning.machine import profile_budget
from primus_hybrid.planning.plan import make_plan

MATRICES = PRESETS / "bench"
COUNTS = {"steps": 12, "warmup_steps": 3, "nodes": 1, "devices": 1, "accumulation": 1, "minutes": 30}
"""The keys of a case that are whole numbers and not training overrides, with their defaults."""
SHORT_NAMES = {
    "tensor_model_parallel_size": "tp",
    "pipeline_model_parallel_size": "pp",
    "context_parallel_size": "cp",
    "expert_model_parallel_size": "ep",
    "micro_batch_size": "mbs",
    "global_batch_size": "gbs",
    "seq_length": "seq",
}
SELF_EXPLANATORY = ("model", "hardware", "precision", "hybrid_layer_pattern")


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


@dataclass(frozen=True)
class Case:
    experiment: str
    settings: dict[str, Any]
    """Training overrides. `micro_batch_size` may also be `max`, the largest that the planner expects to fit."""
    steps: int = COUNTS["steps"]
    warmup_steps: int = COUNTS["warmup_steps"]
    nodes: int = 1
    devices: int = 1
    """A node."""
    accumulation: int = 1
    """Micro-batches per step, when the case gives a micro-batch and no global batch."""
    minutes: int = COUNTS["minutes"]
    peer: bool = False
    synthetic: bool = True
    """False for a case that trains on the `train_data_path` of its settings."""

    @property
    def ranks(self) -> int:
        return self.nodes * self.devices

    @property
    def name(self) -> str:
        """Says all that decides the speed, so that results of different days can be matched by it."""
        first = [_text(self.settings[key]) for key in SELF_EXPLANATORY if key in self.settings]
        rest = {key: value for key, value in sorted(self.settings.items()) if key not in SELF_EXPLANATORY}
        rest |= {key: getattr(self, key) for key in ("accumulation", "devices", "nodes") if getattr(self, key) > 1}
        words = [f"{SHORT_NAMES.get(key, key)}={_text(value)}" for key, value in rest.items()]
        return " ".join([Path(self.experiment).name.removesuffix(".yaml").removesuffix("-pretrain"), *first, *words])

    def overrides(self) -> list[str]:
        """For `train`: the case's settings, with the batch worked out, and saving nothing."""
        # Whole rows unless the case says otherwise: peers train on them, and the FLOP count assumes them.
        settings = {"lr_warmup_iters": self.warmup_steps, "reset_at_documents": False, **self.settings}
        settings |= {"train_iters": self.steps, "eval_iters": 0, "diagnostics_interval": 0}
        settings |= {"mock_data": self.synthetic, "save_checkpoints": False, "tensorboard": False}

        def words() -> list[str]:
            return [f"{key}={_text(value)}" for key, value in settings.items()]

        size = settings.get("micro_batch_size", "auto")
        if size != "auto":
            global_size = settings.get("global_batch_size")
            settings |= {"micro_batch_size": 1, "global_batch_size": self.ranks * self.accumulation}
            config = load_config(self.experiment, words())
            if self.ranks % fewest_ranks(config):
                raise UserError(f"This layout needs devices x nodes to be a multiple of {fewest_ranks(config)}.")
            replicas = data_parallel_size(config, self.ranks)
            if size == "max":
                config.training.global_batch_size = replicas * self.accumulation
                budget, gpu = profile_budget(config, self.devices), config.hardware.profile != "cpu"
                size = max(make_plan(config, self.ranks, budget, gpu).max_micro_batch_size, 1)
            elif type(size) is not int:
                raise UserError(f"micro_batch_size is {size!r}. Give a whole number, auto or max.")
            settings["micro_batch_size"] = size
            settings["global_batch_size"] = global_size or size * replicas * self.accumulation
        return words()

    def config(self) -> Config:
        config = load_config(self.experiment, self.overrides())
        check_layout(config, self.ranks)
        return config


def find_file(name: str, folder: Path) -> Path:
    """A path, or the name of a file that ships in `folder`."""
    for path in (Path(name).expanduser(), folder / f"{name}.yaml"):
        if path.is_file():
            return path.resolve()
    shipped = sorted(path.stem for path in folder.glob("*.yaml"))
    raise UserError(f"There is no file {name!r}. Give a path, or one of the shipped ones: {', '.join(shipped)}.")


def _case(values: dict[str, Any], folder: Path) -> Case:
    layout, experiment, peer = values.pop("layout", {}), values.pop("experiment", None), values.pop("peer", False)
    if not isinstance(experiment, str):
        raise UserError("It names no experiment. Add one, such as `experiment: quickstart`.")
    if not isinstance(layout, dict) or not isinstance(peer, bool):
        raise UserError("`layout` must be a mapping of settings, and `peer` true or false.")
    values |= layout
    counts = {key: values.pop(key, default) for key, default in COUNTS.items()}
    for key, count in counts.items():
        if type(count) is not int or count < 1:
            raise UserError(f"{key} is {count!r}. Give a whole number of at least 1.")
    if counts["steps"] <= counts["warmup_steps"]:
        raise UserError("No step is left to time. Make steps larger than warmup_steps.")
    if (folder / experiment).is_file():
        experiment = str(folder / experiment)
    return Case(experiment, {str(key): value for key, value in values.items()}, peer=peer, **counts)


def _combinations(entry: dict[str, Any]) -> Iterator[dict[str, Any]]:
    axes = {key: value if isinstance(value, list) else [value] for key, value in entry.items()}
    if empty := [key for key, values in axes.items() if not values]:
        raise UserError(f"{empty[0]} is an empty list, which leaves no case. Give it a value.")
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


def load_matrix(path: Path) -> list[Case]:
    """Every case of the file, checked, so that a typo stops the benchmark before it begins."""
    document = read_yaml(path)
    if unknown := [str(key) for key in document if key not in ("common", "cases")]:
        raise UserError(f"{path}: unknown key {unknown[0]!r}. Did you mean {nearest(unknown[0], ['common', 'cases'])}?")
    common, entries = document.get("common", {}), document.get("cases")
    if not (entries and isinstance(entries, list) and all(isinstance(entry, dict) for entry in [common, *entries])):
        raise UserError(f"{path}: `cases` must be a list of mappings of settings, and `common` one such mapping.")
    cases: dict[str, Case] = {}
    for number, entry in enumerate(entries, 1):
        try:
            for values in _combinations(common | entry):
                case = _case(values, path.parent)
                case.config()
                if cases.setdefault(case.name, case) is not case:
                    raise UserError(f"`{case.name}` is listed twice. Remove one.")
        except UserError as error:
            raise UserError(f"{path}, entry {number} of cases: {error}") from None
    return list(cases.values())
