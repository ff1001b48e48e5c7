"""Where a step's time went, from a torch profiler trace."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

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
