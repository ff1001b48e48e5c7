"""Which tokenizer a run has."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from primus_hybrid import log
from primus_hybrid.checkpoint import Checkpoint
from primus_hybrid.checkpoint.growth import TABLES, GrownCheckpoint
from primus_hybrid.config import Config, read_run_config
from primus_hybrid.config.derived import BYTE_VOCABULARY
from primus_hybrid.data import format_1
from primus_hybrid.data.chat.template import template_digest
from primus_hybrid.data.doubts import Doubt
from primus_hybrid.data.provenance import fitted_to
from primus_hybrid.data.shards import Shard
from primus_hybrid.data.tokenizer import BYTES, Tokenizer, load_tokenizer
from primus_hybrid.data.tokenizer.core import difference, only_adds_tokens
from primus_hybrid.data.tokenizer.loading import run_tokenizer
from primus_hybrid.errors import UserError
from primus_hybrid.planning.frozen import frozen_tensors
from primus_hybrid.planning.vocabulary import (
    KEY,
    VOCABULARY,
    borrowed_weights,
    embedding_rows,
    tokenizer_holder,
    tokenizer_name,
)
from primus_hybrid.run import RunFolder

MOST_SPARE_ROWS = 2048
"""Released models pad their embedding by fewer."""


def _kept(config: Config, holder: RunFolder, is_format_1: bool) -> Tokenizer:
    """An earlier run's own copy, so that going on needs no hub and no code."""
    name, saved, named = config.data.tokenizer_model, run_tokenizer(holder), None
    before = read_run_config(holder).data.tokenizer_model
    is_renamed = before != name
    with log.captured():  # The notes on these files need not hold for the copy.
        if is_renamed:
            named = load_tokenizer(name, trust_remote_code=config.data.trust_remote_code)
        elif Path(name).exists() or is_format_1:
            with contextlib.suppress(UserError):
                named = load_tokenizer(name, offline=True)
    if not named:
        return saved
    is_loaded = config.start and config.start.kind == "load"
    if is_loaded and is_renamed and only_adds_tokens(named, saved):
        if named.start != saved.start:
            log.note(f"Unlike the copy in {holder}, {name} will {difference(named, saved)}.")
        if named.eod != saved.eod:
            log.note(f"Documents now end with {named.eod_token}. In {holder} they ended with {saved.eod_token}.")
        return named
    if not format_1.with_ids_of(named, saved):
        if is_renamed and holder.is_same(config.run):
            raise UserError(
                f"{holder} holds another run: tokenizer_model was {before} and is {name}. Leave it out to keep the "
                "run's own, or give another run_dir to start afresh. load= takes one that only adds tokens."
            )
        if is_renamed:
            raise UserError(
                f"tokenizer_model={name} is not the tokenizer that {holder} was trained with. Leave it out to keep "
                "that run's own. load= also takes one that only adds tokens to it."
            )
        if Path(name).exists():
            raise UserError(
                f"The content of tokenizer_model {name} has changed since {holder} was trained with it. "
                f"To go on with that run's own copy, give tokenizer_model={holder.tokenizer_folder}."
            )
    change = difference(named, saved)
    if is_renamed and not (config.checkpoint.branch or holder.is_same(config.run)):
        if change:
            log.note(f"Unlike the copy in {holder}, {name} will {change}.")
        return named
    if change:
        log.note(f"The run keeps the ids of {holder}. The files of {name} would {change}.")
    if template_digest(named) in (None, template_digest(saved)):
        return saved
    if holder.is_same(config.run) or template_digest(saved):
        log.note(f"The run keeps the tokenizer of {holder}, without the chat template of {name}.")
        return saved
    log.note(f"The chat template is that of {name}.")
    return saved.with_settings({"chat_template": named.settings["chat_template"]})


def choose_tokenizer(config: Config, shards: Sequence[Shard], is_format_1: bool) -> tuple[Tokenizer | None, str]:
    """The tokenizer, and its name in the config. `shards` are the run's prepared data."""
    name = config.data.tokenizer_model
    if holder := tokenizer_holder(config):
        return _kept(config, holder, is_format_1), name
    if config.data.mock_data:
        return load_tokenizer(BYTES) if config.model.vocab_size == BYTE_VOCABULARY else None, name
    chosen = tokenizer_name(config, ((shard.prefix, shard.sidecar) for shard in shards))
    tokenizer = load_tokenizer(chosen, trust_remote_code=config.data.trust_remote_code)
    if chosen != name:
        log.note("The tokenizer is the one that the data was prepared with.")
    return tokenizer if config.checkpoint.load else fitted_to(shards, tokenizer), chosen


def vocabulary_for(config: Config, tokenizer: Tokenizer, name: str) -> int:
    """The rows of the run's embedding."""
    start, rows = config.start, embedding_rows(config, tokenizer.vocab_size)
    source = borrowed_weights(config)
    if start and source and not tokenizer_holder(config):
        loaded = start.config.model.vocab_size
        if tokenizer.vocab_size > loaded:  # Nothing shows that the first ids mean what they did.
            raise UserError(
                f"{name} has {tokenizer.vocab_size} tokens, but the model of {source} has {loaded}. "
                "Give the tokenizer_model that belongs to it."
            )
    asked = config.provenance.layers.user.get(VOCABULARY)
    if isinstance(asked, int) and asked != rows:
        reason = f"{name} has {rows:,} ids" if rows == tokenizer.vocab_size else f"the weights have {rows:,} rows"
        log.note(f"vocab_size={asked} is left out, because {reason}.")
    return rows


def with_new_rows(config: Config, checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> Checkpoint:
    """The loaded checkpoint, with fresh rows for the tokens and the spare rows that this run adds."""
    rows = checkpoint.config.model.vocab_size
    holder = tokenizer_holder(config)
    with log.captured():
        known = run_tokenizer(holder).vocab_size if holder else rows
    new_tokens = range(known, tokenizer.vocab_size if tokenizer else 0)
    fresh = sorted({*new_tokens, *range(rows, config.model.vocab_size)})
    if not fresh:
        return checkpoint
    if new_tokens and (frozen := sorted(frozen_tensors(config) & set(TABLES))):
        raise UserError(
            f"tokenizer_model adds {len(new_tokens):,} tokens, which a frozen {frozen[0]} could not learn. "
            "Take it out of freeze."
        )
    log.note(
        f"The embedding has {config.model.vocab_size:,} rows for the loaded {rows:,}. "
        f"{len(fresh):,} rows start afresh, near the mean of the trained ones."
    )
    return GrownCheckpoint(checkpoint, config.model, known, fresh, config.training.seed)


def too_few_ids(config: Config, tokenizer: Tokenizer, name: str) -> list[Doubt]:
    """A doubt if a loaded model has no tokenizer, and the one that a default gives it is too small to be its own."""
    rows = config.model.vocab_size
    is_chosen = tokenizer_holder(config) or KEY in config.stated
    if is_chosen or rows - tokenizer.vocab_size <= min(MOST_SPARE_ROWS, tokenizer.vocab_size):
        return []
    finding = f"The tokenizer {name} has only {tokenizer.vocab_size:,} of the loaded model's {rows:,} ids."
    return [Doubt(finding, "Give the one that it was trained with as tokenizer_model=NAME.")]
