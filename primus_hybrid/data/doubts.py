"""Signs that data would spoil a run, where only the user can know that it is meant."""

from collections.abc import Iterable
from typing import NamedTuple

from primus_hybrid.errors import UserError

TRUST_SHARDS = "trust_shards"
TRAIN_ON_HELD_OUT = "train_on_held_out"


class Doubt(NamedTuple):
    finding: str
    remedy: str
    setting: str | None = None
    """The key that, if true, says that it is meant."""

    def refusal(self, as_flag: bool = False) -> UserError:
        """`as_flag` is for a command that takes flags and no keys."""
        if not self.setting:
            return UserError(f"{self.finding} {self.remedy}")
        spelling = f"--{self.setting.replace('_', '-')}" if as_flag else f"{self.setting}=true"
        return UserError(f"{self.finding} {self.remedy} If you mean it, give {spelling}.")


def refuse_unless_meant(doubts: Iterable[Doubt], meant: dict[str, bool], as_flag: bool = False) -> None:
    """`meant` gives the value of each setting."""
    for doubt in doubts:
        if not meant.get(doubt.setting or ""):
            raise doubt.refusal(as_flag)
