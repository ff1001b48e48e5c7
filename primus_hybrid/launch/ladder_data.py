"""How often a ladder and its experiment would read their data. A scaling law holds for text that is seen once."""

import multiprocessing
from multiprocessing.connection import Connection

from primus_hybrid import bucket, log
from primus_hybrid.config import Config
from primus_hybrid.errors import RunError, UserError
from primus_hybrid.launch.children import child_function
from primus_hybrid.launch.ladder import Ladder


def _caveats(rung_name: str, rung: Config, experiment: Config, force: bool) -> list[str]:
    from primus_hybrid.training.corpus import open_corpus
    from primus_hybrid.training.data_table import MANY_EPOCHS, most_epochs

    with log.captured():  # Each run says these when it starts.
        source, epochs = most_epochs(rung, open_corpus(rung))
    if epochs > MANY_EPOCHS and not force:
        raise UserError(
            f"{rung_name} would read {source} {epochs:,.1f} times, and learn it by heart. Give more train_data_path, "
            "a smaller --tokens-per-parameter, or --force."
        )
    caveats = []
    if epochs > 1:
        caveats.append(f"{rung_name} repeats its data: it reads {source} {epochs:,.2f} times, which bends the fit.")
    try:
        with log.captured():
            source, epochs = most_epochs(experiment, open_corpus(experiment))
    except UserError as error:  # Only with --rung can its data be other than the rungs'.
        return [*caveats, f"The experiment's own data could not be counted: {error}"]
    if epochs > 1:
        caveats.append(f"The experiment reads {source} {epochs:,.2f} times, and the prediction is for new text.")
    return caveats


def _answer(pipe: Connection, rung_name: str, rung: Config, experiment: Config, force: bool) -> None:
    try:
        pipe.send(_caveats(rung_name, rung, experiment, force))
    except (UserError, RunError) as error:
        pipe.send(error)


def with_data_checked(ladder: Ladder, force: bool) -> Ladder:
    """Text is prepared now, for all the runs. That happens in a child, because they fork from this process."""
    longest = max(ladder.record.rungs, key=lambda rung: rung.tokens).name
    ours, childs = multiprocessing.Pipe(duplex=False)
    arguments = longest, ladder.plans[longest].config, ladder.experiment, force
    with ours, child_function(_answer, childs, *arguments, spawn=bucket.was_used()):
        childs.close()
        try:
            answer = ours.recv()
        except EOFError:
            raise RunError("The process that opened the ladder's data has died.") from None
    if isinstance(answer, Exception):
        raise answer
    for caveat in answer:
        log.warn(caveat)
    return ladder.with_caveats(answer)
