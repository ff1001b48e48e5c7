"""The mean of several checkpoints' weights, as a run folder."""

import copy
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from primus_hybrid import log
from primus_hybrid.checkpoint import Checkpoint, open_checkpoint, write_imported_run
from primus_hybrid.checkpoint.reader import quoted_name
from primus_hybrid.config.changes import changes_between, described, is_fixed
from primus_hybrid.config.loading import context_length
from primus_hybrid.config.schema import CheckpointConfig, Config
from primus_hybrid.convert.destination import check_destination, drafting
from primus_hybrid.data.tokenizer import Tokenizer, load_tokenizer
from primus_hybrid.errors import UserError

LEAST_SIMILARITY = 0.1
"""The median cosine between matrices is near 0 for unrelated starts, and near 1 for a model and its tuning."""
MATRICES_COMPARED = 31


def _tokenizer_of(checkpoint: Checkpoint) -> Tokenizer | None:
    folder = checkpoint.run.tokenizer_folder
    return load_tokenizer(str(folder)) if folder.is_dir() else None


def _tokenizer_fingerprint(checkpoint: Checkpoint) -> str | None:
    tokenizer = _tokenizer_of(checkpoint)
    return tokenizer.fingerprint if tokenizer else None


def _refuse_another_model(first: Checkpoint, other: Checkpoint) -> None:
    changes = changes_between(first.config, other.config)
    if model := {name: pair for name, pair in changes.items() if name.startswith("model.") and is_fixed(name)}:
        raise UserError(f"{other} is another model than {first}: {described(model)}. Average steps of one model.")
    if _tokenizer_fingerprint(first) != _tokenizer_fingerprint(other):
        raise UserError(f"{other} has another tokenizer than {first}. Average steps of one model.")


def _similarity(first: Checkpoint, other: Checkpoint) -> float:
    """The median cosine similarity of some matrices. It shows a common origin also where no record does."""
    matrices = [name for name, spec in first.specs.items() if len(spec.shape) == 2]
    cosines = []
    for name in matrices[:: math.ceil(len(matrices) / MATRICES_COMPARED)]:
        one, two = first.read(name).flatten(), other.read(name).flatten()
        cosines.append(1.0 if torch.equal(one, two) else F.cosine_similarity(one, two, 0).item())
    return statistics.median(cosines)


def _refuse_unrelated(first: Checkpoint, other: Checkpoint) -> None:
    if first.run.is_same(other.run):
        return
    similarity = _similarity(first, other)
    if similarity < LEAST_SIMILARITY:
        raise UserError(
            f"{other} and {first} did not begin from the same weights: the cosine between their matrices is "
            f"{similarity:.2f}, so their mean is no model. Average runs with a common origin, or add --allow-unrelated."
        )


def _tokenizer_for(checkpoints: list[Checkpoint], named: str | None) -> Tokenizer | None:
    """It has the chat template that any of them has, and the stop tokens of all."""
    tokenizers = [tokenizer for tokenizer in map(_tokenizer_of, checkpoints) if tokenizer]
    if named:
        chosen = load_tokenizer(named)
        if tokenizers and chosen.fingerprint != tokenizers[0].fingerprint:
            raise UserError(f"--tokenizer {named} gives other ids than these checkpoints'. Name one of their own.")
        return chosen
    if not tokenizers:
        return None
    for_chat = [tokenizer for tokenizer in tokenizers if tokenizer.settings.get("chat_template")]
    chosen = (for_chat or tokenizers)[-1]
    for other in for_chat:
        if other.settings["chat_template"] != chosen.settings["chat_template"]:
            raise UserError(
                f"{other.name} and {chosen.name} have different chat templates. Name the one that the mean is to have "
                "with --tokenizer."
            )
    stops = list(dict.fromkeys(stop for tokenizer in (chosen, *tokenizers) for stop in tokenizer.stops))
    return chosen if stops == chosen.stops else chosen.with_settings({}, chosen.generation | {"eos_token_id": stops})


def _config_for(checkpoints: list[Checkpoint], out: Path) -> Config:
    config = copy.deepcopy(checkpoints[-1].config)
    config.checkpoint, config.training.earlier_batches = CheckpointConfig(run_dir=str(out)), []
    config.hardware.environment = {}
    config.checkpoint.loaded_context_length = max(
        context_length(it.config) or it.config.training.seq_length for it in checkpoints
    )
    # Under `load`, this says whether the weights are used to QK-clip.
    config.optimizer.qk_clip = all(checkpoint.config.optimizer.clips_logits for checkpoint in checkpoints)
    return config


def average(
    references: Sequence[str],
    out: Path,
    overwrite: bool = False,
    tokenizer_name: str | None = None,
    allow_unrelated: bool = False,
) -> list[str]:
    """Holds one tensor of each checkpoint in memory at a time. Gives the checkpoints as `RUN@STEP`."""
    if len(references) < 2:
        raise UserError("An average needs two checkpoints or more. Give them as RUN@STEP RUN@STEP.")
    check_destination(out, "checkpoint", overwrite)
    first, *others = checkpoints = [open_checkpoint(reference) for reference in references]
    for checkpoint in checkpoints:
        if checkpoint.run.path.resolve().is_relative_to(out.resolve()):
            raise UserError(f"--out {out} holds {checkpoint}. Choose another place.")
        _refuse_another_model(first, checkpoint)
        if not allow_unrelated:
            _refuse_unrelated(first, checkpoint)
    tokenizer = _tokenizer_for(checkpoints, tokenizer_name)
    folders = [checkpoint.folder.resolve() for checkpoint in checkpoints]
    if repeated := [it for it in checkpoints if folders.count(it.folder.resolve()) > 1]:
        log.note(f"{repeated[0]} is given more than once, and counts each time.")

    def mean(name: str) -> Tensor:
        total = first.read(name).double()
        for other in others:
            total += other.read(name)
        return total.div_(len(checkpoints)).to(torch.float32)

    named = ", ".join(quoted_name(str(checkpoint)) for checkpoint in checkpoints)
    history = [*checkpoints[-1].history, f"That is the last of the checkpoints whose mean this model is: {named}."]
    config = _config_for(checkpoints, out)
    with drafting(out, "checkpoint", overwrite) as result:
        names = tqdm(first.specs, "Averaging", unit="tensor", disable=None, leave=False)
        write_imported_run(result, config, ((name, mean(name)) for name in names), history)
        if tokenizer:
            tokenizer.save(result / "tokenizer")
    return [str(checkpoint) for checkpoint in checkpoints]
