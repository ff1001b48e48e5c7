"""Every setting of a run. Names are Megatron's wherever Megatron has one."""

import copy
import dataclasses
import datetime
import math
from dataclasses import InitVar, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from primus_hybrid.config.keys import BRANCH, FIXED, LAUNCH, RESUME, OnChange, Section, key
from primus_hybrid.config.kinds import unused_options
from primus_hybrid.config.layers import Layers, Values
from primus_hybrid.config.model import ModelConfig
from primus_hybrid.config.objectives import NEXT_TOKEN, Needs, needs_of
from primus_hybrid.config.schedules import Weights, blend_schedule
from primus_hybrid.config.timeline import Timeline
from primus_hybrid.run import RunFolder
from primus_hybrid.run.checkpoints import Manifest, Retention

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


@dataclass
class DataConfig(Section):
    train_data_path: list[str] = key(
        [],
        BRANCH,
        "Files, folders, globs or Megatron prefixes, each as `PATH` or `NAME=PATH`, and after a weight or not.",
        is_path=True,
        decides_losses=False,
    )
    blend_schedule: str | None = key(
        None,
        BRANCH,
        "Changes of the blend at counts of tokens, as `8B:web=0.3,code=0.7`. A source that an entry omits gets 0.",
    )
    valid_data_path: list[str] = key(
        [], RESUME, "Validation data, in the same forms.", is_path=True, decides_losses=False
    )
    split: list[float] = key(
        [], FIXED, "Shares of each shard's documents to train on, validate on and hold out.", least=0
    )
    mock_data: bool | None = key(
        None, FIXED, "Train on synthetic tokens. Default: in a run of up to 50 steps from random weights with no data."
    )
    tokenizer_model: str = key(
        "bytes",
        FIXED,
        "`bytes`, a Hugging Face name, a folder or a file. Prepared data's own beats any default.",
        is_path=True,
        decides_losses=False,
    )
    trust_remote_code: bool = key(False, LAUNCH, "Run the code that comes with the tokenizer.")
    text_field: str | None = key(
        None,
        RESUME,
        "The field or column that holds the text. Default: `text`, or the record's conversation.",
        decides_losses=False,
    )
    skip_bad_records: bool = key(
        False, RESUME, "Count and name the records that cannot be read, and go on.", decides_losses=False
    )
    trust_shards: bool = key(False, LAUNCH, "Train on shards whose tokens look damaged, or made for another model.")
    train_on_held_out: bool = key(
        False, LAUNCH, "Train on text that validation reads, or whose file is named as held out."
    )
    data_cache_path: str | None = key(
        None, LAUNCH, "Where prepared text is kept. Default: the user's cache folder.", is_path=True
    )
    reset_at_documents: bool = key(
        True, FIXED, "Stop convolution, state, attention and MTP targets at a document's end."
    )
    eod_mask_loss: bool = key(False, FIXED, "Leave out the loss of predicting a document's first token.")
    long_conversations: str = key(
        "auto",
        FIXED,
        "What happens to a conversation that is longer than a sample. `auto` is `cut`, for at most a tenth of them.",
        choices=("auto", "cut", "drop"),
    )
    repeat_share: float = key(
        0.0, FIXED, "Share of the training samples that are generated repeats, which teach copying.", least=0, below=1
    )


@dataclass
class TrainingConfig(Section):
    seq_length: int = key(2048, FIXED, "Tokens per sample.", least=1)
    global_batch_size: int = key(
        8, BRANCH, "Samples per step, over all devices; `auto` asks Step Law.", least=1, may_be_auto=True
    )
    step_batch_size_schedule: str | None = key(
        None, BRANCH, "The global batch from each count of tokens on, as `0:64 1B:128`. It wins over the one above."
    )
    micro_batch_size: int | str = key(
        "auto", LAUNCH, "Samples that a device holds at once; `auto` asks the planner.", least=1
    )
    max_micro_batch_size: int | None = key(None, LAUNCH, "Upper limit for `auto`.", least=1)
    train_tokens: int | None = key(
        None, RESUME, "Length of the whole schedule in tokens; `10B` and `1e10` work.", least=1, decides_losses=False
    )
    train_iters: int | None = key(
        None, RESUME, "Last step. Default: `train_tokens`, or 50 on synthetic tokens.", least=1, decides_losses=False
    )
    seed: int = key(1234, FIXED, "Decides the initial weights and the order of the data.", least=0)
    precision: str = key("bf16", RESUME, "bf16 and fp8 keep fp32 master weights.", choices=("fp32", "bf16", "fp8"))
    recompute_granularity: str | None = key(
        None,
        LAUNCH,
        "`full` keeps each sublayer's input only and recomputes the rest. `selective` does so for `recompute_modules`.",
        choices=("full", "selective"),
    )
    recompute_modules: list[str] = key(
        [],
        LAUNCH,
        "The kinds of sublayer that `selective` recomputes.",
        choices=("kda", "gdn", "mamba2", "mla", "attention", "mlp", "moe"),
    )
    recompute_first_layers: int | None = key(
        None, LAUNCH, "Recompute only among the first so many sublayers of each pipeline stage. Default: all.", least=1
    )
    kernel_backend: str = key(
        "auto", LAUNCH, "`auto` is the hardware's.", choices=("auto", "reference", "chunked", "fla")
    )
    unfused: list[str] = key(
        [], LAUNCH, "The fusions to switch off, as the page on kernels lists them.", choices=FUSIONS
    )
    keep_scan_states: bool | str = key(
        "auto",
        LAUNCH,
        "On a GPU, KDA and GDN keep their scans' states rather than compute them again. It takes more memory. "
        "`auto` keeps them where the planner has room at the same micro-batch.",
    )
    transformer_impl: str = key(
        "auto",
        RESUME,
        "Whose linear layers and norms to use. `auto` is `local`, or what a resumed run had.",
        choices=("auto", "local", "transformer_engine"),
        decides_losses=False,
    )
    eval_interval: int = key(
        1000, RESUME, "Steps between validations. The last step is always validated.", least=1, decides_losses=False
    )
    eval_iters: int = key(
        32,
        RESUME,
        "Global batches per validation, or all the data if that is less. 0 is none.",
        least=0,
        decides_losses=False,
    )
    eval_samples: int | None = key(
        None,
        RESUME,
        "Samples per validation, in any layout. Default: `eval_iters` times the run's first global batch.",
        least=0,
        decides_losses=False,
    )
    eval_recall: bool = key(False, LAUNCH, "Measure in-context recall by distance at each save.")
    eval_recall_samples: int = key(64, LAUNCH, "Samples for each task and distance of that.", least=1)
    eval_tasks: list[str] = key([], LAUNCH, "lm-eval tasks to run at each save, by name or as YAML files.")
    eval_task_samples: int | None = key(None, LAUNCH, "Documents of each of those tasks. Default: all.", least=1)
    eval_num_fewshot: int | None = key(
        None, LAUNCH, "Examples in each of their prompts. Default: the task's own.", least=0
    )
    eval_apply_chat_template: bool = key(False, LAUNCH, "Write their prompts with the tokenizer's chat template.")
    exit_interval: int | None = key(None, LAUNCH, "Save and stop at the next multiple of this step count.", least=1)
    exit_duration_in_mins: float | None = key(None, LAUNCH, "Save and stop after this much wall time.", above=0)
    max_skipped_steps: int = key(
        3, RESUME, "Non-finite steps in 100 that are skipped; one more ends the run.", least=0, decides_losses=False
    )
    iterations_to_skip: list[int] = key([], RESUME, "These steps use up their data and change nothing.", least=1)
    spike_sigma: float | None = key(
        None,
        RESUME,
        "Skip a step whose loss or gradient norm lies this many standard deviations above its recent level. "
        "6 is a good start. Default: off.",
        above=0,
    )
    spike_window: int = key(100, RESUME, "Applied steps over which the spike guard measures that level.", least=10)
    max_spikes_in_a_row: int = key(
        5, RESUME, "Spikes in a row that are skipped; one more ends the run.", least=0, decides_losses=False
    )
    z_loss_coeff: float = key(
        0.0, RESUME, "Weight of the squared logarithm of the softmax's sum. 1e-4 is usual.", least=0
    )
    objective: str = key(
        NEXT_TOKEN,
        BRANCH,
        "What the run minimises: `next_token`, `align` or `distill`. Any other name is an `Objective` that a program "
        "gave.",
    )
    teacher: str | None = key(
        None, BRANCH, "For `align` and `distill`: `RUN`, `RUN@STEP`, a transformers folder or a Hub name.", is_path=True
    )
    distill_ce_weight: float = key(
        0.0, RESUME, "Share of the ordinary loss in `distill`, at most 1. The rest is KL.", least=0
    )
    earlier_batches: list[int] = key(
        [],
        RESUME,
        "Set by `branch`: the last step and the size of each global batch that the run had before.",
        least=1,
        decides_losses=False,
        is_reported=False,
    )

    @property
    def weights_dtype(self) -> str:
        """An FP8 run keeps its weights in bf16."""
        return "fp32" if self.precision == "fp32" else "bf16"

    @property
    def needs(self) -> Needs:
        return needs_of(self.objective)

    @property
    def keeps_scan_states(self) -> bool:
        """False under `auto`, until a launch has put the planner's choice in its place."""
        return self.keep_scan_states is True


@dataclass
class OptimizerConfig(Section):
    lr: float = key(2e-4, RESUME, "Peak learning rate; `auto` asks Step Law.", least=0, may_be_auto=True)
    min_lr: float | None = key(None, RESUME, "Final learning rate. Default: a tenth of `lr`.", least=0)
    lr_warmup_tokens: int = key(0, RESUME, "Length of the linear warm-up in tokens.", least=0)
    lr_warmup_iters: int | None = key(None, RESUME, "The same in steps; wins over the tokens.", least=0)
    lr_decay_iters: int | None = key(
        None,
        RESUME,
        "Step at which the decay ends. Default: `train_tokens`, or else the first launch's last step.",
        least=1,
    )
    lr_lag_iters: int = key(
        0, RESUME, "Steps by which the schedule lags. A run from Primus has 1, since Megatron's first step has rate 0."
    )
    lr_decay_style: str = key(
        "cosine", RESUME, "`WSD` is warm-up, stable, linear decay.", choices=("cosine", "WSD", "linear", "constant")
    )
    lr_wsd_decay_tokens: int | None = key(None, RESUME, "Length of WSD's decay in tokens.", least=1)
    lr_wsd_decay_iters: int | None = key(
        None, RESUME, "The same in steps; wins over the tokens. Default: a fifth of `lr_decay_iters`.", least=1
    )
    keeps_token_schedule: bool = key(
        False,
        RESUME,
        "Set by a resume or a branch: the decay ends where an earlier `train_tokens` put it, and still goes by tokens.",
        decides_losses=False,
        is_reported=False,
    )
    weight_decay: float = key(
        0.1,
        RESUME,
        "Applies to matrices; never to norms, biases, `A_log`, `dt_bias` or `D`. `auto` is Step Law's.",
        least=0,
        may_be_auto=True,
    )
    adam_beta1: float = key(0.9, RESUME, "AdamW's first moment.", least=0, below=1)
    adam_beta2: float = key(0.95, RESUME, "AdamW's second moment.", least=0, below=1)
    adam_eps: float = key(1e-8, RESUME, "AdamW's epsilon.", above=0)
    clip_grad: float = key(1.0, RESUME, "Largest gradient norm; 0 is no clipping.", least=0)
    optimizer: str = key(
        "adam", FIXED, "`adam` is AdamW. `muon` is Muon for matrices and AdamW for the rest.", choices=("adam", "muon")
    )
    muon_momentum: float = key(0.95, RESUME, "Muon's Nesterov momentum.", least=0, below=1)
    muon_num_ns_steps: int = key(5, RESUME, "Newton-Schulz steps that orthogonalise it.", least=1)
    muon_extra_scale_factor: float = key(
        0.2, RESUME, "Root mean square of Muon's update over `lr`. 0.2 is near AdamW's.", above=0
    )
    muon_normalize_rows: bool = key(
        False, RESUME, "NorMuon: divide each row of Muon's update by its running root mean square."
    )
    qk_clip: bool | None = key(
        None,
        RESUME,
        "Shrink the attention heads whose logits pass the threshold. Default: with Muon, "
        "unless loaded weights were trained without it.",
    )
    qk_clip_threshold: float = key(100.0, RESUME, "The largest logit that QK-clip allows.", above=0)
    qk_clip_interval: int = key(10, RESUME, "Applied steps between its measurements.", least=1)
    freeze: list[str] = key(
        [], BRANCH, "Patterns of the tensors that stay as they are, such as `layers.*.up_proj` or `mlp.*`."
    )
    lr_multipliers: list[str] = key(
        [], RESUME, "Factors on the rates of tensors, as `PATTERN=FACTOR`. The last match wins."
    )
    relative_lr: bool = key(
        False, BRANCH, "Multiply each tensor's rate by its root mean square, or by 1e-3 if that is more."
    )

    @property
    def clips_logits(self) -> bool:
        return self.optimizer == "muon" if self.qk_clip is None else self.qk_clip


@dataclass
class ParallelConfig(Section):
    tensor_model_parallel_size: int = key(
        1, LAUNCH, "Devices that share each layer's heads and channels (TP).", least=1
    )
    sequence_parallel: bool = key(False, LAUNCH, "Under TP, also share out the residual stream. MoE turns it on.")
    pipeline_model_parallel_size: int = key(1, LAUNCH, "Devices that share the depth (PP).", least=1)
    virtual_pipeline_model_parallel_size: int | None = key(
        None, LAUNCH, "Interleaved stages per device. Default: what the pattern's stage marks give, or 1.", least=1
    )
    context_parallel_size: int = key(1, LAUNCH, "Devices that share each micro-batch's tokens (CP).", least=1)
    linear_cp_mode: str = key(
        "auto",
        LAUNCH,
        "Under CP, recurrent layers use a Ulysses-style all-to-all (`headwise`) or pass their state on (`chunkwise`). "
        "`auto` is the planner's choice.",
        choices=("auto", "headwise", "chunkwise"),
    )
    expert_model_parallel_size: int = key(1, LAUNCH, "Devices that share the routed experts (EP).", least=1)
    use_distributed_optimizer: bool = key(
        True, LAUNCH, "Share master weights and moments over the data-parallel ranks."
    )
    overlap_grad_reduce: bool = key(
        True, LAUNCH, "Reduce gradients during the backward pass. Off by default on Instinct GPUs."
    )
    overlap_param_gather: bool = key(
        False, LAUNCH, "Gather updated weights during the next forward pass. Needs the two settings above."
    )
    ddp_bucket_size: int | None = key(None, LAUNCH, "Parameters per overlapped exchange. Default: Megatron's.", least=1)
    distributed_timeout_minutes: float = key(
        30.0, LAUNCH, "The limit for start-up, a save, an evaluation, a missing node or a bucket's outage.", above=0
    )
    min_hang_seconds: float = key(
        60.0, LAUNCH, "A step has hung after five times the longest one before it, but no sooner than this.", above=0
    )
    max_restarts: int | None = key(
        None, LAUNCH, "The most times that one launch restarts its ranks. Default: while they save new steps.", least=0
    )

    @property
    def timeout_seconds(self) -> float:
        return 60 * self.distributed_timeout_minutes

    @property
    def collective_timeout(self) -> datetime.timedelta:
        """It leaves the launcher time to find out which rank has hung, before the library ends those that wait."""
        return datetime.timedelta(minutes=self.distributed_timeout_minutes, seconds=15)

    @property
    def ranks_per_replica(self) -> int:
        return self.tensor_model_parallel_size * self.pipeline_model_parallel_size * self.context_parallel_size


@dataclass
class CheckpointConfig(Section):
    run_dir: str = key(
        "",
        LAUNCH,
        "The run folder. Default: under `runs/`, named after the experiment, model, optimizer and data.",
        is_path=True,
        is_reported=False,
    )
    remote_run_dir: str | None = key(
        None,
        LAUNCH,
        "Keep a copy of the run in this bucket, as `s3://BUCKET/RUN`. An empty `run_dir` resumes from it.",
        is_reported=False,
    )
    save_checkpoints: bool = key(True, LAUNCH, "False writes none, not even at the end; for speed trials.")
    save_interval: int = key(1000, LAUNCH, "Steps between checkpoints. The last step is always saved.", least=1)
    save_interval_in_mins: float | None = key(
        30.0, LAUNCH, "Also save when this long has passed since the last save. The newest two such are kept.", above=0
    )
    keep_last: int | None = key(None, LAUNCH, "Newest checkpoints to keep besides milestones. Default: all.", least=1)
    save_retain_interval: int | None = key(
        None, LAUNCH, "Multiples of this step are milestones: saved and kept.", least=1
    )
    keep_steps: list[int] = key([], LAUNCH, "Further milestones.", least=1)
    async_save: bool = key(True, LAUNCH, "Copy the state to host memory and write it while training goes on.")
    load: str | None = key(
        None,
        FIXED,
        "Start a new run from `RUN` or `RUN@STEP`, with its model and tokenizer.",
        is_path=True,
        decides_losses=False,
    )
    branch: str | None = key(
        None,
        FIXED,
        "Go on from `RUN@STEP` in a new `run_dir`, with its data position and metrics.",
        is_path=True,
        decides_losses=False,
    )
    no_load_optim: bool = key(False, RESUME, "With `load`, take the weights only.")
    allow_model_mismatch: bool = key(
        False,
        RESUME,
        "With `load`, go on although the model leaves out loaded tensors or computes something else with them.",
        decides_losses=False,
        is_reported=False,
    )
    loaded_context_length: int | None = key(
        None,
        RESUME,
        "Set by `load`: the longest context that the loaded weights were trained for.",
        least=1,
        decides_losses=False,
        is_reported=False,
    )

    @property
    def retention(self) -> Retention:
        return Retention(self.keep_last, self.keep_steps, self.save_retain_interval)


@dataclass
class LoggingConfig(Section):
    log_interval: int = key(10, LAUNCH, "Steps between lines when the output is not a terminal.", least=1)
    diagnostics_interval: int = key(100, LAUNCH, "Steps between per-layer metrics. 0 is none.", least=0)
    tensorboard: bool = key(True, LAUNCH, "Write TensorBoard events into the run folder.")
    wandb_project: str | None = key(None, LAUNCH, "Log to this Weights & Biases project.")
    wandb_exp_name: str | None = key(None, LAUNCH, "The run's name there. Default: the run folder's.")
    profile_step_start: int | None = key(
        None, LAUNCH, "First step of a torch profiler trace, put in the run folder.", least=1
    )
    profile_step_end: int | None = key(None, LAUNCH, "Its last step. Default: the first.", least=1)
    record_kernel_shapes: str | None = key(
        None, LAUNCH, "Write the shapes the kernels saw to this YAML file, for `bench`."
    )


@dataclass
class Variable:
    value: str = ""
    reason: str = ""
    dense_only: bool = False


@dataclass
class HardwareConfig(Section):
    profile: str = key("cpu", LAUNCH, "The profile these values came from. Choose one with `hardware=NAME`.")
    detected: bool = key(
        False, LAUNCH, "Set when the profile was detected, so that another machine detects its own.", is_reported=False
    )
    memory_gib: float | None = key(None, LAUNCH, "Memory of one device; null takes what the machine reports.", above=0)
    memory_budget_gib: float | None = key(
        None, LAUNCH, "Memory one rank may use. Wins over any reported figure.", above=0
    )
    peak_tflops: float = key(0.3, LAUNCH, "Dense bf16 rate of one device.", above=0)
    peak_fp8_tflops: float | None = key(None, LAUNCH, "Dense FP8 rate of one device.", above=0)
    link_gb_per_s: float = key(10.0, LAUNCH, "Assumed collective bandwidth per device inside a node.", above=0)
    network_gb_per_s: float = key(10.0, LAUNCH, "Assumed collective bandwidth per device between nodes.", above=0)
    memory_gb_per_s: float | None = key(
        None,
        LAUNCH,
        "Peak bandwidth of one GPU's memory. With it, time is estimated from the four efficiencies.",
        above=0,
        is_reported=False,
    )
    matmul_efficiency: float = key(
        0.317, LAUNCH, "Estimated share of `peak_tflops` that matrix products reach.", above=0, is_reported=False
    )
    attention_efficiency: float = key(
        0.087, LAUNCH, "Estimated share of `peak_tflops` that attention reaches.", above=0, is_reported=False
    )
    scan_efficiency: float = key(
        0.171, LAUNCH, "Estimated share of `memory_gb_per_s` that the scans reach.", above=0, is_reported=False
    )
    pointwise_efficiency: float = key(
        0.512, LAUNCH, "Estimated share of `memory_gb_per_s` that other kernels reach.", above=0, is_reported=False
    )
    assumed_mfu: float | None = key(
        None,
        LAUNCH,
        "Estimate time by this one share of `peak_tflops`. It is 0.3 if `memory_gb_per_s` is null too.",
        above=0,
        is_reported=False,
    )
    kernels: str = key("chunked", LAUNCH, "The back end that `kernel_backend=auto` takes.", choices=("chunked", "fla"))
    max_triton_stages: int | None = key(
        None, LAUNCH, "Most pipeline stages that Triton may try when autotuning.", least=1
    )
    hopper_workaround: bool | None = key(
        None, LAUNCH, "Run Mamba2 through FLA's per-channel kernels. Default: on Hopper with Triton 3.4 to 3.7.0."
    )
    safe_to_overlap: bool = key(True, LAUNCH, "False turns `overlap_grad_reduce` off unless it is stated.")
    environment: dict[str, Variable] = key(
        {},
        LAUNCH,
        "Variables set before torch starts, unless the user has set them. `${oc.env:NAME}` is read only then.",
        is_reported=False,
    )


@dataclass
class AnnotationConfig(Section):
    """What an overlay's batch sizes cost. It describes the file and has no effect on a run."""

    source: str | None = key(None, LAUNCH, "Where the figures came from.", choices=("estimated", "measured"))
    gpus: int | None = key(None, LAUNCH, "Devices that the batch sizes are for.", least=1)
    peak_gib: float | None = key(None, LAUNCH, "Memory of the fullest device.", least=0)
    tokens_per_s: float | None = key(None, LAUNCH, "Measured speed per device.", least=0)
    trial: str | None = key(None, LAUNCH, "Names the settings of that speed. `plan` uses it while they stay the same.")


@dataclass(frozen=True)
class Start:
    """The checkpoint that a launch starts from, as `find_start` found it."""

    kind: Literal["resume", "branch", "load"]
    run: RunFolder
    step: int
    config: "Config"
    """The earlier run's, from which this launch inherits."""
    manifest: Manifest | None
    """None if it is damaged, which the ranks then report."""
    saved_steps: tuple[int, ...] = ()
    """All that a resumed run has."""
    reads_primus_files: bool = False
    """Whether the checkpoint is in one of Primus's formats. No config, tokenizer or metrics lie beside it."""

    @property
    def began_in_primus(self) -> bool:
        return bool(self.manifest and self.manifest.primus)

    @property
    def is_primus_step(self) -> bool:
        """Whether Primus made this very step, which may have been converted since. It has no position in our data."""
        return bool(self.manifest and self.manifest.primus.get("step") == self.step)

    @property
    def continues(self) -> bool:
        """A resume or a branch goes on with the earlier run's steps. A load takes only its weights."""
        return self.kind != "load"

    def __str__(self) -> str:
        return f"{self.run}@{self.step}"


@dataclass(frozen=True)
class Provenance:
    """How a config's values came about."""

    layers: Layers = field(default_factory=Layers)
    resolved: Values = field(default_factory=dict)
    """Every value as it was, to tell which ones a program has changed since."""
    stated: frozenset[str] = frozenset()
    derived: frozenset[str] = frozenset()
    start: Start | None = None
    teacher: ModelConfig | None = None
    """The model of the teacher, once a launch has opened it."""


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
        provenance: Provenance = field(default_factory=Provenance)
    else:
        provenance: InitVar[Provenance | None] = None

    def __post_init__(self, provenance: Provenance | None = None) -> None:  # noqa: RUF033
        self.provenance = provenance or Provenance()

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
        """The settings whose values follow from others, and are worked out afresh at each launch."""
        return self.provenance.derived

    @property
    def stated(self) -> frozenset[str]:
        """The settings that the user has given, in this launch or an earlier one."""
        return self.provenance.stated

    @property
    def start(self) -> Start | None:
        """None for a run that begins with random weights."""
        return self.provenance.start

    @property
    def declines_optimizer_state(self) -> bool:
        """`no_load_optim` applies to `load` alone."""
        return bool(self.start and self.start.kind == "load" and self.checkpoint.no_load_optim)

    @property
    def exports(self) -> dict[str, str]:
        return self.provenance.layers.exports

    @property
    def run(self) -> RunFolder:
        return RunFolder(Path(self.checkpoint.run_dir))

    @property
    def timeline(self) -> Timeline:
        training = self.training
        schedule = training.step_batch_size_schedule
        return Timeline.of(training.earlier_batches, training.global_batch_size, schedule, training.seq_length)

    @property
    def steps_done(self) -> int:
        """Before this launch."""
        inherited = self.training.earlier_batches[-2] if self.training.earlier_batches else 0
        return max(inherited, self.start.step if self.start and self.start.continues else 0)

    @property
    def coming_batches(self) -> list[int]:
        """Each global batch from this launch's first step on. The layout must suit them all."""
        return self.timeline.batches_after(self.steps_done)

    @property
    def blend_changes(self) -> list[tuple[int, Weights]]:
        """Each entry of `blend_schedule`, with the step after which it holds."""
        text = self.data.blend_schedule
        entries = blend_schedule(text, self.training.seq_length) if text and not self.data.mock_data else ()
        return [(self.timeline.step_of(samples), weights) for samples, weights in entries]

    @property
    def budget_steps(self) -> int:
        """The steps that `train_tokens` takes, or 0."""
        return self.timeline.step_of(math.ceil((self.training.train_tokens or 0) / self.training.seq_length))

    @property
    def has_token_schedule(self) -> bool:
        """Whether the learning rate's curve lies over the tokens, and not over the steps."""
        return self.budget_steps == self.optimizer.lr_decay_iters or self.optimizer.keeps_token_schedule

    @property
    def tokens_per_step(self) -> int:
        """At the final global batch."""
        return self.training.global_batch_size * self.training.seq_length

    def tokens_after(self, step: int) -> int:
        return self.timeline.samples(step) * self.training.seq_length

    def tokens_in(self, step: int) -> int:
        return self.timeline.batch_of(step) * self.training.seq_length


SETTINGS: dict[str, dataclasses.Field] = {
    f"{section.name}.{setting.name}": setting
    for section in dataclasses.fields(Config)
    for setting in dataclasses.fields(section.type)  # type: ignore[arg-type]
}
"""Every setting by its dotted name."""
BARE_NAMES = {name.partition(".")[2]: name for name in SETTINGS}
SECTIONS = tuple(section.name for section in dataclasses.fields(Config))
BY_THE_RULE = tuple(name for name, setting in SETTINGS.items() if setting.metadata["may_be_auto"])
"""The settings whose `auto` is Step Law's value."""
REGISTERED: set[str] = set()
"""The settings that are options of registered mixers."""


def default_value(name: str) -> Any:
    setting = SETTINGS[name]
    return setting.default if setting.default_factory is dataclasses.MISSING else setting.default_factory()


def on_change(name: str) -> OnChange:
    return SETTINGS[name].metadata["on_change"]


def is_path(name: str) -> bool:
    return SETTINGS[name].metadata["is_path"]


def decides_losses(name: str) -> bool:
    return SETTINGS[name].metadata["decides_losses"]


def dotted(names: str) -> frozenset[str]:
    """The dotted names of settings that are listed bare, apart by spaces."""
    return frozenset(BARE_NAMES[name] for name in names.split())


def bare_name(name: str) -> str:
    return name.partition(".")[2]


def add_model_setting(name: str, default: bool | int | float | str) -> None:
    dotted = f"model.{name}"
    if not name.isidentifier() or not isinstance(default, bool | int | float | str):
        raise ValueError(f"An option is a name with a number, a text or a truth value, not {name!r}: {default!r}.")
    if dotted not in REGISTERED and (name in (*BARE_NAMES, *SECTIONS, "origin") or hasattr(ModelConfig, name)):
        raise ValueError(f"{name} is a setting already. Give the option another name.")
    declared = key(default, FIXED, "A registered mixer's.")
    section = dataclasses.make_dataclass("Option", [(name, type(default), declared)])
    SETTINGS[dotted] = dataclasses.fields(section)[0]
    BARE_NAMES[name] = dotted
    REGISTERED.add(dotted)
    setattr(ModelConfig, name, default)
