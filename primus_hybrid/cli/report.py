"""Write one HTML page with the curves of one or more runs and how their settings differ."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run folder; it may still be training")
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="default: RUN/report.html, or report.html here for several runs"
    )


def run(args: argparse.Namespace) -> None:
    from primus_hybrid.report.page import write_report

    out = args.out or Path(args.runs[0] if len(args.runs) == 1 else ".").expanduser() / "report.html"
    write_report(args.runs, out)
    print(f"Wrote {out}")
