"""The tokenizer and vocabulary that a run will have, as far as that is known without loading a tokenizer."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from primus_hybrid.config import Config
from primus_hybrid.config.finish import finish
from primus_hybrid.config.resolve import BYTE_VOCABULARY
from primus_hybrid.data.blend import parse_blend
from primus_hybrid.data.files import list_files
from primus_hybrid.data.formats import INDEXED
from primus_hybrid.data.indexed import read_sidecar, recorded_tokenizer
from primus_hybrid.errors import UserError
from primus_hybrid.run import RunFolder

KEY = "data.tokenizer_model"


def tokenizer_holder(config: Config) -> RunFolder | None:
    """The run whose tokenizer this one goes on with."""
    settings = config.checkpoint
    sources = [RunFolder.parse(source)[0] for source in (settings.branch, settings.load) if source]
    return next((run for run in (config.run, *sources) if run.saved_steps() and run.tokenizer_folder.is_dir()), None)


def tokenizer_name(config: Config, sidecars: Iterable[tuple[Path, dict]]) -> str:
    """For a run that keeps no earlier one's. The user's choice beats the data's record, and that beats our default."""
    assert config.provenance
    origin, name = config.provenance.origin, config.data.tokenizer_model
    if KEY in origin.claimed:
        return name
    recorded = next(filter(None, (recorded_tokenizer(*pair) for pair in sidecars)), None)
    size = config.model.vocab_size if config.checkpoint.load else origin.values.get("model.vocab_size")
    if (recorded or name) != "bytes" or size == BYTE_VOCABULARY:
        return recorded or name
    if config.checkpoint.load:
        raise UserError(
            f"{config.checkpoint.load} has no tokenizer, and its model has {size:,} tokens. Give the one that it was "
            "trained with as tokenizer_model=NAME."
        )
    if not recorded and KEY not in origin.values:
        raise UserError("No tokenizer is given. Give tokenizer_model=NAME, or tokenizer_model=bytes to train on bytes.")
    return "bytes"


def _sidecars(config: Config) -> Iterator[tuple[Path, dict]]:
    for source in parse_blend(config.data.train_data_path):
        if source.weight != 0:
            shards = (path for path, kind in list_files(source.paths, "train").entries if kind == INDEXED)
            yield from ((prefix, sidecar) for prefix in shards if (sidecar := read_sidecar(prefix)))


def anticipated(config: Config) -> tuple[Config, list[str]]:
    """The config that a launch would have, with the tokenizer and vocabulary of prepared data, and its notes."""
    config = finish(config)
    if config.data.mock_data or config.checkpoint.branch or config.run.saved_steps() or tokenizer_holder(config):
        return config, config.notes
    first = []
    # The data may be on the nodes alone.
    with contextlib.suppress(UserError, StopIteration):
        first.append(next(_sidecars(config)))
    if (name := tokenizer_name(config, first)) != config.data.tokenizer_model:
        config = finish(config, {KEY: name})
    if name == "bytes" or config.checkpoint.load:
        return config, config.notes
    if first and (size := first[0][1].get("vocab_size")):
        return finish(config, {"model.vocab_size": size}), config.notes
    assumed = (
        f"This assumes a vocabulary of {config.model.vocab_size}. The run takes that of {name}; "
        "vocab_size=N assumes another."
    )
    return config, [*config.notes, assumed]
