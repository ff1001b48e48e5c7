"""FP8 products against torchao's and torch's own, and the casts that travel with a tensor."""

import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support import ROOT

from primus_hybrid.compat.scaled_mm import scaled_mm
from primus_hybrid.errors import UserError
from primus_hybrid.kernels import load_kernels
from primus_hybrid.kernels.check import check_kernels, relative_error
from primus_hybrid.kernels.chunked import ChunkedKernels
from primus_hybrid.kernels.fp8 import EmulatedFp8, fp8_format, take_cast, with_cast

E4M3, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


def matrices(tokens=48):
    """Tokens differ in size a hundredfold, as their gradients do."""
    generator = torch.Generator().manual_seed(0)
    x, weight, d_out = (torch.randn(shape, generator=generator) for shape in ((tokens, 64), (80, 64), (tokens, 80)))
    sizes = torch.logspace(-1, 1, tokens)[:, None]
    return (x * sizes).requires_grad_(), (weight * 0.02).requires_grad_(), d_out * sizes.flip(0) * 1e-6


def with_gradients(out, x, weight, d_out):
    return [out.detach(), *torch.autograd.grad(out, (x, weight), d_out)]


def ours(x, weight, d_out, rows=80, dtype=E4M3):
    return with_gradients(torch.cat(load_kernels("chunked").fp8_linear(x, weight, rows, dtype), 1), x, weight, d_out)


@pytest.mark.slow
@pytest.mark.extended
def test_all_three_products_are_those_of_torchaos_rowwise_recipe(tmp_path):
    """torchao stays out of the environment, where transformers would import it into every test."""
    install = ["uv", "pip", "install", "--quiet", "--no-deps", "--python", sys.executable, "--target", tmp_path]
    subprocess.run([*install, "torchao==0.18.0"], check=True, cwd=tmp_path)
    subprocess.run(
        [sys.executable, __file__], check=True, env=os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}/tests:{ROOT}"}
    )


def compare_with_torchao():
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear

    x, weight, d_out = matrices()
    plain = torch.nn.Linear(64, 80, bias=False)
    plain.weight = torch.nn.Parameter(weight.detach())
    linear = Float8Linear.from_float(plain, replace(Float8LinearConfig.from_recipe_name("rowwise"), emulate=True))
    theirs, exact = (with_gradients(module(x), x, module.weight, d_out) for module in (linear, plain))
    # Only values that underflow may differ, since it scales a transposed matrix by column and we scale it whole.
    for actual, rounded, right, bound in zip(ours(x, weight, d_out), theirs, exact, (1e-6, 1e-4, 2e-3), strict=True):
        assert relative_error(actual, rounded) < bound
        assert 0.02 < relative_error(actual, right) < 0.05


@pytest.mark.parametrize("dtype", [E4M3, FNUZ])
@pytest.mark.parametrize("tokens", [1, 37])
def test_precise_rows_are_not_rounded_at_any_length(tokens, dtype):
    x, weight, d_out = matrices(tokens)
    out, d_x, d_weight = ours(x, weight, d_out, 64, dtype)
    right = with_gradients(x @ weight.T, x, weight, d_out)
    assert relative_error(out[:, 64:], right[0][:, 64:]) < 1e-6 > relative_error(d_weight[64:], right[2][64:])
    assert all(0.01 < relative_error(*pair) < 0.06 for pair in zip((out, d_x, d_weight), right, strict=True))


@pytest.mark.parametrize(("dtype", "largest"), [(E4M3, 448), (FNUZ, 240)])
def test_a_row_fills_the_format_without_leaving_it(dtype, largest):
    x = torch.tensor([[largest, 1], [largest + 1, 1], [0, 0], [1e-20, 0], [-3e38, 1]])
    cast = EmulatedFp8().rows(x, dtype)
    peaks = cast.values.float().abs().amax(1)
    assert cast.scales[:2, 0].tolist() == [1, 2] and peaks[2] == 0
    assert all(largest / 2 <= peak <= largest for peak in peaks[[0, 1, 3, 4]])


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_is_not_hidden(fault):
    x, weight, d_out = matrices()
    x.detach()[3, 5] = fault
    out, _, d_weight = ours(x, weight, d_out)
    assert not out[3].isfinite().any() and out[4].isfinite().all() and not d_weight.isfinite().all()


def test_torchs_product_is_called_with_the_right_scales():
    x, weight, d_out = (matrix.detach() for matrix in matrices())
    fp8 = EmulatedFp8()
    x, weight, d_out = (fp8.rows(matrix, E4M3) for matrix in (x, weight, d_out))
    for left, right in ((x, weight), (d_out, fp8.transposed(weight)), (fp8.transposed(d_out), fp8.transposed(x))):
        product = scaled_mm(left.values, left.scales, right.values, right.scales, torch.float32, False)
        assert relative_error(product, fp8.product(left, right, torch.float32)) < 1e-5


def test_a_cast_is_used_only_for_the_values_that_it_was_made_from():
    def sent():
        x = torch.ones(4, 1, 16)
        return with_cast(x, EmulatedFp8().rows(x[:, 0], E4M3))

    assert take_cast(sent().flatten(0, 1)) is not None
    assert [take_cast(x) for x in (sent().mul_(2), sent()[:2], sent().transpose(0, 2), sent() + 0)] == [None] * 4


def test_the_check_finds_a_wrong_cast_behind_a_right_output():
    class Casting(ChunkedKernels):
        def swiglu(self, x, limit=None):
            out = super().swiglu(x, limit).clone()
            return with_cast(out, EmulatedFp8().rows(out.detach().flatten(0, 1) * self.factor, E4M3))

    for Casting.factor, ok in ((1, True), (2, False)):
        assert check_kernels(Casting(), torch.device("cpu"), torch.float32, ["swiglu"])[0].ok == ok


@pytest.mark.parametrize(
    ("hip", "gpu", "expected"),
    [
        ("7.0", {"gcnArchName": "gfx942:sramecc+:xnack-"}, FNUZ),
        ("7.0", {"gcnArchName": "gfx950:sramecc+:xnack-"}, E4M3),
        ("7.0", {"gcnArchName": "gfx1151"}, None),
        (None, {"major": 9, "minor": 0}, E4M3),
        (None, {"major": 8, "minor": 0}, None),
    ],
)
def test_each_gpu_gets_its_own_format(monkeypatch, hip, gpu, expected):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name="this one", **gpu))
    if expected:
        assert fp8_format(torch.device("cuda")) == expected
    else:
        with pytest.raises(UserError, match="this one does not"):
            fp8_format(torch.device("cuda"))


if __name__ == "__main__":
    compare_with_torchao()
