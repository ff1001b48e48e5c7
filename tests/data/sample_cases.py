"""Samples without a run."""

from primus_hybrid.data.samples import BlendedSamples, packed
from primus_hybrid.data.sources import Sources
from primus_hybrid.data.stream import TRAINING


def open_samples(paths, tokenizer, *, seq_length, seed, shuffle=True, text_field=None, cache_dir=None):
    """The samples that a new run would train on, given these words as `train_data_path`."""
    sources = Sources([str(path) for path in paths], "train", cache_dir)
    return BlendedSamples(packed(sources.open(tokenizer, text_field), TRAINING, seq_length, seed, shuffle=shuffle))
