"""The corpus that `eval` scores."""

import sys

from primus_hybrid.config import Config
from primus_hybrid.config.values import setting_value
from primus_hybrid.data.doubts import TRUST_SHARDS, refuse_unless_meant
from primus_hybrid.data.provenance import missing_start
from primus_hybrid.data.samples import BlendedSamples, Samples, packed
from primus_hybrid.data.sources import Sources
from primus_hybrid.data.stream import TRAINING
from primus_hybrid.data.tokenizer import Tokenizer


def open_for_scoring(
    data: str, tokenizer: Tokenizer, run: Config, length: int, text_field: str | None, trust_shards: bool = False
) -> Samples:
    """In file order. Of a Hub-style folder, it is the validation files."""
    sources = Sources(
        setting_value("data.valid_data_path", data, "--data"),
        "validate",
        long_conversations=run.data.long_conversations,
        trust_shards=trust_shards,
    )
    opened = sources.open(tokenizer, text_field or run.data.text_field, run.data.skip_bad_records)
    doubts = sources.doubts + missing_start(sources.prepared, tokenizer)
    refuse_unless_meant(doubts, {TRUST_SHARDS: trust_shards}, as_flag=True)
    samples = packed(opened, TRAINING, length, seed=0, shuffle=False)
    for notes, warnings in (source.account() for source in samples):
        sources.notes += notes
        sources.warnings += warnings
    for kind, lines in (("note", sources.notes), ("warning", sources.warnings)):
        for line in lines:
            print(f"{kind}: {line}", file=sys.stderr)
    return BlendedSamples(samples)
