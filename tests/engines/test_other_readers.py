"""SGLang's parser and transformers 4 find the model that was exported, or refuse the folder."""

import json
import os
import subprocess

import pytest
import torch
from convert_cases import our_model, random_ids, random_weights
from in_vllm import ENVIRONMENT, HERE
from stock_cases import CASES, STOCK, export_all

from primus_hybrid import export
from primus_hybrid.convert.hf.forms import choose_form

SGLANG, TRANSFORMERS_4 = (HERE.parents[1] / f".venv-{name}/bin/python" for name in ("sglang", "transformers4"))
TRANSFORMERS_5 = HERE.parents[1] / ".venv-vllm/bin/python"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.extended,
    pytest.mark.skipif(not (SGLANG.exists() and TRANSFORMERS_4.exists()), reason="needs engines: run .ci/engines"),
]


def run(python, driver, result, folders):
    environment = os.environ | ENVIRONMENT | {"TRITON_INTERPRET": "0", "TORCHDYNAMO_DISABLE": "1"}
    environment |= {"HF_MODULES_CACHE": str(result.parent / "modules"), "PYTHONPATH": ""}
    done = subprocess.run([python, HERE / driver, result, *folders], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stderr


def test_sglang_reads_the_model_or_refuses_it(tmp_path):
    folders = export_all(tmp_path, CASES)
    log = run(SGLANG, "sglang_driver.py", tmp_path / "parsed.json", folders.values())
    parsed = json.loads((tmp_path / "parsed.json").read_text())
    assert "SGLang's class for bailing_hybrid needs layernorm_epsilon=1e-6" in log
    for name, case in CASES.items():
        found, model = parsed[str(folders[name])], choose_form(case.config.model).model
        if "SGLang" not in case.servers:
            # It has no class for the first, and its loader fails on the second's shapes.
            assert "refusal" in found or name in ("OLMo", "Granite, narrow heads"), name
            continue
        assert found.get("context") == 256, (name, found)
        mixers = model.pattern.trunk if case.model_type in ("mamba2", "nemotron_h") else model.pattern.trunk[0::2]
        if set(mixers) != {"*"}:
            assert found["attention_layers"] == [at for at, mixer in enumerate(mixers) if mixer in "+*"], name
        if case.model_type == "bailing_hybrid":
            assert found["head_dim"] == found["v_head_dim"] == case.config.model.linear_value_head_dim, name
            assert found["use_mla_nope"] == (model.rope_type == "none"), name
        if model.rope_type != "none" and case.model_type not in ("mamba2", "kimi_linear"):
            assert (found["base"], found["rotated_share"]) == (model.rotary_base, model.rotary_percent), name
            assert found["scaling"].get("factor", 1) == model.rotary_scaling_factor, name


def test_transformers_4_computes_our_logits_or_refuses(tmp_path):
    folders = export_all(tmp_path, CASES)
    run(TRANSFORMERS_4, "transformers_driver.py", tmp_path / "logits.pt", folders.values())
    results = torch.load(tmp_path / "logits.pt")
    loaded = [name for name in CASES if "logits" in results[str(folders[name])]]
    for name in loaded:
        config = CASES[name].config
        with torch.no_grad():
            ours = our_model(config, random_weights(config)).logits(random_ids())
        assert (results[str(folders[name])]["logits"] - ours).abs().max() < 1e-4, name
    its_classes = ("llama", "qwen2", "qwen3", "qwen3_next")
    expected = [name for name, case in STOCK.items() if case.model_type in its_classes]
    assert {*expected, "Granite", "Granite, RoPE", "Mamba2, one group"} <= set(loaded)
    assert "mamba_num_groups=1" in results[str(folders["Mamba2 with MLPs"])]["refusal"]


def test_smollm2_has_the_same_loss_in_both_versions(tmp_path):
    export("HuggingFaceTB/SmolLM2-135M", tmp_path / "run", to="checkpoint", verify=False)
    export(tmp_path / "run", tmp_path / "hf", dtype="fp32", verify=False)
    losses = []
    for python in (TRANSFORMERS_4, TRANSFORMERS_5):
        run(python, "transformers_driver.py", tmp_path / "loss.pt", [tmp_path / "hf"])
        losses.append(torch.load(tmp_path / "loss.pt")[str(tmp_path / "hf")]["loss"])
    assert losses[0] == pytest.approx(losses[1], abs=1e-5) and losses[0] < 1
