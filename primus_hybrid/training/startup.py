"""From a config to a running trainer, on one rank."""

import atexit
import contextlib
import datetime
import os
from collections.abc import Callable
from pathlib import Path

import torch.distributed as dist

from primus_hybrid.config import Config
from primus_hybrid.config.changes import described
from primus_hybrid.config.schema import ALIGN
from primus_hybrid.errors import UserError
from primus_hybrid.kernels.host import tune_process
from primus_hybrid.model.kernel_check import require_right_kernels
from primus_hybrid.model.model import ParallelModel
from primus_hybrid.model.optimizer import Optimizer
from primus_hybrid.model.runtime import join_ranks, start_runtime
from primus_hybrid.planning.machine import runs_on_gpu
from primus_hybrid.run import RunFolder
from primus_hybrid.run.claim import HeldFolder, claim
from primus_hybrid.training import agreement, resume
from primus_hybrid.training.beginning import begin, refuse_to_spoil, write_account
from primus_hybrid.training.callbacks import Callback
from primus_hybrid.training.callbacks.diagnostics import Diagnostics
from primus_hybrid.training.callbacks.evaluation import Evaluation, evaluated_prefixes
from primus_hybrid.training.callbacks.product_tuning import tuned_products
from primus_hybrid.training.callbacks.profiling import KernelRecording, Profiling
from primus_hybrid.training.callbacks.validation import Validation, is_validated
from primus_hybrid.training.console import Console, kernel_summary, summary
from primus_hybrid.training.corpus import Corpus, open_corpus
from primus_hybrid.training.corrections import corrections_since
from primus_hybrid.training.data_table import positions, whole_account
from primus_hybrid.training.job import Job
from primus_hybrid.training.signals import Watchdog
from primus_hybrid.training.start import Start, find_start, recall_records
from primus_hybrid.training.state import Training
from primus_hybrid.training.step import Stepper
from primus_hybrid.training.teacher import Teacher, open_teacher
from primus_hybrid.training.trainer import Trainer


def _meet(job: Job, run: RunFolder, mark: str | None) -> tuple[Corpus, dist.ProcessGroup]:
    """Opens the data, joins the other ranks, and makes sure that all were given the same run."""
    config, mistake = job.config, None
    # Before the ranks meet, because preparing text may take longer than they would wait for each other.
    try:
        corpus = open_corpus(config)
    except UserError as error:
        mistake = error
    join_ranks(config)
    # Small messages between the hosts go over gloo, and never make a GPU wait.
    timeout = datetime.timedelta(minutes=config.parallel.distributed_timeout_minutes)
    cpu_group = dist.new_group(backend="gloo", timeout=timeout)
    agreement.raise_together(mistake, cpu_group)
    agreement.require_one_folder(run, mark, config.checkpoint.save_checkpoints, cpu_group)
    facts = agreement.shared_settings(config) | corpus.contents
    facts |= {
        "callbacks": [type(callback).__name__ for callback in job.callbacks],
        "the saved steps": run.saved_steps(),
    }
    agreement.require_the_same(facts, cpu_group, "Give every node the same command and the same files.")
    return corpus, cpu_group


def _settle(job: Job, corpus: Corpus, start: Start, cpu_group: dist.ProcessGroup) -> None:
    """Finishes the config with all that is known by now."""
    found: dict[str, object] = {"model.vocab_size": corpus.vocab_size, "data.tokenizer_model": corpus.tokenizer_name}
    if start.kind == "branch":
        found["checkpoint.branch"] = str(start.checkpoint)
    job.settle(found)
    # Nodes may differ in memory, but not in their micro-batch.
    job.settle({"training.micro_batch_size": min(agreement.from_all_ranks(job.plan().micro_batch_size, cpu_group))})
    job.settle({"training.keep_scan_states": all(agreement.from_all_ranks(job.plan().keep_scan_states, cpu_group))})


def _refuse_to_align_random_weights(config: Config) -> None:
    if config.training.objective == ALIGN and not config.data.mock_data:
        raise UserError(
            "objective=align trains the new mixers alone, so all other layers would keep their random weights. Give "
            "load= the run that `primus-cli upcycle` wrote, or mock_data=true for a trial of speed."
        )


def _has_work(config: Config, corpus: Corpus, start: Start, cpu_group: dist.ProcessGroup, console: Console) -> bool:
    """Refuses what does not fit the checkpoint, and notes what has changed."""
    if not (checkpoint := start.checkpoint):
        _refuse_to_align_random_weights(config)
        return True
    if start.kind == "load":
        config.notes += resume.check_loaded(config, start.trained, has_state=bool(checkpoint.step))
        same_data = checkpoint.manifest.fingerprints.get("data") == corpus.train.fingerprint
        if same_data and checkpoint.config.training.seed == config.training.seed:
            config.notes.append(
                "The data and seed are those of the loaded run, so its samples repeat. Another seed avoids that."
            )
        return True
    manifest, run, done = checkpoint.manifest, checkpoint.run, start.done
    before = corpus.fingerprints_in(manifest)
    changes = resume.allowed_changes(config, run, done, start.trained, corpus.fingerprints, before)
    corpus.go_on_from(config, run, manifest)
    corpus.notes += positions(config, corpus, done)
    if manifest.samples not in (None, config.timeline.samples(done)):
        raise UserError(
            f"{checkpoint} had used {manifest.samples} samples, which its config.yaml contradicts. Restore it."
        )
    due = ["val_loss"] * (bool(corpus.valid) and is_validated(config, done)) + evaluated_prefixes(config)
    recall_records(start, config, due, cpu_group)
    if done >= (config.training.train_iters or 0):
        message = resume.nothing_left(config, run, done, changes)
        if not start.unlogged or done > (config.training.train_iters or 0):
            console.say("\n".join([message, *(f"note: {note}" for note in config.notes)]))
            return False
    config.notes += corrections_since(manifest.revision, config, corpus.has_conversations)
    if pair := resume.unsuited_state(start.trained, config):
        config.notes.append(f"The parent was trained with {pair[0]}, so the optimizer's state starts afresh.")
    if changes:
        config.notes.append(f"Changed after step {done}: {described(changes)}.")
    return True


def _own_callbacks(config: Config, corpus: Corpus) -> list[Callback]:
    logging = config.logging
    callbacks: list[Callback] = [Diagnostics(logging.diagnostics_interval)] if logging.diagnostics_interval else []
    callbacks += [Validation(corpus)] if corpus.valid else []
    callbacks += [Profiling()] if logging.profile_step_start else []
    return callbacks + ([KernelRecording(Path(logging.record_kernel_shapes))] if logging.record_kernel_shapes else [])


def _stepper(job: Job, corpus: Corpus, start: Start, teacher: Teacher | None, console: Console) -> Stepper:
    config = job.config
    runtime = start_runtime(config)
    if runtime.device.type == "cuda":
        checks = require_right_kernels(config, runtime, job.objective.loss, corpus.has_conversations)
        checks += (
            require_right_kernels(*teacher.setting(config, runtime), None, corpus.has_conversations) if teacher else []
        )
        console.say(kernel_summary(checks))
    objective = teacher.objective(config, runtime) if teacher else job.objective
    model = ParallelModel(config, runtime)
    for callback in job.callbacks:
        callback.on_model(model)
    optimizer = Optimizer(model)
    if start.checkpoint:
        optimizer.load(start.checkpoint, start.takes_state(config))
    else:
        optimizer.fill(model.initial_values)
    return Stepper(model, optimizer, corpus.samples(config), objective)


def run_rank(job: Job, report_hang: Callable[[str], None], on_training: Callable[[], None]) -> None:
    """`on_training` is called once a stop signal leads to a save."""
    leads, run = int(os.environ.get("RANK", 0)) == 0, job.run
    console = Console(leads)
    if not runs_on_gpu(job.config):
        tune_process()
    with claim(run) if leads else contextlib.nullcontext() as mark, contextlib.ExitStack() as stack:
        if leads:
            refuse_to_spoil(run)
        job.settle()  # The folder may have changed since the launch, as after a restart.
        corpus, cpu_group = _meet(job, run, mark)
        start = find_start(job.config, cpu_group, console.say)
        _settle(job, corpus, start, cpu_group)
        if not _has_work(config := job.config, corpus, start, cpu_group, console):
            return
        teacher = open_teacher(config, corpus.tokenizer, start, cpu_group)
        evaluation = Evaluation.if_asked(config, corpus.tokenizer, cpu_group)
        console.say(summary(job.plan(), corpus, start.described(config)))
        tuning = stack.enter_context(tuned_products(config, console.say))
        stepper = _stepper(job, corpus, start, teacher, console)
        # Every rank has read the folder as it was.
        dist.barrier(cpu_group)
        if leads:
            begin(run, config, corpus.tokenizer, start, console.say)
            write_account(run, whole_account(config, corpus))
        dist.barrier(cpu_group)
        run.path.mkdir(parents=True, exist_ok=True)
        with HeldFolder(run) as folder, Watchdog(config.parallel.distributed_timeout_minutes, report_hang) as watchdog:
            training = Training(stepper, start.done, folder, cpu_group, console, watchdog)
            fingerprints = corpus.fingerprints | ({"teacher": teacher.fingerprint} if teacher else {})
            facts = {"fingerprints": fingerprints, "data": corpus.history.saved(), "origins": start.origins}
            Trainer(training, job, start, facts, [*tuning, *_own_callbacks(config, corpus), *evaluation]).run(
                on_training
            )
        if stepper.device.type == "cuda":
            # NCCL warns about groups left open. After an error they stay so, because closing them could hang.
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
