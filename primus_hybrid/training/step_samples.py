"""The samples of one step, as text and by their place in the data."""

from typing import Any

import numpy as np

from primus_hybrid.config import read_run_config
from primus_hybrid.config.start import config_at
from primus_hybrid.data.samples import Samples, StagedSamples
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.errors import UserError
from primus_hybrid.run import RunFolder
from primus_hybrid.training.corpus import last_manifest, read_corpus, used_up


def _sample(samples: Samples, tokenizer: Tokenizer | None, index: int) -> dict[str, Any]:
    place = samples.place(index)
    places = [
        {"document": number, "file": file, "document_in_file": within} for number, file, within in place.documents
    ]
    described = {"sample": index, "source": place.source, "document": places[0]["document"] if places else None}
    try:
        tokens, starts, _ = row = samples.row(index)
    except UserError as error:
        return described | {"documents": [], "text": None, "token_ids": [], "error": str(error)}

    def text(ids: np.ndarray) -> str:
        return tokenizer.decode(ids.tolist()) if tokenizer else " ".join(map(str, ids))

    cuts, scored = np.flatnonzero(starts[1:]) + 1, row.scored
    parts = np.split(tokens, cuts)
    padding = len(parts.pop()) if place.is_padded else 0
    places = places or [dict.fromkeys(("document", "file", "document_in_file")) for _ in parts]
    documents = [own | {"tokens": len(ids), "text": text(ids)} for own, ids in zip(places, parts, strict=True)]
    if not scored.all():
        described |= {"padding": padding, "loss_mask": scored.astype(int).tolist()}
        for document, ids, own in zip(documents, parts, np.split(scored, cuts), strict=False):
            stretches = np.split(ids, np.flatnonzero(np.diff(own)) + 1)
            document |= {"tokens_with_loss": int(own.sum()), "stretches": [text(it) for it in stretches]}
    return described | {"documents": documents, "text": text(tokens), "token_ids": tokens.tolist()}


def step_samples(reference: str) -> dict[str, Any]:
    """Any step will do, saved or not, because a sample depends on nothing but the data, the seed and its number."""
    run, step = RunFolder.parse(reference)
    config = config_at(run)
    if not step or step > (config.training.train_iters or 0):
        raise UserError(f"Name a step from 1 to {config.training.train_iters or 0}, as in {run}@1.")
    if config.start and config.start.manifest and step <= config.start.manifest.primus_steps:
        raise UserError(f"Primus made step {step} of {run}, in another order of the data. Name a later step.")
    config.checkpoint.run_dir = str(run.path)
    indices = range(config.timeline.samples(step - 1), config.timeline.samples(step))
    corpus = read_corpus(config)
    if found := last_manifest(config):
        if found[0].is_same(run) and found[1].fingerprints.get("data") != corpus.train.fingerprint:
            raise UserError(f"The data at {' '.join(config.data.train_data_path)} is not what {run} was trained on.")
        corpus.go_on_from(config, *found)
    first = used_up(config, step - 1)
    if isinstance(corpus.train, StagedSamples) and first < corpus.train.blends[0].first:
        stage = next(stage for stage in reversed(corpus.state.stages) if stage.first <= first)
        config.data = read_run_config(run, step).data
        earlier = read_corpus(config, [share.released_path for share in stage.shares]).blend_at(step)
        if [source.stream.identity for source in earlier.samples.sources] != [it.identity for it in stage.shares]:
            raise UserError(f"The data of step {step} is not what {run} was trained on.")
        corpus.train = stage.blend(earlier.sources, config.training.seq_length, config.training.seed)
    samples = corpus.samples(config)
    return {"run": str(run), "step": step, "samples": [_sample(samples, corpus.tokenizer, index) for index in indices]}
