"""transformers' classes, and our model settings as the config of one."""

import warnings
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert.hf.architectures import ARCHITECTURES
from primus_hybrid.convert.targets import REMOTE_CODE


def _class(model_type: str, which: int) -> Any:
    """By name and not through the Auto classes: once FLA is imported, they answer `mamba2` with FLA's GPU-only one."""
    classes = ARCHITECTURES[model_type].classes
    if classes is None:
        raise KeyError(f"transformers has no class for {model_type}")
    if model_type == REMOTE_CODE:
        from primus_hybrid.convert.hf import modeling_primus_hybrid

        return getattr(modeling_primus_hybrid, classes[which])
    return getattr(transformers, classes[which])


def quiet_transformers() -> None:
    """Leaves out loading bars, and the notices that GPU kernels are not in use on a CPU."""
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", module=r"fla\.")


def config_class(model_type: str) -> type[PreTrainedConfig]:
    return _class(model_type, 0)


def model_class(model_type: str) -> type[PreTrainedModel]:
    return _class(model_type, 1)


def hf_config(
    model: ModelConfig, model_type: str, eos: int | list[int] | None = None, bos: int | None = None
) -> PreTrainedConfig:
    """The config of a model that has been fitted to this type."""
    record = ARCHITECTURES[model_type]
    fields = {theirs: getattr(model, ours) for theirs, ours in record.fields.items()} | record.write(model)
    fields |= {
        "architectures": list((record.classes or ())[1:]),
        "tie_word_embeddings": not model.untie_embeddings_and_output_weights,
        "eos_token_id": eos,
        "bos_token_id": bos,
        # The embedding of a padding token gets no gradient, which would spoil fine-tuning.
        "pad_token_id": None,
    }
    return config_class(model_type)(**fields)
