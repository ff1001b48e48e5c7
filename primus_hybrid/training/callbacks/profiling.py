"""A torch profiler trace of some steps, and the shapes that the kernels see."""

from pathlib import Path

import torch

from primus_hybrid.kernels.recording import RecordingKernels
from primus_hybrid.run import Record
from primus_hybrid.training.callbacks import Callback
from primus_hybrid.training.state import Training


class Profiling(Callback):
    profiler: torch.profiler.profile | None = None

    def before_step(self, training: Training) -> None:
        if training.step == training.config.logging.profile_step_start:
            training.watchdog.beat(f"the profile of step {training.step}")
            self.profiler = torch.profiler.profile(record_shapes=True)
            self.profiler.start()

    def after_update(self, training: Training, record: Record) -> None:
        if training.step == training.config.logging.profile_step_end:
            self.on_end(training)

    def on_end(self, training: Training) -> None:
        if self.profiler:
            training.watchdog.beat(f"the profile of step {training.step}")
            self.profiler.stop()
            self.profiler.export_chrome_trace(str(training.run_dir / f"trace_rank{training.cpu_group.rank()}.json"))
            self.profiler = None


class KernelRecording(Callback):
    def __init__(self, path: Path) -> None:
        self.path = path

    def on_start(self, training: Training) -> None:
        self.kernels = RecordingKernels(training.model.runtime.kernels)
        for module in training.model.modules():
            if "kernels" in vars(module):
                vars(module)["kernels"] = self.kernels

    def on_end(self, training: Training) -> None:
        if training.leads:
            self.kernels.save(self.path)
