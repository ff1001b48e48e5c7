"""Saving a run's checkpoints in the background."""

import shutil
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from primus_hybrid.checkpoint import Manifest, TensorShard
from primus_hybrid.checkpoint.writer import write_file
from primus_hybrid.config.schema import decides_losses
from primus_hybrid.errors import RunError
from primus_hybrid.hardware.memory import free_host_memory
from primus_hybrid.hardware.topology import Topology
from primus_hybrid.model.optimizer import Optimizer
from primus_hybrid.run import Record
from primus_hybrid.run.checkpoints import commit, prune
from primus_hybrid.run.claim import HeldFolder
from primus_hybrid.run.files import UNFINISHED
from primus_hybrid.run.metrics import json_safe
from primus_hybrid.simulation import is_simulated
from primus_hybrid.training.agreement import from_all_ranks
from primus_hybrid.training.corrections import REVISION


def _in_files_of(limit: float, shards: Iterable[TensorShard]) -> list[list[TensorShard]]:
    """A shard that is larger than the limit has a file to itself."""
    files: list[list[TensorShard]] = [[]]
    size = 0
    for shard in shards:
        size += shard.saved_bytes
        if size > limit and files[-1]:
            files.append([])
            size = shard.saved_bytes
        files[-1].append(shard)
    return files


def _on_host(shards: list[TensorShard], copy: bool) -> list[TensorShard]:
    return [replace(s, values={kind: x.to("cpu", copy=copy) for kind, x in s.values.items()}) for s in shards]


class Saver:
    def __init__(self, optimizer: Optimizer, facts: dict[str, Any], folder: HeldFolder) -> None:
        """`facts` are the fields of the manifest that are the same at every step."""
        self.optimizer, self.facts = optimizer, facts
        config = optimizer.model.config
        self.settings, self.timeline, self.folder = config.checkpoint, config.timeline, folder
        self._decisive = {name: value for name, value in config.values().items() if decides_losses(name)}
        # The writer thread has its own group, so that its messages never mix with those of training.
        self._group = dist.new_group(backend="gloo", timeout=config.parallel.collective_timeout)
        self._writer = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self._whole_steps: deque[int] = deque()

    def is_due(self, step: int) -> bool:
        return step % self.settings.save_interval == 0 or self.settings.retention.is_milestone(step)

    def save(self, record: Record, callback_states: dict[str, Any], last: bool, by_clock: bool) -> None:
        """Returns once training may go on: after a copy to host memory, or after the write if that has no room."""
        self.wait()
        room = free_host_memory() / 2 / Topology.of_this_rank().local_ranks
        files = _in_files_of(room, self.optimizer.shards())
        manifest = Manifest(record["step"], self.optimizer.steps_taken, simulated=is_simulated(), **self.facts)
        manifest.samples, manifest.record = self.timeline.samples(manifest.step), json_safe(record)
        manifest.revision = REVISION
        manifest.callbacks = callback_states
        manifest.settings, manifest.late_starts = self._decisive, self.optimizer.late_starts
        if self.settings.async_save and not last and len(files) == 1 and sum(it.saved_bytes for it in files[0]) <= room:
            self._pending = self._writer.submit(self._write, manifest, [_on_host(files[0], copy=True)], by_clock)
        else:
            self._write(manifest, files, by_clock)

    def _write(self, manifest: Manifest, files: list[list[TensorShard]], by_clock: bool) -> None:
        """Only one file's shards are copied to the host at a time."""
        outcome: dict[str, Any] | RunError
        try:
            written: dict[str, Any] = {}
            for number in range(self._group.rank(), len(files) * self._group.size(), self._group.size()):
                written |= write_file(self.folder.now(), manifest.step, number, _on_host(files.pop(0), copy=False))
            outcome = written
        except RunError as error:
            outcome = error
        for outcome in from_all_ranks(outcome, self._group):  # noqa: B020
            if isinstance(outcome, RunError):
                shutil.rmtree(self.folder.now().step_folder(manifest.step, UNFINISHED), ignore_errors=True)
                raise outcome
            manifest.files |= outcome
        if self._group.rank() == 0:
            run = self.folder.now()
            commit(run, manifest, by_clock)
            if not self.settings.remote_run_dir:  # The uploader prunes, once the bucket has the new one.
                prune(run, self.settings.retention.stale_in(run))
        dist.barrier(self._group)
        self._whole_steps.append(manifest.step)

    def take_whole_steps(self) -> Iterator[int]:
        """The steps whose checkpoints have become whole since the last call."""
        while self._whole_steps:
            yield self._whole_steps.popleft()

    def poll(self) -> None:
        """Raises the error of a write that has failed meanwhile."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()
