"""From a config to a running trainer, on one rank."""

import atexit
import contextlib
import datetime
import os
from collections.abc import Callable
from pathlib import Path

import torch.distributed as dist

from primus_hybrid.checkpoint import Checkpoint
from primus_hybrid.checkpoint.folder import saved_steps
from primus_hybrid.config import Config
from primus_hybrid.errors import UserError
from primus_hybrid.kernels.host import tune_process
from primus_hybrid.kernels.recording import RecordingKernels
from primus_hybrid.launch.preflight import Job
from primus_hybrid.model.kernel_check import require_right_kernels
from primus_hybrid.model.model import ParallelModel
from primus_hybrid.model.optimizer import Optimizer
from primus_hybrid.model.runtime import start_runtime
from primus_hybrid.planning.machine import runs_on_gpu
from primus_hybrid.shapes import ModelShape
from primus_hybrid.training import resume, run_folder
from primus_hybrid.training.console import Console, kernel_summary, summary
from primus_hybrid.training.corpus import Corpus, open_corpus
from primus_hybrid.training.saving import from_all_ranks, newest_whole_checkpoint
from primus_hybrid.training.signals import Watchdog
from primus_hybrid.training.step import Stepper
from primus_hybrid.training.trainer import Trainer


def _refuse_other_shapes(config: Config, source: Checkpoint) -> None:
    ours = ModelShape.from_model(config.model).tensors()
    for name, spec in ours.items():
        if name not in source.specs or source.specs[name].shape != spec.shape:
            found = f"has the shape {source.specs[name].shape}" if name in source.specs else "is missing"
            raise UserError(
                f"load={config.checkpoint.load} does not fit this model: {name} {found}, and {spec.shape} is needed. "
                "Leave out model= and the sizes, and the model is the loaded one."
            )
    if unused := [name for name in source.specs if name not in ours]:
        config.notes.append(f"{len(unused)} loaded tensors have no place in this model, {unused[0]} the first.")


def _starting_point(
    config: Config, corpus: Corpus, hosts: dist.ProcessGroup, console: Console
) -> tuple[Checkpoint | None, int, str]:
    """The checkpoint to take the state from, the steps that are done, and how to say so."""
    settings = config.checkpoint
    if saved_steps(Path(settings.run_dir)):
        checkpoint = newest_whole_checkpoint(settings.run_dir, hosts, console.say, owned=True)
        if not checkpoint.manifest.fingerprints:
            advice = resume.USE_LOAD.format(settings.run_dir)
            raise UserError(f"{settings.run_dir} holds imported weights, not a run to resume. {advice}")
        resume.refuse_another_run(config, checkpoint.config, corpus.fingerprints, checkpoint.manifest.fingerprints)
        return checkpoint, checkpoint.step, f"resuming after step {checkpoint.step}"
    if not settings.load:
        return None, 0, "new"
    source = newest_whole_checkpoint(settings.load, hosts, console.say, owned=False)
    _refuse_other_shapes(config, source)
    if source.manifest.optimizer_steps is None:
        settings.no_load_optim = True
    same_data = source.manifest.fingerprints.get("data") == corpus.train.fingerprint
    if same_data and source.config.training.seed == config.training.seed:
        config.notes.append(
            "The data and seed are those of the loaded run, so its samples repeat. Another seed avoids that."
        )
    state = "weights" if settings.no_load_optim else "weights and optimizer"
    return source, 0, f"new, from the {state} of {source.run_dir}@{source.step}"


def run_rank(job: Job, report_hang: Callable[[str], None]) -> None:
    config, leads = job.config, int(os.environ.get("RANK", 0)) == 0
    console, minutes = Console(leads), config.parallel.distributed_timeout_minutes
    if not runs_on_gpu(config):
        tune_process()
    with run_folder.claim(Path(config.checkpoint.run_dir)) if leads else contextlib.nullcontext():
        # Before the ranks meet, because preparing text may take longer than they would wait for each other.
        corpus = open_corpus(config)
        runtime = start_runtime(config)
        # Small messages between the hosts go over gloo, and never make a GPU wait.
        hosts = dist.new_group(backend="gloo", timeout=datetime.timedelta(minutes=minutes))
        # The tokenizer has given the vocabulary by now. Nodes may differ in memory, but not in their micro-batch.
        config.training.micro_batch_size = min(from_all_ranks(job.plan().micro_batch_size, hosts))
        plan = job.plan()
        checkpoint, done, start = _starting_point(config, corpus, hosts, console)
        if done >= (config.training.train_iters or 0):
            console.say(f"{config.checkpoint.run_dir} has already done {done} steps. A larger train_iters goes on.")
            return
        console.say(summary(plan, corpus, start))
        if runtime.device.type == "cuda":
            console.say(kernel_summary(require_right_kernels(config, runtime)))
        if config.logging.record_kernel_shapes:
            runtime.kernels = RecordingKernels(runtime.kernels)
        model = ParallelModel(config, runtime)
        optimizer = Optimizer(model)
        optimizer.fill(model.values_in(checkpoint) if checkpoint else model.initial_values)
        if checkpoint and (done or not config.checkpoint.no_load_optim):
            optimizer.load_moments(checkpoint)
        # Every rank has read the folder as it was.
        dist.barrier(hosts)
        if leads:
            run_folder.begin(config, corpus.tokenizer, done)
        dist.barrier(hosts)
        with Watchdog(minutes, report_hang) as watchdog:
            trainer = Trainer(Stepper(model, optimizer, corpus.train), corpus, hosts, console, watchdog)
            trainer.run(done, job.launched_at)
            if leads and isinstance(runtime.kernels, RecordingKernels):
                runtime.kernels.save(Path(config.logging.record_kernel_shapes or ""))
            dist.barrier(hosts)
        if runtime.device.type == "cuda":
            # NCCL warns about groups left open. After an error they stay so, because closing them could hang.
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
