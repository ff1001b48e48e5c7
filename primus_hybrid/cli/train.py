"""Train a model, or resume the run in run_dir.

primus-cli train --config quickstart
primus-cli train --config kda_1B_BF16-pretrain.yaml train_data_path=corpus.jsonl run_dir=runs/kda
"""

import argparse
import sys

from primus_hybrid.cli.options import add_config, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--nproc", type=positive, metavar="N", help="ranks on this node (default: one a visible GPU)")
    parser.add_argument("--dry-run", action="store_true", help="print the resolved YAML and stop")
    parser.add_argument("--force", action="store_true", help="try even if the planner says that the run cannot fit")


def run(args: argparse.Namespace) -> None:
    from primus_hybrid.config import config_yaml, load_config
    from primus_hybrid.launch.preflight import rehearse
    from primus_hybrid.launch.start import launch

    config = load_config(args.config, args.overrides)
    if not args.dry_run:
        launch(config, args.nproc, args.force)
        return
    rehearse(config, args.nproc)
    for note in config.notes:
        print(f"note: {note}", file=sys.stderr)
    print(config_yaml(config), end="")
