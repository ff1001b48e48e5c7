"""The teacher as the planner and the ranks see it: its model, the mixers to align, and how it lies on the devices."""

import dataclasses
import re

from primus_hybrid.config import Config, ModelConfig, read_run_config
from primus_hybrid.config.kinds import kind_of
from primus_hybrid.config.objectives import NEXT_TOKEN
from primus_hybrid.errors import UserError
from primus_hybrid.planning.layout import check_layout, virtual_stages
from primus_hybrid.run import RunFolder
from primus_hybrid.shapes import LayerShape, MLPShape, ModelShape, MoEShape

ASSUMED = "the student with plain attention in every mixer's place"


def teacher_model(config: Config) -> ModelConfig:
    """A transformers folder is known only once `launch` has opened it. Until then it is taken to be `ASSUMED`."""
    name = config.training.teacher
    assert name
    if config.provenance.teacher:
        return config.provenance.teacher
    run, step = RunFolder.parse(name)
    if run.has_own_config():
        return read_run_config(run, step).model
    return config.model.with_settings(hybrid_layer_pattern=re.sub(r"[^E-]", "*", config.model.pattern.trunk))


def _is_mixer(layer: LayerShape) -> bool:
    return not isinstance(layer, MLPShape | MoEShape)


def new_mixers(config: Config) -> list[int]:
    """The sublayers that `align` trains: the mixers whose shape is not that of the teacher's at the same index."""
    ours, theirs = (ModelShape.from_model(model) for model in (config.model, teacher_model(config)))
    refusal = f"objective=align needs a teacher with the student's layers, but {config.training.teacher} has"
    if (theirs.hidden, len(theirs.layers)) != (ours.hidden, len(ours.layers)):
        raise UserError(
            f"{refusal} {len(theirs.layers)} sublayers of width {theirs.hidden}, not {len(ours.layers)} of "
            f"{ours.hidden}. objective=distill takes any teacher."
        )
    pairs = list(enumerate(zip(ours.layers, theirs.layers, strict=True)))
    for index, (own, other) in pairs:
        if _is_mixer(own) != _is_mixer(other):
            raise UserError(
                f"{refusal} {kind_of(other).name} at layers.{index}, where the student has {kind_of(own).name}. "
                "objective=distill takes any teacher."
            )
    found = [index for index, (own, other) in pairs if _is_mixer(own) and own != other]
    if not found:
        raise UserError(
            f"objective=align has nothing to train: every mixer has the same shape in {config.training.teacher}. "
            "Give load=RUN with a run that `primus-cli upcycle` made from that teacher."
        )
    return found


def aligned_layers(config: Config) -> tuple[int, ...]:
    """Empty unless the objective is layerwise."""
    return tuple(new_mixers(config)) if config.training.needs.layerwise else ()


def teacher_config(config: Config) -> Config:
    """The part of the teacher that a step runs, in the student's layout.

    Its vocabulary is padded or cut to the student's, so that a rank has the same rows of both heads.
    """
    model, parallel, training = teacher_model(config), config.parallel, config.training
    model = model.with_settings(hybrid_layer_pattern=model.pattern.trunk, vocab_size=config.model.vocab_size)
    if training.needs.layerwise:
        trunk = model.pattern.trunk[: new_mixers(config)[-1] + 1]
        model = model.with_settings(hybrid_layer_pattern=trunk, untie_embeddings_and_output_weights=False)
    parallel = dataclasses.replace(
        parallel,
        virtual_pipeline_model_parallel_size=virtual_stages(config),
        expert_model_parallel_size=parallel.expert_model_parallel_size if "E" in model.pattern.trunk else 1,
    )
    training = dataclasses.replace(
        training,
        objective=NEXT_TOKEN,
        teacher=None,
        precision="bf16" if training.precision == "fp8" else training.precision,
        recompute_granularity=None,
        recompute_modules=[],
        recompute_first_layers=None,
    )
    optimizer = dataclasses.replace(config.optimizer, freeze=["*"], lr_multipliers=[])
    return dataclasses.replace(config, model=model, parallel=parallel, training=training, optimizer=optimizer)


def check_teacher_layout(config: Config, ranks: int) -> None:
    parallel, name = config.parallel, config.training.teacher
    if config.training.needs.layerwise and parallel.pipeline_model_parallel_size > 1:
        raise UserError(
            "objective=align trains each layer on its own, and has no pipeline. Use pipeline_model_parallel_size=1; "
            "tensor and context parallelism share out its memory."
        )
    teacher = teacher_config(config)
    if (
        "E" in teacher.model.pattern.trunk
        and parallel.tensor_model_parallel_size > 1
        and not parallel.sequence_parallel
    ):
        raise UserError(f"The teacher {name} has experts, so tensor_model_parallel_size needs sequence_parallel=true.")
    try:
        ModelShape.from_model(teacher.model).check_seq_length(config.training.seq_length)
        check_layout(teacher, ranks)
    except UserError as error:
        raise UserError(f"The teacher {name} takes the student's layout, and for it {error}") from None
