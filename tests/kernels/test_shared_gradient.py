"""A split projection's gradient is right whoever reads its parts."""

import pytest
import torch

from primus_hybrid.kernels.shared_gradient import gradient_place, reshaped, split_projection


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.place = gradient_place(x)
        return x * x

    @staticmethod
    def backward(ctx, d_out):
        return torch.mul(2 * ctx.saved_tensors[0], d_out, out=ctx.place())


READERS = {
    "in place": lambda square, a, b, c: square(a).sum() + 3 * square(reshaped(b, 2, 3, 2, 2)).sum() + square(c).sum(),
    "one unused": lambda square, a, b, c: square(a).sum() + c.sin().sum(),
    "twice": lambda square, a, b, c: square(b).sum() + 5 * square(b).sum() + b.cos().sum(),
    "a slice": lambda square, a, b, c: square(b[..., 1:]).sum() + 2 * square(b).sum(),
    "mixed": lambda square, a, b, c: (square(a) + c).square().sum(),
}


@pytest.mark.parametrize("reader", READERS)
def test_it_is_autograds_own(reader):
    x = torch.randn(6, 1, 10, generator=torch.Generator().manual_seed(0), requires_grad=True)
    (right,) = torch.autograd.grad(READERS[reader](torch.square, *x.split([3, 4, 3], -1)), x)
    loss = READERS[reader](Square.apply, *split_projection(x * 1, [3, 4, 3]))
    (first,), (second,) = (torch.autograd.grad(loss * times, x, retain_graph=True) for times in (1, 2))
    torch.testing.assert_close((first, second), (right, 2 * right))


def test_parts_that_are_written_in_place_are_not_copied():
    loss = READERS["in place"](Square.apply, *split_projection(torch.ones(6, 1, 10, requires_grad=True), [3, 4, 3]))
    with torch.profiler.profile() as profile:
        loss.backward()
    (split,) = (event for event in profile.events() if event.name == "_SplitBackward")
    assert not {"aten::copy_", "aten::cat"} & {child.name for child in split.cpu_children}
