"""What a run says about its data before step 1."""

import math
from collections import defaultdict

from primus_hybrid import log
from primus_hybrid.config import Config
from primus_hybrid.data.repeats import REPEATS
from primus_hybrid.data.samples import PackedSamples, StagedSamples
from primus_hybrid.training.corpus import Corpus, used_up
from primus_hybrid.units import some

MOST_ROWS = 24
MANY_EPOCHS = 4
"""Up to about this many, repeated text is nearly as good as new text."""


def _epochs(config: Config, corpus: Corpus) -> list[tuple[PackedSamples, float, float]]:
    """Each training source, its share of the blends that the run has yet to finish, and its passes by the last step."""
    if not isinstance(corpus.train, StagedSamples):
        return []
    blends = corpus.train.blends
    stages = corpus.state.stages[-len(blends) :]
    last = max(used_up(config, config.training.train_iters or 0), blends[0].first + 1)
    ends = [*(min(blend.first, last) for blend in blends[1:]), last]
    sources: dict[str, PackedSamples] = {}
    shares, positions = defaultdict[str, float](float), defaultdict[str, int](int)
    for blend, stage, end in zip(blends, stages, ends, strict=True):
        sources |= {share.name: source for share, source in zip(stage.shares, blend.sources, strict=True)}
        if end <= blend.first:
            continue
        part = (1 - config.data.repeat_share) * (end - blend.first) / (last - blends[0].first)
        for share, position in zip(stage.shares, stage.positions(end), strict=True):
            shares[share.name] += part * share.weight / blend.cumulative_weights[-1]
            positions[share.name] = position
    return [(source, shares[name], source.epochs(positions[name])) for name, source in sources.items()]


def _row(role: str, source: PackedSamples, share: float, epochs: float) -> list[str]:
    sizes = len(source.source.listing.entries), source.stream.num_documents, source.stream.num_tokens
    passes = f"{epochs:,.0f}" if epochs >= 100 else f"{epochs:.3g}"
    return [source.source.spec.name, role, *(f"{size:,}" for size in sizes), f"{share:.1%}", passes]


def table(config: Config, corpus: Corpus, most_rows: int | None = MOST_ROWS) -> list[str]:
    """A validation's epochs are how much of a source it covers."""
    samples = sum(count for _, count in corpus.valid)
    valid = [(it, count / samples, it.epochs(count)) for it, count in corpus.valid]
    rows, unshown = [["source", "use", "files", "documents", "tokens", "share", "epochs"]], 0
    for role, sources in (("training", _epochs(config, corpus)), ("validation", valid)):
        rows += [_row(role, *source) for source in sources[:most_rows]]
        if role == "training" and config.data.repeat_share:
            rows.append([REPEATS, role, "-", "-", "-", f"{config.data.repeat_share:.1%}", "-"])
        unshown += len(sources[most_rows:]) if most_rows else 0
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(cell.ljust(width) if at < 2 else cell.rjust(width) for at, (cell, width) in enumerate(cells))
        for cells in (zip(row, widths, strict=True) for row in rows)
    ]
    if unshown:
        lines.append(f"and {unshown:,} more in {config.run.data_file}")
    return lines


def most_epochs(config: Config, corpus: Corpus) -> tuple[str, float]:
    """The source that the run reads most often, and how often."""
    source, _, epochs = max(_epochs(config, corpus), key=lambda entry: entry[2])
    return source.source.spec.name, epochs


def warn_of_repeats(config: Config, corpus: Corpus) -> None:
    often = sorted((entry for entry in _epochs(config, corpus) if entry[2] > MANY_EPOCHS), key=lambda entry: -entry[2])
    named = some([f"{source.source.spec.name} {epochs:,.1f} times" for source, _, epochs in often])
    if often:
        log.warn(f"The run repeats {named}. Beyond about {MANY_EPOCHS} epochs, a model learns a text by heart.")


def note_positions(config: Config, corpus: Corpus, done: int) -> None:
    """Where the sources stand, if the blend changes with the launch's first step."""
    stage = next((stage for stage in corpus.state.stages[1:] if stage.first == used_up(config, done)), None)
    if not stage:
        return
    where = [
        f"{it.name} goes on after {it.offset:,} samples" if it.offset else f"{it.name} begins" for it in stage.shares
    ]
    log.note(f"In the new blend, {some(where)}.")


def _new_epochs(seen: float, first: float, last: float) -> float:
    """How much of a source the epochs from `first` to `last` show for the first time, in expectation.

    Another order has shown `seen` epochs. Each of our epochs is shuffled anew, so a sample that the rest of the first
    one leaves out may come in the second.
    """
    turn = math.floor(first) + 1
    in_this_epoch = min(last, turn) - first
    in_the_next = min(max(last - turn, 0), 1) * (1 - in_this_epoch)
    return max(1 - seen, 0) * (in_this_epoch + in_the_next)


def note_repeats_after_primus(config: Config, corpus: Corpus, done: int, primus_samples: int) -> None:
    """The samples that Primus drew are a random part of the data, and not the beginning of our order."""
    first, last = used_up(config, done), used_up(config, config.training.train_iters or 0)
    order = "From here on, the data comes in another order than Primus's."
    if config.data.mock_data:
        log.note(f"{order} The tokens are synthetic, so 0% of the remaining {last - first:,} samples are repeats.")
        return
    theirs, ours = corpus.state.positions(primus_samples), corpus.state.positions(first)
    new = 0.0
    for source, _, epochs in _epochs(config, corpus):
        name = source.source.spec.name
        seen, begun = source.epochs(theirs.get(name, 0)), source.epochs(ours.get(name, 0))
        new += _new_epochs(seen, begun, epochs) / source.epochs(1)
    log.note(
        f"{order} If Primus read the same data, about {max(1 - new / (last - first), 0):.0%} of the remaining "
        f"{last - first:,} samples will be repeats."
    )


def whole_account(config: Config, corpus: Corpus) -> list[str]:
    """Every source and every file that is left out, however many there are."""
    sources = [source for source, _, _ in _epochs(config, corpus)] + [source for source, _ in corpus.valid]
    listings = {id(source.source.listing): source.source for source in sources}.values()
    left_out = [
        f"Left out of {source.spec.name}, as {reason}: {path}"
        for source in listings
        for reason, paths in source.listing.left_out.items()
        for path in paths
    ]
    return [*table(config, corpus, None), *left_out] if sources else []
