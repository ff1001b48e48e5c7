"""The tokenizer and vocabulary that a run will have, as far as that is known without loading a tokenizer."""

import itertools
from collections.abc import Iterable, Iterator

from primus_hybrid import log
from primus_hybrid.bucket import Outage
from primus_hybrid.config import Config
from primus_hybrid.config.derived import BYTE_VOCABULARY
from primus_hybrid.config.resolve import with_values
from primus_hybrid.config.schema import default_value
from primus_hybrid.data.blend import parse_blend
from primus_hybrid.data.files import list_files
from primus_hybrid.data.formats import INDEXED
from primus_hybrid.data.indexed import read_sidecar, recorded_tokenizer
from primus_hybrid.data.storage import Place
from primus_hybrid.errors import UserError
from primus_hybrid.run import RunFolder

KEY = "data.tokenizer_model"
VOCABULARY = "model.vocab_size"


def tokenizer_holder(config: Config) -> RunFolder | None:
    """The run whose tokenizer this one goes on with."""
    start = config.start
    return start.run if start and start.run.tokenizer_folder.is_dir() else None


def borrowed_weights(config: Config) -> str | None:
    """The source of trained weights that may have come without their tokenizer: a loaded model, or Primus's."""
    start = config.start
    return config.checkpoint.load or (str(start.run) if start and start.is_primus_step else None)


def embedding_rows(config: Config, tokenizer_size: int) -> int:
    """One for each id, and the spare rows that trained weights have or that the user asks for."""
    keeps_rows = borrowed_weights(config) or tokenizer_holder(config) or VOCABULARY in config.stated
    return max(tokenizer_size, config.model.vocab_size if keeps_rows else 0)


def tokenizer_name(config: Config, sidecars: Iterable[tuple[Place, dict]]) -> str:
    """For a run that keeps no earlier one's. The user's choice beats the data's record, and that beats our default."""
    given, name = config.provenance.layers.values, config.data.tokenizer_model
    if KEY in config.stated:
        return name
    recorded = next(filter(None, (recorded_tokenizer(*pair) for pair in sidecars)), None)
    source = borrowed_weights(config)
    size = config.model.vocab_size if source else given.get("model.vocab_size")
    if (recorded or name) != "bytes" or size == BYTE_VOCABULARY:
        return recorded or name
    if source:
        raise UserError(
            f"{source} has no tokenizer, and its model has {size:,} tokens. Give the one that it was "
            "trained with as tokenizer_model=NAME."
        )
    if not recorded and KEY not in given:
        raise UserError("No tokenizer is given. Give tokenizer_model=NAME, or tokenizer_model=bytes to train on bytes.")
    return "bytes"


def _sidecars(config: Config) -> Iterator[tuple[Place, dict]]:
    for source in parse_blend(config.data.train_data_path):
        if source.weight != 0:
            shards = (path for path, kind in list_files(source.paths, "train").entries if kind == INDEXED)
            yield from ((prefix, sidecar) for prefix in shards if (sidecar := read_sidecar(prefix)))


def _takes_a_new_tokenizer(config: Config) -> bool:
    goes_on = config.start and config.start.continues
    return not (config.data.mock_data or goes_on or tokenizer_holder(config))


def _first_sidecar(config: Config) -> tuple[list[tuple[Place, dict]], Outage | None]:
    """The data may be within reach of the nodes alone."""
    try:
        return list(itertools.islice(_sidecars(config), 1)), None
    except UserError:
        return [], None
    except Outage as outage:
        return [], outage


def with_expected_vocabulary(config: Config) -> Config:
    """With the tokenizer and the vocabulary that prepared data records."""
    if not _takes_a_new_tokenizer(config):
        return config
    sidecars, outage = _first_sidecar(config)
    try:
        name = tokenizer_name(config, sidecars)
    except UserError as error:
        raise (outage or error) from None
    size = config.model.vocab_size
    if name == "bytes" and not config.start:
        size = embedding_rows(config, BYTE_VOCABULARY)
    elif not config.start:
        recorded = sidecars[0][1].get("vocab_size") if sidecars else None
        assumed = config.provenance.layers.values.get(VOCABULARY, default_value(VOCABULARY))
        size = embedding_rows(config, recorded or assumed)
    return with_values(config, {KEY: name, VOCABULARY: size})


def note_assumed_vocabulary(config: Config) -> None:
    name = config.data.tokenizer_model
    if config.start or config.data.mock_data or name == "bytes":
        return
    if not any(sidecar.get("vocab_size") for _, sidecar in _first_sidecar(config)[0]):
        log.note(
            f"This assumes a vocabulary of {config.model.vocab_size}. The run takes that of {name}, "
            "or vocab_size=N if that is larger."
        )
