"""What is settled before a job joins a queue, where a mistake would show only hours later."""

import copy
import hashlib
from collections.abc import Collection
from pathlib import Path

from primus_hybrid import log
from primus_hybrid.config import Config, config_yaml
from primus_hybrid.config.compose import shipped_preset
from primus_hybrid.config.layers import Layers
from primus_hybrid.data.blend import leads_to_data, parse_blend
from primus_hybrid.errors import UserError
from primus_hybrid.launch.prepare import AssumedMachine, prepare_run
from primus_hybrid.planning.machine import environment_of, exports_of, profile_budget
from primus_hybrid.planning.plan import make_plan, refuse_if_over_budget

LARGEST_GPU = "mi355x"
ONLY_THERE = "If only the nodes have it, add --force."


def data_paths(config: Config) -> list[str]:
    blends = [] if config.data.mock_data else [config.data.train_data_path, config.data.valid_data_path]
    scheduled = {name for _, weights in config.blend_changes for name in weights if weights[name]}
    sources = [
        source
        for words in blends
        if words
        for source in parse_blend(words)
        if source.weight != 0 or source.name in scheduled
    ]
    return [path for source in sources for path in source.paths]


def missing_data(config: Config) -> str | None:
    """The first path of the config's data that leads nowhere on this machine."""
    return next((path for path in data_paths(config) if not leads_to_data(path)), None)


def refuse_synthetic_tokens(config: Config) -> None:
    if config.data.mock_data and "data.mock_data" in config.derived:
        raise UserError(
            f"There is no data, so the job would train {config.training.train_iters} steps on synthetic tokens. "
            "Give train_data_path=..., or mock_data=true if that is what you want."
        )


def _refuse_missing_data(config: Config) -> None:
    data = config.data
    if data.mock_data:
        return
    missing = missing_data(config)
    if missing:
        raise UserError(f"No data at {missing}. {ONLY_THERE}")
    if data.tokenizer_model.startswith(("/", ".")) and not (config.start or Path(data.tokenizer_model).exists()):
        raise UserError(f"The tokenizer folder {data.tokenizer_model} does not exist. {ONLY_THERE}")


def _refuse_missing_variables(config: Config) -> None:
    """The job reads them from the environment that it inherits."""
    try:
        exports_of(config)
        environment_of(config)
    except UserError as error:
        raise UserError(f"{error} {ONLY_THERE}") from None


def refuse_what_cannot_fit(config: Config, ranks: int) -> None:
    hardware = config.hardware
    if hardware.detected:
        # This may be a login node, whose hardware says nothing about the job's.
        log.note("No hardware=NAME is given, so memory was checked only against the largest GPU that has a profile.")
        config = copy.copy(config)
        budget = {"hardware.memory_budget_gib": hardware.memory_budget_gib}
        config.hardware = Config.of(shipped_preset("hardware", LARGEST_GPU) | budget).hardware
    gpu = config.hardware.profile != "cpu"
    if (gpu and config.hardware.memory_gib) or hardware.memory_budget_gib:
        refuse_if_over_budget(make_plan(config, ranks, profile_budget(config), gpu), gpu)


def prepare_for_a_queue(layers: Layers, ranks: int, force: bool) -> Config:
    """The config as the job will have it. `force` leaves out the checks of data, teacher and memory."""
    config = prepare_run(layers, AssumedMachine(lambda config: ranks, may_download=not force)).config
    if not force:
        refuse_synthetic_tokens(config)
        _refuse_missing_data(config)
        _refuse_missing_variables(config)
        refuse_what_cannot_fit(config, ranks)
    return config


def train_command(config: Config, python: str, variables: Collection[str], force: bool) -> list[str]:
    """All but `--config`. `variables` are the names of those that the job has anyway."""
    # A Primus file's variables are no settings, and so are not in the frozen config. The job reads their references.
    exports = [f"--env={name}={value}" for name, value in config.exports.items() if name not in variables]
    launcher = ["direct", *exports, "--"] if exports else []
    return [python, "-m", "primus_hybrid", *launcher, "train", *(["--force"] if force else [])]


def frozen_config(config: Config) -> tuple[Path, str]:
    """A file in the run folder and its text, so that editing an experiment never changes a queued job."""
    text = config_yaml(config)
    return config.run.path / f"job-{hashlib.sha256(text.encode()).hexdigest()[:12]}.yaml", text
