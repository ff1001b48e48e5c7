"""Write the mean of several checkpoints' weights as a run folder.

eval, generate, convert and load= take the result like any run.

    primus-cli average runs/quickstart@100 runs/quickstart@200 --out runs/mean
"""

import argparse
from pathlib import Path

from primus_hybrid import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoints", nargs="+", metavar="RUN@STEP", help="of one model, from one run or several")
    parser.add_argument("--out", required=True, type=Path, metavar="RUN", help="a new folder")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier result there")
    parser.add_argument("--tokenizer", metavar="FOLDER", help="whose chat template to keep, where the runs' differ")
    parser.add_argument("--allow-unrelated", action="store_true", help="average runs that never shared their weights")


def run(args: argparse.Namespace) -> None:
    from primus_hybrid.convert.average import average

    out = args.out.expanduser()
    with log.on_stdout():
        names = average(args.checkpoints, out, args.overwrite, args.tokenizer, args.allow_unrelated)
    print(f"Wrote {args.out}, the mean of {', '.join(names)}.")
