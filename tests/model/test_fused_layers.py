"""The layers on interpreted fused kernels against the chunked ones, on two ranks. The scans are tested apart."""

from functools import cache, partial

import numpy as np
import pytest
from fake_samples import FakeSamples
from interpreted_ranks import passed_cases, run_cases

from primus_hybrid import load_config
from primus_hybrid.kernels.check import relative_error
from primus_hybrid.kernels.chunked import ChunkedKernels
from primus_hybrid.kernels.interface import SCANS

SMALL = ["hybrid_layer_pattern=KGM+*-/-", "hidden_size=32", "ffn_hidden_size=32", "vocab_size=40", "mock_data=true"]
SMALL += ["linear_num_key_heads=2", "linear_key_head_dim=16", "linear_value_head_dim=16", "mamba_num_groups=2"]
SMALL += ["q_lora_rank=32", "seq_length=16", "micro_batch_size=2", "global_batch_size=4", "init_method_std=0.2"]
SMALL += ["use_distributed_optimizer=false", "unfused=[optimizer]"]
TP, FP8 = "tensor_model_parallel_size=2", "precision=fp8"
ONE_MICRO_BATCH = "micro_batch_size=4"
LAYOUTS = {
    "dp": ["ddp_bucket_size=3000"],
    "tp+sp": [TP, "sequence_parallel=true", ONE_MICRO_BATCH],
    "cp,recompute": ["context_parallel_size=2", "recompute_granularity=full", ONE_MICRO_BATCH],
    "pp": ["pipeline_model_parallel_size=2"],
    "unfused": ["unfused=[gates,decay,mamba,residual,rope,loss,weight_gradients,optimizer]"],
}
OPTIONS = (
    "num_attention_heads=1",
    "kv_channels=32",
    "rotary_percent=0.25",
    "attention_windows=[5]",
    "qk_layernorm=true",
)
OPTIONS += ("layernorm_zero_centered_gamma=true", "attention_output_gate=true", "linear_allow_neg_eigval=true")
# With one Mamba2 head in a group, its norm would leave D hardly any gradient to compare.
OPTIONS += ("mamba_pre_norm=false", "mamba_head_dim=8", "mla_second_latent_norm=true")
BEYOND_THE_HEADS = ["context_parallel_size=2", "linear_cp_mode=chunkwise", ONE_MICRO_BATCH]


@pytest.mark.slow
def test_fused_layers_get_the_same_gradients_in_every_layout():
    assert passed_cases(__file__) == [*LAYOUTS, "options", "fp8"]


class Packed(FakeSamples):
    def read(self, first, count):
        rows = [np.random.default_rng(index) for index in range(first, first + count)]
        return np.stack([it.integers(40, size=17) for it in rows]), np.stack([it.random(17) < 0.2 for it in rows])


@cache
def gradients(*words):
    from primus_hybrid import build_model
    from primus_hybrid.model.optimizer import Optimizer
    from primus_hybrid.training.step import Stepper

    settings = dict(word.split("=") for word in (*SMALL, *words))
    model = build_model(load_config("quickstart", [f"{name}={value}" for name, value in settings.items()]))
    Stepper(model, Optimizer(model), Packed()).accumulate_gradients(1)
    return model.whole_tensors(lambda weight: weight.main_grad)


def errors(ours, right):
    assert ours.keys() == right.keys()
    return {name: relative_error(ours[name], right[name]) for name in right}


def fp8_casts_ride_along_and_change_nothing():
    from primus_hybrid.kernels import fp8
    from primus_hybrid.kernels.gpu.fp8 import TritonFp8

    take, taken, words = fp8.take_cast, [], (FP8, "kernel_backend=fla", "hybrid_layer_pattern=G--")
    TritonFp8.product = fp8.EmulatedFp8.product
    fp8.take_cast = lambda x: taken.append(cast := take(x)) or cast
    fused = gradients(*words)
    # Of six products' inputs and gradients, only those that the mixer's parts and the final norm hand back come uncast.
    assert [cast is None for cast in taken] == [False] * 6 + [True, False, False, False, False, True]
    fp8.take_cast = lambda x: None
    assert max(errors(fused, gradients(*words, "seed=1234")).values()) == 0
    fp8.take_cast = take


def same_gradients(words, model=()):
    found = errors(gradients("kernel_backend=fla", *model, *words), gradients(*model))
    assert max(found.values()) < 1e-4, (words, found)


def take_the_chunked_scans(kernels):
    for scan in SCANS:
        setattr(type(kernels), scan, getattr(ChunkedKernels, scan))


if __name__ == "__main__":
    cases = {name: partial(same_gradients, words) for name, words in LAYOUTS.items()}
    cases["options"] = partial(same_gradients, BEYOND_THE_HEADS, OPTIONS)
    run_cases(cases | {"fp8": fp8_casts_ride_along_and_change_nothing}, take_the_chunked_scans)
