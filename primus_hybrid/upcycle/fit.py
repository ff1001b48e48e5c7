"""A short alignment of one new mixer, which is long enough to tell the layers apart."""

import torch

from primus_hybrid.model.rates import SMALLEST_SCALE
from primus_hybrid.upcycle.alone import Alone
from primus_hybrid.upcycle.lesson import Lesson, rms
from primus_hybrid.upcycle.rates import BETAS, RATE, multiplier


def fit(student: Alone, lesson: Lesson) -> None:
    """One pass over the lesson, a sample a step, at a rate that falls to nothing."""
    tensors = {name: tensor for name, tensor in student.tensors.items() if name != "norm"}
    optimizer = torch.optim.Adam([{"params": [it]} for it in tensors.values()], betas=BETAS, eps=1e-12, fused=True)
    for at in range(len(lesson.x)):
        student.module.zero_grad()
        with torch.enable_grad():
            lesson[at : at + 1].error(student).backward()
        gradients = student.gradients()
        for (name, tensor), group in zip(tensors.items(), optimizer.param_groups, strict=True):
            tensor.grad, size = gradients[name], max(rms(tensor).item(), SMALLEST_SCALE)
            group["lr"] = RATE * multiplier(student.model.hybrid_layer_pattern, name) * size * (1 - at / len(lesson.x))
        optimizer.step()
