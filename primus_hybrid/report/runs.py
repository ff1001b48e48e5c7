"""A run folder's settings and logged metrics."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from primus_hybrid.config import Config, read_run_config
from primus_hybrid.errors import UserError


@dataclass(frozen=True)
class Run:
    folder: Path
    config: Config
    rows: list[dict[str, Any]]

    @classmethod
    def read(cls, folder: Path) -> "Run":
        config = read_run_config(folder)
        rows = _read_metrics(folder / "metrics.jsonl")
        if not rows:
            raise UserError(f"{folder} has logged no step yet. Try again after its first one.")
        if any(row.get("simulated") for row in rows):
            raise UserError(f"{folder} holds a simulated run, whose losses and speeds mean nothing. Leave it out.")
        return cls(folder, config, rows)

    @property
    def settings(self) -> dict[str, Any]:
        sections = dataclasses.asdict(self.config)
        return {f"{section}.{name}": value for section, values in sections.items() for name, value in values.items()}

    def series(self, metric: str) -> tuple[np.ndarray, np.ndarray]:
        """Tokens and values, of the steps that logged a finite number for this metric."""
        points = [(row["tokens"], row[metric]) for row in self.rows if isinstance(row.get(metric), int | float)]
        array = np.array(points, dtype=float).reshape(-1, 2)
        tokens, values = array[np.isfinite(array[:, 1])].T
        return tokens, values


def _read_metrics(path: Path) -> list[dict[str, Any]]:
    if not path.is_file():
        return []
    rows = []
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, start=1):
            if line.isspace():
                continue
            try:
                row = json.loads(line)
                rows.append(row | {"step": int(row["step"]), "tokens": int(row["tokens"])})
            except (ValueError, KeyError, TypeError) as error:
                # A live or killed run may be in the middle of its last line.
                if line.endswith("\n"):
                    raise UserError(
                        f"{path}, line {number}: not a JSON object with `step` and `tokens`. Mend or remove that line."
                    ) from error
    return rows
