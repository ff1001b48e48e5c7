"""Cases that run on two ranks in Triton's interpreter, which has to be chosen in a process of their own."""

import multiprocessing
import os
import subprocess
import sys

from support import ROOT, free_port


def passed_cases(script):
    """Runs a test file whose main part calls `run_cases`, and gives the names of the cases."""
    variables = os.environ | {"PYTHONPATH": f"{ROOT / 'tests'}:{ROOT}", "TRITON_INTERPRET": "1"}
    result = subprocess.run([sys.executable, script], env=variables, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr[-6000:]
    return result.stdout.split()


def _rank_main(cases, rank, port):
    import torch

    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    for name, case in cases.items():
        case()
        if rank == 0:
            print(name, flush=True)
    torch.distributed.barrier()


def run_cases(cases, prepare=lambda kernels: None):
    import preload  # noqa: F401

    from primus_hybrid.compat import triton_offline
    from primus_hybrid.kernels import load_kernels

    triton_offline.interpret()
    prepare(load_kernels("fla"))
    triton_offline.interpret = lambda: None
    port, forks = free_port(), multiprocessing.get_context("fork")
    ranks = [forks.Process(target=_rank_main, args=(cases, rank, port)) for rank in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
