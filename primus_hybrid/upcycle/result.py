"""What `upcycle` is asked for, and what it reports. Free of torch."""

from collections.abc import Sequence
from dataclasses import dataclass

from primus_hybrid.config import ModelConfig
from primus_hybrid.upcycle.choice import LayerScore
from primus_hybrid.upcycle.design import Design, InferenceMemory

RESULT_FILE = "upcycle.json"


@dataclass(frozen=True)
class UpcycleOptions:
    mixer: str = "gdn"
    keep: int | None = None
    keep_layers: Sequence[int] | None = None
    attention: str = "same"
    kv_rank: int | None = None
    stock: bool = False
    samples: int = 64
    seq_length: int = 256
    seed: int = 0
    split: Sequence[float] = ()
    text_field: str | None = None
    tokenizer: str | None = None
    trust_remote_code: bool = False
    trust_shards: bool = False
    train_on_held_out: bool = False

    def design(self, teacher: ModelConfig) -> Design:
        return Design(teacher, self.mixer, self.attention, self.kv_rank, self.stock)


@dataclass(frozen=True)
class Figures:
    """In nats a token."""

    loss: float
    kl: float
    """From the teacher, on the text."""
    copy: float
    """The loss on the repeat of random tokens."""


@dataclass(frozen=True)
class Line:
    label: str
    teacher: float | None
    hybrid: float


def memory_lines(teacher: InferenceMemory, hybrid: InferenceMemory) -> list[Line]:
    cache = Line("Cache, values a token", teacher.cache_per_token, hybrid.cache_per_token)
    return [cache, Line("State, values a sequence", teacher.state, hybrid.state)]


def side_by_side(lines: Sequence[Line]) -> str:
    def shown(value: float | None) -> str:
        return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.3f}"

    rows = [("", "Teacher", "Hybrid"), *((it.label, shown(it.teacher), shown(it.hybrid)) for it in lines)]
    width = max(len(label) for label, _, _ in rows)
    return "\n".join(f"{label:{width}}  {old:>11}  {new:>11}" for label, old, new in rows)


@dataclass(frozen=True)
class Upcycled:
    source: str
    out: str
    teacher_pattern: str
    pattern: str
    kept: list[int]
    sinks: list[int]
    """The layers that make a document's first token stand out."""
    layers: list[LayerScore]
    teacher_memory: InferenceMemory
    memory: InferenceMemory
    teacher: Figures
    hybrid: Figures
    notes: list[str]

    def __str__(self) -> str:
        lines = ["Layer  Mixer's error  KL on text  Copy loss added  Score"]
        lines += [
            f"{it.layer:5}  {it.error:13.3f}  {it.text:10.4f}  {it.copy:+15.3f}  {it.score:5.3f}"
            + ("  keeps attention" if it.layer in self.kept else "")
            + ("  builds the sink" if it.layer in self.sinks else "")
            for it in self.layers
        ]
        rows = [
            *memory_lines(self.teacher_memory, self.memory),
            Line("Loss on text", self.teacher.loss, self.hybrid.loss),
            Line("  KL from the teacher", None, self.hybrid.kl),
            Line("Loss on a repeat of random tokens", self.teacher.copy, self.hybrid.copy),
        ]
        lines += ["", f"Pattern: {self.pattern}", "", side_by_side(rows), ""]
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes)]).rstrip()
