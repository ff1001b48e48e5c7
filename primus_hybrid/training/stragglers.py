"""Each rank's own compute time in a step, and the rank that the others wait for."""

import time
from collections import deque
from typing import Any

import numpy as np
import torch

from primus_hybrid import log
from primus_hybrid.run import Record, RunFolder
from primus_hybrid.units import some

SLOW_RATIO = 1.25
SLOW_STEPS = 20
"""A rank is slow if its median ratio over so many steps is above `SLOW_RATIO`."""


class _Ignored:
    def start(self, barrier: bool = False) -> None:
        pass

    def stop(self) -> None:
        pass


class ComputeTimer:
    """Stands in for Megatron's timers, and adds up the passes. The waits for gradients and other stages lie between.

    On a GPU it marks the stream with events, so the host never waits for it.
    """

    def __init__(self, device: torch.device) -> None:
        self._is_on_gpu = device.type == "cuda"
        self._marks: list[Any] = []
        self._began, self._before_passes = time.perf_counter(), 0.0

    def __call__(self, name: str, log_level: int = 0) -> "ComputeTimer | _Ignored":
        return self if name in ("forward-compute", "backward-compute") else _Ignored()

    def begin_step(self) -> None:
        self._marks.clear()
        self._began = time.perf_counter()

    def begin_passes(self) -> None:
        self._before_passes = time.perf_counter() - self._began

    def start(self, barrier: bool = False) -> None:
        if self._is_on_gpu:
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())

    stop = start

    def seconds(self) -> float:
        """Call once the device has finished the step."""
        spans = zip(self._marks[::2], self._marks[1::2], strict=True)
        passes = (start.elapsed_time(stop) / 1000 if self._is_on_gpu else stop - start for start, stop in spans)
        return self._before_passes + sum(passes)


class Stragglers:
    """Compares each rank with the others of its pipeline stage, which have the same work."""

    def __init__(self, hosts: list[str], stages: list[int]) -> None:
        """Both by rank."""
        self.hosts = hosts
        self._peers = [np.flatnonzero(np.equal(stages, stage)) for stage in sorted(set(stages))]
        self._recent: deque[np.ndarray] = deque(maxlen=SLOW_STEPS)
        self._named: set[int] = set()

    def compare(self, seconds: list[float]) -> Record:
        times, ratios = np.maximum(seconds, 1e-9), np.ones(len(seconds))
        for peers in self._peers:
            # The lower of two middle values, so that one slow rank of two does not count against itself.
            ratios[peers] = times[peers] / np.sort(times[peers])[(len(peers) - 1) // 2]
        self._recent.append(ratios)
        return {"slowest_rank": int(ratios.argmax()), "slowest_rank_ratio": float(ratios.max())}

    def name_slow_ranks(self, run: RunFolder) -> None:
        """Each once."""
        ratios = np.median(self._recent, axis=0)
        self._recent.clear()
        slow = [int(rank) for rank in np.argsort(-ratios) if ratios[rank] > SLOW_RATIO]
        if self._named.issuperset(slow):
            return
        self._named.update(slow)
        named = some([f"rank {rank} on {self.hosts[rank]} ({ratios[rank]:.1f} times)" for rank in slow], 4)
        log.warn(f"Over the last {SLOW_STEPS} steps, the others waited for {named}, against the median compute time.")
        # Ranks that exchange activations wait for each other inside a pass, and then all seem slow.
        hosts = {self.hosts[rank] for rank in slow}
        has_several_hosts = len(set(self.hosts)) > 1
        if len(hosts) == 1 and has_several_hosts:
            run.note_bad_node(hosts.pop(), f"rank {slow[0]} took {ratios[slow[0]]:.1f} times the median compute time")

    @property
    def has_enough_steps(self) -> bool:
        return len(self._recent) == SLOW_STEPS
