"""What a training step asks of each sublayer and of the head, once frozen tensors are taken into account."""

from dataclasses import dataclass
from functools import cache

from primus_hybrid.config import Config
from primus_hybrid.planning.frozen import frozen_tensors
from primus_hybrid.planning.layout import passes_state
from primus_hybrid.planning.machine import uses_hopper_workaround
from primus_hybrid.planning.teacher import aligned_layers, teacher_config
from primus_hybrid.shapes import LayerShape, ModelShape, TensorSpec, Workload


@dataclass(frozen=True)
class Passes:
    forward: bool = True
    backward: bool = True
    without_gradient: frozenset[str] = frozenset()
    """A layer's frozen tensors, but for those that may share a parameter with a trained one."""

    def share_of_flops(self, layer: LayerShape, seq_length: int) -> float:
        """Of `layer.flops`, in which the forward pass and the weights' gradients take a third of the products each."""
        if not self.backward:
            return 1 / 3 if self.forward else 0
        if not self.without_gradient:
            return 1
        sizes = {name: spec.size for name, spec in layer.specs.items() if len(spec.shape) == 2}
        unused = sum(sizes[name] for name in sizes.keys() & self.without_gradient) / max(sum(sizes.values()), 1)
        return 1 - 2 * unused * layer.matrix_weights() / layer.flops(seq_length)


def _parameter(name: str, spec: TensorSpec) -> object:
    """Equal for tensors that a layer may join along their rows."""
    if len(spec.shape) == 1 or spec.split == 1:
        return name
    return spec.split, spec.shape[1:], spec.experts


def _without_gradient(prefix: str, layer: LayerShape, frozen: frozenset[str]) -> frozenset[str]:
    moving = {
        _parameter(name, spec)
        for name, spec in layer.specs.items()
        if any(prefix + name.format(expert) not in frozen for expert in range(max(spec.experts, 1)))
    }
    return frozenset(name for name, spec in layer.specs.items() if _parameter(name, spec) not in moving)


@cache
def _passes(shape: ModelShape, frozen: frozenset[str], aligned: tuple[int, ...]) -> tuple[Passes, ...]:
    if not frozen:
        return (Passes(),) * len(shape.all_layers)
    prefixes = [f"layers.{index}." for index in range(len(shape.layers))]
    prefixes += [f"mtp.{depth}.layers.{at}." for depth, it in enumerate(shape.mtp_blocks) for at in range(len(it))]
    found, backward = [], not shape.input_tables().keys() <= frozen
    for index, (prefix, layer) in enumerate(zip(prefixes, shape.all_layers, strict=True)):
        still = _without_gradient(prefix, layer, frozen)
        norm_learns = any(prefix + name not in frozen for name in shape.sublayer_norm(layer))
        backward |= len(still) < len(layer.specs) or norm_learns or index >= len(shape.layers)
        found.append(Passes(index in aligned, index in aligned, still) if aligned else Passes(True, backward, still))
    return tuple(found)


def layer_passes(config: Config) -> tuple[Passes, ...]:
    """For each of the shape's `all_layers`. The backward pass ends at the first one that is trained."""
    return _passes(ModelShape.from_model(config.model), frozen_tensors(config), aligned_layers(config))


def row_workload(config: Config, gpu: bool) -> Workload:
    """A micro-batch of one row."""
    training, parallel = config.training, config.parallel
    return Workload(
        rows=1,
        seq_length=training.seq_length,
        itemsize=4 if training.precision == "fp32" else 2,
        gpu=gpu,
        tp=parallel.tensor_model_parallel_size,
        cp=parallel.context_parallel_size,
        sequence_parallel=parallel.sequence_parallel,
        hopper_workaround=gpu and uses_hopper_workaround(config),
        unfused=frozenset(training.unfused),
        keep_scan_states=training.keeps_scan_states,
        passes_state=passes_state(config),
    )


def head_is_frozen(config: Config) -> bool:
    return ("output" if config.model.untie_embeddings_and_output_weights else "embedding") in frozen_tensors(config)


def head_flops(config: Config) -> float:
    """Of the student's head with its MTP blocks, and of the teacher's head."""
    if config.training.needs.layerwise:
        return 0
    shape = ModelShape.from_model(config.model)
    flops = shape.head_flops(config.training.seq_length)
    if head_is_frozen(config):  # Its weight needs no gradient.
        flops -= 2 * shape.vocab_size * shape.hidden * (1 + len(shape.mtp_blocks))
    if config.training.teacher:
        flops += 2 * shape.vocab_size * teacher_config(config).model.hidden_size
    return flops


def _trunk_flops(config: Config) -> float:
    length = config.training.seq_length
    pairs = zip(ModelShape.from_model(config.model).layers, layer_passes(config), strict=False)
    return sum(layer.flops(length) * passes.share_of_flops(layer, length) for layer, passes in pairs)


def step_flops(config: Config) -> float:
    """FLOPs a token of a training step, with the teacher's and without what is frozen or recomputed."""
    taught = _trunk_flops(teacher_config(config)) if config.training.teacher else 0
    return _trunk_flops(config) + taught + head_flops(config)
