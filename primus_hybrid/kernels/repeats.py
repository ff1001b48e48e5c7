"""A micro-batch made of repeats of a small sample, so that the sample's results say what every token's must be.

Documents of one length take turns among a few samples, so that a kernel that reads the wrong row or document is caught.
A long document repeats its first `PERIOD` tokens. Where no token reaches as far as a period, all its periods but the
first and the last give the same results, so the sample holds only three of them.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from primus_hybrid.kernels.documents import Documents

PERIOD = 100
"""More than a chunk of any back end, and a multiple of none."""
VARIANTS = 3
"""Of the documents of each length. Neighbours differ, and so do rows that are a power of two apart."""
LONE_TOKENS = 301
"""In the sample, where tokens do not mix."""


@dataclass(frozen=True)
class Repeats:
    """All tensors are on the host."""

    source: Tensor
    """For each token of the micro-batch, the token of the sample that has the same results."""
    phase: Tensor
    """For each token of the sample, the first one that has the same inputs."""
    lengths: list[int]
    """Of the sample's documents, or of its experts' tokens."""

    @property
    def counts(self) -> Tensor:
        """How many tokens of the micro-batch each token of the sample stands for."""
        return self.source.bincount(minlength=len(self.phase))

    @property
    def originals(self) -> Tensor:
        """For each token of the sample, the first token of the micro-batch that has the same inputs."""
        tokens = torch.arange(len(self.source))
        return self.phase.scatter_reduce(0, self.source, tokens, "amin", include_self=False)[self.phase]

    @classmethod
    def of_groups(cls, sizes: list[int]) -> "Repeats":
        """Tokens that do not mix, in groups such as the experts', each of which has a sample of its own."""
        lengths = [min(size, LONE_TOKENS) for size in sizes]
        samples = torch.arange(sum(lengths)).split(lengths)
        repeated = (own[torch.arange(size) % LONE_TOKENS] for own, size in zip(samples, sizes, strict=True))
        return cls(torch.cat(list(repeated)), torch.arange(sum(lengths)), lengths)

    @classmethod
    def of_documents(cls, documents: Documents, periodic: bool) -> "Repeats":
        """Unless they are `periodic`, the sample holds whole documents."""
        lengths: list[int] = []
        phases: list[Tensor] = []

        @cache
        def sample_of(length: int, variant: int) -> Tensor:
            """Adds a document to the sample, and gives its tokens there."""
            tokens = sum(lengths) + torch.arange(length)
            lengths.append(length)
            phases.append(tokens[torch.arange(length) % PERIOD] if periodic else tokens)
            return tokens

        @cache
        def source_of(length: int, variant: int) -> Tensor:
            left_out = max(length // PERIOD - 3, 0) if periodic else 0
            tokens = sample_of(length - left_out * PERIOD, variant)
            return torch.cat([tokens[: 2 * PERIOD], tokens[PERIOD : 2 * PERIOD].repeat(left_out), tokens[2 * PERIOD :]])

        rows, index_in_row = documents.starts.nonzero()[:, 0], documents.starts.cumsum(1)[documents.starts]
        sizes, variants = documents.host_offsets.diff().tolist(), ((rows + index_in_row) % VARIANTS).tolist()
        source = torch.cat(list(map(source_of, sizes, variants)))
        return cls(source, torch.cat(phases), lengths)
