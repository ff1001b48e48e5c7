"""All that the planner refuses before a rank starts."""

from primus_hybrid.config import Config
from primus_hybrid.errors import UserError
from primus_hybrid.planning.frozen import rate_multipliers, trained_parameters
from primus_hybrid.planning.layout import check_layout
from primus_hybrid.planning.teacher import check_teacher_layout
from primus_hybrid.shapes import ModelShape


def check_run(config: Config, ranks: int) -> None:
    """The length and the layout of the model and of its teacher, and the patterns that name tensors."""
    ModelShape.from_model(config.model).check_seq_length(config.training.seq_length)
    check_layout(config, ranks)
    if config.training.teacher:
        check_teacher_layout(config, ranks)
    rate_multipliers(config)
    if config.optimizer.freeze and not trained_parameters(config):
        raise UserError(f"freeze={','.join(config.optimizer.freeze)} leaves nothing to train. Name fewer tensors.")
