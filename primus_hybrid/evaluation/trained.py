"""What `eval` scores and `generate` samples: a run's checkpoint, or a transformers folder."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from primus_hybrid.compat.quiet import import_megatron
from primus_hybrid.config import Config, read_run_config
from primus_hybrid.config.compose import detected_hardware
from primus_hybrid.config.primus_run import is_primus_folder
from primus_hybrid.config.resolve import with_values
from primus_hybrid.data.paths import expanded, is_hub_name
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.data.tokenizer.loading import run_tokenizer
from primus_hybrid.errors import UserError
from primus_hybrid.hardware.devices import visible_gpus
from primus_hybrid.model.loading import load_model, model_with_tensors
from primus_hybrid.run import RunFolder

if TYPE_CHECKING:
    from primus_hybrid.model.model import ParallelModel


@dataclass(frozen=True)
class Trained:
    config: Config
    tokenizer: Tokenizer
    dtype: str
    """fp32 or bf16: the precision that it was trained in, as far as that is known."""
    load: Callable[[str], "ParallelModel"]
    """Gives the whole model in this process, in the named precision."""


def open_trained(name: str) -> Trained:
    """The weights are read later, so that other mistakes show first."""
    if (expanded(name) / "config.json").is_file() or is_hub_name(name) or is_primus_folder(RunFolder.named(name)[0]):
        return _exported(name)
    folder, _ = RunFolder.parse(name)
    config = read_run_config(folder)
    dtype = config.training.weights_dtype
    if positions := config.model.num_learned_positions:  # An import has the default length, which may be longer.
        config = with_values(config, {"training.seq_length": min(config.training.seq_length, positions)})
    return Trained(config, run_tokenizer(folder), dtype, lambda kind: load_model(name, precision=kind))


def _exported(name: str) -> Trained:
    import_megatron(cpu=not visible_gpus())
    from primus_hybrid.convert.hf.configs import quiet_transformers
    from primus_hybrid.convert.source import open_source

    quiet_transformers()
    source = open_source(name)
    if source.tokenizer is None:
        raise UserError(f"{name} has no tokenizer, so it cannot read text. Put the model's own in that folder.")
    config = Config(model=source.weights.model, hardware=detected_hardware())
    config.training.seq_length = min(config.training.seq_length, config.model.max_position_embeddings)
    return Trained(config, source.tokenizer, source.dtype, partial(model_with_tensors, config, source.weights.read))
