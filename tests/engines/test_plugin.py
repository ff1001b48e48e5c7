"""The vLLM plugin computes what transformers computes from the same native export, or refuses."""

import json

import torch
from convert_cases import tiny_config
from in_vllm import NEEDS_VLLM, Case, compare_in_vllm
from plugin_cases import STACKS, export, stack
from safetensors.torch import load_file, save_file
from support import ROOT

pytestmark = NEEDS_VLLM
TINY = sorted(path.stem for path in (ROOT / "primus_hybrid/presets/model").glob("*_tiny.yaml"))


def run(cases):
    """All in one call, which imports vLLM once."""
    outcomes = dict(zip(cases, compare_in_vllm(list(cases.values())), strict=True))
    print(*outcomes.items(), sep="\n")
    return outcomes


def assert_all_agree(outcomes):
    assert outcomes
    assert not {name: outcome for name, outcome in outcomes.items() if outcome.refusal or outcome.error >= 1e-4}


def test_every_tiny_preset(tmp_path):
    assert_all_agree(run({name: Case(export(tiny_config(name), tmp_path / name)) for name in TINY}))


def test_every_option(tmp_path):
    assert_all_agree(run({name: Case(export(stack(name), tmp_path / name)) for name in STACKS}))


def test_every_option_on_two_ranks(tmp_path):
    """The stacks that are left out have no layer or option that the others lack."""
    names = [name for name in STACKS if not name.startswith("only")]
    assert_all_agree(run({name: Case(export(stack(name), tmp_path / name), 2) for name in names}))


def test_a_request_goes_on_from_a_cached_prefix(tmp_path):
    """KDA saves its state in the midst of a prefill, which takes vLLM's own kernels."""
    options = {"enable_prefix_caching": True, "block_size": 32}
    names = ("gated attention", "latent experts", "only windows", "narrow KDA keys")
    outcomes = run({name: Case(export(stack(name), tmp_path / name), 1, options, interpret_kda=True) for name in names})
    assert_all_agree(outcomes)
    assert all(outcome.cached_tokens >= 64 for outcome in outcomes.values())


def test_torch_compile_traces_every_layer(tmp_path):
    """vLLM compiles a model as one graph, so anything that cannot be traced raises."""
    options = {"enforce_eager": False, "compilation_config": {"mode": 2, "backend": "eager", "custom_ops": ["none"]}}
    names = ("every mixer", "limits and groups")
    assert_all_agree(run({name: Case(export(stack(name), tmp_path / name), options=options) for name in names}))


def test_inductor_keeps_the_multipliers(tmp_path):
    options = {"enforce_eager": False, "compilation_config": {"backend": "inductor", "custom_ops": ["none"]}}
    config = tiny_config("llama_tiny", "*-", residual_multiplier=0.22, embedding_multiplier=3.0, logits_scaling=2.0)
    assert_all_agree(run({"multipliers": Case(export(config, tmp_path / "model"), options=options)}))


def test_refusals_name_their_cause(tmp_path):
    def edited(name, config=lambda fields: None, tensors=lambda stored: None):
        folder = export(stack("every mixer"), tmp_path / name)
        fields, stored = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
        config(fields)
        tensors(stored)
        (folder / "config.json").write_text(json.dumps(fields))
        save_file({name: tensor.clone() for name, tensor in stored.items()}, folder / "edited", {"format": "pt"})
        (folder / "edited").replace(folder / "model.safetensors")
        return Case(folder)

    plain, matrix = edited("plain").folder, "model.layers.1.module.k_proj.weight"
    lookup = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3}
    cases = {
        "attention_sinks is not known": edited("new", lambda c: c["settings"].update(attention_sinks=True)),
        "linear_conv_kernel_dim=8": edited("wide", lambda c: c["settings"].update(linear_conv_kernel_dim=8)),
        "derived.soft_cap": edited("derived", lambda c: c["derived"].update(soft_cap=30)),
        "rope_parameters.truncate": edited("rope", lambda c: c["derived"]["rope_parameters"].update(truncate=False)),
        "rope_theta is read only": edited("top", lambda c: c.update(rope_theta=10.0)),
        f"{matrix} is missing": edited("missing", tensors=lambda t: t.pop(matrix)),
        f"{matrix} is (64, 32)": edited("large", tensors=lambda t: t.update({matrix: torch.ones(64, 32)})),
        "lm_head.bias has no place": edited("bias", tensors=lambda t: t.update({"lm_head.bias": torch.ones(257)})),
        "linear_num_key_heads=4": Case(plain, tensor_parallel_size=3),
        "cannot change rope_scaling": Case(plain, options={"hf_overrides": {"rope_scaling": {"rope_type": "default"}}}),
        "--speculative-config": Case(plain, options={"speculative_config": lookup}),
        "--enable-lora": Case(plain, options={"enable_lora": True}),
        "--mamba-ssm-cache-dtype": Case(plain, options={"mamba_ssm_cache_dtype": "int8"}),
        "--kv-cache-dtype": Case(plain, options={"kv_cache_dtype": "fp8"}),
        "--block-size": Case(
            export(tiny_config("gdn_tiny", "G-"), tmp_path / "gdn"),
            options={"enable_prefix_caching": True, "block_size": 32},
        ),
        "Pipeline parallelism": Case(
            plain, options={"pipeline_parallel_size": 2, "distributed_executor_backend": "mp"}
        ),
    }
    assert not {words: outcome for words, outcome in run(cases).items() if words not in (outcome.refusal or "")}
