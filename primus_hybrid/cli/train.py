"""Train a model, or resume the run in run_dir.

primus-cli train --config quickstart
primus-cli train --config kda_1B_BF16-pretrain.yaml train_data_path=corpus.jsonl run_dir=runs/kda
primus-cli train --config runs/kda branch=runs/kda@1000 lr=1e-4 run_dir=runs/kda-slower
primus-cli train --config quickstart -m lr=1e-3,3e-3 seed=1,2
"""

import argparse
import contextlib
import sys
from functools import partial
from typing import TYPE_CHECKING

from primus_hybrid.cli.options import add_config, add_multirun, positive
from primus_hybrid.training.signals import stopping_at_once

if TYPE_CHECKING:
    from primus_hybrid.config import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add_multirun(parser)
    parser.add_argument("--nproc", type=positive, metavar="N", help="ranks on this node (default: one per visible GPU)")
    parser.add_argument("--dry-run", action="store_true", help="print the resolved YAML and stop")
    parser.add_argument("--force", action="store_true", help="try even if the planner says that the run cannot fit")


def _print_configs(configs: list["Config"], nproc: int | None) -> None:
    from primus_hybrid.config import config_yaml
    from primus_hybrid.launch.preflight import rehearse

    rehearsed = [rehearse(config, nproc) for config in configs]
    for note in dict.fromkeys(note for _, notes in rehearsed for note in notes):
        print(f"note: {note}", file=sys.stderr)
    print("---\n".join(config_yaml(config) for config, _ in rehearsed), end="")


def _train(args: argparse.Namespace, config: "Config") -> None:
    from primus_hybrid.api import train

    with stopping_at_once(may_exit=True):
        train(config, nproc=args.nproc, force=args.force)


def run(args: argparse.Namespace) -> None:
    with contextlib.nullcontext() if args.dry_run else stopping_at_once():
        from primus_hybrid.config import load_config
        from primus_hybrid.config.sweep import combinations
        from primus_hybrid.launch.sweep import run_sweep

        runs = combinations(args.config, args.overrides, args.config_dir) if args.multirun else []
        configs = [run.config for run in runs] or [load_config(args.config, args.overrides, args.config_dir)]
        if args.dry_run:
            _print_configs(configs, args.nproc)
        elif runs:
            run_sweep(runs, args.nproc, partial(_train, args))
        else:
            _train(args, configs[0])
