"""A call in a process of its own, for one rank of a job. A model that it built itself would need all the ranks."""

import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from primus_hybrid.errors import RunError, UserError
from primus_hybrid.launch.children import child_command

_PLACE_IN_JOB = ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


def is_one_of_several_ranks() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def call_apart(work: Callable[[], Any]) -> Any:
    """`work` and its result must pickle. It keeps this rank's device, standard output and standard error."""
    environment = {name: value for name, value in os.environ.items() if name not in _PLACE_IN_JOB}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "call")
        file.write_bytes(pickle.dumps(work))
        # multiprocessing would import the user's program again, which would then start to train.
        with child_command([sys.executable, "-P", "-m", __name__, str(file)], env=environment) as child:
            status = child.wait()
        if status:
            raise RunError(f"The process that held the model ended with the status {status}.")
        result = pickle.loads(file.read_bytes())
    if isinstance(result, Exception):
        raise result
    return result


def _serve(file: Path) -> None:
    try:
        result = pickle.loads(file.read_bytes())()
    except (UserError, RunError) as error:
        result = error
    file.write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
