"""Whether runs have validation losses, and whether those can be compared."""

from primus_hybrid.config.schema import Config, bare_name
from primus_hybrid.errors import UserError

SAME_MEASURE = (
    *("data.valid_data_path", "data.split", "data.tokenizer_model", "data.eod_mask_loss", "data.reset_at_documents"),
    *("training.seq_length", "training.eval_samples"),
)
"""Validation losses that differ in one of these are not the same quantity."""
_BLEND = ("data.train_data_path", "data.blend_schedule")
"""They decide what a `split` validates on."""


def require_validation(config: Config, purpose: str) -> None:
    data = config.data
    if data.mock_data or not (data.valid_data_path or any(data.split[1:2])):
        raise UserError(f"{purpose} needs validation data. Give train_data_path, and valid_data_path or split=99,1.")
    if not config.training.eval_samples:
        raise UserError(f"{purpose} needs validation data, but none of it is read. Give eval_samples above 0.")


def other_measure(first: Config, second: Config) -> str | None:
    """The name of a setting by which the two runs' losses measure different things."""
    names = SAME_MEASURE if first.data.valid_data_path else (*SAME_MEASURE, *_BLEND)
    return next((bare_name(name) for name in names if first[name] != second[name]), None)
