"""Results as JSON, as a table, and against an earlier day's."""

import contextlib
import datetime
import json
from pathlib import Path
from typing import Any

from primus_hybrid.bench.runner import Result
from primus_hybrid.errors import UserError
from primus_hybrid.hardware.devices import GIB
from primus_hybrid.simulation import is_simulated

FORMAT_VERSION = 1
COLUMNS = ("tokens/s", "TFLOP/s", "MFU", "of matmul", "peak GiB", "predicted", "peer tok/s", "ours/peer")
_MARKS = ({"format", "machine"}, {"documents", "ours"})
"""The keys by which a file is known as a timing, or as a count."""


def new_report(machine: dict[str, Any]) -> dict[str, Any]:
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return {"format": FORMAT_VERSION, "date": now, "simulated": is_simulated(), "machine": machine}


def refuse_to_replace(path: Path) -> None:
    """Only an earlier result may be."""
    if not (path.is_file() and path.stat().st_size):
        return
    with contextlib.suppress(ValueError, TypeError):
        keys = set(json.loads(path.read_bytes()))
        if any(marks <= keys for marks in _MARKS):
            return
    raise UserError(f"{path} exists, and is not a result of bench. Choose another place with --out.")


def save(report: dict[str, Any], path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(report, indent=1) + "\n")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another place with --out.") from None


def load(path: Path) -> dict[str, Any]:
    """One result file, or all of a folder's, as Slurm jobs leave them, joined into one."""
    reports = []
    for file in sorted(path.glob("*.json")) if path.is_dir() else [path]:
        try:
            reports.append(json.loads(file.read_text()))
            known = reports[-1]["format"] == FORMAT_VERSION and isinstance(reports[-1]["machine"], dict)
            known &= all(case["status"] != "ok" or case["tokens_per_s"] > 0 for case in reports[-1]["cases"])
        except OSError as error:
            raise UserError(f"Cannot read {file}: {error.strerror}.") from None
        except (ValueError, KeyError, TypeError):
            known = False
        if not known:
            raise UserError(f"{file} is not the result of a matrix. Give a file that `primus-cli bench` wrote.")
    if not reports:
        raise UserError(f"{path} holds no results yet. Wait for its jobs to end.")
    return reports[0] | {"cases": [case for report in reports for case in report["cases"]]}


def machine_line(machine: dict[str, Any]) -> str:
    if "reason" in machine:
        return f"The device could not be measured: {machine['reason']}"
    threads = f", {machine['threads']} threads" if machine["profile"] == "cpu" else ""
    rates = "".join(f"; {name} matmul {rate:.3g} TFLOP/s" for name, rate in machine["matmul_tflops"].items())
    return f"{machine['device']}{threads}; torch {machine['versions']['torch']}{rates}"


def header(width: int) -> str:
    return "case (figures are for one device)".ljust(width) + "".join(f"{title:>11}" for title in COLUMNS)


def name_width(names: list[str]) -> int:
    return max(len(name) for name in [header(0).split("  ")[0], *names])


def verdict(status: str) -> str:
    return "FAILED" if status == "failed" else status


def row(result: Result, width: int) -> str:
    name = result["name"].ljust(width)
    if result["status"] != "ok":
        return f"{name}   {verdict(result['status'])}: {result['reason']}"
    peer = result.get("peer") or {}
    cells = [
        (result["tokens_per_s"], ",.0f"),
        (result["tflops"], ".3g"),
        (result["mfu"], ".1%"),
        (result["matmul_share"], ".0%"),
        (result["peak_memory_bytes"] / GIB, ".2f"),
        (result["predicted_memory_bytes"] / GIB, ".2f"),
        (peer.get("tokens_per_s"), ",.0f"),
        (peer.get("speedup"), ".2f"),
    ]
    line = name + "".join(f"{'-' if value is None else format(value, style):>11}" for value, style in cells)
    return line + (f"   peer failed: {peer['reason']}" if "reason" in peer else "")


def profile_lines(result: Result, count: int = 12) -> list[str]:
    return [
        f"    {kernel['share']:6.1%} {kernel['ms']:9.1f} ms {kernel['calls']:6} calls  {kernel['name'][:90]}"
        for kernel in result.get("profile", [])[:count]
    ]


def compare(now: dict[str, Any], before: dict[str, Any], tolerance: float) -> list[Result]:
    """Each case that ran well before and was tried again: its change in speed, and whether that is a regression."""
    earlier = {case["name"]: case["tokens_per_s"] for case in before["cases"] if case["status"] == "ok"}
    changes = []
    for case in now["cases"]:
        if case["name"] in earlier and case["status"] != "skipped":
            change = case["tokens_per_s"] / earlier[case["name"]] - 1 if case["status"] == "ok" else None
            changes.append(
                {"name": case["name"], "change": change, "regression": change is None or change < -tolerance}
            )
    return changes


def comparison_lines(now: dict[str, Any], before: dict[str, Any]) -> list[str]:
    lines = [f"Against the result of {before.get('date')}:"]
    ours, theirs = ({**r["machine"], **r["machine"].get("versions", {})} for r in (now, before))
    for key in ("device", "threads", *now["machine"].get("versions", {})):
        if ours.get(key) != theirs.get(key):
            lines.append(f"  {key} was {theirs.get(key)} and is {ours.get(key)}")
    for entry in now["comparison"]:
        change = "fails" if entry["change"] is None else f"{entry['change']:+.1%}"
        lines.append(f"  {change:>7}  {entry['name']}{'   REGRESSION' if entry['regression'] else ''}")
    return lines if now["comparison"] else [*lines, "  No case is in both."]
