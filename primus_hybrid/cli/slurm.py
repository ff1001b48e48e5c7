"""Write a Slurm batch script for a run, and submit it if asked.

The job saves and requeues itself before its time runs out, until the run is done.

    primus-cli slurm --config ling_3_flash_BF16-pretrain.yaml --nodes 8 --out job.sh train_data_path=data/web
"""

import argparse
import sys
from pathlib import Path

from primus_hybrid.cli.options import add_config, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--nodes", "-N", type=positive, default=1, help="default: 1")
    parser.add_argument("--gpus-per-node", type=positive, default=8, metavar="N", help="default: 8")
    parser.add_argument("--time", default="24:00:00", help="time limit of one turn in the queue (default: 24:00:00)")
    parser.add_argument("--partition", "-p", help="default: the cluster's")
    parser.add_argument("--account", help="default: yours")
    parser.add_argument("--job-name", help="default: the run folder's name")
    parser.add_argument(
        "--warn-seconds", type=positive, default=600, metavar="S", help="time to finish a step and save (default: 600)"
    )
    parser.add_argument("--sbatch", action="append", default=[], metavar="NAME=VALUE", help="any other sbatch option")
    parser.add_argument("--out", type=Path, metavar="FILE", help="where to write the script (default: print it)")
    parser.add_argument("--overwrite", action="store_true", help="replace that file if it holds something else")
    parser.add_argument("--submit", action="store_true", help="hand the script to sbatch")


def run(args: argparse.Namespace) -> None:
    import re
    import shutil
    import subprocess

    from primus_hybrid.config import load_config
    from primus_hybrid.errors import RunError, UserError
    from primus_hybrid.planning.layout import check_layout
    from primus_hybrid.training.slurm import batch_script

    config = load_config(args.config, args.overrides)
    check_layout(config, args.nodes * args.gpus_per_node)
    options = {
        "job-name": args.job_name or re.sub(r"[^\w.-]", "_", Path(config.checkpoint.run_dir).name),
        "nodes": args.nodes,
        "gpus-per-node": args.gpus_per_node if config.hardware.profile != "cpu" or config.hardware.detected else None,
        "time": args.time,
        "partition": args.partition,
        "account": args.account,
        "signal": f"B:USR1@{args.warn_seconds}",
    }
    script = batch_script(
        [sys.executable, "-m", "primus_hybrid", "train", "--config", args.config, *args.overrides],
        args.gpus_per_node,
        [f"--{name}={value}" for name, value in options.items() if value] + [f"--{o.lstrip('-')}" for o in args.sbatch],
    )
    if args.out:
        if args.out.exists() and not args.overwrite and args.out.read_bytes() != script.encode():
            raise UserError(f"{args.out} exists and holds something else. Give another --out, or --overwrite.")
        args.out.write_text(script, encoding="utf-8")
        print(f"Wrote {args.out}.")
    elif not args.submit:
        print(script, end="")
    if args.submit:
        if not shutil.which("sbatch"):
            raise UserError("There is no sbatch here. Submit from a login node of the cluster.")
        if subprocess.run(["sbatch"], input=script, text=True).returncode:
            raise RunError("sbatch refused the job, for the reason above.")
