"""Running a whole matrix, or replaying a file of shapes: a line as each result comes, and the JSON kept up to date."""

import itertools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from primus_hybrid.bench import results
from primus_hybrid.bench.matrix import Case
from primus_hybrid.bench.process import Children, Failure
from primus_hybrid.bench.runner import run_case
from primus_hybrid.bench.shapes import describe_shape, read_shapes
from primus_hybrid.units import aligned

Say = Callable[[str], None]
ROUNDS = 3


def logs_beside(out: Path) -> Path:
    return out.with_name(f"{out.stem}-logs")


def describe_machine(children: Children, precisions: list[str], say: Say) -> dict[str, Any]:
    try:
        machine = children.within(300).call("machine", precisions=precisions)
    except Failure as failure:
        machine = {"reason": str(failure)}
    say(results.machine_line(machine))
    return machine


def begin_report(children: Children, precisions: list[str], out: Path, say: Say) -> dict[str, Any]:
    results.save(results.new_report({}) | {"cases": []}, out)  # Better to learn now that it cannot be written.
    return results.new_report(describe_machine(children, precisions, say))


def run_matrix(cases: list[Case], out: Path, profile: bool, say: Say) -> dict[str, Any]:
    children = Children(logs_beside(out))
    report = begin_report(children, [case.config().training.precision for case in cases], out, say)
    report["cases"] = []
    width = results.name_width([case.name for case in cases])
    say(results.header(width))
    for case in cases:
        result = run_case(case, children, report["machine"], profile)
        report["cases"].append(result)
        results.save(report, out)
        say("\n".join([results.row(result, width), *results.profile_lines(result)]))
    return report


def _timed(name: str, rounds: list[list[float]], shapes: list[dict[str, Any]]) -> dict[str, Any]:
    by_shape = list(zip(*rounds, strict=True))

    def weighted(seconds: list[float]) -> float:
        return sum(time * shape["calls"] for time, shape in zip(seconds, shapes, strict=True))

    seconds = [statistics.median(times) for times in by_shape]
    ends = [min(times) for times in by_shape], [max(times) for times in by_shape]
    return {
        "name": name,
        "status": "ok",
        "seconds": seconds,
        "seconds_range": [list(pair) for pair in zip(*ends, strict=True)],
        "total_seconds": weighted(seconds),
        "total_seconds_range": [weighted(end) for end in ends],
    }


def _replay_lines(timed: list[dict[str, Any]], shapes: list[dict[str, Any]], rounds: int) -> list[str]:
    def cell(seconds: float, ends: list[float]) -> str:
        return f"{1e3 * seconds:.2f}" + (f" ({1e3 * ends[0]:.2f}-{1e3 * ends[1]:.2f})" if rounds > 1 else "")

    title = f"ms a call: median (least-most) of {rounds} rounds" if rounds > 1 else "ms a call, in one round"
    table = [[title, "calls", *(entry["name"] for entry in timed)]]
    for index, shape in enumerate(shapes):
        times = (cell(entry["seconds"][index], entry["seconds_range"][index]) for entry in timed)
        table.append([describe_shape(shape), str(shape["calls"]), *times])
    table.append(["weighted by calls, ms", "", *(cell(it["total_seconds"], it["total_seconds_range"]) for it in timed)])
    first, (least, most) = timed[0], timed[0]["total_seconds_range"]
    ratios = (f"{entry['total_seconds'] / first['total_seconds']:.2f}" for entry in timed)
    table.append([f"relative to {first['name']}", "", *ratios])
    return aligned(table) + [
        f"The ranges of {entry['name']} and {first['name']} overlap, so this does not show which is faster."
        for entry in timed[1:]
        if entry["total_seconds_range"][0] <= most and least <= entry["total_seconds_range"][1]
    ]


def run_replay(path: Path, back_ends: list[str], out: Path, say: Say, rounds: int = ROUNDS) -> dict[str, Any]:
    """Times differ more between processes than within one, so each round starts every back end afresh, in turn."""
    shapes, children = read_shapes(path), Children(logs_beside(out))
    report: dict[str, Any] = begin_report(children, [], out, say) | {"shapes": shapes, "rounds": rounds}
    times: list[list[list[float]]] = [[] for _ in back_ends]
    entries: dict[int, dict[str, Any]] = {}
    for _, (index, back_end) in itertools.product(range(rounds), enumerate(back_ends)):
        if index in entries and entries[index]["status"] == "failed":
            continue
        try:
            times[index].append(children.within(3600).call("replay", path=str(path), back_end=back_end))
            entries[index] = _timed(back_end, times[index], shapes)
        except Failure as failure:
            entries[index] = {"name": back_end, "status": "failed", "reason": str(failure)}
            say(f"{back_end} FAILED: {failure}")
        report["back_ends"] = list(entries.values())
        results.save(report, out)
    if timed := [entry for entry in report["back_ends"] if entry["status"] == "ok"]:
        say("\n".join(_replay_lines(timed, shapes, rounds)))
    return report
