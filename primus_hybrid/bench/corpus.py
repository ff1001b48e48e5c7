"""What a case trains on."""

from typing import Any

from primus_hybrid.config import Config
from primus_hybrid.data.samples import BlendedSamples
from primus_hybrid.errors import UserError
from primus_hybrid.training.corpus import open_corpus
from primus_hybrid.units import some


def describe(config: Config) -> dict[str, Any]:
    """The data and how many documents a row of its first step holds, or the `refusal` that training would give."""
    try:
        samples = open_corpus(config).train
        starts = samples.read(0, config.training.global_batch_size)[1]
    except UserError as error:
        return {"refusal": str(error)}
    boundaries = starts[:, 1:-1] & config.data.reset_at_documents
    data = "synthetic tokens"
    if isinstance(samples, BlendedSamples):
        documents = sum(source.stream.num_documents for source in samples.sources)
        data = f"{some(config.data.train_data_path)} ({samples.num_tokens:,} tokens in {documents:,} documents)"
    return {"data": data, "documents_per_row": 1 + float(boundaries.sum(1).mean())}
