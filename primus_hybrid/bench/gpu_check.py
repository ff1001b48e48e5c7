"""Checks in under nine minutes that this GPU trains correctly, and how fast.

Compares every kernel with the reference in bf16, trains a tiny model of each family, then times three 1B models
beside FLA's own and profiles their kernels. A failure does not stop the rest.
"""

import argparse
import dataclasses
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from typing import Any

from primus_hybrid.bench import results
from primus_hybrid.bench.matrix import Case
from primus_hybrid.bench.process import Children, Failure
from primus_hybrid.bench.runner import Result, measure_peer, run_case
from primus_hybrid.bench.suite import begin_report, logs_beside
from primus_hybrid.config.catalog import preset_names
from primus_hybrid.config.devices import visible_gpus
from primus_hybrid.errors import UserError

CORRECTNESS_SHARE = 0.35
"""Of the time limit, at most."""
LARGE = ("kda_1B", "gdn_1B", "hylo_llama_kda_1B")
say = partial(print, flush=True)


def _kernel_groups(tiny: bool) -> list[list[str]]:
    """Each scan compiles for longer than all the other kernels, so it gets a process of its own."""
    from primus_hybrid.kernels.samples import OPERATIONS

    scans = [] if tiny else ["kda", "gdn", "state_space"]
    return [*([scan] for scan in scans), [name for name in OPERATIONS if name not in scans]]


def _check_kernels(operations: list[str], children: Children) -> list[Result]:
    try:
        checks = children.call("check", overrides=["precision=bf16"], operations=operations)
    except Failure as failure:
        return [{"name": name, "status": "failed", "reason": str(failure)} for name in operations]
    for check in checks:
        check["status"] = "ok" if check.pop("ok") else "failed"
        check["reason"] = f"error {check['error']:.1e} of {check['tolerance']:.0e} allowed ({check['detail'][:200]})"
    return checks


def _family_cases(tiny: bool) -> list[Case]:
    models = ["mamba_tiny"] if tiny else [name for name in preset_names("model") if name.endswith("_tiny")]
    precision = "fp32" if tiny else "bf16"  # Many CPUs take minutes over a few bf16 steps.
    settings = {"precision": precision, "seq_length": 128, "micro_batch_size": 2, "reset_at_documents": True}
    cases = [Case("quickstart", {"model": model, **settings}, steps=8, warmup_steps=2) for model in models]
    for case in cases:
        case.config()  # Hydra composes each preset once, and cannot do so on several threads.
    return cases


def _train_family(case: Case, children: Children) -> list[Result]:
    result = run_case(case, children, {}, kernels_checked=True)
    if result["status"] == "ok":
        losses = result["losses"]
        result = {"status": "ok", "reason": f"loss {losses[0]:.2f} -> {losses[-1]:.2f}", "losses": losses}
    return [result | {"name": case.settings["model"]}]


def _check_correctness(report: dict[str, Any], children: Children, tiny: bool, out: Path) -> None:
    """None of this is timed, so it shares the GPU and skips autotuning: its cost is compiling, on the CPU."""
    children = dataclasses.replace(children, environment={"PRIMUS_AUTOTUNE": "0", "OMP_NUM_THREADS": "1"})
    with ThreadPoolExecutor(1 if tiny else min(len(os.sched_getaffinity(0)), 13)) as pool:
        jobs = {pool.submit(_check_kernels, group, children): "kernels" for group in _kernel_groups(tiny)}
        jobs |= {pool.submit(_train_family, case, children): "families" for case in _family_cases(tiny)}
        for job in as_completed(jobs):
            for entry in job.result():
                report[jobs[job]].append(entry)
                say(f"{entry['name']:32}{'ok' if entry['status'] == 'ok' else 'FAILED':8}{entry['reason']}")
            results.save(report, out)


def speed_cases(tiny: bool) -> list[Case]:
    if tiny:
        settings = {"model": "gdn_tiny", "seq_length": 64, "micro_batch_size": 2}
        return [Case("quickstart", settings, steps=6, warmup_steps=2)]
    return [Case(f"{name}_BF16-pretrain.yaml", {"micro_batch_size": "max"}, steps=6, warmup_steps=2) for name in LARGE]


def _check_speed(report: dict[str, Any], children: Children, tiny: bool, out: Path) -> None:
    """Our runs all come before the peers', so that it is a peer that is cut short if time runs out."""
    cases = speed_cases(tiny)
    width = results.name_width([case.name for case in cases])
    say(f"\n{results.header(width)}")
    for index, case in enumerate(cases):
        # A run that hangs leaves time for the others.
        share = (children.deadline - time.monotonic()) * (1 if index == len(cases) - 1 else 0.55)
        result = run_case(case, children.within(share), report["machine"], profile=True, kernels_checked=True)
        report["cases"].append(result)
        results.save(report, out)
        say("\n".join([results.row(result, width), *results.profile_lines(result)]))
    say(f"\nBeside the peers:\n{results.header(width)}")
    for case, result in zip(cases, report["cases"], strict=True):
        if result["status"] == "ok" and not case.experiment.startswith("hylo"):  # FLA has no class with MLA and KDA.
            result["peer"] = measure_peer(case, result, children)
            results.save(report, out)
            say(results.row(result, width))


def check(out: Path, minutes: float, tiny: bool) -> bool:
    if not tiny and not visible_gpus():
        raise UserError("No GPU was found. --tiny runs a short version of this check on the CPU.")
    began = time.monotonic()
    children = Children(logs_beside(out), began + 60 * minutes)
    report = begin_report(children, ["fp32" if tiny else "bf16"], out, say)
    report |= {"kernels": [], "families": [], "cases": []}
    _check_correctness(report, children.within(60 * minutes * CORRECTNESS_SHARE), tiny, out)
    _check_speed(report, children, tiny, out)
    entries = [*report["kernels"], *report["families"], *report["cases"]]
    failed = [entry["name"] for entry in entries if entry["status"] != "ok"]
    report |= {"seconds": time.monotonic() - began, "ok": not failed}
    results.save(report, out)
    say(f"\n{len(entries) - len(failed)} of {len(entries)} checks passed in {report['seconds']:.0f} s. See {out}.")
    if failed:
        say(f"Failed: {'; '.join(failed)}.\nWhat ran out of time starts faster next time, from Triton's cache.")
    return not failed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="one tiny model at each stage; runs without a GPU")
    parser.add_argument("--out", type=Path, default=Path("gpu_check.json"), help="the results (default: %(default)s)")
    parser.add_argument("--minutes", type=float, default=8.75, help="stop whatever still runs then (default: 8.75)")
    args = parser.parse_args()
    try:
        return 0 if check(args.out, args.minutes, args.tiny) else 1
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
