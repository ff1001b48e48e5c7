"""Measure speed beside other libraries, time to a loss, a micro-batch's work, or recorded kernel shapes.

primus-cli bench small
primus-cli bench --counts gdn_1B_BF16-pretrain --tokens 65536 --target gfx942 --by-kernel
primus-cli bench --time-to-loss quickstart split=90,10,0 --variants optimizer=adam optimizer=muon
primus-cli bench --replay kda_operator --kernels chunked chunked:chunk=16
"""

import argparse
import datetime
import json
import shlex
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from primus_hybrid.cli.options import positive
from primus_hybrid.errors import RunError, UserError

if TYPE_CHECKING:
    from primus_hybrid.bench.matrix import Case
    from primus_hybrid.bench.suite import Say

OPTIONS = {
    "matrix": ("only", "list", "slurm", "profile", "compare"),
    "replay": ("kernels", "rounds"),
    "time_to_loss": ("variants", "seeds", "nproc"),
    "counts": ("target", "tokens", "by_kernel"),
}
"""Those that belong to one kind of benchmark."""
EXPERIMENT: dict[str, Any] = {"nargs": "+", "metavar": ("EXPERIMENT", "KEY=VALUE")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group()
    what.add_argument("matrix", nargs="?", metavar="MATRIX", help="a YAML file, or small (default), length or nightly")
    what.add_argument("--replay", metavar="SHAPES", help="a file from record_kernel_shapes, or kda_operator")
    what.add_argument("--show", type=Path, metavar="RESULT", help="print a result file, or a --slurm folder's results")
    what.add_argument("--counts", **EXPERIMENT, help="count one micro-batch's launches, bytes and FLOPs; needs no GPU")
    what.add_argument("--time-to-loss", **EXPERIMENT, help="train --variants, and compare how soon they reach a loss")
    parser.add_argument("--variants", nargs="+", metavar="OVERRIDES", help="each in quotes; the first is the baseline")
    parser.add_argument("--seeds", nargs="+", type=int, metavar="N", help="of each variant (default: 1 2 3)")
    parser.add_argument("--nproc", type=positive, metavar="N", help="ranks of each variant (default: one per GPU)")
    parser.add_argument("--target", choices=("sm90", "gfx942", "gfx950"), help="the GPU to count for")
    parser.add_argument("--tokens", type=positive, metavar="N", help="in the micro-batch that is counted")
    parser.add_argument("--by-kernel", action="store_true", help="list the counted launches by kernel")
    parser.add_argument("--kernels", nargs="+", metavar="NAME[:KEY=VALUE]", help="the back ends to replay on")
    parser.add_argument("--rounds", type=positive, metavar="N", help="times to replay each back end (default: 3)")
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

    path = matrix.find_file(args.replay, matrix.MATRICES / "shapes")
    back_ends = args.kernels or (["fla", "chunked"] if visible_gpus() else ["chunked", "reference"])
    for back_end in back_ends:
        shapes.parse_back_end(back_end)
    out = _result_path(args, path)
    report = suite.run_replay(path, back_ends, out, say, args.rounds or suite.ROUNDS)
    say(f"Wrote {out}.")
    return report


def _counts(args: argparse.Namespace, say: "Say") -> dict[str, Any]:
    from primus_hybrid.bench import counts, results, suite
    from primus_hybrid.bench.process import Children, Failure

    experiment, *overrides = args.counts
    children = Children(suite.logs_beside(_result_path(args, Path("counts"))))
    try:
        report = counts.count(experiment, overrides, children, args.target, args.tokens)
    except Failure as failure:
        raise RunError(f"The count failed: {failure}") from None
    say("\n".join(counts.lines(report, args.by_kernel)))
    if args.out:
        results.save(report, args.out)
        say(f"Wrote {args.out}.")
    return report


def _time_to_loss(args: argparse.Namespace, say: "Say") -> dict[str, Any]:
    from primus_hybrid.bench import time_to_loss

    (experiment, *overrides), seeds = args.time_to_loss, args.seeds or [1, 2, 3]
    if min(seeds) < 0 or len(set(seeds)) < len(seeds):
        raise UserError("--seeds takes different whole numbers from 0 on, such as: --seeds 1 2 3")
    variants = time_to_loss.make_variants(experiment, overrides, args.variants or [], args.nproc)
    out = _result_path(args, Path("time-to-loss"))
    report = time_to_loss.compare(variants, seeds, args.nproc, out, say)
    say(f"Wrote {out}.")
    return report


def _matrix(args: argparse.Namespace, say: "Say") -> dict[str, Any]:
    from primus_hybrid.bench import matrix, results, slurm, suite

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


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _refuse_other_options(args: argparse.Namespace, kind: str) -> None:
    for owner, names in OPTIONS.items():
        for name in (name for name in names if owner != kind and getattr(args, name)):
            if kind != "matrix":
                own = ", ".join(map(_flag, OPTIONS[kind]))
                raise UserError(f"{_flag(kind)} takes only {own}, --out and --json. Leave out {_flag(name)}.")
            advice = "In a matrix, list kernel_backend as a setting" if name == "kernels" else "Leave it out"
            raise UserError(f"{_flag(name)} belongs to {_flag(owner)}. {advice}.")


def run(args: argparse.Namespace) -> None:
    if args.out:
        from primus_hybrid.bench.results import refuse_to_replace

        refuse_to_replace(args.out)
    say = partial(print, file=sys.stderr if args.json else sys.stdout, flush=True)
    kinds = {"replay": _replay, "counts": _counts, "time_to_loss": _time_to_loss}
    kind = next((name for name in kinds if getattr(args, name)), "matrix")
    _refuse_other_options(args, kind)
    report = kinds.get(kind, _matrix)(args, say)
    if args.json:
        print(json.dumps(report))
    statuses = [entry["status"] for part in ("cases", "back_ends", "runs") for entry in report.get(part, [])]
    slower = sum(entry["regression"] for entry in report.get("comparison", []))
    if "failed" in statuses or slower:
        raise RunError(f"Of {len(statuses)} measurements, {statuses.count('failed')} failed and {slower} regressed.")
    if statuses and "ok" not in statuses:
        raise RunError("No case can run on this machine. `primus-cli bench small` runs anywhere.")
