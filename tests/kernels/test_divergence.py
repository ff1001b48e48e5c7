"""The KL divergence by slices, against torch's on whole logits."""

import pytest
import torch
import torch.nn.functional as F

from primus_hybrid.kernels import divergence
from primus_hybrid.kernels.divergence import Projection, linear_divergence


@pytest.mark.parametrize("ce_weight", [0, 0.3, 1])
@pytest.mark.parametrize("teacher_ids", [50, 41])
@pytest.mark.parametrize("head_is_frozen", [False, True])
def test_value_and_gradients_are_those_of_the_plain_formula(monkeypatch, ce_weight, teacher_ids, head_is_frozen):
    monkeypatch.setattr(divergence, "slice_tokens", lambda *_: 16)
    torch.manual_seed(0)
    hidden, head, wider, other_head = (torch.randn(size).double() for size in ((37, 8), (64, 8), (37, 12), (64, 12)))
    inputs = [x.requires_grad_() for x in (hidden, head)[: 2 - head_is_frozen]]
    labels, weights = torch.randint(50, (37,)), torch.rand(37).double() * (torch.rand(37) < 0.7)
    log_q, p = (hidden @ head[:50].T).log_softmax(-1), (wider @ other_head[:teacher_ids].T).softmax(-1)
    kl = F.kl_div(log_q, F.pad(p, (0, 50 - teacher_ids)), reduction="none").sum(-1)
    ce = F.nll_loss(log_q, labels, reduction="none")
    right = (((1 - ce_weight) * kl + ce_weight * ce) * weights).sum()

    student, teacher = Projection(hidden, head, 50), Projection(wider, other_head, teacher_ids)
    found = linear_divergence(student, teacher, labels, weights, ce_weight)
    torch.testing.assert_close(found, (right, kl, ce))
    torch.testing.assert_close(torch.autograd.grad(3 * found[0], inputs), torch.autograd.grad(3 * right, inputs))


def test_a_student_that_equals_its_teacher_has_no_divergence_and_no_gradient():
    hidden, head = (20 * torch.randn(9, 8)).requires_grad_(), torch.randn(32, 8)
    teacher = Projection(hidden.detach(), head, 30)
    total, *_ = linear_divergence(Projection(hidden, head, 30), teacher, torch.zeros(9).long(), torch.ones(9))
    assert total == 0
    assert not torch.autograd.grad(total, hidden)[0].any()
