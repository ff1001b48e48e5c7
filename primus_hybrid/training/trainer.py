"""The training loop of one rank."""

import contextlib
import os
import resource
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist

from primus_hybrid.errors import RunError
from primus_hybrid.training.console import Console
from primus_hybrid.training.corpus import Corpus
from primus_hybrid.training.metrics import Metrics, Record
from primus_hybrid.training.saving import Saver
from primus_hybrid.training.schedule import learning_rate
from primus_hybrid.training.signals import Watchdog, on_stop_signal
from primus_hybrid.training.step import Stepper

SKIP_WINDOW = 100
"""Steps over which skipped ones count toward `max_skipped_steps`."""


class Trainer:
    def __init__(
        self, stepper: Stepper, corpus: Corpus, hosts: dist.ProcessGroup, console: Console, watchdog: Watchdog
    ) -> None:
        self.stepper, self.corpus, self.hosts, self.console, self.watchdog = stepper, corpus, hosts, console, watchdog
        self.config, self.device = stepper.config, stepper.device
        self.saver = Saver(stepper.optimizer, corpus.fingerprints)
        self.flops_per_token = stepper.model.shape.flops_per_token(self.config.training.seq_length)
        self.skipped: list[int] = []
        self.signal, self.signalled_at = 0, 0.0
        self.profiler: torch.profiler.profile | None = None

    def run(self, done: int, launched_at: float) -> None:
        training, last = self.config.training, self.config.training.train_iters or 0
        self.deadline = launched_at + 60 * (training.exit_duration_in_mins or float("inf"))
        with self._recording(done) as metrics, on_stop_signal(self._note_signal):
            stall = 0.0
            for step in range(done + 1, last + 1):
                self.watchdog.beat(f"step {step}")
                record = self._step(step) | ({"save_stall_s": stall} if stall else {})
                stop, record["memory_bytes"] = self._confer(step)
                if self.corpus.valid and (step % training.eval_interval == 0 or step == last):
                    for record["val_loss"] in self.stepper.validate(self.corpus.valid):
                        self.watchdog.beat(f"the validation of step {step}")
                if metrics:
                    metrics.log(record)
                self.console.show(record)
                if len(self.skipped) > training.max_skipped_steps:
                    self._give_up()
                ending = bool(stop) or step == last
                stall = self._save(step, ending, metrics)
                if ending:
                    break
        if self.skipped[-2:] == [last - 1, last]:
            self._give_up()
        self._say_how_it_ended(step, stop)

    @contextlib.contextmanager
    def _recording(self, done: int) -> Iterator[Metrics | None]:
        metrics = Metrics(self.config, done + 1, self.console.say) if self.hosts.rank() == 0 else None
        self.console.start(self.config, done)
        try:
            yield metrics
        finally:
            self.console.close()
            self._stop_profiler()
            if metrics:
                self.watchdog.beat("closing the logs")
                metrics.close()

    def _note_signal(self, number: signal.Signals) -> None:
        # One Ctrl-C reaches a rank twice in a moment, from the terminal and from the launcher.
        if self.signal == number == signal.SIGINT and time.monotonic() > self.signalled_at + 1:
            os._exit(130)
        if not self.signal:
            self.signal, self.signalled_at = number, time.monotonic()
            if number == signal.SIGINT and self.console.speaks:
                os.write(1, b"\nSaving after this step. Ctrl-C again quits without saving.\n")

    def _step(self, step: int) -> Record:
        if step == self.config.logging.profile_step_start:
            self.profiler = torch.profiler.profile(record_shapes=True)
            self.profiler.start()
        began, lr = time.perf_counter(), learning_rate(self.config.optimizer, step)
        result = self.stepper.train(step, lr)
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - began
        if step == self.config.logging.profile_step_end:
            self._stop_profiler()
        self.skipped = [earlier for earlier in self.skipped if earlier > step - SKIP_WINDOW]
        if not result.updated:
            self.skipped.append(step)
        speed = self.config.tokens_per_step / seconds
        return {
            "step": step,
            "tokens": step * self.config.tokens_per_step,
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "lr": lr,
            **result.extras,
            **({} if result.updated else {"skipped": True}),
            "seconds": seconds,
            "tokens_per_s": speed,
            "tokens_per_s_per_device": speed / self.hosts.size(),
            "tflops": speed / self.hosts.size() * self.flops_per_token / 1e12,
        }

    def _stop_profiler(self) -> None:
        if self.profiler:
            self.profiler.stop()
            path = Path(self.config.checkpoint.run_dir) / f"trace_rank{self.hosts.rank()}.json"
            self.profiler.export_chrome_trace(str(path))
            self.profiler = None

    def _confer(self, step: int) -> tuple[str, int]:
        """Whether and why all ranks stop after this step, and the peak memory of the fullest."""
        on_gpu = self.device.type == "cuda"
        memory = (
            torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        )
        news = torch.tensor([self.signal, time.time() >= self.deadline, memory])
        dist.all_reduce(news, dist.ReduceOp.MAX, group=self.hosts)
        number, out_of_time, memory = news.tolist()
        interval = self.config.training.exit_interval
        if number:
            return signal.Signals(number).name, memory
        if out_of_time:
            return "exit_duration_in_mins", memory
        return "exit_interval" if interval and step % interval == 0 else "", memory

    def _give_up(self) -> NoReturn:
        self.saver.wait()
        raise RunError(
            f"The loss or a gradient was not finite on steps {', '.join(map(str, self.skipped))}. None of them reached "
            "the weights. Go back with load=RUN@STEP and a lower lr or another seed."
        )

    def _save(self, step: int, ending: bool, metrics: Metrics | None) -> float:
        """Gives the seconds for which training stood still."""
        self.saver.poll()
        # A run that may be diverging keeps its older checkpoints from being pruned, unless it has to stop here.
        due = self.saver.is_milestone(step) if step in self.skipped else self.saver.is_due(step)
        if not (self.config.checkpoint.save_checkpoints and (ending or due)):
            return 0.0
        began = time.perf_counter()
        self.watchdog.beat(f"the checkpoint of step {step}")
        if metrics:
            metrics.flush()
        self.saver.save(step, last=ending)
        return time.perf_counter() - began

    def _say_how_it_ended(self, step: int, stop: str) -> None:
        settings = self.config.checkpoint
        saved = f"The checkpoint is in {settings.run_dir}." if settings.save_checkpoints else "Nothing was saved."
        if step == self.config.training.train_iters:
            self.console.say(f"Finished at step {step}. {saved}")
        else:
            self.console.say(f"Stopped at step {step} by {stop}. {saved} The same command goes on from there.")
