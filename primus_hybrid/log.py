"""Notes and warnings for the user. They go through the logger `primus_hybrid`, which prints them on standard error."""

import contextlib
import logging
import sys
from collections.abc import Iterator

logger = logging.getLogger("primus_hybrid")


def note(text: str) -> None:
    logger.info(text)


def warn(text: str) -> None:
    logger.warning(text)


class _Terminal(logging.Handler):
    stream = "stderr"

    def emit(self, record: logging.LogRecord) -> None:
        kind = "note" if record.levelno < logging.WARNING else "warning"
        print(f"{kind}: {record.getMessage()}", file=getattr(sys, self.stream), flush=True)


_terminal = _Terminal()
logger.addHandler(_terminal)
logger.setLevel(logging.INFO)
logger.propagate = False


def warn_at_once(text: str) -> None:
    """Even while notes are captured: for the reason of a long wait."""
    _terminal.handle(logging.makeLogRecord({"msg": text, "levelno": logging.WARNING}))


@contextlib.contextmanager
def on_stdout() -> Iterator[None]:
    """For a command whose notes are part of its report, such as `train`."""
    before, _terminal.stream = _terminal.stream, "stdout"
    try:
        yield
    finally:
        _terminal.stream = before


class Captured(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.records: list[logging.LogRecord] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage() not in self.texts:
            self.records.append(record)

    @property
    def texts(self) -> list[str]:
        return [record.getMessage() for record in self.records]

    def show(self) -> None:
        for record in self.records:
            logger.handle(record)


@contextlib.contextmanager
def captured() -> Iterator[Captured]:
    """Holds messages back, each once, to show them later or to put them into a result."""
    handler = Captured()
    before, logger.handlers = logger.handlers, [handler]
    try:
        yield handler
    finally:
        logger.handlers = before


@contextlib.contextmanager
def each_once() -> Iterator[None]:
    """For work that may say the same thing several times. Its messages come when it has ended well."""
    with captured() as messages:
        yield
    messages.show()
