"""Write one HTML page with the curves of one or more runs, where their time went, and how their settings differ.

For a sweep's folder it also names the best values, and for a ladder's it predicts the experiment's loss.
"""

import argparse
import json
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="a run's, a sweep's or a ladder's folder; it may still be training"
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="default: RUN/report.html, or report.html here for several runs or one in a bucket",
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="print the goodput and a sweep's or ladder's results; a page then needs --out",
    )


def run(args: argparse.Namespace) -> None:
    from primus_hybrid.bucket import is_url
    from primus_hybrid.report.page import write_report
    from primus_hybrid.report.runs import summary
    from primus_hybrid.report.subject import read_subject

    subject = read_subject(args.runs)
    study = subject.study
    if args.json:
        figures = summary(subject.runs) | (study.figures if study else {})
        if args.out:
            write_report(subject.runs, args.out, study)
        print(json.dumps(figures))
        return
    is_one_folder = len(args.runs) == 1 and not is_url(args.runs[0])
    out = args.out or Path(args.runs[0] if is_one_folder else ".").expanduser() / "report.html"
    write_report(subject.runs, out, study)
    print(*(study.findings if study else []), f"Wrote {out}", sep="\n")
