"""What a conversion reads: a run's checkpoint, or a transformers folder."""

from dataclasses import dataclass
from pathlib import Path

from primus_hybrid.checkpoint import open_checkpoint
from primus_hybrid.convert.hf.reader import read_hf
from primus_hybrid.convert.weights import Weights
from primus_hybrid.data.tokenizer import Tokenizer, load_tokenizer
from primus_hybrid.errors import UserError


@dataclass(frozen=True)
class Source:
    folder: Path
    step: int | None
    """None for a transformers folder."""
    weights: Weights
    tokenizer: Tokenizer | None
    dtype: str
    """The precision that it was trained in, as far as that is known."""

    def __str__(self) -> str:
        return str(self.folder) if self.step is None else f"{self.folder}@{self.step}"


def open_source(name: str | Path, tokenizer_name: str | None = None) -> Source:
    """`RUN`, `RUN@STEP` or a folder with config.json. `tokenizer_name` stands in for the source's own tokenizer."""
    folder = Path(name).expanduser()
    if (folder / "config.json").is_file():
        step, weights, dtype, tokenizer_folder = None, read_hf(folder), "fp32", folder
    else:
        checkpoint = open_checkpoint(name)
        folder, step, tokenizer_folder = checkpoint.run.path, checkpoint.step, checkpoint.run.tokenizer_folder
        weights = Weights(checkpoint.config.model, checkpoint.read)
        dtype = "fp32" if checkpoint.config.training.precision == "fp32" else "bf16"
    if tokenizer_name is None and any(tokenizer_folder.glob("tokenizer*")):
        tokenizer_name = str(tokenizer_folder)
    tokenizer = load_tokenizer(tokenizer_name) if tokenizer_name else None
    if tokenizer and tokenizer.vocab_size > weights.model.vocab_size:
        raise UserError(
            f"The tokenizer {tokenizer_name} has {tokenizer.vocab_size} ids, but the model in {folder} has only "
            f"{weights.model.vocab_size}. Name the model's own with --tokenizer."
        )
    return Source(folder, step, weights, tokenizer, dtype)
