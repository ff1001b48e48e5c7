"""Checkpoints that are damaged, of another model, or written to run code."""

import dataclasses
import os
import pickle
import random
import shutil
import zipfile

import pytest
import torch
from primus_cases import (
    EXACT,
    FLAT,
    GDN,
    ITERATION,
    KDA,
    MAIN,
    MAMBA,
    SAMPLES,
    copy_of,
    everything_in,
    logit_error,
    main_file,
    random_state,
    weights_of,
    weights_only,
    with_biases,
    write_torch,
)
from support import cli

from primus_hybrid import UserError, export
from primus_hybrid.checkpoint import open_checkpoint
from primus_hybrid.primus_format.archive import load_archive

FILES = [
    (sample, str(path.relative_to(SAMPLES / sample)))
    for sample in (KDA[1], KDA[2])
    for path in sorted((SAMPLES / sample / ITERATION).rglob("*"))
    if path.is_file() and path.name != "metadata.json"
]


def refused(folder, *words):
    """By `convert`, which leaves nothing behind."""
    out = folder.parent / "results"
    with pytest.raises(UserError) as error:
        export(folder, out / "run", to="checkpoint")
    assert all(word in str(error.value) for word in words), error.value
    assert not out.exists()


@pytest.mark.parametrize(("sample", "name"), FILES)
@pytest.mark.parametrize("kept", [None, 0, 0.5, 0.999])
def test_a_missing_or_truncated_file_is_named(sample, name, kept, tmp_path):
    path = copy_of(sample, tmp_path / "a") / name
    if kept is None:
        path.unlink()
    else:
        os.truncate(path, int(kept * path.stat().st_size))
    refused(tmp_path / "a", path.name)


def test_a_changed_byte_is_refused_or_changes_nothing(tmp_path):
    """The index has no checksum, but nothing in it can change alone without a contradiction."""
    rng, refusals = random.Random(0), 0
    for sample, name in FILES:
        expected, path = everything_in(open_checkpoint(SAMPLES / sample)), tmp_path / sample / name
        shutil.copytree(SAMPLES / sample, tmp_path / sample, dirs_exist_ok=True)
        whole = path.read_bytes()
        for place in rng.sample(range(len(whole)), 4):
            path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x10]) + whole[place + 1 :])
            try:
                found = everything_in(open_checkpoint(tmp_path / sample))
            except UserError:
                refusals += 1
            else:
                assert all(torch.equal(found[key], expected[key]) for key in expected), (name, place)
    assert refusals > 2 * len(FILES)


def test_the_optimizer_of_another_run_is_refused_and_the_weights_can_still_be_had(tmp_path):
    weights = weights_of(KDA[0])
    state = random_state(weights)
    state["decoder.layers.3.mlp.linear_fc1.weight"]["param"][5, 7] *= 1.01
    folder = write_torch(tmp_path / "a", KDA[0], weights, state)
    refused(folder, "decoder.layers.3.mlp.linear_fc1.weight", "do not round", "--weights-only")
    words = ["train", "--config", "quickstart", *EXACT, f"run_dir={tmp_path / 'run'}"]
    cli(*words, f"branch={folder}").refused("do not round", "no_load_optim=true")
    assert [path.name for path in (tmp_path / "run").rglob("*") if path.is_file()] == [".lock"]
    assert logit_error(weights_only(folder), KDA[0]) < 1e-4
    shutil.copyfile(SAMPLES / MAMBA / FLAT, folder / FLAT)
    refused(folder, "optimizer")


def test_a_launch_refuses_a_missing_optimizer_before_it_makes_a_folder(tmp_path):
    (copy_of(KDA[1], tmp_path / "a") / FLAT).unlink()
    words = ["train", "--config", "quickstart", f"run_dir={tmp_path / 'run'}", "mock_data=true"]
    cli(*words, f"branch={tmp_path / 'a'}").refused("distrib_optim.pt", "no_load_optim=true")
    cli(*words, f"load={tmp_path / 'a'}", "no_load_optim=true", "--dry-run").ok
    assert not (tmp_path / "run").exists()


def changed(weights, removed=(), **added):
    return {name: it for name, it in weights.items() if not name.endswith(tuple(removed))} | added


ONES = torch.ones(32, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("removed", "added", "args", "words"),
    [
        (["2.norm.weight"], {}, {}, "no tensor for layers.2.norm"),
        (["kv_layernorm.weight"], {}, {}, "no tensor for layers.0.kv_a_norm"),
        (["conv1d.weight"], {}, {}, "lacks mixer.conv1d.weight"),
        (["3.pre_mlp_layernorm.weight", "3.mlp.linear_fc1.weight", "3.mlp.linear_fc2.weight"], {}, {}, "3 of its 4"),
        ([], {"decoder.layers.2.mixer.in_proj.layer_norm_weight": ONES}, {}, "decoder.layers.2.norm.weight"),
        ([], {"decoder.layers.1.pre_mlp_layernorm.bias": ONES}, {}, "decoder.layers.1.pre_mlp_layernorm.bias"),
        ([], {"decoder.layers.1.mlp.linear_fc2.bias": ONES}, {}, "decoder.layers.1.mlp.linear_fc2.bias"),
        ([], {"decoder.layers.4.self_attention.linear_qkv.weight": ONES}, {}, "self_attention.linear_qkv.weight"),
        ([], {"decoder.final_norm.weight": ONES.to(torch.uint8)}, {}, "not in bf16"),
        ([], {"decoder.scale": ONES.to(torch.float8_e4m3fn)}, {}, "decoder.scale of"),
        ([], {}, {"linear_num_key_heads": 4}, "in_proj.weight of the checkpoint has the shape (88, 32)"),
        ([], {}, {"swiglu": False}, "swiglu=False"),
        ([], {}, {"layernorm_zero_centered_gamma": True}, "layernorm_zero_centered_gamma=True"),
        ([], {}, {"tensor_model_parallel_size": 2}, "tensor_model_parallel_size=2"),
    ],
)
def test_what_is_not_one_of_our_models_is_refused_by_name(removed, added, args, words, tmp_path):
    refused(write_torch(tmp_path / "a", GDN[0], changed(weights_of(GDN[0]), removed, **added), **args), words)


def test_layer_norms_that_lack_a_bias_are_refused(tmp_path):
    weights = changed(with_biases(weights_of(KDA[0])), ["0.input_layernorm.bias"])
    refused(write_torch(tmp_path / "a", KDA[0], weights), "layers.0.norm_bias")


@pytest.mark.parametrize("folders", [["mp_rank_00", "mp_rank_01"], ["mp_rank_00_000", "mp_rank_00_001"]])
def test_the_torch_format_is_refused_under_tp_or_pp(folders, tmp_path):
    for name in folders:
        shutil.copytree(SAMPLES / KDA[0] / ITERATION / "mp_rank_00", tmp_path / "a" / ITERATION / name)
    refused(tmp_path / "a" / ITERATION, "TP or PP", folders[1], "torch_dist")


@pytest.mark.parametrize(("text", "words"), [("", "names no iteration"), ("7", "no checkpoint of iteration 7")])
def test_the_last_iteration_is_never_guessed(text, words, tmp_path):
    (copy_of(KDA[0], tmp_path / "a") / "latest_checkpointed_iteration.txt").write_text(text)
    refused(tmp_path / "a", words, "It has 3")


class Calls:
    """Unpickling it calls the function."""

    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


def calls_that_make(path):
    return [
        Calls(os.mkdir, str(path)),
        Calls(eval, f"__import__('os').mkdir({str(path)!r})"),
        Calls(pickle.loads, pickle.dumps(Calls(os.mkdir, str(path)))),
        Calls(torch._tensor._rebuild_from_type_v2, os.mkdir, torch.Tensor, (str(path),), {}),
    ]


@pytest.mark.parametrize("number", range(4))
def test_no_function_that_a_pickle_names_is_called(number, tmp_path):
    sign = tmp_path / "called"
    call = calls_that_make(sign)[number]
    folder, main = copy_of(KDA[0], tmp_path / "a"), main_file(KDA[0])
    main["args"].extra = main["rng_state"] = call
    torch.save(main, folder / MAIN)
    assert logit_error(weights_only(folder), KDA[0]) < 1e-4
    torch.save(call, folder / MAIN)
    refused(folder, str(folder))
    sharded = copy_of(GDN[1], tmp_path / "b")
    (sharded / ITERATION / ".metadata").write_bytes(pickle.dumps(call))
    refused(sharded, ".metadata")
    assert not sign.exists()
    if number != 3:  # torch's own function fails after the call.
        pickle.loads(pickle.dumps(call))
        assert sign.exists()


@pytest.mark.parametrize("name", ["../__0_0.distcp", "{outside}/__0_0.distcp", ".."])
def test_the_index_cannot_name_a_file_outside_its_folder(name, tmp_path):
    folder = copy_of(GDN[1], tmp_path / "a")
    (folder / ITERATION / "__0_0.distcp").rename(folder / "__0_0.distcp")
    metadata = pickle.loads((folder / ITERATION / ".metadata").read_bytes())
    for index, place in metadata.storage_data.items():
        if place.relative_path == "__0_0.distcp":
            metadata.storage_data[index] = dataclasses.replace(place, relative_path=name.format(outside=folder))
    (folder / ITERATION / ".metadata").write_bytes(pickle.dumps(metadata))
    refused(folder, "outside its folder")


def test_a_tensor_cannot_reach_beyond_its_storage(tmp_path):
    torch.save(torch.ones(100), tmp_path / "whole.pt")
    with zipfile.ZipFile(tmp_path / "whole.pt") as whole, zipfile.ZipFile(tmp_path / "short.pt", "w") as short:
        for name in whole.namelist():
            short.writestr(name, whole.read(name)[:40] if name.endswith("data/0") else whole.read(name))
    with pytest.raises(UserError, match="beyond its storage"):
        load_archive(tmp_path / "short.pt").mapped()
