"""The user's text, for calibration and for the comparison with the teacher."""

from dataclasses import dataclass

from primus_hybrid import log
from primus_hybrid.config.checks import check_split
from primus_hybrid.config.values import setting_value
from primus_hybrid.data.blend import parse_blend
from primus_hybrid.data.doubts import TRAIN_ON_HELD_OUT, TRUST_SHARDS, refuse_unless_meant
from primus_hybrid.data.overlap import held_out_in_training
from primus_hybrid.data.samples import BlendedSamples, Samples, packed
from primus_hybrid.data.sources import Sources
from primus_hybrid.data.storage import canonical
from primus_hybrid.data.stream import TRAINING, VALIDATION
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.errors import UserError
from primus_hybrid.upcycle.result import UpcycleOptions


def paths_in(text: str, flag: str) -> list[str]:
    paths = setting_value("data.train_data_path", text, flag)
    if not (paths and all(paths)):
        raise UserError(f"{flag} is empty. Give it text, in any form that `train` reads.")
    return paths


@dataclass(frozen=True)
class Text:
    """It is opened as a run opens it, so that nothing learns from what is held out."""

    data: str
    request: UpcycleOptions
    held_out: str | None = None

    def _open(self, tokenizer: Tokenizer) -> tuple[Sources, Sources | None]:
        request, words, valid = self.request, paths_in(self.data, "--data"), None
        check_split(request.split)
        if self.held_out is not None:
            trained = {canonical(path) for source in parse_blend(words) for path in source.paths}
            held_out = paths_in(self.held_out, "--held-out")
            valid = Sources(held_out, "validate", trained=trained, trust_shards=request.trust_shards)
            valid.open(tokenizer, request.text_field)
        # A run that has a split is given no other text to validate on, and so would leave none out.
        validated = valid.real_paths if valid and not request.split else ()
        train = Sources(words, "train", split=request.split, validated=validated, trust_shards=request.trust_shards)
        train.open(tokenizer, request.text_field)
        doubts = [*train.doubts, *(valid.doubts if valid else ())]
        if valid or any(request.split[1:2]):
            doubts += held_out_in_training(train, valid)
        meant = {TRUST_SHARDS: request.trust_shards, TRAIN_ON_HELD_OUT: request.train_on_held_out}
        refuse_unless_meant(doubts, meant, as_flag=True)
        return train, valid

    def to_learn(self, tokenizer: Tokenizer) -> Samples:
        """Samples from all over the text."""
        train, _ = self._open(tokenizer)
        samples = packed(train.sources, TRAINING, self.request.seq_length, self.request.seed)
        for source in samples:
            source.report_packing()
        return BlendedSamples(samples)

    def to_judge(self, tokenizer: Tokenizer, length: int) -> Samples:
        """Those of the held-out text or the split's validation share. With neither, those of the text itself."""
        with log.captured():  # `to_learn` says the notes on the text.
            train, valid = self._open(tokenizer)
        share = VALIDATION if self.request.split and not valid else TRAINING
        return BlendedSamples(packed((valid or train).sources, share, length, 0))
