"""Train a model, or resume the run in run_dir.

primus-cli train --config quickstart
primus-cli train --config kda_1B_BF16-pretrain.yaml train_data_path=corpus.jsonl run_dir=runs/kda
primus-cli train --config runs/kda branch=runs/kda@1000 lr=1e-4 run_dir=runs/kda-slower
primus-cli train --config quickstart -m lr=1e-3,3e-3 seed=1,2
"""

import argparse
from typing import TYPE_CHECKING

from primus_hybrid import log
from primus_hybrid.cli.options import add_config, add_multirun, positive
from primus_hybrid.training.signals import stopping_at_once

if TYPE_CHECKING:
    from primus_hybrid.config.layers import Layers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add_multirun(parser)
    parser.add_argument("--nproc", type=positive, metavar="N", help="ranks on this node (default: one per visible GPU)")
    parser.add_argument("--dry-run", action="store_true", help="print the resolved YAML and stop")
    parser.add_argument("--force", action="store_true", help="try even if the planner says that the run cannot fit")


def _config_layers(args: argparse.Namespace) -> list["Layers"]:
    """The layers of config values of each run: one, or a sweep's."""
    from primus_hybrid.config.compose import read_layers
    from primus_hybrid.config.sweep import combinations

    if args.multirun:
        return [run.layers for run in combinations(args.config, args.overrides, args.config_dir)]
    return [read_layers(args.config, args.overrides, args.config_dir)]


def _dry_run(args: argparse.Namespace) -> None:
    from primus_hybrid.config import config_yaml
    from primus_hybrid.launch.dry_run import dry_run

    with log.captured() as notes:
        configs = [dry_run(layers, args.nproc) for layers in _config_layers(args)]
    notes.show()
    print("---\n".join(map(config_yaml, configs)), end="")


def _train(args: argparse.Namespace) -> None:
    from primus_hybrid.config.compose import read_layers
    from primus_hybrid.config.sweep import combinations
    from primus_hybrid.launch.prepare import ThisMachine
    from primus_hybrid.launch.rank import notes_of_the_leader
    from primus_hybrid.launch.start import launch
    from primus_hybrid.launch.sweep import check_sweep, run_sweep

    machine = ThisMachine(args.nproc, args.force)
    if args.multirun:
        with log.captured() as notes:
            runs = combinations(args.config, args.overrides, args.config_dir)
        notes.show()
        refusal = "-m runs on one node, with our own launcher. `primus-cli slurm -m` makes a job for each run."
        run_sweep(runs, check_sweep(runs, machine, refusal), machine)
        return
    with notes_of_the_leader():
        layers = read_layers(args.config, args.overrides, args.config_dir)
    # From here a signal may find the process waiting for another node, where Python cannot handle it.
    with stopping_at_once(may_exit=True):
        launch(layers, machine)


def run(args: argparse.Namespace) -> None:
    if args.dry_run:
        _dry_run(args)
        return
    with stopping_at_once():
        _train(args)
