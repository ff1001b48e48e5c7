"""Which rank the others were waiting for, from every rank's stack and flight recorder."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from primus_hybrid.launch.outcome import Kind, Outcome
from primus_hybrid.units import some

STACK_FRAMES = 12
_IN_AN_UNRECORDED_WAIT = re.compile(r"p2p_communication\.py| in (_init_distributed|new_group)$", re.M)
"""The flight recorder misses gloo's sends and receives, and the forming of a group."""


@dataclass(frozen=True)
class RankState:
    rank: int
    host: str
    doing: str
    limit: float
    """The seconds that it was given for that."""
    stack: str
    """Of its main thread, the innermost frame first."""
    has_answered: bool
    """A rank that is frozen, or stuck in a call that holds Python's lock, cannot."""
    has_timed_out: bool
    """In an exchange, so it was waiting for another."""
    entered: dict[str, int] = field(default_factory=dict)
    unfinished: list[dict[str, Any]] = field(default_factory=list)
    """Both as `compat.flight_recorder.collectives` gives them."""

    def __str__(self) -> str:
        return f"rank {self.rank} on {self.host}"

    def lacks(self, collective: dict[str, Any]) -> bool:
        return self.rank in collective["members"] and self.entered.get(collective["group"], 0) < collective["number"]


def main_thread_of(dump: str) -> str:
    """faulthandler writes that thread last."""
    frames = [line for line in dump.strip().rpartition("\n\n")[2].splitlines() if line.startswith("  ")]
    return "\n".join(frames[:STACK_FRAMES])


def _named(collective: dict[str, Any]) -> str:
    group = collective["purpose"] if collective["purpose"] != "undefined" else collective["group"]
    return f"{collective['operation']} number {collective['number']} of the group {group}"


def _suspects(ranks: list[RankState], awaited: list[dict[str, Any]]) -> list[RankState]:
    """Those that give no sign of life, or else those that wait for no one."""
    silent = [state for state in ranks if not state.has_answered]
    return silent or [
        state
        for state in ranks
        if not state.has_timed_out
        and not any(collective in awaited for collective in state.unfinished)
        and not _IN_AN_UNRECORDED_WAIT.search(state.stack)
    ]


def diagnosis(ranks: list[RankState], long_limit: float) -> Outcome:
    distinct = {(it["group"], it["number"]): it for state in ranks for it in state.unfinished}.values()
    awaited = [collective for collective in distinct if any(state.lacks(collective) for state in ranks)]
    suspects = _suspects(ranks, awaited)
    first = (suspects or ranks)[0]
    key = "min_hang_seconds" if first.limit < long_limit else "distributed_timeout_minutes"
    limit = f" in {first.limit:.0f} s" if math.isfinite(first.limit) else " in time"
    lines = [f"Timeout: {first.doing} did not finish{limit} ({key} raises the limit)."]
    is_everyone = len(ranks) > 1 and len(suspects) in (0, len(ranks))
    if is_everyone:
        where = f" in {_named(next(iter(distinct)))}" if distinct else ""
        lines.append(f"All ranks have hung{where}, so none is to blame. Test the network with `primus-cli doctor`.")
    else:
        missed = next((collective for collective in awaited if first.lacks(collective)), None)
        sign = "" if first.has_answered else ", and gives no sign of life"
        wait = f" The others wait for it in {_named(missed)}." if missed else ""
        also = f" So have {some(suspects[1:], 4)}." if suspects[1:] else ""
        lines.append(f"Rank {first.rank} on {first.host} has hung{sign}.{wait}{also}")
    stack = f"\nThe stack of {first}, innermost first:\n{first.stack}" if first.stack else ""
    hosts = {state.host for state in suspects}
    return Outcome(Kind.HANG, " ".join(lines) + stack, first.host if len(hosts) == 1 and not is_everyone else "")
