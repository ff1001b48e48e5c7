"""Steps and samples. They are proportional unless a branch or a schedule changes the global batch."""

from collections.abc import Sequence
from dataclasses import dataclass

from primus_hybrid.config.schedules import batch_schedule


@dataclass(frozen=True)
class Timeline:
    earlier: tuple[tuple[int, int], ...]
    """For each global batch before the final one: its last step, and its size."""
    batch: int

    @classmethod
    def of(cls, earlier_batches: Sequence[int], batch: int, schedule: str | None, seq_length: int) -> "Timeline":
        """The steps that a branch has from its parents, and after them those of the schedule, or else of `batch`."""
        earlier = tuple(zip(earlier_batches[::2], earlier_batches[1::2], strict=False))
        (_, first_batch), *changes = batch_schedule(schedule, seq_length) if schedule else [(0, batch)]
        timeline = cls(earlier, first_batch)
        for samples, size in changes:
            timeline = timeline._changing_after(timeline.step_of(samples), size)
        return timeline

    def _changing_after(self, step: int, batch: int) -> "Timeline":
        """A change that falls into the earlier steps takes effect after them."""
        has_had_a_step = step > (self.earlier[-1][0] if self.earlier else 0)
        if has_had_a_step and batch != self.batch:
            return Timeline((*self.earlier, (step, self.batch)), batch)
        return Timeline(self.earlier, batch)

    def batch_of(self, step: int) -> int:
        return next((size for last, size in self.earlier if step <= last), self.batch)

    def batches_after(self, step: int) -> list[int]:
        return [*(size for last, size in self.earlier if last > step), self.batch]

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

    def flat_until(self, step: int) -> list[int]:
        """`earlier_batches` of a branch that leaves after this step."""
        kept = [*((last, size) for last, size in self.earlier if last < step), (step, self.batch_of(step))]
        return [number for pair in kept for number in pair]

    def described(self, last_step: int) -> str:
        """Such as `64 to step 100, then 128`."""
        earlier = [f"{size} to step {last:,}" for last, size in self.earlier if last < last_step]
        return ", then ".join([*earlier, str(self.batch_of(last_step))])
