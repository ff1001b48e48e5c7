"""Every setting of a run. Names are Megatron's wherever Megatron has one."""

import copy
import dataclasses
from dataclasses import InitVar, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from primus_hybrid.config.keys import Section, key
from primus_hybrid.config.kinds import unused_options
from primus_hybrid.config.model import ModelConfig
from primus_hybrid.config.origin import Provenance, Values
from primus_hybrid.config.timeline import Timeline
from primus_hybrid.run import RunFolder

FUSIONS = (
    "convolution",
    "gates",
    "decay",
    "mamba",
    "residual",
    "rope",
    "loss",
    "weight_gradients",
    "optimizer",
    "experts",
    "routing",
    "aiter",
)
ALIGN, DISTILL = TAUGHT = ("align", "distill")
"""The objectives that have a teacher."""


@dataclass
class DataConfig(Section):
    train_data_path: list[str] = key(
        [], "Files, folders, globs or Megatron prefixes, each as `PATH` or `NAME=PATH`, and after a weight or not."
    )
    valid_data_path: list[str] = key([], "Validation data, in the same forms.")
    split: list[float] = key([], "Shares of each shard's documents to train on, validate on and hold out.", least=0)
    mock_data: bool | None = key(
        None, "Train on synthetic tokens. Default: in a run of up to 50 steps from random weights with no data."
    )
    tokenizer_model: str = key(
        "bytes", "`bytes`, a Hugging Face name, a folder or a file. Prepared data's own beats any default."
    )
    trust_remote_code: bool = key(False, "Run the code that comes with the tokenizer.")
    text_field: str | None = key(
        None, "The field or column that holds the text. Default: `text`, or the record's conversation."
    )
    skip_bad_records: bool = key(False, "Count and name the records that cannot be read, and go on.")
    trust_shards: bool = key(False, "Train on shards whose tokens look damaged, or made for another model.")
    train_on_held_out: bool = key(False, "Train on text that validation reads, or whose file is named as held out.")
    data_cache_path: str | None = key(None, "Where prepared text is kept. Default: the user's cache folder.")
    reset_at_documents: bool = key(True, "Stop convolution, state, attention and MTP targets at a document's end.")
    eod_mask_loss: bool = key(False, "Leave out the loss of predicting a document's first token.")
    long_conversations: str = key(
        "auto",
        "What happens to a conversation that is longer than a sample. `auto` is `cut`, for at most a tenth of them.",
        choices=("auto", "cut", "drop"),
    )
    repeat_share: float = key(
        0.0, "Share of the training samples that are generated repeats, which teach copying.", least=0, below=1
    )


@dataclass
class TrainingConfig(Section):
    seq_length: int = key(2048, "Tokens per sample.", least=1)
    global_batch_size: int = key(8, "Samples per step, over all devices.", least=1)
    micro_batch_size: int | str = key("auto", "Samples that a device holds at once; `auto` asks the planner.", least=1)
    max_micro_batch_size: int | None = key(None, "Upper limit for `auto`.", least=1)
    train_tokens: int | None = key(None, "Length of the whole schedule in tokens; `10B` and `1e10` work.", least=1)
    train_iters: int | None = key(None, "Last step. Default: `train_tokens`, or 50 on synthetic tokens.", least=1)
    seed: int = key(1234, "Decides the initial weights and the order of the data.", least=0)
    precision: str = key("bf16", "bf16 and fp8 keep fp32 master weights.", choices=("fp32", "bf16", "fp8"))
    recompute_granularity: str | None = key(
        None,
        "`full` keeps each sublayer's input only and recomputes the rest. `selective` does so for `recompute_modules`.",
        choices=("full", "selective"),
    )
    recompute_modules: list[str] = key(
        [],
        "The kinds of sublayer that `selective` recomputes.",
        choices=("kda", "gdn", "mamba2", "mla", "attention", "mlp", "moe"),
    )
    recompute_first_layers: int | None = key(
        None, "Recompute only among the first so many sublayers of each pipeline stage. Default: all.", least=1
    )
    kernel_backend: str = key("auto", "`auto` is the hardware's.", choices=("auto", "reference", "chunked", "fla"))
    unfused: list[str] = key([], "The fusions to switch off, as the page on kernels lists them.", choices=FUSIONS)
    keep_scan_states: bool | str = key(
        "auto",
        "On a GPU, KDA and GDN keep their scans' states rather than compute them again. It takes more memory. "
        "`auto` keeps them where the planner has room at the same micro-batch.",
    )
    transformer_impl: str = key(
        "auto",
        "Whose linear layers and norms to use. `auto` is `local`, or what a resumed run had.",
        choices=("auto", "local", "transformer_engine"),
    )
    eval_interval: int = key(1000, "Steps between validations. The last step is always validated.", least=1)
    eval_iters: int = key(32, "Global batches per validation, or all the data if that is less. 0 is none.", least=0)
    eval_samples: int | None = key(
        None,
        "Samples per validation, in any layout. Default: `eval_iters` times the run's first global batch.",
        least=0,
    )
    eval_recall: bool = key(False, "Measure in-context recall by distance at each save.")
    eval_recall_samples: int = key(64, "Samples for each task and distance of that.", least=1)
    eval_tasks: list[str] = key([], "lm-eval tasks to run at each save, by name or as YAML files.")
    eval_task_samples: int | None = key(None, "Documents of each of those tasks. Default: all.", least=1)
    eval_num_fewshot: int | None = key(None, "Examples in each of their prompts. Default: the task's own.", least=0)
    exit_interval: int | None = key(None, "Save and stop at the next multiple of this step count.", least=1)
    exit_duration_in_mins: float | None = key(None, "Save and stop after this much wall time.", above=0)
    max_skipped_steps: int = key(3, "Non-finite steps in 100 that are skipped; one more ends the run.", least=0)
    iterations_to_skip: list[int] = key([], "These steps use up their data and change nothing.", least=1)
    spike_sigma: float | None = key(
        None,
        "Skip a step whose loss or gradient norm lies this many standard deviations above its recent level. "
        "6 is a good start. Default: off.",
        above=0,
    )
    spike_window: int = key(100, "Applied steps over which the spike guard measures that level.", least=10)
    max_spikes_in_a_row: int = key(5, "Spikes in a row that are skipped; one more ends the run.", least=0)
    z_loss_coeff: float = key(0.0, "Weight of the squared logarithm of the softmax's sum. 1e-4 is usual.", least=0)
    objective: str = key(
        "next_token",
        "What the run minimises: `next_token`, `align` or `distill`. Any other name is an `Objective` that a program "
        "gave.",
    )
    teacher: str | None = key(
        None, "For `align` and `distill`: `RUN`, `RUN@STEP`, a transformers folder or a Hub name."
    )
    distill_ce_weight: float = key(0.0, "Share of the ordinary loss in `distill`, at most 1. The rest is KL.", least=0)
    earlier_batches: list[int] = key(
        [], "Set by `branch`: the last step and the size of each global batch that the run had before.", least=1
    )

    @property
    def keeps_scan_states(self) -> bool:
        """False under `auto`, until a launch has put the planner's choice in its place."""
        return self.keep_scan_states is True


@dataclass
class OptimizerConfig(Section):
    lr: float = key(2e-4, "Peak learning rate.", least=0)
    min_lr: float | None = key(None, "Rate after the decay. Default: a tenth of `lr`.", least=0)
    lr_warmup_tokens: int = key(0, "Length of the linear warm-up in tokens.", least=0)
    lr_warmup_iters: int | None = key(None, "The same in steps; wins over the tokens.", least=0)
    lr_decay_iters: int | None = key(
        None, "Step at which the decay ends. Default: `train_tokens`, or else the first launch's last step.", least=1
    )
    lr_decay_style: str = key(
        "cosine", "`WSD` is warm-up, stable, linear decay.", choices=("cosine", "WSD", "linear", "constant")
    )
    lr_wsd_decay_iters: int | None = key(None, "Steps of WSD's decay. Default: a fifth of `lr_decay_iters`.", least=1)
    weight_decay: float = key(0.1, "Applies to matrices; never to norms, biases, `A_log`, `dt_bias` or `D`.", least=0)
    adam_beta1: float = key(0.9, "AdamW's first moment.", least=0, below=1)
    adam_beta2: float = key(0.95, "AdamW's second moment.", least=0, below=1)
    adam_eps: float = key(1e-8, "AdamW's epsilon.", above=0)
    clip_grad: float = key(1.0, "Largest gradient norm; 0 is no clipping.", least=0)
    optimizer: str = key(
        "adam", "`adam` is AdamW. `muon` is Muon for matrices and AdamW for the rest.", choices=("adam", "muon")
    )
    muon_momentum: float = key(0.95, "Muon's Nesterov momentum.", least=0, below=1)
    muon_num_ns_steps: int = key(5, "Newton-Schulz steps that orthogonalise it.", least=1)
    muon_extra_scale_factor: float = key(
        0.2, "Root mean square of Muon's update over `lr`. 0.2 is near AdamW's.", above=0
    )
    qk_clip: bool | None = key(
        None,
        "Shrink the attention heads whose logits pass the threshold. Default: with Muon, "
        "unless loaded weights were trained without it.",
    )
    qk_clip_threshold: float = key(100.0, "The largest logit that QK-clip allows.", above=0)
    qk_clip_interval: int = key(10, "Applied steps between its measurements.", least=1)
    freeze: list[str] = key([], "Patterns of the tensors that stay as they are, such as `layers.*.up_proj` or `mlp.*`.")
    lr_multipliers: list[str] = key([], "Factors on the rates of tensors, as `PATTERN=FACTOR`. The last match wins.")
    relative_lr: bool = key(False, "Multiply each tensor's rate by its root mean square, or by 1e-3 if that is more.")

    @property
    def clips_logits(self) -> bool:
        return self.optimizer == "muon" if self.qk_clip is None else self.qk_clip


@dataclass
class ParallelConfig(Section):
    tensor_model_parallel_size: int = key(1, "Devices that share each layer's heads and channels (TP).", least=1)
    sequence_parallel: bool = key(False, "Under TP, also share out the residual stream. MoE turns it on.")
    pipeline_model_parallel_size: int = key(1, "Devices that share the depth (PP).", least=1)
    virtual_pipeline_model_parallel_size: int | None = key(
        None, "Interleaved stages per device. Default: what the pattern's stage marks give, or 1.", least=1
    )
    context_parallel_size: int = key(1, "Devices that share each micro-batch's tokens (CP).", least=1)
    linear_cp_mode: str = key(
        "auto",
        "Under CP, recurrent layers trade tokens for heads (`headwise`) or pass their state on (`chunkwise`). "
        "`auto` is the planner's choice.",
        choices=("auto", "headwise", "chunkwise"),
    )
    expert_model_parallel_size: int = key(1, "Devices that share the routed experts (EP).", least=1)
    use_distributed_optimizer: bool = key(True, "Share master weights and moments over the data-parallel ranks.")
    overlap_grad_reduce: bool = key(True, "Reduce gradients during the backward pass. Off by default on Instinct GPUs.")
    overlap_param_gather: bool = key(
        False, "Gather updated weights during the next forward pass. Needs the two settings above."
    )
    ddp_bucket_size: int | None = key(None, "Parameters per overlapped exchange. Default: Megatron's.", least=1)
    distributed_timeout_minutes: float = key(30.0, "A step or collective that takes longer ends the run.", above=0)
    max_restarts: int = key(0, "Times the launcher restarts the ranks from the checkpoint after one dies.", least=0)

    @property
    def ranks_per_replica(self) -> int:
        return self.tensor_model_parallel_size * self.pipeline_model_parallel_size * self.context_parallel_size


@dataclass
class CheckpointConfig(Section):
    run_dir: str = key(
        "", "The run folder. Default: under `runs/`, named after the experiment, model, optimizer and data."
    )
    save_checkpoints: bool = key(True, "False writes none, not even at the end; for speed trials.")
    save_interval: int = key(1000, "Steps between checkpoints. The last step is always saved.", least=1)
    keep_last: int | None = key(None, "Newest checkpoints to keep besides milestones. Default: all.", least=1)
    save_retain_interval: int | None = key(None, "Multiples of this step are milestones: saved and kept.", least=1)
    keep_steps: list[int] = key([], "Further milestones.", least=1)
    async_save: bool = key(True, "Copy the state to host memory and write it while training goes on.")
    load: str | None = key(None, "Start a new run from `RUN` or `RUN@STEP`, with its model and tokenizer.")
    branch: str | None = key(None, "Go on from `RUN@STEP` in a new `run_dir`, with its data position and metrics.")
    no_load_optim: bool = key(False, "With `load`, take the weights only.")
    allow_model_mismatch: bool = key(
        False, "With `load`, go on although the model leaves out loaded tensors or computes something else with them."
    )
    loaded_context_length: int | None = key(
        None, "Set by `load`: the longest context that the loaded weights were trained for.", least=1
    )


@dataclass
class LoggingConfig(Section):
    log_interval: int = key(10, "Steps between lines when the output is not a terminal.", least=1)
    diagnostics_interval: int = key(100, "Steps between the figures of each layer. 0 is none.", least=0)
    tensorboard: bool = key(True, "Write TensorBoard events into the run folder.")
    wandb_project: str | None = key(None, "Log to this Weights & Biases project.")
    wandb_exp_name: str | None = key(None, "The run's name there. Default: the run folder's.")
    profile_step_start: int | None = key(None, "First step of a torch profiler trace, put in the run folder.", least=1)
    profile_step_end: int | None = key(None, "Its last step. Default: the first.", least=1)
    record_kernel_shapes: str | None = key(None, "Write the shapes the kernels saw to this YAML file, for `bench`.")


@dataclass
class Variable:
    value: str = ""
    reason: str = ""
    dense_only: bool = False


@dataclass
class HardwareConfig(Section):
    profile: str = key("cpu", "The profile these values came from. Choose one with `hardware=NAME`.")
    detected: bool = key(False, "Set when the profile was detected, so that another machine detects its own.")
    memory_gib: float | None = key(None, "Memory of one device; null takes what the machine reports.", above=0)
    memory_budget_gib: float | None = key(None, "Memory one rank may use. Wins over any reported figure.", above=0)
    peak_tflops: float = key(0.3, "Dense bf16 rate of one device.", above=0)
    peak_fp8_tflops: float | None = key(None, "Dense FP8 rate of one device.", above=0)
    link_gb_per_s: float = key(10.0, "Assumed collective bandwidth per device inside a node.", above=0)
    network_gb_per_s: float = key(10.0, "Assumed collective bandwidth per device between nodes.", above=0)
    memory_gb_per_s: float | None = key(
        None, "Peak bandwidth of one GPU's memory. With it, time is estimated from the four efficiencies.", above=0
    )
    matmul_efficiency: float = key(0.317, "Estimated share of `peak_tflops` that matrix products reach.", above=0)
    attention_efficiency: float = key(0.087, "Estimated share of `peak_tflops` that attention reaches.", above=0)
    scan_efficiency: float = key(0.171, "Estimated share of `memory_gb_per_s` that the scans reach.", above=0)
    pointwise_efficiency: float = key(0.512, "Estimated share of `memory_gb_per_s` that other kernels reach.", above=0)
    assumed_mfu: float | None = key(
        None, "Estimate time by this one share of `peak_tflops`. It is 0.3 if `memory_gb_per_s` is null too.", above=0
    )
    kernels: str = key("chunked", "The back end that `kernel_backend=auto` takes.", choices=("chunked", "fla"))
    max_triton_stages: int | None = key(None, "Most pipeline stages that Triton may try when autotuning.", least=1)
    hopper_workaround: bool | None = key(
        None, "Run Mamba2 through FLA's per-channel kernels. Default: on Hopper with Triton 3.4 to 3.7.0."
    )
    safe_to_overlap: bool = key(True, "False turns `overlap_grad_reduce` off unless it is stated.")
    environment: dict[str, Variable] = key(
        {}, "Variables set before torch starts, unless the user has set them. `${oc.env:NAME}` is read only then."
    )


@dataclass
class AnnotationConfig(Section):
    """What an overlay's batch sizes cost. It describes the file and has no effect on a run."""

    source: str | None = key(None, "Where the figures came from.", choices=("estimated", "measured"))
    gpus: int | None = key(None, "Devices that the batch sizes are for.", least=1)
    peak_gib: float | None = key(None, "Memory of the fullest device.", least=0)
    tokens_per_s: float | None = key(None, "Measured speed per device.", least=0)
    trial: str | None = key(None, "Names the settings of that speed. `plan` uses it while they stay the same.")


@dataclass
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    training: TrainingConfig = field(default_factory=TrainingConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    logging: LoggingConfig = field(default_factory=LoggingConfig)
    hardware: HardwareConfig = field(default_factory=HardwareConfig)
    annotation: AnnotationConfig = field(default_factory=AnnotationConfig)
    # It is no field, and so is neither compared nor saved as one, yet `dataclasses.replace` carries it along.
    if TYPE_CHECKING:
        provenance: Provenance | None = None
    else:
        provenance: InitVar[Provenance | None] = None

    def __post_init__(self, provenance: Provenance | None = None) -> None:  # noqa: RUF033
        self.provenance = provenance
        self.notes: list[str] = []

    @classmethod
    def of(cls, values: Values) -> "Config":
        config = cls()
        for name, value in values.items():
            section, _, setting = name.partition(".")
            vars(getattr(config, section))[setting] = copy.deepcopy(value)
        return config

    def __getitem__(self, name: str) -> Any:
        """A setting by its dotted name."""
        section, _, setting = name.partition(".")
        return getattr(getattr(self, section), setting)

    def values(self) -> Values:
        """Every setting, but for the options of registered mixers that the model does not use."""
        absent = REGISTERED & {f"model.{option}" for option in unused_options(self.model.hybrid_layer_pattern)}
        return {name: self[name] for name in SETTINGS if name not in absent}

    @property
    def derived(self) -> frozenset[str]:
        return self.provenance.derived if self.provenance else frozenset()

    @property
    def exports(self) -> dict[str, str]:
        return self.provenance.origin.exports if self.provenance else {}

    @property
    def run(self) -> RunFolder:
        return RunFolder(Path(self.checkpoint.run_dir))

    @property
    def timeline(self) -> Timeline:
        return Timeline.of(self.training.earlier_batches, self.training.global_batch_size)

    @property
    def tokens_per_step(self) -> int:
        return self.training.global_batch_size * self.training.seq_length

    def tokens_after(self, step: int) -> int:
        return self.timeline.samples(step) * self.training.seq_length


SETTINGS: dict[str, dataclasses.Field] = {
    f"{section.name}.{setting.name}": setting
    for section in dataclasses.fields(Config)
    for setting in dataclasses.fields(section.type)  # type: ignore[arg-type]
}
"""Every setting by its dotted name."""
BARE_NAMES = {name.partition(".")[2]: name for name in SETTINGS}
SECTIONS = tuple(section.name for section in dataclasses.fields(Config))
REGISTERED: set[str] = set()
"""The settings that are options of registered mixers."""


def default_value(name: str) -> Any:
    setting = SETTINGS[name]
    return setting.default if setting.default_factory is dataclasses.MISSING else setting.default_factory()


def add_model_setting(name: str, default: bool | int | float | str) -> None:
    dotted = f"model.{name}"
    if not name.isidentifier() or not isinstance(default, bool | int | float | str):
        raise ValueError(f"An option is a name with a number, a text or a truth value, not {name!r}: {default!r}.")
    if dotted not in REGISTERED and (name in (*BARE_NAMES, *SECTIONS, "origin") or hasattr(ModelConfig, name)):
        raise ValueError(f"{name} is a setting already. Give the option another name.")
    holder = dataclasses.make_dataclass("Option", [(name, type(default), key(default, "A registered mixer's."))])
    SETTINGS[dotted], BARE_NAMES[name] = dataclasses.fields(holder)[0], dotted
    REGISTERED.add(dotted)
    setattr(ModelConfig, name, default)
