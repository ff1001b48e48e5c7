"""Runs under `tools/simulate_gpu`. It imports everything once, then forks a process for each line of its input."""

import gc
import json
import os
import sys
import traceback
import warnings

from primus_hybrid import load_config
from primus_hybrid.cli import main
from primus_hybrid.compat.quiet import import_megatron
from primus_hybrid.planning.machine import apply_environment

apply_environment(load_config("quickstart"))
import_megatron(cpu=False)

import torch  # noqa: E402

import primus_hybrid.training.startup  # noqa: E402, F401
from primus_hybrid.kernels import load_kernels  # noqa: E402

load_kernels("fla")
# A real driver does not survive a fork. The stand-in does.
torch.cuda._is_in_bad_fork = lambda: False
warnings.filterwarnings("ignore", "This process .* is multi-threaded")
gc.freeze()


def run(words, first, report, output):
    os.environ["SIMULATED_REPORT"] = report
    file = os.open(output, os.O_WRONLY | os.O_CREAT)
    os.dup2(file, 1)
    os.dup2(file, 2)
    try:
        exec(first, {"__name__": "first"})
        return main(words) if words else 0
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()


if __name__ == "__main__":
    for line in sys.stdin:
        if not (child := os.fork()):
            os._exit(run(**json.loads(line)))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
