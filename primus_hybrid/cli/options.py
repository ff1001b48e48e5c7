"""Arguments that several commands share."""

import argparse


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def add_config(parser: argparse.ArgumentParser) -> None:
    """`--config`, and any number of overrides, which arrive as `args.overrides`."""
    parser.add_argument(
        "--config",
        required=True,
        metavar="NAME_OR_FILE",
        help="a shipped experiment, your YAML file, or one of Primus's",
    )
    parser.set_defaults(overrides=[])
    parser.epilog = (
        "Further words override settings: model=kda_1B hardware=mi355x lr=3e-4 optimizer.lr=3e-4 --train-iters 20\n"
        "`primus-cli presets` lists models and experiments, and `primus-cli presets --keys` every setting."
    )
