"""What is settled before a job joins a queue, where a mistake would show only hours later."""

import copy
import hashlib
from pathlib import Path

from primus_hybrid.config import Config, config_yaml
from primus_hybrid.config.presets import preset
from primus_hybrid.data.blend import leads_to_data, parse_blend
from primus_hybrid.errors import UserError
from primus_hybrid.launch.preflight import launchable
from primus_hybrid.launch.teacher import with_teacher, with_teacher_if_here
from primus_hybrid.planning.checks import check_run
from primus_hybrid.planning.machine import environment_of, exports_of, profile_budget
from primus_hybrid.planning.plan import make_plan, refuse_if_hopeless
from primus_hybrid.planning.vocabulary import anticipated
from primus_hybrid.training.resume import refuse_by_settings

LARGEST_GPU = "mi355x"
ONLY_THERE = "If only the nodes have it, add --force."


def _refuse_missing_data(config: Config) -> None:
    data = config.data
    if data.mock_data:
        if "data.mock_data" in config.derived:
            raise UserError(
                f"There is no data, so the job would train {config.training.train_iters} steps on synthetic tokens. "
                "Give train_data_path=..., or mock_data=true if that is what you want."
            )
        return
    for paths in filter(None, (data.train_data_path, data.valid_data_path)):
        for name in (name for source in parse_blend(paths) if source.weight != 0 for name in source.paths):
            if not leads_to_data(name):
                raise UserError(f"No data at {name}. {ONLY_THERE}")
    saved = config.run.saved_steps() or config.checkpoint.load or config.checkpoint.branch
    if data.tokenizer_model.startswith(("/", ".")) and not (saved or Path(data.tokenizer_model).exists()):
        raise UserError(f"The tokenizer folder {data.tokenizer_model} does not exist. {ONLY_THERE}")


def _refuse_missing_variables(config: Config) -> None:
    """The job reads them from the environment that it inherits."""
    try:
        exports_of(config)
        environment_of(config)
    except UserError as error:
        raise UserError(f"{error} {ONLY_THERE}") from None


def _refuse_what_cannot_fit(config: Config, ranks: int) -> list[str]:
    hardware, notes = config.hardware, []
    if hardware.detected:
        # This may be a login node, whose hardware says nothing about the job's.
        notes.append(
            "No hardware=NAME is given, so memory was checked only against the largest GPU that has a profile."
        )
        config = copy.copy(config)
        budget = {"hardware.memory_budget_gib": hardware.memory_budget_gib}
        config.hardware = Config.of(preset("hardware", LARGEST_GPU).values | budget).hardware
    if ((gpu := config.hardware.profile != "cpu") and config.hardware.memory_gib) or hardware.memory_budget_gib:
        refuse_if_hopeless(make_plan(config, ranks, profile_budget(config), gpu), gpu)
    return notes


def checked_for_a_queue(config: Config, ranks: int, force: bool) -> tuple[Config, list[str]]:
    """The config as the job will have it, and notes. `force` leaves out the checks of data, teacher and memory."""
    config, notes = anticipated(launchable(config))
    config, said = with_teacher_if_here(config) if force else (with_teacher(config), [])
    check_run(config, ranks)
    notes = notes + said + refuse_by_settings(config)
    if not force:
        _refuse_missing_data(config)
        _refuse_missing_variables(config)
        notes = notes + _refuse_what_cannot_fit(config, ranks)
    return config, notes


def frozen_config(config: Config) -> tuple[Path, str]:
    """A file in the run folder and its text, so that editing an experiment never changes a queued job."""
    text = config_yaml(config)
    return config.run.path / f"job-{hashlib.sha256(text.encode()).hexdigest()[:12]}.yaml", text
