"""The training loop of one rank."""

import contextlib
import math
import signal
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from primus_hybrid import log
from primus_hybrid.bucket import Outage
from primus_hybrid.errors import RunError, UserError
from primus_hybrid.hardware.topology import Topology, this_host
from primus_hybrid.planning.passes import step_flops
from primus_hybrid.run import Record
from primus_hybrid.training.agreement import from_all_ranks
from primus_hybrid.training.callbacks import Callback, by_name, saved_states
from primus_hybrid.training.clock import StepClock
from primus_hybrid.training.guard import ASKED, Guard, recovery_message, skip_reason
from primus_hybrid.training.job import Job
from primus_hybrid.training.metrics import Metrics
from primus_hybrid.training.replicas import require_equal_replicas
from primus_hybrid.training.restore import Progress
from primus_hybrid.training.saving import Saver
from primus_hybrid.training.schedule import scheduled_rate
from primus_hybrid.training.signals import on_stop_signal
from primus_hybrid.training.state import LIMITS, Training
from primus_hybrid.training.stragglers import Stragglers


class Trainer:
    def __init__(
        self,
        training: Training,
        job: Job,
        progress: Progress,
        manifest_fields: dict[str, Any],
        own_callbacks: list[Callback],
    ) -> None:
        self.training, self.job, self.progress, self.own_callbacks = training, job, progress, own_callbacks
        self.config, self.stepper, self.watchdog = training.config, training.stepper, training.watchdog
        self.last = self.config.training.train_iters or 0
        self.deadline = job.launched_at + 60 * (self.config.training.exit_duration_in_mins or float("inf"))
        self.guard = Guard(self.config.training, progress.recent)
        self.saver = Saver(self.stepper.optimizer, manifest_fields, training.folder)
        self.saved_at = time.monotonic()
        places = from_all_ranks((this_host(), self.stepper.groups.pp.rank()), training.cpu_group)
        self.stragglers = Stragglers([host for host, _ in places], [stage for _, stage in places])
        self.flops_per_token = step_flops(self.config)
        self.metrics: Metrics | None = None
        self.callback_states: dict[str, Any] = {}
        """As they were just before this step's `after_step`, whenever the step is saved."""
        self.clock = StepClock(training.step)
        self.save_stall = 0.0
        self.data_stall = 0.0
        """The longest that any rank waited for the data of the coming step."""

    def run(self) -> str:
        """Gives why it stopped before the run's end, if it did."""
        training = self.training
        with on_stop_signal(training.note_signal):
            self.watchdog.supervisor.on_training()
            with self._open():
                self.clock = StepClock(training.step)
                self._await_data()
                while training.step < self.last and not training.stop_reason:
                    training.step += 1
                    record = self._step()
                    self._sync_stop_flags(record)
                    self._end_if_fatal(record)
                    if self._is_due(record):
                        self._save(record)
                    elif training.is_save_overdue and not skip_reason(record):
                        self._save(record, by_clock=True)
                    self._after_step(record)
                    if training.stop_reason:
                        self._save(record)
                    self._announce_checkpoints()
                    self._account()
            self._account()
            stop_reason = self._say_how_it_ended()
            dist.barrier(training.cpu_group)
        return stop_reason

    def _account(self) -> None:
        if self.training.leads:
            self.watchdog.supervisor.account(self.clock.times)

    def _call(self, hook: str, *arguments: Any) -> None:
        for callback in self.own_callbacks:
            getattr(callback, hook)(self.training, *arguments)
        self._call_programs(hook, *arguments)

    def _call_programs(self, hook: str, *arguments: Any) -> None:
        """A program's callback may take any time, so it gets the long limit."""
        if self.job.callbacks:
            self.watchdog.beat(f"a callback's {hook} at step {self.training.step}")
            for callback in self.job.callbacks:
                getattr(callback, hook)(self.training, *arguments)
            self.watchdog.go_back()

    @contextlib.contextmanager
    def _open(self) -> Iterator[None]:
        training = self.training
        with contextlib.ExitStack() as stack:
            if training.leads:
                self.metrics = Metrics(self.config, training.folder, self.progress.last_logged + 1, training.say)
                stack.callback(self.metrics.close)
            training.console.start(self.config, training.step)
            stack.callback(training.console.close)
            restored = self._load_callback_states()
            self._call("on_start")
            stack.callback(self._call, "on_end")
            stack.callback(self.watchdog.beat, "the end of the run")
            self._complete_saved_step(restored)
            yield
            self.watchdog.beat("the last checkpoint")
            with self.clock.paused("saves"):
                self.saver.wait()
            self._announce_checkpoints()

    def _complete_saved_step(self, restored: list[Callback]) -> None:
        """A checkpoint comes before its step's validation, its `after_step` and its line of metrics."""
        training, pending = self.training, self.progress.pending_record
        if pending:
            for callback in (*self.own_callbacks, *restored):
                callback.after_step(training, pending)
            self._log(pending)
        elif restored:
            for callback in restored:
                callback.after_step(training, dict(self.progress.recent[-1]))
            training.withdraw_stop()  # The launch that logged this step has obeyed it.

    def _load_callback_states(self) -> list[Callback]:
        """Gives the callbacks that have got a state."""
        start = self.config.start
        if not (start and start.continues and start.manifest):
            return []
        callbacks = by_name(self.job.callbacks)
        for name, state in start.manifest.callbacks.items():
            if name in callbacks:
                callbacks[name].load_state_dict(state)
            else:
                log.note(f"The checkpoint has the state of a callback {name}, which this launch lacks.")
        return [callback for name, callback in callbacks.items() if name in start.manifest.callbacks]

    def _announce_checkpoints(self) -> None:
        for step in self.saver.take_whole_steps():
            self._call("on_checkpoint", step)

    def _step(self) -> Record:
        step = self.training.step
        self.watchdog.begin_step(step, self.config.tokens_in(step))
        self.stepper.timer.begin_step()
        self._call("before_step")
        lr = scheduled_rate(self.config, step)
        record: Record = {
            "step": step,
            "tokens": self.config.tokens_after(step),
            "loss": None,
            "grad_norm": None,
            "lr": lr,
        }
        if step in self.config.training.iterations_to_skip:
            record |= {"skipped": True, "skip_reason": ASKED}
            self.clock.lap(step, self.data_stall)
        else:
            self.stepper.optimizer.defer_scaling(not self._may_read_gradients(step))
            result = self.stepper.train(step, lr, self.guard.reason_to_skip, lambda: self._call("after_backward"))
            if self.stepper.device.type == "cuda":
                torch.cuda.synchronize()
            self.watchdog.end_step()
            record |= {"loss": result.loss, "grad_norm": result.grad_norm, **result.extras}
            record |= {"skipped": True, "skip_reason": result.skip_reason} if result.skip_reason else {}
            record |= self._speeds(step, self.clock.lap(step, self.data_stall)) | {"data_stall_s": self.data_stall}
        record |= {"save_stall_s": self.save_stall} if self.save_stall else {}
        self.save_stall = 0.0
        self._call("after_update", record)
        self.callback_states = saved_states(self.job.callbacks)
        return record

    def _may_read_gradients(self, step: int) -> bool:
        interval = self.config.logging.diagnostics_interval
        return bool(self.job.callbacks or (interval and step % interval == 0))

    def _speeds(self, step: int, seconds: float) -> Record:
        speed, ranks = self.config.tokens_in(step) / seconds, self.training.cpu_group.size()
        return {
            "seconds": seconds,
            "tokens_per_s": speed,
            "tokens_per_s_per_device": speed / ranks,
            "tflops": speed / ranks * self.flops_per_token / 1e12,
        }

    def _fault_ahead(self) -> UserError | Outage | None:
        """A fault in this rank's share of the next step's data, found while the steps before can still be saved."""
        step = self.training.step + 1
        skips = self.config.training.iterations_to_skip
        if step > self.last or step in skips:
            return None
        rows = self.stepper.read_ahead(step)
        if not rows.done():
            self.watchdog.beat(f"reading the data of step {step}")
        error = rows.exception()
        if isinstance(error, Outage):
            return error
        if not isinstance(error, UserError):
            return None
        listed = ",".join(map(str, sorted([*skips, step])))
        return UserError(
            f"{error}\nThat is in the data of step {step}. Add 'iterations_to_skip=[{listed}]' to pass it."
        )

    def _await_data(self, deadline: float = math.inf, compute_seconds: float = 0.0) -> None:
        """Waits until every rank has read the next step's data, and agrees with them on whether to take that step."""
        began = time.perf_counter()
        fault = self._fault_ahead()
        stall = time.perf_counter() - began
        is_overdue = time.monotonic() > self.saved_at + 60 * (self.config.checkpoint.save_interval_in_mins or math.inf)
        self.training.sync_stop_flags(fault, time.time() >= deadline, stall, is_overdue, compute_seconds)
        self.data_stall = self.training.longest_data_stall

    def _sync_stop_flags(self, record: Record) -> None:
        training, interval = self.training, self.config.training.exit_interval
        self._await_data(self.deadline, self.stepper.timer.seconds())
        if training.cpu_group.size() > 1 and "seconds" in record:
            record |= self.stragglers.compare(training.compute_seconds)
            if training.leads and self.stragglers.has_enough_steps:
                self.stragglers.name_slow_ranks(training.folder.now())
        record["memory_bytes"] = training.peak_memory
        if interval and training.step % interval == 0:
            training.stop_reason = training.stop_reason or "exit_interval"
        self.saver.poll()

    def _end_if_fatal(self, record: Record) -> None:
        if faults := self.guard.fatal_steps(record):
            self._log(record)
            self.watchdog.beat("the last checkpoint")
            self.saver.wait()
            dist.barrier(self.training.cpu_group)
            raise RunError(
                recovery_message(self.config, self.training.folder.now(), faults, Topology.of_this_rank().local_ranks)
            )

    def _is_due(self, record: Record) -> bool:
        step = record["step"]
        if self.training.stop_reason or step == self.last:
            return True
        # A run that may be diverging keeps its older checkpoints from being pruned.
        if skip_reason(record) in (None, ASKED):
            return self.saver.is_due(step)
        return self.config.checkpoint.retention.is_milestone(step)

    def _save(self, record: Record, by_clock: bool = False) -> None:
        training = self.training
        if training.saved_step == training.step or not self.config.checkpoint.save_checkpoints:
            return
        began = time.perf_counter()
        self.watchdog.beat(f"the checkpoint of step {training.step}")
        with self.clock.paused("saves"):
            if self.metrics:
                self.metrics.flush()
            is_last = bool(training.stop_reason) or training.step == self.last
            self.saver.wait()
            self._announce_checkpoints()  # Before this save can prune them.
            require_equal_replicas(self.stepper.optimizer, training.step, training.cpu_group)
            self.saver.save(record, self.callback_states, is_last, by_clock)
        training.is_saved_by_clock, self.saved_at = by_clock, time.monotonic()
        training.saved_step, self.save_stall = training.step, time.perf_counter() - began

    def _after_step(self, record: Record) -> None:
        with self.clock.paused("evaluation"):
            for callback in self.own_callbacks:
                callback.after_step(self.training, record)
        self._call_programs("after_step", record)
        self._log(record)
        if self.job.callbacks:
            self.training.sync_stop_flags()

    def _log(self, record: Record) -> None:
        if self.metrics:
            self.watchdog.beat(f"logging step {record['step']}")  # A file server may stall, through no fault of ours.
            self.metrics.log(record)
            self.training.console.show(record)
            self.watchdog.go_back()

    def _say_how_it_ended(self) -> str:
        training, run = self.training, self.training.folder.now()
        start = self.config.start
        is_resumed = start is not None and start.kind == "resume"
        saves = self.config.checkpoint.save_checkpoints and (training.step > self.progress.step or is_resumed)
        saved = f"The checkpoint is in {run}." if saves else "Nothing was saved."
        if not run.is_same(self.config.run):
            training.say(f"warning: {self.config.run} was renamed during the run, and is now {run}. Resume it there.")
        if training.fault:
            raise type(training.fault)(f"{training.fault} The run has stopped after step {training.step}. {saved}")
        # SIGTERM may have cut the last validation short.
        if training.step == self.last and training.stop_reason != signal.SIGTERM.name:
            training.say(f"Finished at step {training.step}. {saved}")
            return ""
        if training.leads and saves and training.stop_reason in LIMITS:
            run.requeue_file.touch()
        training.say(
            f"Stopped at step {training.step} by {training.stop_reason}. {saved} The same command goes on from there."
        )
        return training.stop_reason
