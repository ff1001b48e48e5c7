"""The child's side of `Children.call`: `python -m primus_hybrid.bench.worker TASK ARGUMENTS RESULT`."""

import json
import pkgutil
import sys
import warnings
from pathlib import Path

from primus_hybrid.config import catalog, load_config
from primus_hybrid.errors import UserError
from primus_hybrid.planning.machine import apply_environment, check_back_ends

TASKS = {
    "machine": "device:describe",
    "gate": "device:check_model_kernels",
    "check": "device:check_operations",
    "corpus": "corpus:describe",
    "counts": "counted_models:count",
    "peer": "peers:measure",
    "replay": "replay:measure",
}


def main(task: str, text: str, result: str) -> None:
    """Each task gets the config that the arguments `experiment` and `overrides` name, then the other arguments."""
    arguments = json.loads(text)
    config = load_config(arguments.pop("experiment", catalog.QUICKSTART), arguments.pop("overrides", []))
    if task != "counts":  # It runs no kernel.
        check_back_ends(config)
    apply_environment(config)
    warnings.simplefilter("ignore")
    function = pkgutil.resolve_name(f"primus_hybrid.bench.{TASKS[task]}")
    Path(result).write_text(json.dumps(function(config, **arguments)))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except UserError as error:
        sys.exit(str(error))
