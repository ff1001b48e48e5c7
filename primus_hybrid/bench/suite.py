"""Running a whole matrix, or replaying a file of shapes: a line as each result comes, and the JSON kept up to date."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from primus_hybrid.bench import results
from primus_hybrid.bench.matrix import Case
from primus_hybrid.bench.process import Children, Failure
from primus_hybrid.bench.runner import run_case
from primus_hybrid.bench.shapes import describe_shape, read_shapes

Say = Callable[[str], None]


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


def run_replay(path: Path, back_ends: list[str], out: Path, say: Say) -> dict[str, Any]:
    shapes, children = read_shapes(path), Children(logs_beside(out))
    report = begin_report(children, [], out, say) | {"shapes": shapes, "back_ends": []}
    for back_end in back_ends:
        try:
            seconds = children.within(3600).call("replay", path=str(path), back_end=back_end)
            total = sum(time * shape["calls"] for time, shape in zip(seconds, shapes, strict=True))
            report["back_ends"].append({"name": back_end, "status": "ok", "seconds": seconds, "total_seconds": total})
        except Failure as failure:
            report["back_ends"].append({"name": back_end, "status": "failed", "reason": str(failure)})
            say(f"{back_end} FAILED: {failure}")
        results.save(report, out)
    if timed := [entry for entry in report["back_ends"] if entry["status"] == "ok"]:
        table = [["ms a call", "calls", *(entry["name"] for entry in timed)]]
        for index, shape in enumerate(shapes):
            times = (f"{1e3 * entry['seconds'][index]:.2f}" for entry in timed)
            table.append([describe_shape(shape), str(shape["calls"]), *times])
        totals = [entry["total_seconds"] for entry in timed]
        table.append(["weighted by calls, ms", "", *(f"{1e3 * total:.1f}" for total in totals)])
        table.append([f"relative to {timed[0]['name']}", "", *(f"{total / totals[0]:.2f}" for total in totals)])
        first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        for label, *cells in table:
            say("  ".join([label.ljust(first), *map(str.rjust, cells, widths)]))
    return report
