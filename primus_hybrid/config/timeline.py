"""Steps and samples. They are proportional unless the run branched from one with another global batch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Timeline:
    earlier: tuple[tuple[int, int], ...]
    """For each earlier global batch: its last step, and its size."""
    batch: int

    @classmethod
    def of(cls, earlier_batches: list[int], batch: int) -> "Timeline":
        return cls(tuple(zip(earlier_batches[::2], earlier_batches[1::2], strict=False)), batch)

    def batch_of(self, step: int) -> int:
        return next((size for last, size in self.earlier if step <= last), self.batch)

    def samples(self, step: int) -> int:
        """How many the run has used up after this step."""
        done = total = 0
        for last, size in self.earlier:
            total, done = total + (min(step, last) - done) * size, min(step, last)
        return total + (step - done) * self.batch

    def step_of(self, samples: int) -> int:
        """The first step after which the run has used up this many."""
        done = 0
        for last, size in self.earlier:
            if samples <= (last - done) * size:
                return done - (-samples // size)
            samples, done = samples - (last - done) * size, last
        return done - (-samples // self.batch)

    def flat_until(self, step: int, next_batch: int) -> list[int]:
        """`earlier_batches` of a branch that leaves after this step."""
        kept = [(last, size) for last, size in self.earlier if last <= step]
        if next_batch != self.batch and (not kept or kept[-1][0] < step):
            kept.append((step, self.batch))
        return [number for pair in kept for number in pair]
