"""What a run shows: an opening summary, then a progress bar on a terminal or plain lines in a log."""

import sys
import time

from tqdm import tqdm

from primus_hybrid import log
from primus_hybrid.config import Config
from primus_hybrid.config.schedules import described_weights
from primus_hybrid.hardware.devices import GIB
from primus_hybrid.kernels.check import KernelCheck
from primus_hybrid.planning.frozen import frozen_tensors, trained_parameters
from primus_hybrid.planning.layout import data_parallel_size, staged_pattern
from primus_hybrid.planning.machine import device_name, kernel_backend, runs_on_gpu, uses_transformer_engine
from primus_hybrid.planning.plan import Plan
from primus_hybrid.planning.teacher import new_mixers, teacher_model
from primus_hybrid.run import Record
from primus_hybrid.run.metrics import RECALL, TASK
from primus_hybrid.shapes import ModelShape
from primus_hybrid.shapes.optimizer import MUON
from primus_hybrid.simulation import is_simulated
from primus_hybrid.training.corpus import Corpus
from primus_hybrid.training.data_table import table
from primus_hybrid.training.guard import ASKED, CAUSES, skip_reason
from primus_hybrid.units import count, duration

MOST_SOURCES = 8
"""The losses of more sources than this go to the metrics alone."""


def _optimizer(config: Config, shape: ModelShape) -> str:
    settings, text, frozen = config.optimizer, "AdamW", frozen_tensors(config)
    if settings.optimizer == MUON.name:
        rest = {name: spec for name, spec in shape.specs().items() if spec.trained and not spec.is_linear_map}
        kinds = dict.fromkeys(name.rpartition(".")[2] for name, spec in rest.items() if len(spec.shape) > 1)
        matrices = shape.parameters() - sum(spec.size for spec in rest.values())
        rule = "NorMuon" if settings.muon_normalize_rows else "Muon"
        text = f"{rule} for {matrices:,} parameters, and AdamW for {', '.join(kinds)} and all vectors"
    if settings.clips_logits and config.model.pattern.has_attention:
        text += f"; QK-clip at {settings.qk_clip_threshold:g}"
    if config.model.use_mup:
        text += f"; muP from a base width of {config.model.mup_base_hidden_size}"
    if settings.relative_lr:
        text += "; rates relative to each tensor's scale"
    if frozen:
        text += f"; {trained_parameters(config):,} parameters are trained and the rest frozen"
    return text


def _objective(config: Config) -> str:
    training = config.training
    teacher = f"{training.teacher} ({ModelShape.from_model(teacher_model(config)).parameters():,} parameters)"
    if training.needs.layerwise:
        return f"align layers {', '.join(map(str, new_mixers(config)))} to {teacher}"
    text = f"distill from {teacher}"
    if training.distill_ce_weight:
        text += f", with {training.distill_ce_weight:g} of the ordinary loss"
    if config.model.pattern.mtp_depth:
        text += "; MTP keeps its ordinary loss"
    return text


def _start(config: Config, with_optimizer_state: bool) -> str:
    start = config.start
    if not start:
        return "new"
    loaded = "weights and optimizer" if with_optimizer_state else "weights"
    return {
        "resume": f"resuming after step {start.step}",
        "branch": f"a branch of {start}",
        "load": f"new, from the {loaded} of {start}",
    }[start.kind]


def summary(plan: Plan, corpus: Corpus, with_optimizer_state: bool) -> str:
    config, parallel, training = plan.config, plan.config.parallel, plan.config.training
    shape = ModelShape.from_model(config.model)
    active = f" ({shape.active_parameters():,} active)" if shape.active_parameters() != shape.parameters() else ""
    linears = "Transformer Engine" if uses_transformer_engine(config) else "Megatron-Core"
    sizes = {
        "DP": data_parallel_size(config, plan.ranks),
        "TP+SP" if parallel.sequence_parallel else "TP": parallel.tensor_model_parallel_size,
        "PP": parallel.pipeline_model_parallel_size,
        "CP": parallel.context_parallel_size,
        "EP": parallel.expert_model_parallel_size,
    }
    layout = ", ".join(f"{name}={size}" for name, size in sizes.items() if size > 1) or "one process"
    states = " (keep_scan_states=true)" if plan.keep_scan_states else ""
    tokens = config.tokens_after(training.train_iters or 0)
    data = "synthetic tokens, as no data was given or mock_data is set; train_data_path=... trains on yours"
    if corpus.tokenizer and not config.data.mock_data:
        tokenizer = corpus.tokenizer
        marks = f"begin with {tokenizer.decode(tokenizer.start)} and " if tokenizer.start else ""
        data = f"tokenizer {corpus.tokenizer_name}; documents {marks}end with {tokenizer.eod_token}"
        changes = [f"after step {step:,}: {described_weights(weights)}" for step, weights in config.blend_changes]
        data = "\n  ".join([data, *table(config, corpus), *changes])
    batch = str(training.global_batch_size)
    if training.step_batch_size_schedule:
        batch = f"({config.timeline.described(training.train_iters or 0)})"
    lines = {
        "model": f"{config.model.preset}, {staged_pattern(config)}, {shape.parameters():,} parameters{active}",
        "hardware": f"{plan.ranks} x {device_name(config)} (profile {config.hardware.profile}), "
        f"{kernel_backend(config)} kernels, {linears} linears, budget {plan.budget}",
        "layout": f"{layout}, {training.precision}, about {plan.memory.total / GIB:.2f} GiB per device{states}",
        "data": data,
        "schedule": f"{training.train_iters:,} steps of {batch} x {training.seq_length} in "
        f"micro-batches of {plan.micro_batch_size}, {count(tokens)} tokens",
        **({"objective": _objective(config)} if training.teacher else {}),
        "optimizer": _optimizer(config, shape),
        "run": f"{config.checkpoint.run_dir}, {_start(config, with_optimizer_state)}",
        **({"copy": config.checkpoint.remote_run_dir} if config.checkpoint.remote_run_dir else {}),
    }
    return "\n".join(f"{name}: {text}" for name, text in lines.items())


def note_machine(config: Config) -> None:
    """Where this machine does less than the config may suggest."""
    precision = config.training.precision
    if precision == "fp8" and not uses_transformer_engine(config):
        if kernel_backend(config) != "fla":
            log.note("FP8 is emulated: it rounds as on a GPU, and saves no time.")
        if "E" in config.model.pattern.symbols:
            log.note("Without Transformer Engine, the routed experts stay in bf16.")
    if config.hardware.profile != "cpu" and not runs_on_gpu(config):
        log.note(f"The profile is {config.hardware.profile}, but no GPU is visible, so this trains on the CPU.")
    if precision != "fp32" and not runs_on_gpu(config):
        log.note("precision=fp32 is many times faster on a CPU without bf16 instructions.")


def kernel_summary(checks: list[KernelCheck]) -> str:
    if is_simulated():
        return f"kernels: {len(checks)} uses ran; simulated, so their values were not compared"
    worst = max(checks, key=lambda check: check.error / check.tolerance)
    return f"kernels: {len(checks)} uses agree with the reference; the furthest is {worst.name}, by {worst.error:.1e}"


def _evaluated(record: Record) -> list[str]:
    """A line for each task of recall, and for each of lm-eval's first tasks."""
    lines: dict[str, str] = {}
    for name, value in record.items():
        if name.startswith((RECALL, TASK)) and value is not None:
            task, _, figure = name.rpartition("/")
            lines[task] = f"{lines.get(task, task)}  {figure}: {value:.4g}"
    return [*lines.values()][: 2 * MOST_SOURCES]


def _small(value: float) -> str:
    return f"{value:.1e}" if 0 < value < 0.01 else f"{value:.3f}"


class Console:
    """Silent on every rank but the first."""

    def __init__(self, speaks: bool) -> None:
        self.speaks = speaks
        self._bar: tqdm | None = None
        self._since = 0.0

    def say(self, text: str) -> None:
        if self.speaks:
            tqdm.write(text)
            sys.stdout.flush()

    def start(self, config: Config, step: int) -> None:
        self._first, self._last, self._every = step + 1, config.training.train_iters or 0, config.logging.log_interval
        self._timeline = config.timeline
        if self.speaks and sys.stdout.isatty() and not is_simulated():
            layout = "{n_fmt}/{total_fmt} |{bar}| {desc}"
            self._bar = tqdm(total=self._last, initial=step, file=sys.stdout, bar_format=layout, dynamic_ncols=True)

    def _progress(self, record: Record) -> None:
        step, samples = record["step"], self._timeline.samples
        # The first step compiles and warms up, and says little about the rest.
        if not self._since:
            self._since, self._first = time.monotonic(), step
            seconds_per_sample = record["seconds"] / self._timeline.batch_of(step)
        else:
            seconds_per_sample = (time.monotonic() - self._since) / (samples(step) - samples(self._first))
        speed = (
            f"{record['tokens_per_s_per_device']:,.0f} tokens/s/device  {record['tflops']:.3g} TFLOP/s  "
            f"{duration(seconds_per_sample * (samples(self._last) - samples(step)))} left"
        )
        if self._bar is not None:
            self._bar.set_description_str(f"loss {record['loss']:.4f}  {speed}", refresh=False)
            self._bar.update(step - self._bar.n)
        elif step % self._every == 0 or step in (self._first, self._last):
            self.say(
                f"step {step}/{self._last}  loss {record['loss']:.4f}  grad_norm {_small(record['grad_norm'])}  "
                f"lr {record['lr']:.2e}  {speed}"
            )

    def show(self, record: Record) -> None:
        step, reason = record["step"], skip_reason(record)
        if is_simulated():
            self.say(f"step {step}/{self._last}  simulated, so it has no loss and no speed")
            return
        if step >= self._first and reason != ASKED:
            self._progress(record)
        if record.get("val_loss") is not None:
            names = [name for name in record if name.startswith("val_loss/")]
            by_source = names if 1 < len(names) <= MOST_SOURCES else []
            names = ["val_loss", "val_bits_per_byte", *by_source]
            figures = (f"{name} {record[name]:.4f}" for name in names if record.get(name) is not None)
            self.say("  ".join([f"step {step}/{self._last}", *figures]))
        for line in _evaluated(record):
            self.say(f"step {step}/{self._last}  {line}")
        if reason and step >= self._first:
            self.say(f"{'note' if reason == ASKED else 'warning'}: step {step} was skipped: {CAUSES[reason]}.")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
