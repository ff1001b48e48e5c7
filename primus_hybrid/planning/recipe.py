"""What the rule behind `auto` gives for a run, whatever the run itself has."""

from dataclasses import dataclass

from primus_hybrid.config import Config, step_law
from primus_hybrid.config.proportions import at_base_width


@dataclass(frozen=True)
class RuleValues:
    """`plan --json` prints them under these names."""

    name: str
    parameters: int
    """Under muP, those of the model at the base width."""
    tokens: int
    in_range: bool
    lr: float
    weight_decay: float
    global_batch_size: int


def rule_values(config: Config) -> RuleValues:
    training = config.training
    parameters = step_law.counted_parameters(at_base_width(config.model))
    tokens = training.train_tokens or config.tokens_after(training.train_iters or 0)
    return RuleValues(
        name=step_law.NAME,
        parameters=parameters,
        tokens=tokens,
        in_range=step_law.is_in_range(parameters, tokens),
        lr=step_law.learning_rate(parameters, tokens),
        weight_decay=step_law.WEIGHT_DECAY,
        global_batch_size=step_law.global_batch_size(tokens, training.seq_length),
    )
