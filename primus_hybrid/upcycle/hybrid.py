"""`upcycle`: from a Transformer and some text to a run folder that holds a hybrid."""

import dataclasses
import json
import tempfile
from pathlib import Path

import numpy as np
import torch

from primus_hybrid import log
from primus_hybrid.config import Config
from primus_hybrid.config.compose import detected_hardware
from primus_hybrid.convert.conversion import write_checkpoint
from primus_hybrid.convert.destination import check_destination, drafting
from primus_hybrid.convert.hf.configs import quiet_transformers
from primus_hybrid.convert.rewrites import trunk_only
from primus_hybrid.convert.source import ModelSource, open_source
from primus_hybrid.convert.targets import gguf_obstacles
from primus_hybrid.data.repeats import WithRepeats
from primus_hybrid.data.samples import Samples
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.errors import RunError, UserError
from primus_hybrid.kernels.host import tune_process
from primus_hybrid.model.runtime import join_ranks
from primus_hybrid.upcycle.choice import highest, how_many, scored, sink_layers, teacher_copies
from primus_hybrid.upcycle.design import Design, InferenceMemory, attention_places, require_a_transformer
from primus_hybrid.upcycle.passes import Calibrator, end_of
from primus_hybrid.upcycle.probes import SHORTEST, Probes, judged
from primus_hybrid.upcycle.result import RESULT_FILE, Upcycled, UpcycleOptions
from primus_hybrid.upcycle.text import Text

REPEAT_SHARE = 0.125
SCORED, REPORTED = (3, 1), (8, 4)
"""Rows of text and of repeats for each layer's score, and for the result's losses. More samples bring more."""


def open_teacher(name: str, request: UpcycleOptions) -> tuple[ModelSource, Tokenizer]:
    quiet_transformers()
    source = open_source(name, request.tokenizer, request.trust_remote_code)
    require_a_transformer(source.weights.model, name)
    tokenizer = source.tokenizer
    if tokenizer is None:
        raise UserError(f"{name} has no tokenizer, so it cannot read text. Name the model's own with --tokenizer.")
    if source.weights.model.pattern.mtp_depth:
        log.note("The teacher's multi-token prediction blocks are left out.")
        source = dataclasses.replace(source, weights=trunk_only(source.weights))
    return source, tokenizer


def _checked_design(source: ModelSource, request: UpcycleOptions) -> tuple[Design, int]:
    """Refuses, before any work, what could not be built. Gives the number of layers that keep attention."""
    teacher = source.weights.model
    layers = len(attention_places(teacher))
    design = request.design(teacher)
    count = how_many(request.keep, request.keep_layers, layers)
    # Until the layers are chosen, the windows of any of them may be kept.
    by_window = sorted(range(layers), key=lambda layer: -(teacher.attention_windows * layers or [0] * layers)[layer])
    trial = request.keep_layers or by_window[:count]
    design.student(trial)
    if count == layers and not design.changes_attention:
        raise UserError(f"All {layers} layers would keep their attention as it is. Keep fewer, or add --attention mla.")
    obstacles = design.stock_obstacles(trial)
    if request.stock and obstacles:
        raise UserError(
            f"--stock cannot hold this hybrid. {' '.join(obstacles)} Leave out --stock, or try another --mixer."
        )
    if not count and request.attention != "same":
        log.note("No layer keeps attention, so --attention has no effect.")
    if not request.stock and not obstacles and gguf_obstacles(design.student(trial)):
        log.note("llama.cpp has no architecture for this hybrid. With --stock it would have one.")
    return design, count


def _probes(text: Samples, rows: tuple[int, int], tokenizer: Tokenizer, request: UpcycleOptions) -> Probes:
    """Of the samples after those that calibrate."""
    of_text, repeats = (count * max(request.samples // UpcycleOptions.samples, 1) for count in rows)
    return Probes.of(text.rows(request.samples, of_text), repeats, tokenizer, request.seed)


@torch.no_grad()
def upcycle(
    name: str, data: str, out: Path, request: UpcycleOptions, overwrite: bool = False, held_out: str | None = None
) -> Upcycled:
    if request.seq_length < SHORTEST or request.samples < 1 or request.seed < 0:
        raise UserError(f"--seq-length is at least {SHORTEST}, --samples at least 1 and --seed at least 0.")
    check_destination(out, "checkpoint", overwrite)
    with log.captured() as said:
        source, tokenizer = open_teacher(name, request)
        if source.folder.resolve().is_relative_to(out.resolve()):
            raise UserError(f"--out {out} holds the source. Choose another place.")
        teacher, (design, count) = source.weights, _checked_design(source, request)
        text = Text(data, request, held_out).to_learn(tokenizer)
    notes = said.texts
    scoring, reporting = (_probes(text, rows, tokenizer, request) for rows in (SCORED, REPORTED))
    if text.samples_per_pass < request.samples + reporting.of_text.any(1).sum():
        notes.append(
            f"The data makes only {text.samples_per_pass} samples, so some come twice, and the figures are not those "
            "of unseen text. Give more text or fewer --samples."
        )
    mixed = WithRepeats(text, REPEAT_SHARE, request.seed, tokenizer.ordinary_ids, tokenizer.start)
    device = join_ranks(Config(hardware=detected_hardware()))
    if device.type == "cpu":
        tune_process()

    with drafting(out, "checkpoint", overwrite) as result:
        result.mkdir()
        with tempfile.TemporaryDirectory(dir=result) as folder:
            calibrator = Calibrator(teacher, design, *mixed.read(0, request.samples), scoring, Path(folder), device)
            ablation = calibrator.try_each_layer()
            whole, swapped = ablation.teacher, ablation.swapped
            copies = teacher_copies(whole.copy, len(tokenizer.ordinary_ids))
            if not copies:
                notes.append("The teacher does not copy random tokens, so the scores are those on text alone.")
            scores = scored(
                ablation.errors, [it.kl for it in swapped], [it.copy - whole.copy for it in swapped], copies
            )
            kept = highest(scores, count) if request.keep_layers is None else sorted(request.keep_layers)
            hybrid = calibrator.hybrid(kept)
            before, after = judged([end_of(weights, reporting, device) for weights in (teacher, hybrid)], reporting)
            if not np.isfinite(dataclasses.astuple(after)).all():
                raise RunError(
                    f"The hybrid's loss is {after.loss}, and the teacher's {before.loss}. Nothing was written."
                )
            sentence = f"It was then upcycled, and {len(kept)} of its {len(scores)} layers kept attention."
            changed = dataclasses.replace(source, weights=hybrid, history=[*source.history, sentence])
            write_checkpoint(changed, result, out.resolve())
        found = Upcycled(
            source=name,
            out=str(out),
            teacher_pattern=teacher.model.pattern.trunk,
            pattern=hybrid.model.hybrid_layer_pattern,
            kept=kept,
            sinks=sink_layers(ablation.prominences),
            layers=scores,
            teacher_memory=InferenceMemory.of(teacher.model),
            memory=InferenceMemory.of(hybrid.model),
            teacher=before,
            hybrid=after,
            notes=notes,
        )
        (result / RESULT_FILE).write_text(json.dumps(dataclasses.asdict(found), indent=1) + "\n")
    return found
