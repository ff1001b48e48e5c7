"""The user's text, for calibration and for the comparison with the teacher."""

from collections.abc import Sequence
from dataclasses import dataclass

from primus_hybrid.config.checks import check_split
from primus_hybrid.config.values import setting_value
from primus_hybrid.data.samples import BlendedSamples, Samples, packed
from primus_hybrid.data.sources import Sources
from primus_hybrid.data.stream import TRAINING, VALIDATION
from primus_hybrid.data.tokenizer import Tokenizer


@dataclass(frozen=True)
class Text:
    data: str
    text_field: str | None = None
    split: Sequence[float] = ()
    held_out: bool = False
    """With a split this means its validation share, and else a Hub-style folder's validation files."""

    def open(self, tokenizer: Tokenizer, length: int, seed: int = 0) -> tuple[Samples, list[str]]:
        """Samples from all over the text, and notes on it."""
        check_split(self.split)
        words = setting_value("data.train_data_path", self.data, "--data")
        sources = Sources(words, "validate" if self.held_out and not self.split else "train", split=self.split)
        share = VALIDATION if self.held_out and self.split else TRAINING
        samples = packed(sources.open(tokenizer, self.text_field), share, length, seed)
        accounts = [line for source in samples for lines in source.account() for line in lines]
        return BlendedSamples(samples), [*sources.notes, *sources.warnings, *accounts]
