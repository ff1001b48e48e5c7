"""Figures of each layer, at an interval, by which a spike can be traced to its place. No layout changes them."""

import contextlib
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from primus_hybrid.checkpoint import WEIGHT
from primus_hybrid.kernels import Documents, Kernels
from primus_hybrid.kernels.documents import DocumentSlice
from primus_hybrid.kernels.interface import SCANS
from primus_hybrid.kernels.observer import Arguments, KernelObserver
from primus_hybrid.kernels.reference import ReferenceKernels
from primus_hybrid.kernels.states import delta_rule_state, state_space_state
from primus_hybrid.layers.sublayer import Sublayer
from primus_hybrid.model.optimizer import squared_norm
from primus_hybrid.run import Record
from primus_hybrid.training.agreement import from_all_ranks
from primus_hybrid.training.callbacks import Callback
from primus_hybrid.training.state import Training

STATE_TOKENS = 2048
"""A state is measured after at most this many, which bounds the memory that the planner does not count."""
_OWNER = re.compile(r"(mtp\.\d+\.)?layers\.\d+|mtp\.\d+|\w+")
"""The part of a tensor's name that says which layer it belongs to."""


class _Sums:
    """For each figure, a sum on the device and the number of values in it. Both add up over the ranks."""

    def __init__(self) -> None:
        self.totals: dict[str, Any] = defaultdict(float)
        self.counts: dict[str, int] = defaultdict(int)

    def add(self, name: str, total: Tensor, count: int) -> None:
        self.totals[name] = self.totals[name] + total.detach().double()
        self.counts[name] += count

    def add_squares(self, name: str, x: Tensor) -> None:
        norms = torch.linalg.vector_norm(x.detach(), dim=-1, dtype=torch.float32)
        self.add(name, norms.double().square().sum(), x.numel())

    def on_host(self) -> dict[str, tuple[float, int]]:
        totals = torch.stack(list(self.totals.values())).tolist() if self.totals else []
        return {name: (total, self.counts[name]) for name, total in zip(self.totals, totals, strict=True)}


class _WatchedKernels(KernelObserver):
    """Stands in for one layer's kernels, and measures the decay and the state of any recurrence that it runs."""

    methods = SCANS

    def __init__(
        self, kernels: Kernels, label: str, sums: _Sums, has_first_sample: bool, cp: dist.ProcessGroup
    ) -> None:
        super().__init__(kernels)
        self._label, self._sums, self._wants_state, self._cp = label, sums, has_first_sample, cp

    def _note_decay(self, log_decay: Tensor) -> bool:
        """Gives whether the first row is the step's first sample, of which the state is measured."""
        for row in log_decay:
            self._sums.add(f"decay/{self._label}", row.exp().sum(), row.numel())
        wanted, self._wants_state = self._wants_state, False
        return wanted

    @staticmethod
    def _longest_document(documents: Documents) -> slice:
        edges = [*documents.starts[0].nonzero()[:, 0].tolist(), documents.length]
        start, stop = max(itertools.pairwise(edges), key=lambda pair: pair[1] - pair[0])
        return slice(start, min(stop, start + STATE_TOKENS))

    def _measured(self, documents: Documents, *inputs: Tensor) -> list[Tensor]:
        """The inputs at the tokens after which the state is measured, on whichever ranks those are."""
        if not isinstance(documents, DocumentSlice):
            return [x[0, self._longest_document(documents)] for x in inputs]
        part, found = self._longest_document(documents.whole), []
        count = part.stop - part.start
        for x in inputs:
            # Padding by less than nothing cuts tokens off.
            before = min(max(documents.first - part.start, -documents.length), count)
            own = (
                F.pad(x[0], (0, 0) * (x.dim() - 2) + (before, count))[:count].to(torch.float32, copy=True).contiguous()
            )
            dist.all_reduce(own, group=self._cp)
            found.append(own)
        return found

    def _note_delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, documents: Documents
    ) -> None:
        if self._note_decay(log_decay):
            state = delta_rule_state(*self._measured(documents, q, k, v, log_decay, beta))
            self._sums.add_squares(f"state_rms/{self._label}", state)

    def _note_kda(self, arguments: Arguments) -> None:
        """The fused kernel never makes the log-decay. The reference does, and launches nothing unchecked."""
        gate = [arguments[name] for name in ("a_log", "dt_bias", "lower_bound")]
        for row in range(len(arguments["x"])):
            q, k, v, x, beta = (arguments[name][row : row + 1] for name in ("q", "k", "v", "x", "beta"))
            self._note_delta_rule(q, k, v, ReferenceKernels().log_decay(x, *gate), beta, arguments["documents"])

    def _note_state_space(self, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, documents: Documents) -> None:
        if self._note_decay(dt * a):
            values, steps, keys, queries = self._measured(documents, x, dt, b, c)
            self._sums.add_squares(f"state_rms/{self._label}", state_space_state(values, steps, a, keys, queries))

    def observe(self, method: str, arguments: Arguments, run: Callable[[], Any]) -> Any:
        with torch.no_grad():
            if method == "kda":
                self._note_kda(arguments)
            elif method == "delta_rule":
                self._note_delta_rule(*(arguments[name] for name in ("q", "k", "v", "log_decay", "beta", "documents")))
            else:
                self._note_state_space(*(arguments[name] for name in ("x", "dt", "a", "b", "c", "documents")))
        return run()


def _summable(weight: Tensor) -> Tensor:
    """Values in fp32 with the same norm. A frozen weight may be in bf16."""
    return weight if weight.dtype == torch.float32 else torch.linalg.vector_norm(weight, dtype=torch.float32)[None]


def _figure(name: str, total: float, count: int) -> float:
    kind = name.partition("/")[0]
    mean = total if kind.endswith("_norm") else total / count
    return math.sqrt(mean) if kind.endswith(("_norm", "_rms")) else mean


class Diagnostics(Callback):
    def __init__(self, interval: int) -> None:
        self.interval = interval
        self._sums: _Sums | None = None
        self._watching = contextlib.ExitStack()

    def before_step(self, training: Training) -> None:
        if training.step % self.interval:
            return
        sums = self._sums = _Sums()

        def note_output(label: str, layer: nn.Module, inputs: Any, output: Tensor) -> None:
            sums.add_squares(f"output_rms/{label}", output)

        for sublayer in self._sublayers(training):
            layer, has_first_sample = sublayer.layer, training.stepper.groups.dp.rank() == 0
            self._watching.enter_context(layer.register_forward_hook(partial(note_output, sublayer.label)))
            self._watching.callback(setattr, layer, "kernels", layer.kernels)
            layer.kernels = _WatchedKernels(layer.kernels, sublayer.label, sums, has_first_sample, layer.cp_group)

    @staticmethod
    def _sublayers(training: Training) -> list[Sublayer]:
        return [module for module in training.model.modules() if isinstance(module, Sublayer)]

    def after_backward(self, training: Training) -> None:
        sums = self._sums
        if not sums:
            return
        stepper, runs = training.stepper, defaultdict(list)
        for part, first, values in stepper.optimizer.local_states():
            owner, weight = next(_OWNER.finditer(part.name))[0], values[WEIGHT]
            if training.model.specs[part.name].trained:
                runs[f"weight_norm/{owner}"].append(_summable(weight))
            if part.param.requires_grad and part.name not in stepper.optimizer.frozen:
                gradient = part.view(part.param.main_grad).view(-1)  # type: ignore[attr-defined]
                runs[f"grad_norm/{owner}"].append(gradient[first : first + len(weight)])
        for name, tensors in runs.items():
            sums.add(name, squared_norm(tensors, stepper.device), 0)
        labels = {module: sublayer.label for sublayer in self._sublayers(training) for module in sublayer.modules()}
        for router, load in zip(training.model.routers, stepper.expert_loads, strict=True):
            sums.add(f"expert_load/{labels[router]}", load, 1)

    def after_update(self, training: Training, record: Record) -> None:
        sums = self._sums
        if not sums:
            return
        self._watching.close()
        self._sums, totals, counts = None, defaultdict[str, float](float), defaultdict[str, int](int)
        for of_a_rank in from_all_ranks(sums.on_host(), training.cpu_group):
            for name, (total, count) in of_a_rank.items():
                totals[name], counts[name] = totals[name] + total, counts[name] + count
        record |= {name: _figure(name, totals[name], counts[name]) for name in sorted(totals)}
