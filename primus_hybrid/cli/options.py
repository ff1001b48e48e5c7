"""Arguments that several commands share."""

import argparse
from pathlib import Path

from primus_hybrid.errors import UserError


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


def add_job_size(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nodes", "-N", type=positive, default=1, help="default: 1")
    parser.add_argument("--gpus-per-node", type=positive, default=8, metavar="N", help="default: 8")


def add_job_output(parser: argparse.ArgumentParser, kind: str) -> None:
    parser.add_argument("--out", type=Path, metavar="FILE", help=f"where to write the {kind} (default: print it)")
    parser.add_argument("--overwrite", action="store_true", help="replace that file if it holds something else")
    parser.add_argument("--force", action="store_true", help="do not check that the data is here and that the run fits")


def refuse_to_replace(out: Path | None, text: str, overwrite: bool) -> None:
    if out and out.exists() and not overwrite and out.read_bytes() != text.encode():
        raise UserError(f"{out} exists and holds something else. Give another --out, or --overwrite.")
