"""The GPU check's result file, which gathers the stages that one machine has run."""

import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from primus_hybrid.bench import results
from primus_hybrid.bench.runner import Result, compared
from primus_hybrid.bench.suite import Say
from primus_hybrid.errors import UserError

SECTIONS = ("kernels", "sanitizer", "untuned", "families", "cases", "peers")
"""`cases` holds tuned runs only, in the form that `primus-cli bench --show` and `--compare` read."""


def read_earlier(path: Path) -> dict[str, Any] | None:
    """What an earlier check left at `path`. Any other file there is refused, as is a place that cannot be written."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab+") as file:
            file.seek(0)
            if not (text := file.read()):
                return None
        earlier = json.loads(text)
        if earlier["format"] == results.FORMAT_VERSION and earlier.keys() >= {"machine", "cases"}:
            return earlier
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another place with --out.") from None
    except (ValueError, KeyError, TypeError):
        pass
    raise UserError(f"{path} is not the result of an earlier check. Move it, or choose another place with --out.")


def _comparable(now: dict[str, Any], earlier: dict[str, Any]) -> bool:
    machines = now["machine"], earlier["machine"]
    unknown = any("reason" in machine for machine in machines)
    same_machine = unknown or all(machines[0].get(key) == machines[1].get(key) for key in ("device", "versions"))
    return same_machine and all(now[key] == earlier.get(key, False) for key in ("tiny", "simulated", "amd_kernels"))


class CheckReport:
    """Every change is saved at once, so a check that is killed loses only what was still running."""

    def __init__(self, path: Path, machine: dict[str, Any], tiny: bool, say: Say, amd_kernels: bool = False) -> None:
        self.path, self.machine = path, machine
        self.data: dict[str, Any] = results.new_report(machine) | {"tiny": tiny, "amd_kernels": amd_kernels}
        self.data |= {"calls": 0, "stages": {}}
        self.data |= {name: [] for name in SECTIONS}
        earlier = read_earlier(path)
        if earlier and _comparable(self.data, earlier):
            self.data |= earlier | ({} if "reason" in machine else {"machine": machine})
        elif earlier:
            with tempfile.NamedTemporaryFile(
                dir=path.parent, prefix=f"{path.stem}-earlier-", suffix=path.suffix, delete=False
            ) as aside:
                path.replace(aside.name)
            say(f"{path} held results of another device, other versions or another mode. It is now {aside.name}.")
        self.data["calls"] += 1
        self._stage = ""

    def entries(self, stage: str) -> Iterator[Result]:
        return (entry for section in SECTIONS for entry in self.data[section] if entry["stage"] == stage)

    def begin(self, stage: str, log: Path) -> None:
        """Forgets what this stage found the last time."""
        self._stage = stage
        for section in SECTIONS:
            self.data[section] = [entry for entry in self.data[section] if entry["stage"] != stage]
        self.data["stages"][stage] = {
            "status": "unfinished",
            "seconds": 0,
            "log": os.path.relpath(log, self.path.parent),
        }
        self._save()

    def add(self, section: str, entry: Result) -> None:
        self.data[section].append(entry | {"stage": self._stage, "call": self.data["calls"]})
        self._save()

    def finish(self, seconds: float, binaries: int) -> str:
        """The stage's status: ok, failed, or simulated for one that ran to its end on the stand-in driver."""
        statuses = {entry["status"] for entry in self.entries(self._stage)}
        failed = statuses - {"ok", "simulated"} or "reason" in self.machine
        status = "failed" if failed else "simulated" if self.data["simulated"] else "ok"
        self.data["stages"][self._stage] |= {"status": status, "seconds": seconds, "compiled_binaries": binaries}
        self._save()
        return status

    def measured(self, name: str) -> Result | None:
        """Our tuned run of the case of this name, if it has figures."""
        return next((case for case in self.data["cases"] if case["name"] == name and case["status"] == "ok"), None)

    def beside_the_peer_of(self, name: str) -> list[Result]:
        """Our tuned runs with figures that are compared with that case's peer: itself, and its FP8 form."""
        return [it for it in self.data["cases"] if it.get("peer_of", it["name"]) == name and it["status"] == "ok"]

    def _save(self) -> None:
        for case in self.data["cases"]:
            case.pop("peer", None)
        for peer in self.data["peers"]:
            for case in self.beside_the_peer_of(peer["case"]):
                if peer["status"] == "ok":
                    case["peer"] = compared(case, peer) | {"same_call": case.get("call") == peer.get("call")}
                else:
                    case["peer"] = {"reason": peer["reason"]}
        stages = self.data["stages"].values()
        self.data["seconds"] = sum(stage["seconds"] for stage in stages)
        self.data["ok"] = all(stage["status"] == "ok" for stage in stages)
        results.save(self.data, self.path)
