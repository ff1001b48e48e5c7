"""The recipe: from a planned config to this rank's part of the model, its optimizer and its objective.

`build` is the place to begin reading. Each of its steps is one module beside this one.
"""

from collections.abc import Callable
from dataclasses import dataclass

from primus_hybrid.checkpoint import Checkpoint
from primus_hybrid.config.objectives import ALIGN, DISTILL
from primus_hybrid.kernels.check import KernelCheck
from primus_hybrid.model.kernel_check import require_right_kernels
from primus_hybrid.model.model import ParallelModel
from primus_hybrid.model.objectives import Objective
from primus_hybrid.model.objectives.align import Align
from primus_hybrid.model.objectives.distill import Distill
from primus_hybrid.model.optimizer import Optimizer
from primus_hybrid.model.runtime import start_runtime
from primus_hybrid.model.teacher import Teacher
from primus_hybrid.planning.plan import Plan

TAUGHT_OBJECTIVES = {ALIGN: Align, DISTILL: Distill}


@dataclass(frozen=True)
class Built:
    model: ParallelModel
    optimizer: Optimizer
    objective: Objective
    kernel_checks: list[KernelCheck]


def build(
    plan: Plan,
    objective: Objective,
    teacher: Teacher | None = None,
    checkpoint: Checkpoint | None = None,
    with_optimizer_state: bool = False,
    has_conversations: bool = False,
    on_model: Callable[[ParallelModel], None] = lambda model: None,
) -> Built:
    """All ranks call this together. Without a checkpoint, the weights get their initial values."""
    config = plan.config

    # The device, the kernels, and the process groups of tensor, pipeline, context, expert and data parallelism.
    runtime = start_runtime(config)

    # On a GPU, each kernel is compared with its reference before the model takes the memory.
    checks = []
    if runtime.device.type == "cuda":
        checks += require_right_kernels(config, runtime, objective.loss, has_conversations)
        if teacher:
            checks += require_right_kernels(*teacher.setting(config, runtime), None, has_conversations)

    # A teacher is a second, frozen stack in the same layout.
    if teacher:
        objective = TAUGHT_OBJECTIVES[config.training.objective](config, teacher.build(config, runtime))

    # One Megatron-Core `HybridModel` for each pipeline stage of this rank. Its layers split their heads over TP,
    # their tokens over CP and their experts over EP.
    model = ParallelModel(config, runtime)
    on_model(model)

    # Data parallelism wraps each stage. The fp32 master weights and AdamW's or Muon's state are sharded over it.
    optimizer = Optimizer(model)
    if checkpoint:
        optimizer.load(checkpoint, with_optimizer_state)
    else:
        optimizer.fill(model.initial_values)
    return Built(model, optimizer, objective, checks)
