"""Peak memory of live tensors on the fullest device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate

from primus_hybrid.config import Config
from primus_hybrid.planning.holdings import Holdings
from primus_hybrid.planning.layout import data_parallel_size, recomputed_layers
from primus_hybrid.planning.passes import Passes, head_is_frozen, row_workload
from primus_hybrid.planning.teacher import teacher_config
from primus_hybrid.shapes import Activations, LayerShape, MLPShape, Workload

GPU_WORKSPACES = 160 << 20
"""Bytes. torch gives cuBLAS 32 MiB on each of two threads; the rest is for what other libraries may ask for."""
GPU_SMALL_TENSORS = 0.01
"""Of the activations: the batch itself, what the norms keep of each token, and the allocator's rounding."""
ObjectiveMemory = Callable[[Config, int], float]
"""Bytes that an objective needs beyond the fused loss, for so many tokens on a rank."""


@dataclass(frozen=True)
class Memory:
    """Bytes."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    loss: int
    teacher: int = 0
    """Its weights."""

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.loss + self.teacher


class MemoryModel(Holdings):
    def __init__(self, config: Config, ranks: int, gpu: bool, objective: ObjectiveMemory | None = None) -> None:
        super().__init__(config, ranks)
        self.objective, self.gpu, self.one_row = objective, gpu, row_workload(config, gpu)
        self.needs = config.training.needs
        self.fuses_weight_gradients = "weight_gradients" not in config.training.unfused
        recomputed = iter(recomputed_layers(config))
        self.recomputed = [[next(recomputed) for _ in stage] for stage in self.stages]
        self.teacher = MemoryModel(teacher_config(config), ranks, gpu) if config.training.teacher else None
        self.passes_state = self.one_row.passes_state
        self._largest_matrix = {
            layer: max(self._local_size(spec) for spec in layer.specs.values()) for layer in set(self.shape.all_layers)
        }

    def _sublayer(self, layer: LayerShape, passes: Passes, work: Workload) -> Activations:
        stream = work.stream_tokens * self.shape.hidden * work.itemsize
        own = layer.activations(work)
        # The norm keeps its input and the first projection the norm's output.
        kept = own.kept + (2 if layer.has_stream_norm() else 1) * stream
        if not passes.backward:
            return Activations(0, kept + stream)
        if len(passes.without_gradient) == len(layer.specs) and not self.fp8:  # A frozen GEMM keeps no input.
            kept -= stream + (work.bytes(layer.width) if isinstance(layer, MLPShape) else 0)
        if self.fp8:
            kept += self._fp8_input(layer, work) - stream - work.tokens * layer.fp8_saving() / self.tp
        # Two gradients of the stream are alive, and sequence parallelism gathers input and gradient whole.
        scratch = own.scratch + 2 * stream + (2 * stream * self.tp if work.sequence_parallel else 0)
        adds_in_place = self.fuses_weight_gradients and (self.gpu or work.itemsize == 4)
        if self.transformer_engine or self.fp8 or not adds_in_place:
            # A matrix's gradient exists once more before it is added to the fp32 buffer.
            scratch += self._largest_matrix[layer] * work.itemsize
        if self.fp8 and not self.transformer_engine:
            scratch = max(scratch, self._fp8_scratch(layer, work) + 2 * stream)
        return Activations(kept, scratch)

    def _fp8_input(self, layer: LayerShape, work: Workload) -> float:
        """Bytes that a layer's first FP8 GEMM keeps. Ours keeps all the tokens that it gathered."""
        return self.shape.hidden * (
            work.stream_tokens if self.transformer_engine else work.tokens * layer.fp8_input_bytes()
        )

    def _fp8_scratch(self, layer: LayerShape, work: Workload) -> float:
        """The first GEMM's gradient with its cast and that cast's transpose. A CPU also widens them to fp32."""
        hidden = self.shape.hidden
        matrices = [spec for spec in layer.specs.values() if spec.split == 0 and spec.shape[1:] == (hidden,)]
        rows = sum(spec.shape[0] for spec in matrices) / self.tp
        return work.tokens * (rows + hidden) * (3 if self.gpu else 12) + rows * hidden * (2 if self.gpu else 12)

    def _in_flight_bytes(self, device: int, micro_batches: int, kept: list[float]) -> list[float]:
        """For each of the device's stages, the most bytes that other forward passes hold during its backward pass."""
        chunks = len(kept)
        if chunks == 1:
            return [(min(self.pp - device, micro_batches) - 1) * kept[0]]
        # The micro-batches go through one stage after another in groups of `pp`, and come back in the other order.
        groups = [min(self.pp, micro_batches - first) for first in range(0, min(micro_batches, 4 * self.pp), self.pp)]
        order = [chunk for size in groups for chunk in range(chunks) for _ in range(size)]
        ahead = 2 * (self.pp - device - 1) + (chunks - 1) * self.pp
        held, most = sum(kept[chunk] for chunk in order[:ahead]), [0.0] * chunks
        for at, mirrored in enumerate(order):
            chunk = chunks - 1 - mirrored
            held += sum(kept[begun] for begun in order[ahead + at : ahead + at + 1]) - kept[chunk]
            most[chunk] = max(most[chunk], held)
        return most

    def forward_bytes(self, work: Workload) -> float:
        """What a forward pass that keeps nothing needs at most."""
        work = replace(work, passes_state=self.passes_state)
        return max(self._sublayer(layer, Passes(backward=False), work).scratch for layer in self._largest_matrix)

    def _logits_bytes(self, work: Workload) -> float:
        """Of one slice of tokens. The KL has three in fp32, and takes fewer tokens on a GPU."""
        rows, is_kl = self.table_rows, self.needs.teacher_logits
        if not self.gpu:
            slice_tokens = max(128, 2**22 // rows)
        elif is_kl:
            slice_tokens = max(512, 2**27 // rows // 256 * 256)
        else:
            slice_tokens = max(1024, 2**29 // rows // 256 * 256)
        itemsize = self.itemsize if self.gpu else 4
        return min(work.tokens, slice_tokens) * rows * (12 if is_kl else itemsize)

    def _alignment_peaks(self, work: Workload) -> list[tuple[float, float]]:
        """Activations and loss while the teacher runs, while one mixer learns, and in a validation."""
        assert self.teacher
        values = work.stream_tokens * self.shape.hidden
        mixers = [self._sublayer(layer, it, work) for layer, it in set(self._layers(0)) if it.backward]
        # The error is taken in fp32, beside the teacher's next stream. No stream has a gradient.
        error, stream = values * (16 if self.itemsize == 4 else 20), values * self.itemsize
        learning = max(it.kept + max(it.scratch - 2 * stream, error) for it in mixers) + stream
        forward = max(self.teacher.forward_bytes(work), self.forward_bytes(work))
        logits = 0 if self.config.data.mock_data else self._logits_bytes(work)
        return [(forward, 0), (learning, 0), (stream * self.tp, logits)]

    def _loss(self, work: Workload) -> tuple[float, float]:
        """Bytes while the fused loss runs, and those of the head's gradient that stay through the backward pass."""
        rows, hidden, heads = self.table_rows, self.shape.hidden, 1 + len(self.shape.mtp_blocks)
        learns = not head_is_frozen(self.config)
        gradients = heads if learns else 0
        if learns and self.fuses_weight_gradients and not self.needs.own_head_gradient:
            gradients -= 1  # The main head's goes straight to the fp32 buffer.
        saved = gradients * 4 * rows * hidden + heads * work.tokens * hidden * self.itemsize
        saved += work.tokens * self.teacher.shape.hidden * self.itemsize if self.teacher else 0
        handed_on = 0 if self.fuses_weight_gradients or not learns else rows * hidden * self.itemsize
        own = self.objective(self.config, int(work.tokens)) if self.objective else 0
        return saved + max(self._logits_bytes(work), handed_on) + own, handed_on if self.shape.tied else 0

    def _stages(self, device: int, work: Workload) -> list[list[Activations]]:
        stream = work.stream_tokens * self.shape.hidden * self.itemsize

        @cache
        def needs(layer: LayerShape, passes: Passes, recomputed: bool) -> Activations:
            own = self._sublayer(layer, passes, work)
            return Activations(stream, own.kept + own.scratch) if recomputed and passes.backward else own

        stages = []
        for index in range(device, len(self.stages), self.pp):
            # What a stage is sent always asks for a gradient.
            passes = [replace(it, backward=True) if index and not it.backward else it for it in self.passes[index]]
            stages.append(list(map(needs, self.stages[index], passes, self.recomputed[index])))
        return stages

    def _candidate_peaks(self, device: int, work: Workload) -> list[tuple[float, float]]:
        """Activations and loss at each time that may be the peak of a forward and backward pass."""
        stream, stages = work.stream_tokens * self.shape.hidden * self.itemsize, self._stages(device, work)
        # Between stages, the teacher's stream travels joined to the student's.
        joined = stream * (1 + self.teacher.shape.hidden / self.shape.hidden) if self.teacher else 0
        kept = [sum(layer.kept for layer in stage) + stream + joined * min(self.pp - 1, 2) for stage in stages]
        rows = max(self.config.coming_batches) // data_parallel_size(self.config, self.ranks)
        micro_batches = max(rows // work.rows, 1)
        in_flight = self._in_flight_bytes(device, micro_batches, kept)
        # Going backward, a layer's scratch comes on top of what it and the layers before it kept.
        peaks = (
            others + before + layer.scratch
            for others, stage in zip(in_flight, stages, strict=True)
            for before, layer in zip(accumulate(it.kept for it in stage), stage, strict=True)
        )
        backward = max(peaks, default=0.0)
        candidates = [(backward, 0.0)]
        table = self.table_rows * self.shape.hidden * self.itemsize
        tied_gradient = 0.0
        if device == self.pp - 1:
            running, tied_gradient = self._loss(work)
            heads = (1 + 7 * len(self.shape.mtp_blocks)) * stream
            if work.sequence_parallel and self.gpu:  # The head's gathered input, and Megatron's buffer for gathering.
                heads += 2 * stream * self.tp
            candidates = [(backward, tied_gradient), (in_flight[-1] + kept[-1] + heads, running)]
        if device == 0 and not self.fuses_weight_gradients and "embedding" not in self.frozen:
            candidates.append((in_flight[0] + stream, table + 2 * tied_gradient))
        return candidates + ([(max(in_flight) + self.teacher.forward_bytes(work), 0.0)] if self.teacher else [])

    def _device(self, device: int, micro_batch_size: int) -> Memory:
        work = replace(self.one_row, rows=micro_batch_size)
        candidates = self._alignment_peaks(work) if self.needs.layerwise else self._candidate_peaks(device, work)
        activations, loss = max([*candidates, (self._muon_update[device], 0.0)], key=sum)
        if self.gpu:
            activations += GPU_WORKSPACES + GPU_SMALL_TENSORS * activations
        teacher_weights = self.teacher._state[device][0] if self.teacher else 0
        return Memory(*self._state[device], int(activations), int(loss), teacher_weights)

    def peak(self, micro_batch_size: int) -> Memory:
        return max((self._device(device, micro_batch_size) for device in range(self.pp)), key=lambda m: m.total)
