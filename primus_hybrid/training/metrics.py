"""Where each step's figures go: `metrics.jsonl`, and the dashboards, none of which may ever stop training."""

import hashlib
import json
import os
import queue
import threading
from collections.abc import Callable
from typing import Any, Protocol

from primus_hybrid.config import Config
from primus_hybrid.config.saved import shareable
from primus_hybrid.run import Record
from primus_hybrid.run.claim import HeldFolder
from primus_hybrid.run.metrics import json_safe
from primus_hybrid.simulation import is_simulated

CLOSE_SECONDS = 30


class Dashboard(Protocol):
    def log(self, step: int, figures: dict[str, float]) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    def __init__(self, config: Config, folder: HeldFolder, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(folder.lasting_path / "tensorboard", purge_step=first_step)

    def log(self, step: int, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            self.writer.add_scalar(name, value, step)

    def close(self) -> None:
        self.writer.close()


class WeightsAndBiases:
    def __init__(self, config: Config, folder: HeldFolder, first_step: int) -> None:
        import wandb

        run_dir = folder.now().path.resolve()
        # A resumed run goes on under the same id. A fresh start in the same folder gets a new one.
        id_file = run_dir / "wandb_id"
        if first_step == 1 or not id_file.exists():
            id_file.write_text(hashlib.sha256(os.urandom(16)).hexdigest()[:16])
        self.run = wandb.init(
            project=config.logging.wandb_project,
            name=config.logging.wandb_exp_name or run_dir.name,
            id=id_file.read_text(),
            resume="allow",
            dir=run_dir,
            config=shareable(config),
            settings=wandb.Settings(silent=True, console="off", login_timeout=1, init_timeout=CLOSE_SECONDS),
        )
        # W&B's own step only grows, so it would drop the steps that a resumed run logs again.
        self.run.define_metric("*", step_metric="step")

    def log(self, step: int, figures: dict[str, float]) -> None:
        self.run.log(figures | {"step": step})

    def close(self) -> None:
        self.run.finish()


class Metrics:
    def __init__(self, config: Config, folder: HeldFolder, first_step: int, say: Callable[[str], None]) -> None:
        self.say = say
        self.file = folder.now().metrics_file.path.open("ab", buffering=0)
        self.dashboards: list[tuple[threading.Thread, queue.SimpleQueue[Record | None]]] = []
        for kind, wanted in (
            (TensorBoard, config.logging.tensorboard),
            (WeightsAndBiases, config.logging.wandb_project),
        ):
            # On a dashboard, a simulation would look like any other run.
            if wanted and not is_simulated():
                records: queue.SimpleQueue[Record | None] = queue.SimpleQueue()
                thread = threading.Thread(
                    target=self._feed, args=(kind, config, folder, first_step, records), daemon=True
                )
                self.dashboards.append((thread, records))
                thread.start()

    def _feed(
        self,
        kind: Any,
        config: Config,
        folder: HeldFolder,
        first_step: int,
        records: "queue.SimpleQueue[Record | None]",
    ) -> None:
        try:
            dashboard: Dashboard = kind(config, folder, first_step)
            for record in iter(records.get, None):
                figures = {k: float(v) for k, v in record.items() if k != "step" and isinstance(v, int | float)}
                dashboard.log(record["step"], figures)
            dashboard.close()
        except Exception as error:
            self.say(f"warning: {kind.__name__} is off, and training goes on: {str(error) or 'no connection'}")

    def log(self, record: Record) -> None:
        record = json_safe(record)
        line = json.dumps(record | ({"simulated": True} if is_simulated() else {})).encode() + b"\n"
        while line:
            line = line[self.file.write(line) :]
        for thread, records in self.dashboards:
            if thread.is_alive():
                records.put(record)

    def flush(self) -> None:
        """Call before a checkpoint, which holds its own step's record and relies on the file for those before."""
        os.fsync(self.file.fileno())

    def close(self) -> None:
        self.file.close()
        for thread, records in self.dashboards:
            records.put(None)
            thread.join(CLOSE_SECONDS)
