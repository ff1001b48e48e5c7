"""The counter on cases worked by hand, and the counts that the models must not creep back from."""

import json

import pytest
import torch
import triton
import triton.language as tl
from support import cli, on_ranks

from primus_hybrid import load_config
from primus_hybrid.bench import counted_models
from primus_hybrid.bench.counter import Counter, accumulate_in_main_grad, count_micro_batch
from primus_hybrid.compat.flash_attention import can_run_packed, packed_flash_attention
from primus_hybrid.shapes import ModelShape

# Launches, and GB outside matrix products, scans and attention, for 65,536 packed tokens on sm90.
TODAY = {"gdn_1B": (1201, 273.0), "hylo_llama_kda_1B": (1226, 430.0)}
BEFORE_FUSION = {"gdn_1B": (1619, 392.1), "hylo_llama_kda_1B": (1712, 751.4)}
"""By this counter at commit e30c4fe."""
LARGEST_SHARES = (0.8, 0.7)
"""Of each figure before fusion."""


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def launches(work, documents=()):
    with Counter(documents).as_a_gpu() as counter:
        work()
    return [(it.kind, it.bytes, it.flops) for it in counter.launches]


X, W, WIDE = meta(32, 16), meta(16, 48), meta(32, 48, dtype=torch.float32)
X8, W8 = meta(32, 16, dtype=torch.float8_e4m3fn), meta(48, 16, dtype=torch.float8_e4m3fn).T
SCALE, EXPERTS, ENDS = meta(dtype=torch.float32), meta(2, 16, 48), meta(2, dtype=torch.int32)
TOKENS = meta(3, dtype=torch.int64)
BY_HAND = {
    "views": (lambda: (X.T[2:].unsqueeze(0), X.split(8), torch.empty_like(X), X.contiguous()), []),
    "the host's work": (lambda: torch.ones(4) + 1, []),
    "a sum": (lambda: X + X, [("other", 3072, 0)]),
    "a strided copy": (lambda: X[:, :4].contiguous(), [("other", 512, 0)]),
    "a broadcast": (lambda: X * X[0].expand(32, 16), [("other", 2080, 0)]),
    "zeroing": (lambda: WIDE.zero_(), [("other", 6144, 0)]),
    "a look-up": (lambda: torch.embedding(X, TOKENS), [("other", 216, 0)]),
    "a product": (lambda: X @ W, [("products", 5632, 49152)]),
    "into fp32": (lambda: torch.addmm(WIDE, X, W, out_dtype=torch.float32, out=WIDE), [("products", 14848, 49152)]),
    "FP8": (lambda: torch._scaled_mm(X8, W8, SCALE, SCALE, out_dtype=torch.bfloat16), [("products", 4360, 49152)]),
    "experts": (lambda: torch._grouped_mm(X, EXPERTS, ENDS), [("products", 7176, 49152)]),
}


@pytest.mark.parametrize("name", BY_HAND)
def test_an_operator_counts_as_worked_by_hand(name):
    work, expected = BY_HAND[name]
    assert launches(work) == expected


@triton.jit
def _copy(source, target):
    tl.store(target, tl.load(source))


@triton.jit
def _multiply(left, right, out, ends):
    tl.store(out, tl.dot(tl.load(left), tl.load(right)))


def test_a_triton_kernel_counts_the_elements_that_it_is_given():
    assert launches(lambda: _copy[(1,)](X[:, :4], target=WIDE[:, :4])) == [("other", 768, 0)]
    assert launches(lambda: _multiply[(1,)](X, EXPERTS, WIDE, ENDS)) == [("products", 10248, 49152)]


def test_packed_attention_takes_the_gpus_branch_and_counts_each_documents_triangle():
    q = meta(5, 2, 8)
    ((kind, _, flops),) = launches(
        lambda: can_run_packed(q[None]) and packed_flash_attention(q, q, q, meta(3, dtype=torch.int32), 3, 1.0), (2, 3)
    )
    # 3 + 6 pairs of tokens, in 2 heads, each with a score and a weighted value of 8 multiply-adds.
    assert (kind, flops) == ("attention", 576)
    assert not q.is_cuda


def test_a_gradient_from_autograd_is_added_to_main_grad():
    weight = meta(16, 48).requires_grad_()
    accumulate_in_main_grad(weight)
    counts = count_micro_batch(lambda: (X @ weight).sum(), ())
    by_name = {kernel["name"]: (kernel["launches"], kernel["bytes"]) for kernel in counts["kernels"]}
    assert by_name["add_"] == (1, 7680)
    assert [part["flops"] for part in counts["passes"].values()] == [49152, 49152]


def count(experiment, rows, *overrides, target="sm90"):
    config = load_config(experiment, ["precision=bf16", *overrides])
    return on_ranks(1, counted_models.count, config, target, rows, False)[0]["ours"]


@pytest.mark.parametrize("model", TODAY)
def test_the_counts_do_not_creep_back(model):
    experiment = f"{model}_BF16-pretrain"
    counts = count(experiment, 65536 // load_config(experiment).training.seq_length)
    now = counts["launches"], counts["kinds"]["other"]["bytes"] / 1e9
    assert now == pytest.approx(TODAY[model], rel=0.002), "If these are lower, put them in the table and in the docs."
    for figure, before, share in zip(now, BEFORE_FUSION[model], LARGEST_SHARES, strict=True):
        assert round(figure / before, 3) <= share


@pytest.mark.parametrize("target", ["sm90", pytest.param("gfx942", marks=pytest.mark.slow)])
def test_flops_are_the_planners_where_there_is_no_scan(target):
    words = ["model=ling_tiny", "hybrid_layer_pattern=*E+-", "vocab_size=256", "reset_at_documents=false"]
    config = load_config("quickstart", [*words, "mock_data=true"])
    length = config.training.seq_length
    planned = ModelShape.from_model(config.model).flops_per_token(length) * 2 * length
    assert count("quickstart", 2, *words, "mock_data=true", target=target)["flops"] == pytest.approx(planned, rel=0.03)


def launches_of_24_more_experts(target, *overrides):
    words = ["model=kimi_linear_tiny", "hybrid_layer_pattern=E", "precision=bf16", *overrides]
    configs = (load_config("quickstart", [*words, f"num_experts={experts}"]) for experts in (8, 32))
    few, many = (counted_models.count(config, target, 2, False)["ours"]["launches"] for config in configs)
    return many - few


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm90", "gfx942"])
def test_launches_do_not_grow_with_the_experts(target):
    assert on_ranks(1, launches_of_24_more_experts, target) == [0]


@pytest.mark.slow
def test_a_loop_over_the_experts_shows():
    # Two matrices an expert, each in three products.
    assert on_ranks(1, launches_of_24_more_experts, "gfx942", "unfused=[experts]")[0] >= 24 * 6


@pytest.mark.slow
def test_the_command_counts_flas_model_beside_ours(tmp_path):
    words = ["quickstart", "model=gdn_tiny", "precision=bf16", "--tokens=512", "--target=gfx950", "--by-kernel"]
    run = cli("bench", "--counts", *words, "--json", cwd=tmp_path).ok
    report = json.loads(run.out)
    ours, theirs = report["ours"], report["fla"]
    assert (report["rows"], report["target"]) == (2, "gfx950") and report["documents"] > 2
    assert ours["flops"] == pytest.approx(theirs["flops"], rel=0.02)
    assert min(ours["kinds"]["scans"]["bytes"], theirs["kinds"]["scans"]["bytes"]) > 0
    assert sum(kernel["launches"] for kernel in ours["kernels"]) == ours["launches"]
    assert all(kernel["name"] in run.err for kernel in ours["kernels"] + theirs["kernels"])
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--counts quickstart --tokens 100", "multiple"),
        ("--counts quickstart seq_lenght=8", "seq_length"),
        ("--counts quickstart kernel_backend=chunked", "kernel_backend"),
        ("--counts quickstart --profile", "Leave out --profile"),
        ("small --by-kernel", "belongs to --counts"),
    ],
)
def test_a_mistake_is_refused(words, said):
    cli("bench", *words.split()).refused(said)
