"""What each objective needs of a run. The checks, the planner and the ranks read that, and not its name."""

from dataclasses import dataclass

NEXT_TOKEN, ALIGN, DISTILL = "next_token", "align", "distill"


@dataclass(frozen=True)
class Needs:
    layerwise: bool = False
    """Each new mixer learns alone, from the teacher's residual stream. All else is frozen, and no head runs."""
    teacher_logits: bool = False
    """The head takes a KL divergence, so the teacher's stream travels to the last stage beside the student's."""
    own_head_gradient: bool = False
    """The loss may scale the cross-entropy, so the head's gradient cannot go straight to the fp32 buffer."""

    @property
    def teacher(self) -> bool:
        return self.layerwise or self.teacher_logits


OBJECTIVES = {
    NEXT_TOKEN: Needs(),
    ALIGN: Needs(layerwise=True),
    DISTILL: Needs(teacher_logits=True),
}


def needs_of(objective: str) -> Needs:
    """Any other name is that of a program's own `Objective`."""
    return OBJECTIVES.get(objective, Needs(own_head_gradient=True))
