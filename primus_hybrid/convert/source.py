"""What a conversion reads: a run's checkpoint, or a transformers folder here or on the Hub."""

import os
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub

from primus_hybrid import log
from primus_hybrid.checkpoint import Checkpoint, open_checkpoint
from primus_hybrid.checkpoint.reader import quoted_name
from primus_hybrid.config.loading import exported_length
from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert.hf.reader import read_hf, read_hf_config
from primus_hybrid.convert.hf.stored import WEIGHT_FILES, shards_of
from primus_hybrid.convert.weights import Weights
from primus_hybrid.data import format_1
from primus_hybrid.data.paths import is_hub_name
from primus_hybrid.data.tokenizer import BYTES, Tokenizer, load_tokenizer
from primus_hybrid.data.tokenizer.core import difference
from primus_hybrid.data.tokenizer.loading import holds_a_tokenizer, locate
from primus_hybrid.data.tokenizer.settings import read_generation
from primus_hybrid.errors import UserError


def download(name: str) -> Path:
    """The model's folder in the Hub's cache. A model that cannot be imported is refused before its weights come."""
    try:
        folder = locate(name)
    except UserError as error:
        raise _unreachable(name, error.__cause__ or error) from error
    if not (folder / "config.json").is_file():
        raise UserError(f"{name} on the Hugging Face Hub has no config.json, so it is no model that can be imported.")
    read_hf_config(folder)

    def fetch(file: str) -> Path:
        # From the commit that the config came from.
        return Path(huggingface_hub.hf_hub_download(name, file, revision=folder.name))

    errors = []
    for file in WEIGHT_FILES:
        try:
            first = fetch(file)
        except (OSError, huggingface_hub.errors.EntryNotFoundError) as error:
            errors.append(error)
            continue
        try:
            for shard in shards_of(first):
                fetch(shard)
        except (OSError, huggingface_hub.errors.EntryNotFoundError) as error:
            raise _unreachable(name, error) from error
        return folder
    raise _unreachable(name, errors[0])


def _unreachable(name: str, error: BaseException) -> UserError:
    cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
    return UserError(
        f"{name} holds no checkpoint here, and cannot be had from the Hugging Face Hub: {cause}\n"
        "Check the name. For a gated model, accept its licence on huggingface.co and run `hf auth login`."
    )


NO_LIMIT = 10**12
"""transformers writes a number far above this for a tokenizer that has no length."""


@dataclass(frozen=True)
class ModelSource:
    folder: Path
    checkpoint: Checkpoint | None
    """None for a transformers folder."""
    weights: Weights
    tokenizer: Tokenizer | None
    dtype: str
    """The precision that it was trained in, as far as that is known."""
    history: list[str]
    """Sentences on where the weights came from."""
    trained_length: int = 0
    """The `seq_length` of the run, or 0 for imported weights."""

    def __str__(self) -> str:
        return f"{self.folder}@{self.checkpoint.step}" if self.checkpoint else str(self.folder)


def _public_name(folder: Path) -> str:
    """In the Hub's cache, a model's folder is named after its commit."""
    path = Path(os.path.abspath(folder))
    return path.parents[1].name.removeprefix("models--") if path.parent.name == "snapshots" else path.name


def _with_length(tokenizer: Tokenizer, model: ModelConfig, trained_length: int) -> Tokenizer:
    """A tokenizer keeps its own length, unless that would cut texts which the model has learnt to read."""
    needed = model.max_position_embeddings if model.rope_type == "yarn" and trained_length else trained_length
    stated = tokenizer.settings.get("model_max_length")
    if isinstance(stated, int) and needed <= stated < NO_LIMIT:
        return tokenizer
    return tokenizer.with_settings({"model_max_length": model.max_position_embeddings})


def _checked_against_own(named: Tokenizer, folder: Path, is_run: bool) -> Tokenizer:
    """Another tokenizer may bring its settings and further tokens to a model, but not other ids."""
    try:
        with log.captured():
            own = load_tokenizer(str(folder))
    except UserError as error:
        if is_run:
            raise
        # A transformers folder's tokenizer may need its own code, which is a reason to name another.
        log.note(f"The ids of {named.name} are not compared with the model's own. {error}")
        return named
    if same := format_1.with_ids_of(named, own):
        if change := difference(named, same):
            log.note(f"The result keeps the run's ids. The files of {named.name} would {change}.")
        return same
    if not own.backend.get_vocab().items() <= named.backend.get_vocab().items():
        raise UserError(f"The model was trained with other ids than {named.name} gives. Leave out --tokenizer.")
    log.note(f"{named.name} has the run's tokens, but would {difference(named, own)}.")
    return named


def _primus_tokenizer(checkpoint: Checkpoint, trust_remote_code: bool) -> str | None:
    """Primus saves only its name. It may be gated or on another machine, and the weights can do without it."""
    name = checkpoint.config.data.tokenizer_model
    if not checkpoint.manifest.primus or name == BYTES:
        return None
    try:
        load_tokenizer(name, trust_remote_code=trust_remote_code)
    except UserError as error:
        log.note(f"Primus trained with the tokenizer {name}, which is left out. {error}")
        return None
    return name


def open_source(
    name: str | Path | Checkpoint, tokenizer_name: str | None = None, trust_remote_code: bool = False
) -> ModelSource:
    """`RUN`, `RUN@STEP`, a folder with config.json or a Hub name. `tokenizer_name` stands in for its own tokenizer."""
    checkpoint = name if isinstance(name, Checkpoint) else None
    if not isinstance(name, Checkpoint):
        folder = download(str(name)) if is_hub_name(name) else Path(name).expanduser()
        checkpoint = None if (folder / "config.json").is_file() else open_checkpoint(name)
    if not checkpoint:
        weights = read_hf(folder)
        dtype, tokenizer_folder, length = "fp32", folder, 0
        history = [f"Its weights were imported from {quoted_name(_public_name(folder))}."]
    else:
        folder, tokenizer_folder = checkpoint.run.path, checkpoint.run.tokenizer_folder
        weights, history = Weights(checkpoint.config.model, checkpoint.read), checkpoint.history
        dtype = checkpoint.config.training.weights_dtype
        length = checkpoint.config.training.seq_length if checkpoint.config.training.train_iters else 0
        weights = weights.with_settings(max_position_embeddings=exported_length(checkpoint.config))
    if tokenizer_name is None and holds_a_tokenizer(tokenizer_folder):
        tokenizer_name = str(tokenizer_folder)
    if tokenizer_name is None and checkpoint:
        tokenizer_name = _primus_tokenizer(checkpoint, trust_remote_code)
    tokenizer = None
    if tokenizer_name:
        loaded = load_tokenizer(tokenizer_name, trust_remote_code=trust_remote_code)
        if holds_a_tokenizer(tokenizer_folder) and Path(tokenizer_name) != tokenizer_folder:
            loaded = _checked_against_own(loaded, tokenizer_folder, is_run=bool(checkpoint))
        # The model's own stop tokens beat those of the model that the tokenizer came with.
        tokenizer = _with_length(loaded, weights.model, length).with_settings({}, read_generation(tokenizer_folder))
        stop = tokenizer.generation.get("eos_token_id")
        if isinstance(stop, int) and stop not in tokenizer.stops:
            log.note(f"eos_token_id {stop} is no special token of {tokenizer_name}, and is left out.")
    if tokenizer and tokenizer.vocab_size > weights.model.vocab_size:
        raise UserError(
            f"The tokenizer {tokenizer_name} has {tokenizer.vocab_size} ids, but the model in {folder} has only "
            f"{weights.model.vocab_size}. Name the model's own with --tokenizer."
        )
    return ModelSource(folder, checkpoint, weights, tokenizer, dtype, history, length)
