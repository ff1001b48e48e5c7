"""Measure training speed over a matrix of cases, beside other libraries; or replay recorded kernel shapes."""

import argparse
import datetime
import json
import shlex
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from primus_hybrid.errors import RunError, UserError

if TYPE_CHECKING:
    from primus_hybrid.bench.matrix import Case
    from primus_hybrid.bench.suite import Say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group()
    what.add_argument("matrix", nargs="?", metavar="MATRIX", help="a YAML file, or small (default), length or nightly")
    what.add_argument("--replay", metavar="SHAPES", help="a file from record_kernel_shapes, or kda_operator")
    what.add_argument("--show", type=Path, metavar="RESULT", help="print a result file, or a --slurm folder's results")
    parser.add_argument("--kernels", nargs="+", metavar="NAME[:KEY=VALUE]", help="the back ends to replay on")
    parser.add_argument("--only", metavar="TEXT", help="the case of this name, or all whose names have these words")
    parser.add_argument("--list", action="store_true", help="print the cases' names and run nothing")
    parser.add_argument("--slurm", type=Path, metavar="FOLDER", help="write one job a case and run nothing")
    parser.add_argument("--profile", action="store_true", help="add each case's time by kernel")
    parser.add_argument("--compare", type=Path, metavar="RESULT", help="exit 1 if a case is slower than it was there")
    parser.add_argument("--tolerance", type=float, default=0.05, help="slowdown that --compare allows (default: 0.05)")
    parser.add_argument("--out", type=Path, metavar="FILE", help="the result (default: runs/bench/NAME-TIME.json)")
    parser.add_argument("--json", action="store_true", help="print the result as JSON, and the table to stderr")


def _result_path(args: argparse.Namespace, source: Path) -> Path:
    return args.out or Path("runs/bench") / f"{source.stem}-{datetime.datetime.now():%Y%m%d-%H%M%S}.json"


def _select(cases: list["Case"], only: str | None) -> list["Case"]:
    words = (only or "").split()
    chosen = [case for case in cases if case.name == only]
    chosen = chosen or [case for case in cases if all(word in case.name for word in words)]
    if not chosen:
        raise UserError(f"No case's name has {only!r} in it. --list prints the names.")
    return chosen


def _replay(args: argparse.Namespace, say: "Say") -> dict[str, Any]:
    from primus_hybrid.bench import matrix, shapes, suite
    from primus_hybrid.hardware.devices import visible_gpus

    if args.compare or args.slurm or args.only or args.list or args.profile:
        raise UserError("--replay takes only --kernels, --out and --json. Leave out the other options.")
    path = matrix.find_file(args.replay, matrix.MATRICES / "shapes")
    back_ends = args.kernels or (["fla", "chunked"] if visible_gpus() else ["chunked", "reference"])
    for back_end in back_ends:
        shapes.parse_back_end(back_end)
    out = _result_path(args, path)
    report = suite.run_replay(path, back_ends, out, say)
    say(f"Wrote {out}.")
    return report


def _matrix(args: argparse.Namespace, say: "Say") -> dict[str, Any]:
    from primus_hybrid.bench import matrix, results, slurm, suite

    if args.kernels:
        raise UserError("--kernels belongs to --replay. In a matrix, list kernel_backend as a setting.")
    if not 0 <= args.tolerance < 1:
        raise UserError(f"--tolerance is {args.tolerance}. Give a fraction from 0 to 1, such as 0.05.")
    before, out = results.load(args.compare) if args.compare else None, None
    if args.show:
        report = results.load(args.show)
        width = results.name_width([case["name"] for case in report["cases"]])
        say("\n".join([results.machine_line(report["machine"]), results.header(width)]))
        for case in report["cases"]:
            say("\n".join([results.row(case, width), *results.profile_lines(case)]))
    else:
        path = matrix.find_file(args.matrix or "small", matrix.MATRICES)
        cases = _select(matrix.load_matrix(path), args.only)
        if args.list:
            say("\n".join(case.name for case in cases))
            return {"names": [case.name for case in cases]}
        if args.slurm:
            jobs = [str(job) for job in slurm.write_jobs(cases, path, args.slurm, args.profile)]
            say("\n".join(f"sbatch {shlex.quote(job)}" for job in jobs))
            say(f"# When they have ended: primus-cli bench --show {shlex.quote(str(args.slurm))}")
            return {"jobs": jobs}
        out = _result_path(args, path)
        report = suite.run_matrix(cases, out, args.profile, say)
    if before:
        report["comparison"] = results.compare(report, before, args.tolerance)
        say("\n".join(results.comparison_lines(report, before)))
    if out := out or args.out:
        results.save(report, out)
        say(f"Wrote {out}.")
    return report


def run(args: argparse.Namespace) -> None:
    say = partial(print, file=sys.stderr if args.json else sys.stdout, flush=True)
    report = _replay(args, say) if args.replay else _matrix(args, say)
    if args.json:
        print(json.dumps(report))
    statuses = [entry["status"] for entry in report.get("cases", report.get("back_ends", []))]
    slower = sum(entry["regression"] for entry in report.get("comparison", []))
    if "failed" in statuses or slower:
        raise RunError(f"Of {len(statuses)} measurements, {statuses.count('failed')} failed and {slower} regressed.")
    if statuses and "ok" not in statuses:
        raise RunError("No case can run on this machine. `primus-cli bench small` runs anywhere.")
