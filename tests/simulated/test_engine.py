"""Transformer Engine's own Python on the simulated GPU. Only its compiled extension is a stand-in."""

import shutil
import subprocess
import sys

import pytest
from simulated_runs import MARKS, TINY, forked, planned_over_allocated, two_steps

pytestmark = [
    *MARKS,
    pytest.mark.extended,
    pytest.mark.skipif(not shutil.which("uv"), reason="needs uv to fetch Transformer Engine"),
]
AMD, NEWEST = "2.15.0.dev0", "2.21.0"
IMPORTED_BY_IT = ["onnx==1.24.0", "onnxscript==0.7.2", "onnx-ir==1.2.0", "ml-dtypes==0.7.0"]
ALL_LAYERS = [*TINY, "model=ling_tiny", "hybrid_layer_pattern=KGM+*-E/+E", "global_batch_size=2"]
ENGINE = "transformer_impl=transformer_engine"
COUNT_PRODUCTS = """
import transformer_engine_torch as extension
def announced(name):
    product = getattr(extension, name)
    def announce(a, *rest, **named):
        print(name, "fp8" if hasattr(a[0] if isinstance(a, list) else a, "_fp8_dtype") else "bf16")
        return product(a, *rest, **named)
    setattr(extension, name, announce)
announced("generic_gemm"), announced("te_general_grouped_gemm")
"""


@pytest.fixture(scope="session")
def engines(tmp_path_factory):
    def folder(version):
        site = tmp_path_factory.getbasetemp() / f"engine-{version}"
        if not site.exists():
            # AMD's container has a prerelease that is not on PyPI. The release that followed it takes its name here.
            release = version.removesuffix(".dev0")
            install = ["uv", "pip", "install", "--quiet", "--no-deps", "--python", sys.executable, "--target", site]
            subprocess.run([*install, f"transformer-engine=={release}", *IMPORTED_BY_IT], check=True, cwd=site.parent)
            metadata = site / f"transformer_engine-{release}.dist-info/METADATA"
            text = metadata.read_text().replace(f"\nVersion: {release}\n", f"\nVersion: {version}\n")
            metadata.unlink()  # It may be a link into uv's cache.
            metadata.write_text(text)
        return [site]

    return folder


@pytest.mark.parametrize("version", [AMD, NEWEST])
class TestEachVersion:
    @pytest.mark.parametrize("precision", ["bf16", "fp8"])
    @pytest.mark.parametrize("recompute", ["null", "full"])
    def test_it_trains(self, engines, version, precision, recompute):
        words = [*ALL_LAYERS, ENGINE, f"precision={precision}", f"recompute_granularity={recompute}"]
        run = two_steps(*words, first=COUNT_PRODUCTS, packages=engines(version))
        run.assert_sound(expert_layers=4 if recompute == "full" else 2)
        assert f"generic_gemm {precision}" in run.result.out and f"grouped_gemm {precision}" in run.result.out

    def test_it_is_left_unused_unless_it_is_asked_for(self, engines, version):
        run = two_steps(*ALL_LAYERS, first=COUNT_PRODUCTS, packages=engines(version))
        assert "_gemm" not in run.assert_sound(expert_layers=2).result.out

    def test_its_checkpoints_hold_the_same_tensors_as_ours(self, engines, version, tmp_path):
        words = [*ALL_LAYERS, f"run_dir={tmp_path}", "save_checkpoints=true", "train_iters=3", "exit_interval=1"]
        for step, settings in enumerate([[ENGINE, "precision=fp8"], ["transformer_impl=local"], [ENGINE]], 1):
            run = two_steps(*words, *settings, packages=engines(version))
            assert [entry["step"] for entry in run.steps] == [step], run.result.ok.out


NEW_GROUPS = """
from megatron.core import parallel_state
from primus_hybrid import build_model, load_config
from primus_hybrid.model import runtime
build_model(load_config("quickstart"))
runtime._current_layout = None
"""


def test_groups_can_be_formed_again_under_amds_version(engines):
    forked(first=NEW_GROUPS + 'build_model(load_config("quickstart"))', packages=engines(AMD)).result.ok


def test_allowing_prereleases_is_still_needed(engines):
    result = forked(first=NEW_GROUPS + "parallel_state.destroy_model_parallel()", packages=engines(AMD)).result
    assert "AttributeError" in result.out and "AUTOCAST_DEPTH" in result.out


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_under_tensor_and_expert_parallelism(engines, precision):
    words = ["tensor_model_parallel_size=2", "expert_model_parallel_size=2", "global_batch_size=8"]
    run = two_steps(*ALL_LAYERS, ENGINE, *words, f"precision={precision}", alone=8, packages=engines(NEWEST))
    run.assert_sound(expert_layers=2)


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_planned_memory(engines, precision):
    words = ["hylo_llama_kda_1B_BF16-pretrain", "mock_data=true", f"precision={precision}"]
    words += ["micro_batch_size=1", "global_batch_size=2", ENGINE]
    run = two_steps(*words, packages=engines(NEWEST)).assert_sound()
    assert 1.00 <= planned_over_allocated(run, *words) <= 1.03
