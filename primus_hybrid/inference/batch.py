"""The samples of one step, as text and by their place in the data."""

from typing import Any

import numpy as np

from primus_hybrid.compat.quiet import import_megatron
from primus_hybrid.config import read_run_config
from primus_hybrid.errors import UserError
from primus_hybrid.run import RunFolder
from primus_hybrid.training.corpus import Corpus, open_corpus


def _sample(corpus: Corpus, index: int) -> dict[str, Any]:
    place, tokenizer = corpus.train.place(index), corpus.tokenizer
    described: dict[str, Any] = {"sample": index, "source": place.source, "document": next(iter(place.documents), None)}
    try:
        tokens, starts = corpus.train.sample(index)
    except UserError as error:
        return described | {"documents": [], "text": None, "token_ids": [], "error": str(error)}

    def text(ids: np.ndarray) -> str:
        return tokenizer.decode(ids.tolist()) if tokenizer else " ".join(map(str, ids))

    parts = np.split(tokens, np.flatnonzero(starts[1:]) + 1)
    numbers: list[Any] = list(place.documents) or [None for _ in parts]
    documents = [{"document": n, "tokens": len(ids), "text": text(ids)} for n, ids in zip(numbers, parts, strict=True)]
    return described | {"documents": documents, "text": text(tokens), "token_ids": tokens.tolist()}


def step_samples(reference: str) -> dict[str, Any]:
    """Any step will do, saved or not, because a sample depends on nothing but the data, the seed and its number."""
    run, step = RunFolder.parse(reference)
    config = read_run_config(run)
    if not step or step > (config.training.train_iters or 0):
        raise UserError(f"Name a step from 1 to {config.training.train_iters or 0}, as in {run}@1.")
    config.checkpoint.run_dir = str(run)
    import_megatron(cpu=True)
    from primus_hybrid.checkpoint import Manifest

    corpus = open_corpus(config)
    for saved in run.saved_steps()[-1:]:
        if Manifest.read(run.step_folder(saved)).fingerprints.get("data") != corpus.train.fingerprint:
            raise UserError(f"The data at {' '.join(config.data.train_data_path)} is not what {run} was trained on.")
    indices = range(config.timeline.samples(step - 1), config.timeline.samples(step))
    return {"run": str(run), "step": step, "samples": [_sample(corpus, index) for index in indices]}
