"""A run in progress on one rank: what callbacks see of it, and how all ranks agree to stop."""

import os
import resource
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

from primus_hybrid.bucket import Outage
from primus_hybrid.errors import UserError
from primus_hybrid.run.claim import HeldFolder
from primus_hybrid.training.agreement import from_all_ranks
from primus_hybrid.training.console import Console
from primus_hybrid.training.step import Stepper
from primus_hybrid.training.watchdog import Watchdog

LIMITS = ("exit_interval", "exit_duration_in_mins")


class Training:
    """Public are `config`, `model`, `step`, `run_dir`, `leads`, `say` and `stop`."""

    def __init__(
        self,
        stepper: Stepper,
        step: int,
        folder: HeldFolder,
        cpu_group: dist.ProcessGroup,
        console: Console,
        watchdog: Watchdog,
    ) -> None:
        self.config, self.model = stepper.config, stepper.model
        self.stepper, self.folder, self.cpu_group = stepper, folder, cpu_group
        self.console, self.watchdog = console, watchdog
        self.leads = cpu_group.rank() == 0
        self.say = console.say
        self.step = step
        """The step that is under way, or else the last one."""
        self.saved_step = step
        self.is_saved_by_clock = False
        """Whether the clock alone asked for that save. Such a one is not evaluated."""
        self.is_save_overdue = False
        self.stop_reason = ""
        self.is_urgent = False
        """Whether the stop leaves no time to validate."""
        self.fault: UserError | Outage | None = None
        """A mistake in the data, or a bucket out of reach, which ends the run once its good steps are saved."""
        self.peak_memory = 0
        self.longest_data_stall = 0.0
        """The largest `data_stall` that a rank brought to the last `sync_stop_flags`."""
        self.compute_seconds: list[float] = []
        """What each rank brought to it."""
        self._signal, self._signalled_at, self._asked = 0, 0.0, False

    @property
    def run_dir(self) -> Path:
        return self.folder.now().path

    def stop(self) -> None:
        """Saves and ends the run after this step. It is enough that one rank asks."""
        self._asked = True

    def withdraw_stop(self) -> None:
        self._asked = False

    def note_signal(self, number: signal.Signals) -> None:
        # One Ctrl-C reaches a rank twice in a moment, from the terminal and from the launcher.
        if self._signal == number == signal.SIGINT and time.monotonic() > self._signalled_at + 1:
            os._exit(130)
        if not self._signal:
            self._signal, self._signalled_at = number, time.monotonic()
            if number == signal.SIGINT and self.console.speaks:
                os.write(1, b"\nSaving after this step. Ctrl-C again quits without saving.\n")

    def _own_peak_memory(self) -> int:
        if self.stepper.device.type == "cuda":
            return torch.cuda.max_memory_allocated()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

    def _max_over_ranks(self, values: list[float]) -> list[float]:
        """This runs at every step while the devices idle, so it takes their own back end. gloo's all-reduce is a ring
        over TCP, whose time grows with the number of ranks."""
        if self.cpu_group.size() == 1:
            return values
        largest = torch.tensor(values, dtype=torch.float64, device=self.stepper.device)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        return largest.tolist()

    def sync_stop_flags(
        self,
        fault: UserError | Outage | None = None,
        out_of_time: bool = False,
        data_stall: float = 0.0,
        is_save_overdue: bool = False,
        compute_seconds: float = 0.0,
    ) -> None:
        """All ranks call this together, and then have the same reason to stop, or none."""
        flags = [self._signal, fault is not None, self._asked, out_of_time, is_save_overdue]
        by_rank = [0.0] * self.cpu_group.size()
        by_rank[self.cpu_group.rank()] = compute_seconds
        shared = self._max_over_ranks([*flags, self._own_peak_memory(), data_stall, *by_rank])
        number, has_fault, asked, is_late, is_overdue = shared[: len(flags)]
        peak_memory, self.longest_data_stall, *self.compute_seconds = shared[len(flags) :]
        self.peak_memory, self.is_save_overdue = int(peak_memory), bool(is_overdue)
        if has_fault:
            self.fault = self.fault or next(filter(None, from_all_ranks(fault, self.cpu_group)))
        self.is_urgent |= bool(number)
        if number:
            self.stop_reason = signal.Signals(int(number)).name
        elif asked or has_fault:
            self.stop_reason = "a callback" if asked else "a fault in the data"
        elif is_late:
            self.stop_reason = self.stop_reason or "exit_duration_in_mins"
