"""One case: the accuracy gate, the real trainer, where its time went, and the peer."""

import dataclasses
import json
import math
import os
import re
import statistics
from collections import Counter
from pathlib import Path
from typing import Any

from primus_hybrid.bench.matrix import Case
from primus_hybrid.bench.process import Children, Failure, Simulated, trial
from primus_hybrid.config import Config, read_run_config
from primus_hybrid.errors import UserError
from primus_hybrid.hardware.devices import detected_profile, visible_gpus
from primus_hybrid.planning.machine import check_back_ends, machine_budget, runs_on_gpu
from primus_hybrid.planning.plan import make_plan
from primus_hybrid.shapes import ModelShape
from primus_hybrid.simulation import is_simulated

GPU_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")


def busiest_kernels(trace: Path, count: int = 25) -> list[dict[str, Any]]:
    """The GPU's kernels by total time; without a GPU, torch's operators by the time outside those that they call."""
    events = [event for event in json.loads(trace.read_text())["traceEvents"] if event.get("ph") == "X"]
    on_gpu = [event for event in events if event.get("cat") in GPU_CATEGORIES]
    events = on_gpu or [event for event in events if event.get("cat") == "cpu_op"]
    micros: dict[str, float] = dict.fromkeys((event["name"] for event in events), 0.0)
    callers: list[dict[str, Any]] = []
    for event in sorted(events, key=lambda event: (str(event["tid"]), event["ts"], -event["dur"])):
        micros[event["name"]] += event["dur"]
        if on_gpu:
            continue
        while callers and (callers[-1]["tid"] != event["tid"] or callers[-1]["ts"] + callers[-1]["dur"] <= event["ts"]):
            callers.pop()
        if callers:
            micros[callers[-1]["name"]] -= event["dur"]
        callers.append(event)
    calls, total = Counter(event["name"] for event in events), sum(micros.values())
    return [
        {"name": name, "calls": calls[name], "ms": micros[name] / 1e3, "share": micros[name] / total}
        for name in sorted(micros, key=micros.__getitem__, reverse=True)[:count]
    ]


Result = dict[str, Any]
"""`name` and `status` (ok, failed, skipped or simulated); then a `reason`, or else the figures."""


def without_figures(name: str, failure: Failure) -> Result:
    return {"name": name, "status": "simulated" if isinstance(failure, Simulated) else "failed", "reason": str(failure)}


def reason_to_skip(case: Case, config: Config) -> str | None:
    profile = config.hardware.profile
    if profile not in ("cpu", detected_profile()):
        return f"needs {profile} hardware"
    if case.nodes > 1 and case.nodes > int(os.environ.get("SLURM_JOB_NUM_NODES", "1")):
        return f"needs {case.nodes} nodes; write jobs with --slurm"
    if profile != "cpu" and case.devices > len(visible_gpus()):
        return f"needs {case.devices} GPUs"
    try:
        check_back_ends(config)
    except UserError as error:
        return str(error)
    return None


def require_falling_loss(losses: list[float | None]) -> None:
    if is_simulated():
        raise Simulated(f"ran {len(losses)} steps on the stand-in driver")
    finite = [loss for loss in losses if loss is not None and math.isfinite(loss)]
    if len(finite) < len(losses):
        raise Failure("the loss or a gradient was not finite")
    last = statistics.mean(finite[-max(len(finite) // 3, 1) :])
    if last >= finite[0]:
        raise Failure(f"the loss did not fall: {finite[0]:.3f} at first and {last:.3f} at the end")


def _require_right_kernels(case: Case, children: Children) -> None:
    for check in children.call("gate", experiment=case.experiment, overrides=case.overrides()):
        if not check["ok"]:
            raise Failure(f"{check['name']} differs from the reference by {check['error']:.1e}: {check['detail']}")


def _train(case: Case, children: Children, profile: bool) -> Result:
    # A profiled step is slower, so it is an extra one.
    last = case.steps + 1
    extra = [f"train_iters={last}", f"profile_step_start={last}"] if profile else []
    # Every step is printed, so that the output of a run that is cut off still has its speed.
    words = ["--config", case.experiment, "log_interval=1", *case.overrides(), *extra]
    with trial(children, words, case.devices, case.nodes) as run:
        rows, trained = list(run.metrics_file.read(until=case.steps)), read_run_config(run)
        kernels = {"profile": busiest_kernels(run.path / "trace_rank0.json")} if profile else {}
    if len(rows) < case.steps:
        raise Failure(f"training stopped after {len(rows)} of {case.steps} steps")
    require_falling_loss([None if row.get("skipped") else row["loss"] for row in rows])
    speeds = [row["tokens_per_s_per_device"] for row in rows[case.warmup_steps :]]
    return {
        "micro_batch_size": trained.training.micro_batch_size,
        "global_batch_size": trained.training.global_batch_size,
        "seq_length": trained.training.seq_length,
        "vocab_size": trained.model.vocab_size,
        "packed": trained.data.reset_at_documents,
        "tokens_per_s": statistics.median(speeds),
        "tokens_per_s_range": [min(speeds), max(speeds)],
        "peak_memory_bytes": max(row["memory_bytes"] for row in rows),
        "losses": [row["loss"] for row in rows],
        **kernels,
    }


def _train_what_fits(case: Case, children: Children, profile: bool) -> Result:
    """`max` is an estimate, so a batch that proves too large is lowered, as a peer's is."""
    searching = case.settings.get("micro_batch_size") == "max" and "global_batch_size" not in case.settings
    while True:
        try:
            return _train(case, children, profile)
        except Failure as failure:
            too_large = re.search("[Oo]ut of memory|Lower micro_batch_size", str(failure))
            size = int(case.config().training.micro_batch_size) * 3 // 4 if searching and too_large else 0
            if not size:
                raise
            case = dataclasses.replace(case, settings=case.settings | {"micro_batch_size": size})


def _derived_figures(case: Case, config: Config, result: Result, machine: dict[str, Any]) -> Result:
    gpu, precision = runs_on_gpu(config), config.training.precision
    config.training.micro_batch_size = result["micro_batch_size"]
    config.training.global_batch_size = result["global_batch_size"]
    config.model.vocab_size = result["vocab_size"]
    tflops = result["tokens_per_s"] * ModelShape.from_model(config.model).flops_per_token(result["seq_length"]) / 1e12
    peak = {"bf16": config.hardware.peak_tflops, "fp8": config.hardware.peak_fp8_tflops}.get(precision) if gpu else None
    rate = (
        machine.get("matmul_tflops", {}).get(precision) if machine.get("profile") == config.hardware.profile else None
    )
    return {
        "tflops": tflops,
        "mfu": tflops / peak if peak else None,
        # CPU ranks share the cores that the rate was measured on.
        "matmul_share": tflops * (1 if gpu else case.devices) / rate if rate else None,
        "predicted_memory_bytes": make_plan(config, case.ranks, machine_budget(config, case.devices), gpu).memory.total,
    }


def run_peer(case: Case, rows: int, global_rows: int, children: Children) -> Result | None:
    """The peer's figures, beginning at a micro-batch of `rows`; None if no other library has this model."""
    peer = children.call(
        "peer",
        experiment=case.experiment,
        overrides=case.overrides(),
        rows=rows,
        accumulation=global_rows // rows,
        steps=case.steps,
        warmup_steps=case.warmup_steps,
        search=case.settings.get("micro_batch_size") == "max",
    )
    if peer:
        require_falling_loss(peer["losses"])
    return peer


def compared(ours: Result, peer: Result) -> Result:
    return peer | {"speedup": ours["tokens_per_s"] / peer["tokens_per_s"]}


def measure_peer(case: Case, result: Result, children: Children) -> Result | None:
    """The peer's figures, or the `reason` that it has none; None if no other library has this model."""
    try:
        peer = run_peer(case, result["micro_batch_size"], result["global_batch_size"], children)
    except Failure as failure:
        return {"reason": str(failure)}
    return peer and compared(result, peer)


def run_case(
    case: Case, children: Children, machine: dict[str, Any], profile: bool = False, kernels_checked: bool = False
) -> Result:
    config, children = case.config(), children.within(60 * case.minutes)
    if reason := reason_to_skip(case, config):
        return {"name": case.name, "status": "skipped", "reason": reason}
    try:
        # On a GPU the trainer makes this check itself, and stops on a mismatch.
        if not (kernels_checked or runs_on_gpu(config)):
            _require_right_kernels(case, children)
        result = {"name": case.name, "status": "ok", **_train_what_fits(case, children, profile)}
    except Failure as failure:
        return without_figures(case.name, failure)
    result |= _derived_figures(case, config, result, machine)
    if case.peer and case.ranks == 1 and config.training.precision != "fp8":
        result["peer"] = measure_peer(case, result, children)
    return result
