"""The comparison with vLLM tells a right answer from a wrong one, and both from a refusal."""

from convert_cases import random_weights, tiny_config
from in_vllm import NEEDS_VLLM, Case, compare_in_vllm

from primus_hybrid.convert.hf.export import write_hf

pytestmark = NEEDS_VLLM


def test_right_wrong_and_refused_are_told_apart(tmp_path):
    folder = tmp_path / "hf"
    write_hf(random_weights(tiny_config("llama_tiny")), None, folder, "fp32")
    right, sharded, wrong, refused = compare_in_vllm(
        [
            Case(folder),
            Case(folder, tensor_parallel_size=2),
            Case(folder, options={"hf_overrides": {"rms_norm_eps": 1e-3}}),
            Case(folder, options={"hf_overrides": {"hidden_act": "unheard_of"}}),
        ]
    )
    assert right.error < 1e-4 and right.refusal is None
    assert sharded.error < 1e-4
    assert wrong.error > 1e-2
    assert refused.error is None and "unheard_of" in refused.refusal
