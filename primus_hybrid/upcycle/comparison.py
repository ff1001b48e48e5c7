"""A finished hybrid beside its teacher: loss by length, copying, recall, and what each holds while it generates."""

from collections.abc import Sequence
from statistics import fmean

import torch

from primus_hybrid import log
from primus_hybrid.config import Config
from primus_hybrid.config.compose import detected_hardware
from primus_hybrid.convert.source import open_source
from primus_hybrid.convert.weights import Weights
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.evaluation.recall import MARGIN, TAIL, TASKS, Recall
from primus_hybrid.evaluation.scorer import Scorer
from primus_hybrid.model.loading import model_with_tensors
from primus_hybrid.model.runtime import join_ranks
from primus_hybrid.upcycle.design import InferenceMemory
from primus_hybrid.upcycle.passes import end_of
from primus_hybrid.upcycle.probes import Probes, judged
from primus_hybrid.upcycle.result import Line, memory_lines
from primus_hybrid.upcycle.text import Text

SAMPLES = 16
"""Of the shortest length. The other lengths get as many tokens."""
REPEATS, RECALL_SAMPLES = 4, 4


def _recall(weights: Weights, tokenizer: Tokenizer, length: int) -> list[float]:
    """Each task's mean accuracy over the distances."""
    model = model_with_tensors(Config(model=weights.model), weights.read, "fp32")
    rows = Recall(tokenizer, length, RECALL_SAMPLES).measure(Scorer.for_length(model, length))
    return [fmean(row["accuracy"] for row in rows if row["task"] == task) for task in TASKS]


@torch.no_grad()
def compare(teacher: str, hybrid: str, text: Text, lengths: Sequence[int]) -> list[Line]:
    """Both are sources as `convert` takes them. Gives the lines of a table."""
    with log.captured():  # Calibration and the export have said their notes.
        sources = open_source(teacher), open_source(hybrid)
    models, tokenizer = [source.weights for source in sources], sources[1].tokenizer
    assert tokenizer
    device, shortest = join_ranks(Config(hardware=detected_hardware())), min(lengths)
    lines, copying = list[Line](), list[Line]()
    for length in sorted(set(lengths)):
        samples = text.to_judge(tokenizer, length)
        if (samples.num_tokens or 0) <= length:
            log.note(f"The text is too short for a loss at {length:,} tokens.")
            continue
        rows = samples.rows(0, min(max(SAMPLES * shortest // length, 1), samples.samples_per_pass))
        probes = Probes.of(rows, REPEATS if length == shortest else 0, tokenizer, seed=1)
        old, new = judged([end_of(weights, probes, device) for weights in models], probes)
        lines += [Line(f"Loss at {length:,} tokens", old.loss, new.loss), Line("  KL from the teacher", None, new.kl)]
        if length == shortest:
            copying.append(Line("Loss on a repeat of random tokens", old.copy, new.copy))
    length = max(shortest, MARGIN + TAIL)
    accuracies = zip(TASKS, *(_recall(weights, tokenizer, length) for weights in models), strict=True)
    copying += [Line(f"Recall within {length:,} tokens: {task}", *pair) for task, *pair in accuracies]
    return [*lines, *copying, *memory_lines(*(InferenceMemory.of(weights.model) for weights in models))]
