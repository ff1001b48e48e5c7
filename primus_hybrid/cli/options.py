"""Arguments that several commands share."""

import argparse
from pathlib import Path


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def add_config_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config-dir", type=Path, metavar="DIR", help="your own experiments, and presets under model/ and hardware/"
    )


def add_multirun(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m", "--multirun", action="store_true", help="one run for each combination, as in lr=1e-3,3e-3 seed=1,2"
    )


def add_config(parser: argparse.ArgumentParser) -> None:
    """`--config`, and any number of overrides, which arrive as `args.overrides`."""
    parser.add_argument(
        "--config",
        required=True,
        metavar="NAME_OR_FILE",
        help="a shipped experiment, your YAML file, or one of Primus's",
    )
    add_config_dir(parser)
    parser.set_defaults(overrides=[])
    parser.epilog = (
        "Further words override settings: model=kda_1B hardware=mi355x lr=3e-4 optimizer.lr=3e-4 --train-iters 20\n"
        "`primus-cli presets` lists models and experiments, and `primus-cli presets --keys` every setting."
    )
