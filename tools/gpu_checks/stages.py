"""The stages of the GPU check. Each needs no other, but is quicker for what they left in Triton's cache."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import partial

from gpu_checks.cases import MAIN, WITH_PEERS, Cases
from gpu_checks.report import CheckReport
from gpu_checks.sanitizer import SANITIZER, sanitized
from primus_hybrid.bench import results
from primus_hybrid.bench.matrix import Case
from primus_hybrid.bench.process import Children, Failure
from primus_hybrid.bench.runner import Result, run_case, run_peer, without_figures
from primus_hybrid.bench.suite import Say
from primus_hybrid.planning.machine import machine_budget, runs_on_gpu
from primus_hybrid.planning.plan import make_plan
from primus_hybrid.simulation import is_simulated

KERNELS_SHARE = 0.35
"""Of the first stage's time, at most, so that a kernel that hangs leaves time for the main job."""
MOST_PROCESSES = 13


def _kernel_groups(tiny: bool) -> list[list[str]]:
    """Each scan compiles for longer than any other kernel, so it gets a process of its own."""
    from primus_hybrid.kernels.samples import OPERATIONS

    if tiny:
        return [list(OPERATIONS)]
    scans = ["kda", "kda_gated", "kda_gated_bounded", "gdn", "state_space"]
    others = [name for name in OPERATIONS if name not in scans]
    return [*([scan] for scan in scans), others[: len(others) // 2], others[len(others) // 2 :]]


def _check_kernels(operations: list[str], children: Children) -> list[Result]:
    try:
        checks = children.call("check", overrides=["precision=bf16"], operations=operations)
    except Failure as failure:
        return [without_figures(name, failure) for name in operations]
    entries = []
    for check in checks:
        status = "ok" if check.pop("ok") else "failed"
        reason = f"error {check['error']:.1e} of {check['tolerance']:.0e} allowed ({check['detail'][:200]})"
        if status == "ok" and is_simulated():
            entries.append({"name": check["name"], "status": "simulated", "reason": "launched, but not compared"})
        else:
            entries.append(check | {"status": status, "reason": reason})
    return entries


def _train_family(case: Case, children: Children) -> list[Result]:
    result = run_case(case, children, {}, kernels_checked=True)
    if result["status"] == "ok":
        losses = result["losses"]
        result = {"status": "ok", "reason": f"loss {losses[0]:.2f} -> {losses[-1]:.2f}", "losses": losses}
    return [result | {"name": case.settings["model"]}]


def _sanitize_kernels(operations: list[str], children: Children) -> list[Result]:
    return _check_kernels(operations, sanitized(children))


@dataclass(frozen=True)
class StageRunner:
    cases: Cases
    report: CheckReport
    children: Children
    say: Say

    def _show(self, entry: Result) -> None:
        self.say(f"{entry['name']:31} {results.verdict(entry['status']):10}{entry['reason']}")

    def _side_by_side(self, section: str, jobs: Sequence[Callable[[Children], list[Result]]], share: float) -> None:
        """None of this is timed, so it shares the GPU and skips autotuning: its cost is compiling, on the CPU."""
        children = self.children.within(share * (self.children.deadline - time.monotonic()))
        children = children.with_variables(PRIMUS_AUTOTUNE="0", OMP_NUM_THREADS="1")
        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MOST_PROCESSES)) as pool:
            for job in as_completed([pool.submit(job, children) for job in jobs]):
                for entry in job.result():
                    self.report.add(section, entry)
                    self._show(entry)

    def _train(self, model: str, tuned: bool, fp8: bool = False) -> None:
        case, children = self.cases.large(model, fp8), self.children.with_variables(PRIMUS_AUTOTUNE=str(int(tuned)))
        try:
            corpus = children.call("corpus", experiment=case.experiment, overrides=case.overrides())
            if "refusal" in corpus:
                raise Failure(corpus["refusal"])
        except Failure as failure:
            result = without_figures(case.name, failure)
        else:
            self.say(f"Data: {corpus['data']}; {corpus['documents_per_row']:.1f} documents per row in step 1")
            result = run_case(case, children, self.report.machine, profile=tuned, kernels_checked=True) | corpus
        if fp8:  # FLA's models have no FP8, so the peer is that of the bf16 run.
            result["peer_of"] = self.cases.large(model).name
        self.report.add("cases" if tuned else "untuned", result)
        self._show_case((tuned and self.report.measured(case.name)) or result)
        if result["status"] == "ok":
            self.say(f"loss {result['losses'][0]:.2f} -> {result['losses'][-1]:.2f} in {case.steps} steps")
        for line in results.profile_lines(result):
            self.say(line)

    def _show_case(self, result: Result) -> None:
        width = results.name_width([result["name"]])
        if result["status"] == "ok":
            self.say(results.header(width))
        self.say(results.row(result, width))

    def first(self) -> None:
        groups = _kernel_groups(self.cases.tiny)
        self._side_by_side("kernels", [partial(_check_kernels, group) for group in groups], KERNELS_SHARE)
        self._train(MAIN, tuned=False)

    def sanitizer(self) -> None:
        groups = _kernel_groups(self.cases.tiny)
        self._side_by_side("sanitizer", [partial(_sanitize_kernels, group) for group in groups], 1)

    def families(self) -> None:
        cases = self.cases.families()
        for case in cases:
            case.config()  # Hydra composes each preset once, and cannot do so on several threads.
        self._side_by_side("families", [partial(_train_family, case) for case in cases], 1)

    def tuned(self, model: str, fp8: bool = False) -> None:
        self._train(model, tuned=True, fp8=fp8)

    def peer(self, model: str) -> None:
        case = self.cases.large(model)
        config = case.config()
        rows = make_plan(config, 1, machine_budget(config, 1), runs_on_gpu(config)).micro_batch_size
        children = self.children.with_variables(PRIMUS_AUTOTUNE="1")
        try:
            peer = run_peer(case, rows, config.training.global_batch_size, children)
            if peer is None:
                raise Failure("no other library has a model of this kind and size")
            speed = f"{peer['tokens_per_s']:,.0f} tokens/s in micro-batches of {peer['micro_batch_size']}"
            peer |= {"status": "ok", "reason": speed}
        except Failure as failure:
            peer = without_figures(f"the peer of {model}", failure)
        self.report.add("peers", peer | {"case": case.name})
        self._show(peer)
        for ours in self.report.beside_the_peer_of(case.name):
            self._show_case(ours)


STAGES: dict[str, Callable[[StageRunner], None]] = {
    "first": StageRunner.first,
    "families": StageRunner.families,
    SANITIZER: StageRunner.sanitizer,
    MAIN: partial(StageRunner.tuned, model=MAIN),
}
for _model in WITH_PEERS:
    STAGES[_model] = partial(StageRunner.tuned, model=_model)
    STAGES[f"{_model}-fp8"] = partial(StageRunner.tuned, model=_model, fp8=True)
    STAGES[f"{_model}-peer"] = partial(StageRunner.peer, model=_model)

COMPARISONS = {model.removesuffix("_1B"): [model, f"{model}-peer", f"{model}-fp8"] for model in WITH_PEERS}
"""Stages that share one time limit. The peer comes before FP8, so that a call which is cut off still has a ratio."""
DEFAULT_PATH = ("first", "gdn", "kda")
"""One call each. None needs anything that an earlier one left on the machine."""
