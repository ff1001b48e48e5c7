"""A run's tokenizer and samples."""

from dataclasses import dataclass
from pathlib import Path

from primus_hybrid.config import Config, read_run_config
from primus_hybrid.config.resolve import BYTE_VOCABULARY
from primus_hybrid.data.samples import Samples, open_samples, synthetic_samples
from primus_hybrid.data.tokenizer import Tokenizer, load_tokenizer
from primus_hybrid.errors import UserError
from primus_hybrid.run import RunFolder

VALIDATION_SEED = 0
"""Validation draws the same samples from all over its data in every run, so that runs compare."""


@dataclass
class Corpus:
    tokenizer: Tokenizer | None
    train: Samples
    valid: Samples | None
    vocab_size: int
    """The model's."""

    @property
    def fingerprints(self) -> dict[str, str]:
        return {"data": self.train.fingerprint, "tokenizer": self.tokenizer.fingerprint if self.tokenizer else ""}

    @property
    def contents(self) -> dict[str, str]:
        """What nodes compare."""
        return {
            "the content of train_data_path": self.train.fingerprint,
            "the content of valid_data_path": self.valid.fingerprint if self.valid else "none",
            "the tokenizer": self.fingerprints["tokenizer"] or "none",
        }


def run_tokenizer(run: RunFolder) -> Tokenizer:
    if not run.tokenizer_folder.is_dir():
        raise UserError(f"{run} has no tokenizer: it was trained on synthetic tokens, and cannot read text.")
    return load_tokenizer(str(run.tokenizer_folder))


def _tokenizer(config: Config) -> Tokenizer | None:
    """An earlier run's own copy where it has one, so that resuming needs no hub."""
    name, settings = config.data.tokenizer_model, config.checkpoint
    sources = [RunFolder.parse(source)[0] for source in (settings.branch, settings.load) if source]
    for folder in (config.run, *sources):
        if folder.saved_steps() and folder.tokenizer_folder.is_dir():
            saved = run_tokenizer(folder)
            if read_run_config(folder).data.tokenizer_model == name and not Path(name).is_dir():
                return saved
            if folder != config.run and load_tokenizer(name).fingerprint != saved.fingerprint:
                raise UserError(
                    f"tokenizer_model={name} is not the tokenizer that {folder} was trained with. "
                    "Leave it out to keep that run's own."
                )
    if config.data.mock_data:
        return load_tokenizer("bytes") if config.model.vocab_size == BYTE_VOCABULARY else None
    return load_tokenizer(name)


def open_corpus(config: Config) -> Corpus:
    """Text is prepared by whichever process asks first."""
    data, training, tokenizer = config.data, config.training, _tokenizer(config)
    vocab_size = config.model.vocab_size
    if data.mock_data:
        return Corpus(tokenizer, synthetic_samples(vocab_size, training.seq_length, training.seed), None, vocab_size)
    assert tokenizer is not None
    if not config.checkpoint.load:
        vocab_size = tokenizer.vocab_size
    elif tokenizer.vocab_size > vocab_size:
        raise UserError(
            f"{data.tokenizer_model} has {tokenizer.vocab_size} tokens, but the model of {config.checkpoint.load} has "
            f"{config.model.vocab_size}. Give the tokenizer_model that belongs to it."
        )

    def samples(paths: list[str], seed: int) -> Samples:
        cache = Path(data.data_cache_path) if data.data_cache_path else None
        return open_samples(
            paths, tokenizer, seq_length=training.seq_length, seed=seed, text_field=data.text_field, cache_dir=cache
        )

    train = samples(data.train_data_path, training.seed)
    validates = data.valid_data_path and training.eval_samples
    return Corpus(tokenizer, train, samples(data.valid_data_path, VALIDATION_SEED) if validates else None, vocab_size)
