"""The vocabulary that a run will have, as far as that is known without loading its tokenizer."""

from primus_hybrid.config import Config
from primus_hybrid.data.indexed import as_prefix, read_sidecar


def anticipate_vocabulary(config: Config) -> None:
    """Takes it from prepared data, or says that the preset's stands in for it."""
    data, model = config.data, config.model
    if data.mock_data or data.tokenizer_model == "bytes" or config.checkpoint.load:
        return
    prefix = as_prefix(data.train_data_path[-1])
    if prefix.name and (size := (read_sidecar(prefix) or {}).get("vocab_size")):
        model.vocab_size = size
    else:
        config.notes.append(
            f"This assumes a vocabulary of {model.vocab_size}. The run takes that of {data.tokenizer_model}; "
            "vocab_size=N assumes another."
        )
