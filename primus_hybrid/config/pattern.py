"""Layer patterns, in Megatron-Core's symbols."""

import re
from dataclasses import dataclass

from primus_hybrid.config.kinds import KINDS
from primus_hybrid.errors import UserError

MAX_LAYERS = 4096
_INNERMOST_GROUP = re.compile(r"\(([^()0-9]+)\)\*([1-9][0-9]{0,8})(?![0-9])")


def _check_length(length: int) -> None:
    if length > MAX_LAYERS:
        raise UserError(f"hybrid_layer_pattern has {length} symbols; the limit is {MAX_LAYERS}.")


def expanded(written: str) -> str:
    """The pattern with each `(GROUP)*N` written out. A `*` anywhere else is an attention layer."""
    text = written
    _check_length(len(text))
    while group := _INNERMOST_GROUP.search(text):
        before, after, count = text[: group.start()], text[group.end() :], int(group[2])
        _check_length(len(before) + len(group[1]) * count + len(after))
        text = before + group[1] * count + after
    if re.search(r"[()0-9]", text):
        raise UserError(
            f"hybrid_layer_pattern {written!r}: a repeat is some layers in brackets, a * and a count of at least 1, "
            "as in (K-K-K-+-)*7."
        )
    return text


@dataclass(frozen=True)
class Pattern:
    stages: tuple[str, ...]
    """The trunk's sublayers, cut at each `|`."""
    mtp: str
    """The sublayers of one multi-token prediction block."""
    mtp_depth: int

    @classmethod
    def parse(cls, text: str) -> "Pattern":
        trunk, *blocks = expanded(text).split("/")
        unknown = sorted(set(trunk.replace("|", "") + "".join(blocks)) - set(KINDS))
        if unknown:
            known = ", ".join(f"{symbol} ({kind.name})" for symbol, kind in KINDS.items())
            raise UserError(f"hybrid_layer_pattern {text!r} has {unknown[0]!r} where a layer belongs. Use {known}.")
        if not trunk.replace("|", ""):
            raise UserError("hybrid_layer_pattern has no layers. Give one, such as +-K-, or a preset with model=NAME.")
        if len(set(blocks)) > 1 or "" in blocks:
            raise UserError(f"hybrid_layer_pattern {text!r}: the blocks after each / must be equal and not empty.")
        return cls(tuple(trunk.split("|")), blocks[0] if blocks else "", len(blocks))

    @property
    def trunk(self) -> str:
        return "".join(self.stages)

    @property
    def symbols(self) -> str:
        """Every sublayer in order, the multi-token prediction blocks included."""
        return self.trunk + self.mtp * self.mtp_depth

    def __str__(self) -> str:
        return "|".join(self.stages) + f"/{self.mtp}" * self.mtp_depth

    @property
    def has_attention(self) -> bool:
        return "+" in self.symbols or "*" in self.symbols
