"""From a config to a running trainer, on one rank."""

import atexit
import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist

from primus_hybrid import log
from primus_hybrid.checkpoint import Checkpoint
from primus_hybrid.config import Config
from primus_hybrid.config.changes import changes_between, described
from primus_hybrid.config.keys import LAUNCH
from primus_hybrid.config.resolve import with_values
from primus_hybrid.config.saved import trained_config
from primus_hybrid.config.schema import Start, on_change
from primus_hybrid.errors import UserError
from primus_hybrid.kernels.host import tune_process
from primus_hybrid.model.build import build
from primus_hybrid.model.model import ParallelModel
from primus_hybrid.model.objectives import Objective
from primus_hybrid.model.runtime import join_ranks
from primus_hybrid.planning.machine import runs_on_gpu
from primus_hybrid.planning.plan import Plan, plan_for_this_machine
from primus_hybrid.run.checkpoints import is_timed
from primus_hybrid.run.claim import HeldFolder
from primus_hybrid.training import agreement, resume
from primus_hybrid.training.callbacks import Callback
from primus_hybrid.training.callbacks.diagnostics import Diagnostics
from primus_hybrid.training.callbacks.evaluation import Evaluation, evaluated_prefixes
from primus_hybrid.training.callbacks.gemm_tuning import tuned_gemms
from primus_hybrid.training.callbacks.profiling import KernelRecording, Profiling
from primus_hybrid.training.callbacks.validation import Validation, is_validated
from primus_hybrid.training.console import Console, kernel_summary, note_machine, summary
from primus_hybrid.training.corpus import Corpus, open_corpus
from primus_hybrid.training.corrections import note_corrections
from primus_hybrid.training.data_table import note_positions, note_repeats_after_primus, warn_of_repeats, whole_account
from primus_hybrid.training.folder import begin, write_account
from primus_hybrid.training.job import Job
from primus_hybrid.training.restore import Progress, open_checkpoint_of, read_progress
from primus_hybrid.training.state import Training
from primus_hybrid.training.step import Stepper
from primus_hybrid.training.teacher import open_teacher
from primus_hybrid.training.tokenizer import with_new_rows
from primus_hybrid.training.trainer import Trainer
from primus_hybrid.training.watchdog import Supervisor, Watchdog


def _join_ranks(job: Job, claim_file: str | None, watchdog: Watchdog) -> tuple[Corpus, dist.ProcessGroup]:
    """Opens the data, joins the other ranks, and makes sure that all were given the same run."""
    config, mistake = job.config, None
    # Before the ranks meet, because preparing text may take longer than they would wait for each other.
    watchdog.lift_limit("opening the data")
    try:
        corpus = open_corpus(config)
    except UserError as error:
        mistake = error
    watchdog.beat("the meeting of the ranks")
    join_ranks(config)
    # Small messages between the hosts go over gloo, and never make a GPU wait.
    cpu_group = dist.new_group(backend="gloo", timeout=config.parallel.collective_timeout)
    agreement.raise_together(mistake, cpu_group)
    saved_steps = list(config.start.saved_steps) if config.start else []
    agreement.require_one_folder(
        config.run, claim_file, config.checkpoint.save_checkpoints or bool(saved_steps), cpu_group
    )
    facts = agreement.shared_settings(config) | corpus.contents
    facts["callbacks"] = [type(callback).__name__ for callback in job.callbacks]
    facts["the newest saved step"] = max(saved_steps, default=None)  # The uploader may be pruning the others.
    agreement.require_the_same(facts, cpu_group, "Give every node the same command and the same files.")
    return corpus, cpu_group


def _final_plan(job: Job, corpus: Corpus, checkpoint: Checkpoint | None, cpu_group: dist.ProcessGroup) -> Plan:
    """With what only the ranks know: the tokenizer's size, the checkpoint that is whole, and every node's memory."""
    config = with_values(
        job.config, {"model.vocab_size": corpus.vocab_size, "data.tokenizer_model": corpus.tokenizer_name}
    )
    if config.start and checkpoint:
        start = replace(config.start, step=checkpoint.step, manifest=checkpoint.manifest)
        config.provenance = replace(config.provenance, start=start)
        if start.kind == "branch":
            config = with_values(config, {"checkpoint.branch": str(start)})

    def plan() -> Plan:
        return plan_for_this_machine(config, job.topology, (job.objective or Objective()).memory, job.force)

    # Nodes may differ in memory, but not in these choices. The second depends on the first.
    micro_batch_size = min(agreement.from_all_ranks(plan().micro_batch_size, cpu_group))
    config = with_values(config, {"training.micro_batch_size": micro_batch_size})
    keep_scan_states = all(agreement.from_all_ranks(plan().keep_scan_states, cpu_group))
    config = with_values(config, {"training.keep_scan_states": keep_scan_states})
    return plan()


def _restore_progress(
    config: Config, corpus: Corpus, checkpoint: Checkpoint | None, cpu_group: dist.ProcessGroup
) -> Progress:
    """Refuses data that does not fit the checkpoint, and puts the corpus where that left it."""
    start = config.start
    if not (start and checkpoint):
        return Progress()
    manifest = checkpoint.manifest
    if start.kind == "load":
        is_same_data = manifest.fingerprints.get("data") == corpus.train.fingerprint
        if is_same_data and checkpoint.config.training.seed == config.training.seed:
            log.note("The data and seed are those of the loaded run, so its samples repeat. Another seed avoids that.")
        return Progress()
    resume.check_changes(config, start)  # Again, because a damaged checkpoint may have made way for an older one.
    if start.is_primus_step:
        note_repeats_after_primus(config, corpus, start.step, manifest.primus["samples"])
        return Progress(start.step)
    resume.check_contents(config, start, corpus.fingerprints, corpus.fingerprints_in(manifest))
    corpus.go_on_from(config, start.run, manifest)
    note_positions(config, corpus, start.step)
    if manifest.samples not in (None, config.timeline.samples(start.step)):
        raise UserError(f"{start} had used {manifest.samples} samples, which its config.yaml contradicts. Restore it.")
    due = [] if is_timed(checkpoint.run, checkpoint.step) else evaluated_prefixes(config)
    if corpus.valid and is_validated(config, start.step):
        due.append("val_loss")
    return read_progress(checkpoint, config, due, cpu_group)


def _already_done(config: Config, start: Start) -> str:
    unsaved = changes_between(start.config, config)
    changes = {name: unsaved[name] for name in resume.changes_since(start, config) if name in unsaved}
    unused = f" So this changes nothing: {described(changes)}." if changes else ""
    return f"{start.run} has already done {start.step} steps. A larger train_iters goes on.{unused}"


def _takes_optimizer_state(config: Config) -> bool:
    start = config.start
    if not (start and start.manifest) or start.manifest.optimizer_steps is None:
        return False
    return not (config.declines_optimizer_state or resume.unsuited_state(trained_config(start), config))


def _note_changes(config: Config, corpus: Corpus) -> None:
    start = config.start
    if not (start and start.continues and start.manifest):
        return
    note_corrections(start.manifest.revision, config, corpus.has_conversations)
    pair = resume.unsuited_state(trained_config(start), config)
    if pair:
        log.note(f"The parent was trained with {pair[0]}, so the optimizer's state starts afresh.")
    changes = resume.changes_since(start, config)
    if start.is_primus_step:  # Its checkpoint does not say how it was launched, nor what we derive.
        changes = {name: pair for name, pair in changes.items() if on_change(name) != LAUNCH and pair[0] is not None}
    if changes:
        log.note(f"Changed after step {start.step}: {described(changes)}.")


def _own_callbacks(config: Config, corpus: Corpus) -> list[Callback]:
    logging = config.logging
    callbacks: list[Callback] = []
    if logging.diagnostics_interval:
        callbacks.append(Diagnostics(logging.diagnostics_interval))
    if corpus.valid:
        callbacks.append(Validation(corpus))
    if logging.profile_step_start:
        callbacks.append(Profiling())
    if logging.record_kernel_shapes:
        callbacks.append(KernelRecording(Path(logging.record_kernel_shapes)))
    return callbacks


def _origins(config: Config, checkpoint: Checkpoint | None) -> list[str]:
    """Sentences on where the weights came from, before this run's own steps."""
    if not (config.start and checkpoint):
        return []
    return checkpoint.history if config.start.kind == "load" else checkpoint.origins


def run_rank(job: Job, claim_file: str | None, supervisor: Supervisor) -> str:
    """Gives why the run stopped before its end, if it did. Only the leading rank knows the folder's `claim_file`."""
    console, watchdog = Console(speaks=claim_file is not None), Watchdog(job.config.parallel, supervisor)
    if not runs_on_gpu(job.config):
        tune_process()
    corpus, cpu_group = _join_ranks(job, claim_file, watchdog)
    watchdog.beat("opening the checkpoint")
    checkpoint = open_checkpoint_of(job.config, cpu_group)
    plan = _final_plan(job, corpus, checkpoint, cpu_group)
    config = plan.config
    progress = _restore_progress(config, corpus, checkpoint, cpu_group)
    if config.start and progress.last_logged >= (config.training.train_iters or 0):
        console.say(_already_done(config, config.start))
        return ""

    if checkpoint and config.start and config.start.kind == "load":
        checkpoint = with_new_rows(config, checkpoint, corpus.tokenizer)
    watchdog.beat("opening the teacher and the tasks")
    teacher = open_teacher(config, corpus.tokenizer, cpu_group)
    evaluation = [Evaluation(config, corpus.tokenizer, cpu_group)] if evaluated_prefixes(config) else []
    with_optimizer_state = _takes_optimizer_state(config)
    console.say(summary(plan, corpus, with_optimizer_state))
    _note_changes(config, corpus)
    note_machine(config)
    warn_of_repeats(config, corpus)

    def on_model(model: ParallelModel) -> None:
        for callback in job.callbacks:
            callback.on_model(model)

    with contextlib.ExitStack() as stack:
        watchdog.beat("building the model")
        tuning = stack.enter_context(tuned_gemms(config))
        objective = job.objective or Objective()
        built = build(plan, objective, teacher, checkpoint, with_optimizer_state, corpus.has_conversations, on_model)
        if built.kernel_checks:
            console.say(kernel_summary(built.kernel_checks))
        stepper = Stepper(built.model, built.optimizer, corpus.samples(config), built.objective)

        dist.barrier(cpu_group)  # Every rank has read the folder as it was.
        if cpu_group.rank() == 0:
            begin(config, corpus.tokenizer, config.start, progress.last_logged)
            write_account(config.run, whole_account(config, corpus))
        dist.barrier(cpu_group)

        config.run.path.mkdir(parents=True, exist_ok=True)
        folder = stack.enter_context(HeldFolder(config.run))
        training = Training(stepper, progress.step, folder, cpu_group, console, watchdog)
        training.is_saved_by_clock = checkpoint is not None and is_timed(checkpoint.run, checkpoint.step)
        manifest_fields: dict[str, Any] = {
            "fingerprints": corpus.fingerprints | ({"teacher": teacher.fingerprint} if teacher else {}),
            "data": corpus.state.saved(),
            "origins": _origins(config, checkpoint),
            "primus": checkpoint.manifest.primus if checkpoint and progress.step else {},
        }
        own_callbacks = [*tuning, *_own_callbacks(config, corpus), *evaluation]
        stop_reason = Trainer(training, job, progress, manifest_fields, own_callbacks).run()
    if stepper.device.type == "cuda":
        # NCCL warns about groups left open. After an error they stay so, because closing them could hang.
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return stop_reason
