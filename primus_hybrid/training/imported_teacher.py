"""A teacher that is a transformers folder or a Hub name. Importing this loads transformers, and not Megatron-Core."""

from primus_hybrid import log
from primus_hybrid.config import ModelConfig
from primus_hybrid.convert.hf.configs import quiet_transformers
from primus_hybrid.convert.hf.dialects import read_config_and_keys
from primus_hybrid.convert.hf.settings import model_settings
from primus_hybrid.convert.source import ModelSource, open_source
from primus_hybrid.data.paths import is_hub_name
from primus_hybrid.data.tokenizer.loading import locate
from primus_hybrid.errors import UserError


def open_imported(name: str) -> ModelSource:
    quiet_transformers()
    return open_source(name)


def imported_model(name: str, may_download: bool) -> ModelConfig:
    """Without its weights, a model on the Hub is known by its config.json, which is near enough for a plan."""
    if may_download or not is_hub_name(name):
        with log.captured():  # The run says these notes when it opens the teacher.
            return open_imported(name).weights.model
    quiet_transformers()
    try:
        folder = locate(name)
    except UserError:
        raise UserError("it is no folder here, and cannot be had from the Hugging Face Hub.") from None
    return model_settings(*read_config_and_keys(folder), ())[0]
