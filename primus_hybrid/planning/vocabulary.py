"""The vocabulary that a run will have, as far as that is known without loading its tokenizer."""

from primus_hybrid.config import Config
from primus_hybrid.config.finish import finish
from primus_hybrid.data.indexed import as_prefix, read_sidecar


def anticipated(config: Config) -> tuple[Config, list[str]]:
    """The config that a launch would have, with the vocabulary of prepared data, and its notes."""
    config = finish(config)
    data = config.data
    known = config.checkpoint.load or config.checkpoint.branch or config.run.saved_steps()
    if data.mock_data or data.tokenizer_model == "bytes" or known:
        return config, config.notes
    prefix = as_prefix(data.train_data_path[-1])
    if prefix.name and (size := (read_sidecar(prefix) or {}).get("vocab_size")):
        return finish(config, {"model.vocab_size": size}), config.notes
    assumed = (
        f"This assumes a vocabulary of {config.model.vocab_size}. The run takes that of {data.tokenizer_model}; "
        "vocab_size=N assumes another."
    )
    return config, [*config.notes, assumed]
