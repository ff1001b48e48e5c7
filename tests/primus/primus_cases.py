"""Primus's sample checkpoints, and others that torch's and Megatron's own code writes from them."""

import json
import shutil
import types
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from primus_hybrid.checkpoint.opening import open_primus_checkpoint
from primus_hybrid.model.loading import model_of

SAMPLES = Path(__file__).parent / "samples"
KDA = ["kda-torch-plain", "kda-torch-dist", "kda-torch_dist-dist"]
GDN = ["gdn-torch-buckets", "gdn-torch_dist-full"]
MAMBA = "mamba-torch-dist"
ITERATION = "iter_0000003"
MAIN = f"{ITERATION}/mp_rank_00/model_optim_rng.pt"
FLAT = f"{ITERATION}/mp_rank_00/distrib_optim.pt"
KINDS = ("weight", "exp_avg", "exp_avg_sq")
EXACT = ["precision=fp32", "tensorboard=false", "max_restarts=0"]


def copy_of(sample, folder):
    return Path(shutil.copytree(SAMPLES / sample, folder))


def main_file(sample):
    """As torch reads it. The samples are ours, so their pickles are safe."""
    return torch.load(SAMPLES / sample / MAIN, weights_only=False)


def weights_of(sample):
    return {name: tensor.clone() for name, tensor in main_file(sample)["model"].items() if tensor is not None}


def logit_error(checkpoint, sample):
    expected = json.loads((SAMPLES / sample / "expected.json").read_text())
    with torch.no_grad():
        logits = model_of(checkpoint, cpu=True).logits(torch.tensor([expected["tokens"]]))[0]
    return (logits - torch.tensor(expected["logits"])).abs().max().item()


def everything_in(checkpoint):
    return {(name, kind): checkpoint.read(name, kind) for name in checkpoint.specs for kind in KINDS}


def weights_only(folder):
    return open_primus_checkpoint(folder, with_optimizer=False)


def random_state(weights):
    """Masters that differ from the weights but round to them, and moments."""
    generator, state = torch.Generator().manual_seed(0), {}
    for name, weight in weights.items():
        noise, first, second = torch.rand(3, *weight.shape, generator=generator)
        master = weight.float() * (1 + noise * 2**-11) if weight.dtype != torch.float32 else weight
        state[name] = {"param": master, "exp_avg": first - 0.5, "exp_avg_sq": second}
    return state


def megatron_buckets(weights, state, bucket_size):
    """For each type, the unpadded buckets of each kind, laid out by Megatron's distributed optimizer for four ranks."""
    from megatron.core.distributed import DistributedDataParallelConfig
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    buffers = {}
    for dtype in {weight.dtype for weight in weights.values()}:
        names = {torch.nn.Parameter(weight): name for name, weight in weights.items() if weight.dtype == dtype}
        layout = DistributedOptimizer._compute_per_buffer_param_layout(
            list(names), bucket_size, 4, DistributedDataParallelConfig()
        )
        buffers[dtype] = {}
        for kind in ("param", "exp_avg", "exp_avg_sq"):
            padded = torch.zeros(layout.bucket_indices[-1][1])
            for parameter, (start, stop, _) in layout.param_index_map.items():
                padded[start:stop] = state[names[parameter]][kind].flatten()
            buckets = zip(layout.bucket_indices, layout.per_bucket_numel_unpadded, strict=True)
            buffers[dtype][kind] = [padded[start : start + size].clone() for (start, _), size in buckets]
    return buffers


def _common(sample, args):
    common = {key: value for key, value in main_file(sample).items() if key not in ("model", "rng_state")}
    common["args"] = types.SimpleNamespace(**vars(common["args"]) | args)
    groups = common["optimizer"]["optimizer"]["param_groups"]
    common["optimizer"] = {"optimizer": {"param_groups": [group | {"step": 3} for group in groups]}}
    return common


def _iteration_in(folder):
    (folder / ITERATION).mkdir(parents=True)
    (folder / "latest_checkpointed_iteration.txt").write_text("3")
    return folder / ITERATION


def write_torch(folder, sample, weights, state=None, bucket_size=None, **args):
    """In the format `torch`, with the distributed optimizer if there is a state."""
    (_iteration_in(folder) / "mp_rank_00").mkdir()
    common = _common(sample, args)
    if state:
        buffers = megatron_buckets(weights, state, bucket_size).items()
        flat = {
            index: {(dtype, torch.float32): {kind: torch.cat(buckets) for kind, buckets in kinds.items()}}
            for index, (dtype, kinds) in enumerate(buffers)
        }
        torch.save({"buckets_coalesced": True} | flat, folder / FLAT)
    else:
        del common["optimizer"], common["opt_param_scheduler"]
    torch.save(common | {"model": weights}, folder / MAIN)
    return folder


def _save_shards(values, folder):
    with warnings.catch_warnings(action="ignore"):  # That there is one process.
        dcp.save(values, storage_writer=dcp.FileSystemWriter(folder, single_file_per_rank=False), no_dist=True)


def write_torch_dist(folder, sample, weights, state, bucket_size=None, **args):
    """With the default optimizer's buckets. The tensors are in another order than the model's, as after many ranks."""
    tensors = dict(sorted(weights.items(), reverse=True))
    for index, (dtype, kinds) in enumerate(megatron_buckets(weights, state, bucket_size).items()):
        buffer = f"optimizer.distributed.dp_group_idx_0.gbuf_idx_{index}.dtype_({dtype}, torch.float32)"
        for kind, buckets in kinds.items():
            tensors |= {f"{buffer}.bucket_idx_{number}.{kind}": it for number, it in enumerate(buckets)}
    _save_shards(tensors, _iteration_in(folder))
    torch.save(_common(sample, args), folder / ITERATION / "common.pt")
    return folder


def write_fsdp_dtensor(folder, sample, weights, state, **args):
    """Megatron-FSDP saves its fp32 weights as the model, and SwiGLU's matrix as two."""
    common, model, moments = _common(sample, args), {}, {}
    for name in weights:
        halves = {"_w": 0, "_v": 1} if name.endswith("linear_fc1.weight") else {"": 0}
        for ending, half in halves.items():
            own = {kind: values.chunk(len(halves))[half].clone() for kind, values in state[name].items()}
            model[f"module.{name}{ending}"] = own.pop("param")
            moments[f"module.module.{name}{ending}"] = own | {"step": torch.tensor(3.0)}
    group = {key: value for key, value in common["optimizer"]["optimizer"]["param_groups"][0].items() if key != "step"}
    common["optimizer"] = {"state": moments, "param_to_group_meta": dict.fromkeys(moments, group)}
    _save_shards(common | {"model": model}, _iteration_in(folder))
    return folder


_FUSED_NORMS = {"norm": "mixer.in_proj", "pre_mlp_layernorm": "mlp.linear_fc1"}


def with_transformer_engine(weights):
    """Its linear layers hold the norm before them, ahead of their own weight. KDA gains a norm that nothing calls."""
    fused = {}
    for name in weights:
        layer, _, rest = name.removeprefix("decoder.layers.").partition(".")
        module, _, leaf = rest.rpartition(".")
        if module in _FUSED_NORMS:
            fused[name] = f"decoder.layers.{layer}.{_FUSED_NORMS[module]}.layer_norm_{leaf}"
    renamed = {}
    for name, tensor in weights.items():
        module = name.removesuffix("weight")
        renamed |= {new: weights[old] for old, new in fused.items() if name != module and new.startswith(module)}
        if name.endswith("f_b_proj.weight"):
            renamed[name.replace("f_b_proj", "gate_norm")] = torch.ones(32, dtype=torch.bfloat16)
        if name not in fused:
            renamed[name] = tensor
    return renamed


def with_biases(weights, but=()):
    """A LayerNorm in place of each RMSNorm but Mamba2's own."""
    generator, result = torch.Generator().manual_seed(1), {}
    for name, tensor in weights.items():
        result[name] = tensor
        if name.endswith(("norm.weight", "norm_weight")) and not name.endswith(("mixer.norm.weight", *but)):
            result[name.removesuffix("weight") + "bias"] = torch.randn(tensor.shape, generator=generator).bfloat16()
    return result


def with_second_latent_norms(weights):
    generator, result = torch.Generator().manual_seed(2), {}
    for name, tensor in weights.items():
        if name.endswith("_up_proj.weight"):
            scale = torch.rand(tensor.shape[1], generator=generator) + 0.5
            result[name.replace(".weight", ".layer_norm_weight")] = scale.bfloat16()
        result[name] = tensor
    return result


def primus_file(path, model="hylo_kda_1B_hybrid", **overrides):
    """An experiment that could have written the KDA samples, in the folder `out/lab/me/half` beside it."""
    settings = {
        "spec": ["primus.backends.megatron.core.models.hybrid.specs", "kda_hybrid_stack_spec_no_te"],
        **{"train_iters": 10, "global_batch_size": 4, "micro_batch_size": 2, "seq_length": 16, "vocab_size": 255},
        **{"mock_data": True, "finetune": False, "auto_continue_train": True, "load": None, "save": "./elsewhere"},
    }
    trainer = {"framework": "megatron", "model": f"{model}.yaml", "overrides": settings | overrides}
    names = {"workspace": str(path.parent / "out"), "work_group": "lab", "user_name": "me", "exp_name": "half"}
    path.write_text(json.dumps(names | {"modules": {"pre_trainer": trainer}}))
    return path
