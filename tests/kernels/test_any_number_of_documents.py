"""However many documents a micro-batch has, a scan launches only binaries that the check has launched."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

META = torch.device("meta")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm90", "gfx942"])
@pytest.mark.extended
def test_the_checks_layouts_launch_every_binary(target):
    done = subprocess.run([sys.executable, __file__, target], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    # On ROCm the usual layout alone must fall short, or the other layouts are not needed.
    assert done.stdout.split()[-1] == {"sm90": "usual", "gfx942": "all"}[target]


def compare(target):
    """Triton specialises each launch as it would on the GPU, and compiles nothing."""
    from triton.runtime.jit import JITFunction

    from primus_hybrid.bench.counted_models import pose_as
    from primus_hybrid.kernels import load_kernels
    from primus_hybrid.kernels.layouts import layouts_of
    from primus_hybrid.kernels.samples import Call, packed_documents
    from primus_hybrid.kernels.uses import Use

    def note(kernel, key, *_):
        launched.add((kernel.__name__, key))
        return SimpleNamespace(run=lambda *_: 0, launch_metadata=lambda *_: 0, function=0, packed_metadata=0)

    def binaries(call, documents):
        launched.clear()
        out = Call(call.method, (*call.arguments[:-1], documents)).run(kernels)
        torch.autograd.grad(out, call.leaves(), torch.empty_like(out))
        return set(launched)

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device=META, requires_grad=True)

    pose_as(target)
    JITFunction._do_compile, launched, kernels, needed = note, set(), load_kernels("fla"), "usual"
    for rows, length in ((1, 1024), (1, 6144), (8, 8192), (1, 131072)):
        packed = packed_documents(rows, length, META)
        x, by_head = empty(rows, length, 32, 128), empty(rows, length, 32, dtype=torch.float32)
        a, bias = empty(32, dtype=torch.float32), empty(32 * 128, dtype=torch.float32)
        for call in (
            Call("kda", (x, x, x, x, a, bias, None, by_head, packed)),
            Call("kda", (x, x, x, x, a, bias, -5.0, by_head, packed)),
            Call("delta_rule", (x, x, x, by_head, by_head, packed)),
            Call("state_space", (x, by_head, a, x[:, :, :8], x[:, :, :8], None, packed)),
        ):
            usual, *others = (binaries(call, it) for it in layouts_of(Use.of(call.method, *call.arguments), META))
            for size in (2, 21, 64, 300, 1000, length - 64):
                found = binaries(call, packed_documents(rows, length, META, (size,)))
                assert found and not (unchecked := found.difference(usual, *others)), (rows, length, size, unchecked)
                needed = needed if found <= usual else "all"
    print(needed)


if __name__ == "__main__":
    compare(sys.argv[1])
