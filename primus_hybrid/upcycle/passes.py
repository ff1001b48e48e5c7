"""The two passes through the teacher. Each holds one sublayer at a time, and keeps the new mixers on disk."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm

from primus_hybrid.convert.weights import Weights
from primus_hybrid.upcycle.attention import latent_start, normed_start
from primus_hybrid.upcycle.calibration import AttentionCalibration, fit
from primus_hybrid.upcycle.design import Design, attention_places
from primus_hybrid.upcycle.probes import Probes, embedded, judged
from primus_hybrid.upcycle.recurrent import recurrent_start
from primus_hybrid.upcycle.result import Figures
from primus_hybrid.upcycle.standalone import StandaloneLayer, Stream, read_sublayer, single


def sublayers(weights: Weights, label: str) -> Iterator[tuple[int, StandaloneLayer]]:
    for index in tqdm(range(len(weights.model.pattern.trunk)), label, unit="sublayer", disable=None, leave=False):
        yield index, StandaloneLayer(single(weights.model, index), read_sublayer(weights, index))


def end_of(weights: Weights, probes: Probes, device: torch.device) -> tuple[Weights, Stream]:
    stream = embedded(weights, probes.tokens, probes.starts, device)
    for _, layer in sublayers(weights, "Measuring"):
        stream = layer(stream)
    return weights, stream


@dataclass(frozen=True)
class LayerAblation:
    """Each list has an entry for each layer."""

    teacher: Figures
    swapped: list[Figures]
    """Of the teacher with that layer alone replaced."""
    errors: list[float]
    prominences: list[float]
    """Of the first tokens in the teacher's stream before the layer."""


@dataclass(frozen=True)
class Calibrator:
    teacher: Weights
    design: Design
    tokens: np.ndarray
    starts: np.ndarray
    """The calibration samples, [rows, length + 1]."""
    probes: Probes
    folder: Path
    device: torch.device

    def _file(self, index: int) -> Path:
        return self.folder / f"{index}.safetensors"

    def _store(self, index: int, mixer: StandaloneLayer) -> None:
        save_file({name: tensor.cpu().clone() for name, tensor in mixer.tensors.items()}, self._file(index))

    def _streams(self) -> tuple[Stream, Stream]:
        own = embedded(self.teacher, self.tokens, self.starts, self.device)
        return own, embedded(self.teacher, self.probes.tokens, self.probes.starts, self.device)

    def try_each_layer(self) -> LayerAblation:
        """Makes a recurrent mixer for every layer. The models that have one alone in place go through together."""
        recurrent, (stream, probed) = self.design.student([]), self._streams()
        errors, prominences, branches = [], [], list[Stream]()
        for index, layer in sublayers(self.teacher, "Calibrating"):
            branches = [layer(branch) for branch in branches]
            if layer.model.hybrid_layer_pattern != "*":
                stream, probed = layer(stream), layer(probed)
                continue
            prominences.append(stream.prominence)
            calibration, stream = AttentionCalibration.of(layer, stream)
            mixer = recurrent_start(calibration, single(recurrent, index))
            fit(mixer, calibration)
            self._store(index, mixer)
            branches.append(mixer(probed))
            held_out, probed = AttentionCalibration.of(layer, probed)
            errors.append(held_out.error(mixer).item())
        whole, *swapped = judged([(self.teacher, end) for end in (probed, *branches)], self.probes)
        return LayerAblation(whole, swapped, errors, prominences)

    def _reform_attention(self, kept: Collection[int], places: list[int]) -> None:
        student, (stream, probed) = self.design.student(kept), self._streams()
        start = latent_start if self.design.attention == "mla" else normed_start
        for index, layer in sublayers(self.teacher, "Converting attention"):
            if index not in places:
                stream, probed = layer(stream), layer(probed)
                continue
            (calibration, stream), (held_out, probed) = (
                AttentionCalibration.of(layer, stream),
                AttentionCalibration.of(layer, probed),
            )
            mixer = start(calibration, single(student, index))
            self._store(index, mixer)
            before = held_out.error(mixer)
            fit(mixer, calibration)
            if held_out.error(mixer) < before:
                self._store(index, mixer)
            if index == places[-1]:
                break

    def hybrid(self, kept: Collection[int]) -> Weights:
        """After `try_each_layer`. Its tensors can be read for as long as the folder is there."""
        student, old = self.design.student(kept), self.teacher.model
        places = [index for layer, index in enumerate(attention_places(old)) if layer in kept]
        for index in places:
            self._file(index).unlink()
        if places and self.design.changes_attention:
            self._reform_attention(kept, places)

        def read(name: str) -> Tensor:
            _, index, leaf = name.split(".", 2) if name.startswith("layers.") else ("", "-1", "")
            if not self._file(int(index)).exists():
                return self.teacher.read(name)
            with safe_open(self._file(int(index)), "pt") as file:
                return file.get_tensor(leaf)

        return Weights(student, read)
