"""What Triton's compiler makes of our kernels at the main job's sizes, and the guard for gfx942's stores."""

import json
import subprocess
import sys

import pytest
from support import ROOT

from primus_hybrid.compat.store_hazard import has_store_hazard

MODEL = ["hylo_llama_kda_1B_BF16-pretrain.yaml", "hybrid_layer_pattern=KM+E", "mamba_num_groups=8"]
MODEL += ["num_experts=16", "moe_router_topk=2", "moe_ffn_hidden_size=768"]
WALKING = ("conv_split_kernel", "running_decay_kernel")
STREAMING = (*WALKING, "norm_kernel", "skip_gate_norm_kernel", "spread_groups_kernel", "swiglu_kernel")
STORE = "\tbuffer_store_dwordx4 v[4:7], v1, s[0:3], 0 offen\n"


def share_of_narrow_accesses(bytes_by_width):
    return sum(total for width, total in bytes_by_width.items() if int(width) < 8) / sum(bytes_by_width.values())


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("target", ["gfx942", "sm90"])
def test_our_kernels_fit_the_gpu_and_are_bound_by_its_memory(target, tmp_path):
    command = [sys.executable, ROOT / "tools/kernel_stats", target, *MODEL, "--only", "primus_hybrid"]
    done = subprocess.run([*command, "--json", tmp_path / "figures"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    kernels = json.loads((tmp_path / "figures").read_text())
    assert {it["name"] for it in kernels} >= set(STREAMING)
    for it in kernels:
        assembly, name = it.pop("assembly"), it["name"]
        moved = it["loop_bytes_by_width"] or it["bytes_by_width"]
        assert it["spilled_bytes"] == 0 and it["programs_that_fit"] >= 1, it
        assert not (target == "gfx942" and has_store_hazard(assembly)), it
        if name in STREAMING:
            # A token's position or a head's step size is one value, beside the activations' 16 bytes.
            assert share_of_narrow_accesses(moved) <= 1 / 5, it
            # Either GPU issues about 10 instructions in the time in which it moves a byte for each thread.
            assert it["loop_instructions"] <= 10 * sum(moved.values()), it
        if name in WALKING:
            assert 0 < it["loop_instructions_per_element"] <= 70 and it["loop_barriers"] == 0, it
        if name.endswith("norm_kernel") and "sums" in it["tensors"]:
            assert it["programs_that_fit"] >= 2, it
        if name == "grouped_weight_gradient_kernel":
            assert it["programs_that_fit"] >= 2 and list(it["bytes_by_width"]) == ["16"], it


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ("\tv_pk_mul_f32 v[6:7], v[8:9], v[10:11]\n", True),
        ("\ts_nop 1\n\tv_mov_b32_e32 v4, 0 ; a comment\n", True),
        ("\ts_cbranch_execz .LBB0_2\n\ts_endpgm\n.LBB0_2:\n\tv_mov_b32_e32 v7, 0\n", True),
        ("\ts_branch .LBB0_1\n", True),
        ("\ts_waitcnt lgkmcnt(0)\n\tv_mov_b32_e32 v4, 0\n", True),
        ("\ts_waitcnt vmcnt(0)\n\tv_mov_b32_e32 v4, 0\n", False),
        ("\ts_nop 7\n\tv_mov_b32_e32 v4, 0\n", False),
        ("\tv_add_f32_e32 v8, v4, v5\n\tv_mov_b32_e32 v40, 0\n\tv_accvgpr_write_b32 a4, v0\n", False),
        ("\tbuffer_store_dwordx4 v[4:7], v2, s[0:3], 0 offen\n", False),
        ("\ts_endpgm\n\tv_mov_b32_e32 v4, 0\n", False),
    ],
    ids=[
        "at once",
        "soon",
        "on a branch",
        "in the next turn",
        "other wait",
        "waited",
        "late",
        "read",
        "stored",
        "ended",
    ],
)
def test_a_store_whose_registers_are_overwritten_is_found(after, expected):
    assert has_store_hazard(f".LBB0_1:\n\tv_mov_b32_e32 v5, 1\n{STORE}{after}") == expected


def test_a_narrow_store_is_safe():
    assert not has_store_hazard("\tbuffer_store_dwordx2 v[4:5], v1, s[0:3], 0 offen\n\tv_mov_b32_e32 v4, 0\n")
