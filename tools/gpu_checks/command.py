"""Checks that this GPU trains correctly, and how fast.

The default path is three calls that stop within 25 minutes together. None needs anything from the call before:

  first               every kernel against the reference, then the main job on packed documents; no autotuning
  gdn                 the stages gdn_1B, gdn_1B-peer and gdn_1B-fp8: our speed over FLA's, in bf16 and FP8
  kda                 the same for kda_1B

Without a name, the call is `first`. These stages can also be named:

  families            a tiny model of each family; no autotuning
  compute-sanitizer   the kernels' checks under NVIDIA's memory checker
  hylo_llama_kda_1B   the main job, tuned and profiled
  kda_1B, gdn_1B      that model at the largest batch that fits, tuned and profiled
  kda_1B-fp8, gdn_1B-fp8
                      the same in FP8
  kda_1B-peer, gdn_1B-peer
                      FLA's own model of that size in bf16, tuned
  all                 `first` and each of these in turn; compute-sanitizer only where it is installed

A failure does not stop the rest, and the result file keeps the stages of earlier calls.
KEY=VALUE changes a setting of the 1B models, as in `primus-cli train`.
"""

import argparse
import dataclasses
import os
import re
import sys
import time
from functools import partial
from pathlib import Path

from gpu_checks.cases import MAIN, Cases
from gpu_checks.report import CheckReport, read_earlier
from gpu_checks.sanitizer import SANITIZER, find_sanitizer
from gpu_checks.stages import COMPARISONS, DEFAULT_PATH, STAGES, StageRunner
from primus_hybrid.bench import results
from primus_hybrid.bench.process import Children, Failure
from primus_hybrid.bench.suite import describe_machine, logs_beside
from primus_hybrid.config.keys import nearest
from primus_hybrid.errors import UserError
from primus_hybrid.hardware.devices import visible_gpus
from primus_hybrid.simulation import is_simulated

FIRST_MINUTES, OTHER_MINUTES = 7.5, 8.75
"""The limits of `first` and of any other name. The default path's three calls then end within 25 minutes."""
AMD_KERNELS = "PRIMUS_AMD_KERNELS"
TINY_STAGES = ["first", "families", "gdn_1B", "gdn_1B-peer"]
MAIN_STAGES = ("first", MAIN)
FIXED = {
    **dict.fromkeys(("train_data_path", "data_path", "mock_data"), "Give --data for a corpus"),
    **dict.fromkeys(("train_iters", "train_tokens"), "Give --steps for the length"),
    **dict.fromkeys(("eval_iters", "save_checkpoints", "tensorboard", "run_dir", "profile_step_start"), "Leave it out"),
}
"""The settings that the check makes itself, each with what to do instead."""
say = partial(print, flush=True)


def _triton_binaries() -> int:
    default = Path(os.environ.get("TRITON_HOME", "~")).expanduser() / ".triton/cache"
    cache = Path(os.environ.get("TRITON_CACHE_DIR", default))
    return sum(path.suffix in (".cubin", ".hsaco") for path in cache.glob("*/*"))


def _stages_of(name: str) -> list[str]:
    return COMPARISONS.get(name, [name])


def _possible_stages() -> list[str]:
    return [name for name in STAGES if name != SANITIZER or (visible_gpus() and find_sanitizer())]


def _chosen_names(names: list[str], tiny: bool) -> list[str]:
    known = [*STAGES, *COMPARISONS, "all"]
    for name in names:
        if name not in known:
            raise UserError(f"There is no stage {name!r}. Did you mean {nearest(name, known)}? --help lists them.")
    if SANITIZER in names and SANITIZER not in _possible_stages():
        raise UserError(
            f"The stage {SANITIZER} needs an NVIDIA GPU and that program from the CUDA toolkit. "
            "Put it on PATH, or set CUDA_HOME."
        )
    if "all" in names:
        return _possible_stages()
    return list(dict.fromkeys(names)) or (TINY_STAGES if tiny else [DEFAULT_PATH[0]])


def _chosen_cases(args: argparse.Namespace, stages: list[str]) -> Cases:
    # A case knows the batch and the data by their names without a section.
    settings = dict(re.sub(r"^(training|data)\.", "", word).split("=", 1) for word in args.words if "=" in word)
    for key in settings:
        if remedy := FIXED.get(key.split(".")[-1]):
            raise UserError(f"The check sets {key} itself. {remedy}.")
    large = [stage for stage in stages if stage not in ("families", SANITIZER)]
    if settings and not large:
        raise UserError(f"{next(iter(settings))}= is for the 1B models, and `{stages[0]}` runs none. Leave it out.")
    if args.amd_kernels and not visible_gpus():
        raise UserError("--amd-kernels chooses among a GPU's kernels, and no GPU was found. Leave it out.")
    if bool(args.data) != bool(args.tokenizer):
        raise UserError("--data and --tokenizer go together. Give both.")
    if args.data and not set(stages) & set(MAIN_STAGES):
        raise UserError(f"Only the main job reads --data. Name the stage {' or '.join(MAIN_STAGES)}.")
    if args.steps is not None and args.steps < 2:
        raise UserError(f"--steps is {args.steps}. A loss needs at least 2 steps to fall.")
    if args.minutes is not None and not args.minutes >= 0:
        raise UserError(f"--minutes is {args.minutes}. Give the time that the whole call may take.")
    text = {"train_data_path": [args.data], "tokenizer_model": args.tokenizer} if args.data else {}
    whole_numbers = {key: int(value) for key, value in settings.items() if value.isdecimal()}
    cases = Cases(args.tiny, settings | whole_numbers, text, args.steps)
    for stage in large:
        # A mistyped setting is refused before any time is spent.
        model, _, form = stage.partition("-")
        config = cases.large(MAIN if stage == "first" else model, fp8=form == "fp8").config()
        if form == "peer" and config.data.reset_at_documents:
            raise UserError(f"{stage} trains on whole rows. Leave out that stage, or reset_at_documents.")
    return cases


def _require_readable_text(cases: Cases, children: Children) -> None:
    case = cases.large(MAIN)
    try:
        corpus = children.call("corpus", experiment=case.experiment, overrides=case.overrides())
    except Failure:
        return  # No fault of the user's: the stage meets it again, and records it.
    if "refusal" in corpus:
        raise UserError(corpus["refusal"])


def _what_is_left(report: CheckReport, names: list[str]) -> list[str]:
    lines = []
    if remaining := [name for name in _possible_stages() if name not in report.data["stages"]]:
        lines.append(f"Not in this file yet: {' '.join(remaining)}")
    if names[-1] in DEFAULT_PATH[:-1]:
        lines.append(f"The default path goes on with: gpu_check {DEFAULT_PATH[DEFAULT_PATH.index(names[-1]) + 1]}")
    reasons = [entry.get("reason", "") for name in report.data["stages"] for entry in report.entries(name)]
    if any(reason.startswith(("stopped after", "no time")) for reason in reasons):
        lines.append("A stage ran out of time. Give more --minutes, or call it again where Triton's cache is kept.")
    return lines


def _summary(report: CheckReport, names: list[str]) -> list[str]:
    lines = [f"\nThe stages in {report.path}:"]
    for name, stage in report.data["stages"].items():
        failed = [entry["name"] for entry in report.entries(name) if entry["status"] in ("failed", "skipped")]
        line = f"  {name:28}{results.verdict(stage['status']):11}{stage['seconds']:5.0f} s  {'; '.join(failed)}"
        lines.append(line.rstrip())
    if compared := [case for case in report.data["cases"] if "speedup" in case.get("peer", {})]:
        width = results.name_width([case["name"] for case in compared])
        lines += [results.header(width), *(results.row(case, width) for case in compared)]
        if apart := [case["stage"] for case in compared if not case["peer"]["same_call"]]:
            lines.append(f"Timed in another call than the peer, so the ratio is less sure: {' '.join(apart)}")
    lines += _what_is_left(report, names)
    if report.data["amd_kernels"]:
        lines.append(f"These are AMD's choices of kernel ({AMD_KERNELS}=1), so the speeds are not this GPU's best.")
    if report.data["simulated"]:
        lines.append("This was simulated: no kernel ran, so nothing has passed and no speed was measured.")
    return lines


def _logging_to(children: Children, label: str) -> Children:
    """Begins the stage's log afresh, as its results are."""
    name = f"{label.replace(' ', '-')}.log"
    (children.logs / name).unlink(missing_ok=True)
    return dataclasses.replace(children, log_name=name)


def _run_stage(name: str, cases: Cases, report: CheckReport, children: Children, began: float) -> str:
    """The stage's status."""
    label = f"{name} on text" if cases.text and name in MAIN_STAGES else name
    say(f"\nStage {label}{' (simulated)' if is_simulated() else ''}")
    children, binaries = _logging_to(children, label), _triton_binaries()
    report.begin(label, children.logs / str(children.log_name))
    STAGES[name](StageRunner(cases, report, children, say))
    return report.finish(time.monotonic() - began, _triton_binaries() - binaries)


def run_stages(names: list[str], cases: Cases, out: Path, minutes: float | None, amd_kernels: bool = False) -> bool:
    """Whether no part of these stages or comparisons failed.

    `minutes` is for all of them. Without it, each name has its own limit.
    """
    if not cases.tiny and not visible_gpus():
        raise UserError("No GPU was found. --tiny runs a short version of this check on the CPU.")
    began = time.monotonic()
    children = Children(logs_beside(out), environment={AMD_KERNELS: "1"} if amd_kernels else {})
    children = children if minutes is None else children.within(60 * minutes)

    def within_the_limit_of(name: str) -> Children:
        own_minutes = FIRST_MINUTES if name == "first" else OTHER_MINUTES
        return children if minutes is not None else children.within(began + 60 * own_minutes - time.monotonic())

    limited = within_the_limit_of(names[0])  # The first stage's time includes these preparations.
    if cases.text:
        _require_readable_text(cases, limited)
    read_earlier(out)
    machine = describe_machine(limited, ["fp32" if cases.tiny else "bf16"], say)
    report, statuses = CheckReport(out, machine, cases.tiny, say, amd_kernels), set()
    for name in names:
        limited = within_the_limit_of(name)
        for stage in _stages_of(name):
            statuses.add(_run_stage(stage, cases, report, limited, began))
            began = time.monotonic()
    say("\n".join(_summary(report, names)))
    return "failed" not in statuses


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="STAGE | KEY=VALUE")
    parser.add_argument("--tiny", action="store_true", help="one tiny model at each kind of stage; runs without a GPU")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("gpu_check.json"),
        help="the results, with the logs beside them (default: %(default)s)",
    )
    parser.add_argument(
        "--minutes",
        type=float,
        help=f"the limit of the whole call (default: {FIRST_MINUTES} for `first`, else {OTHER_MINUTES} a name)",
    )
    parser.add_argument("--data", metavar="PATH", help="text or a prepared corpus for the main job to train on")
    parser.add_argument("--tokenizer", metavar="FOLDER", help="the tokenizer of --data, or `bytes`")
    parser.add_argument("--steps", type=int, help="of each run (default: 8 for the main job and families, else 6)")
    parser.add_argument(
        "--amd-kernels",
        action="store_true",
        default=os.environ.get(AMD_KERNELS) == "1",
        help="run the kernels that an AMD GPU would choose, on an NVIDIA GPU",
    )
    args = parser.parse_intermixed_args(argv)
    try:
        names = _chosen_names([word for word in args.words if "=" not in word], args.tiny)
        cases = _chosen_cases(args, [stage for name in names for stage in _stages_of(name)])
        return 0 if run_stages(names, cases, args.out, args.minutes, args.amd_kernels) else 1
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"Interrupted. {args.out} holds what had finished.", file=sys.stderr)
        return 130
