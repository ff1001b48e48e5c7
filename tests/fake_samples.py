"""A stand-in for a run's samples."""

from primus_hybrid.data.samples import Rows


class FakeSamples:
    """A subclass has `read(first, count)`, which gives plain text's tokens and its documents' starts."""

    def rows(self, first, count):
        return Rows.of_text(*self.read(first, count))
