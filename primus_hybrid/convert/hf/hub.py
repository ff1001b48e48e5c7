"""A name on the Hugging Face Hub as a source."""

from pathlib import Path

import huggingface_hub

from primus_hybrid.convert.hf.reader import read_hf_config
from primus_hybrid.convert.hf.stored import WEIGHT_FILES, shards_of
from primus_hybrid.data.tokenizer.loading import locate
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
