"""Runs a command on simulated H100s, which compute nothing.

    tools/simulate_gpu primus-cli train --config kda_1B_BF16-pretrain.yaml train_iters=2 save_checkpoints=false

Everything above the driver is real: torch's CUDA operators and allocator, its NCCL groups, Megatron-Core and FLA's
Python. That shows crashes, peak memory, waits of the host and unchecked kernels. Losses and speeds mean nothing.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from simulated_gpu import driver

H100_GIB = 81559 / 1024
GPUS_PER_NODE = 8
TOOLS = Path(__file__).resolve().parent.parent


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="simulate_gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--gpus", type=int, default=1, metavar="N", help="visible GPUs; train starts a rank for each")
    parser.add_argument("--alone", type=int, metavar="RANKS", help="be rank 0 of so many, and start no other")
    parser.add_argument("--memory-gib", type=float, default=H100_GIB, metavar="N", help="of each GPU (default: 79.6)")
    parser.add_argument("--report", type=Path, metavar="FILE", help="append each rank's steps to this JSON Lines file")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND...")
    args = parser.parse_args()
    args.command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not args.command:
        parser.error("give a command to run, such as: primus-cli train --config quickstart")
    if args.gpus < 1 or (args.alone is not None and args.alone < 1) or not 1 <= args.memory_gib <= 4096:
        parser.error("--gpus and --alone must be at least 1, and --memory-gib from 1 to 4096")
    return args


def _before(name: str, *first: Path) -> str:
    return os.pathsep.join([*map(str, first), *filter(None, [os.environ.get(name)])])


def _environment(args: argparse.Namespace, folder: Path) -> dict[str, str]:
    hidden = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "NNODES", "RANK", "WORLD_SIZE")
    environment = {name: value for name, value in os.environ.items() if name not in hidden} | {
        "PRIMUS_SIMULATED": "1",
        "SIMULATED_REPORT": str(args.report.resolve()) if args.report else "",
        "LD_PRELOAD": _before("LD_PRELOAD", folder / driver.LIBRARY),
        "LD_LIBRARY_PATH": _before("LD_LIBRARY_PATH", folder),
        "PATH": _before("PATH", folder, Path(sys.executable).parent),
        "PYTHONPATH": _before("PYTHONPATH", folder),
        "TRITON_LIBCUDA_PATH": str(folder),
        # What is tuned here must never reach a real GPU.
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",
    }
    if args.alone:
        local = GPUS_PER_NODE if args.alone % GPUS_PER_NODE == 0 else args.alone
        environment |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(args.alone), "LOCAL_WORLD_SIZE": str(local)}
        environment |= {"SIMULATED_ALONE": "1", "GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    return environment


def _run(args: argparse.Namespace, folder: Path) -> int:
    environment = _environment(args, folder)
    if not shutil.which(args.command[0], path=environment["PATH"]):
        raise driver.CannotSimulate(f"There is no command {args.command[0]}.")
    if args.report:
        args.report.open("a").close()
    driver.build(folder, args.gpus, int(args.memory_gib * 1024))
    (folder / "simulated_gpu").symlink_to(TOOLS / "simulated_gpu")
    (folder / "sitecustomize.py").write_text("from simulated_gpu.patches import install\n\ninstall()\n")
    process = subprocess.Popen(args.command, env=environment)
    # A terminal sends Ctrl-C to the command itself.
    signal.signal(signal.SIGINT, lambda *_: None)
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, _: process.send_signal(number))
    status = process.wait()
    return 128 - status if status < 0 else status


def main() -> int:
    args = _arguments()
    print(f"simulated: {args.gpus} x {driver.NAME}, which computes nothing. No loss or speed is real.", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="simulated-gpu-") as folder:
        try:
            return _run(args, Path(folder))
        except (driver.CannotSimulate, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            return 2
