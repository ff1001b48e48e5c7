"""Which candidates the autotuner gets, and the cache that all ranks share."""

import errno
import os
from pathlib import Path
from unittest.mock import Mock

import pytest
from triton import Config
from triton.runtime.autotuner import Autotuner
from triton.runtime.cache import get_cache_manager

from primus_hybrid.compat.triton_tuning import LARGER_TILES
from primus_hybrid.errors import UserError
from primus_hybrid.kernels import load_kernels

pytestmark = pytest.mark.filterwarnings("ignore:Triton is not supported")


@pytest.fixture
def candidates(monkeypatch):
    def kernel():
        pass

    def pruned(configs, name="kernel"):
        kernel.__name__ = name
        return Autotuner(kernel, [], configs, [], None, None).prune_configs({})

    monkeypatch.setattr(Autotuner, "prune_configs", Autotuner.prune_configs)
    monkeypatch.setattr("primus_hybrid.compat.triton_tuning._compile_together", lambda *_: None)
    monkeypatch.delenv("PRIMUS_AUTOTUNE", raising=False)
    load_kernels("fla", max_triton_stages=2)
    return pruned


def test_the_stage_limit_prefers_configurations_that_the_kernel_lists(candidates):
    for listed, expected in {(1, 3, 4): [1], (3, 4): [2]}.items():
        assert [it.num_stages for it in candidates([Config({}, num_stages=count) for count in listed])] == expected


def test_without_tuning_a_kernel_takes_four_warps_and_a_middling_tile(candidates, monkeypatch):
    monkeypatch.setenv("PRIMUS_AUTOTUNE", "0")
    listed = [Config({"BV": side}, warps, stages) for side in (16, 64, 128) for warps in (1, 4, 8) for stages in (2, 1)]
    assert candidates(listed) == [Config({"BV": 64}, 4, 1)]


def test_only_amds_choice_of_kernels_has_the_larger_tiles(candidates, monkeypatch):
    name, listed = "chunk_gated_delta_rule_fwd_kernel_h_blockdim64", [Config({"BV": 32}, 4, 2)]
    assert candidates(listed, name) == listed
    monkeypatch.setenv("PRIMUS_AMD_KERNELS", "1")
    assert {it.kwargs["BV"] for it in candidates(listed, name)} == {32, 64, 128}


def test_the_larger_tiles_are_for_kernels_that_fla_has():
    from fla.ops.common import chunk_delta_h, chunk_h
    from fla.ops.kda import chunk_bwd_wy

    kernels = vars(chunk_delta_h) | vars(chunk_h) | vars(chunk_bwd_wy)
    for name, larger in LARGER_TILES.items():
        assert {tuple(it.kwargs) for it in larger} == {tuple(it.kwargs) for it in kernels[name].fn.configs}


@pytest.fixture
def cache(monkeypatch, tmp_path):
    def of_rank(rank):
        monkeypatch.setenv("RANK", str(rank))
        load_kernels("fla")
        return get_cache_manager("ab12")

    monkeypatch.setenv("WORLD_SIZE", "16")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    return of_rank


def test_ranks_share_one_cache_and_never_replace_a_file_that_another_may_be_reading(cache):
    first = Path(cache(0).put(b"first", "kernel.hsaco"))
    inode = first.stat().st_ino
    assert cache(9).put(b"second", "kernel.hsaco") == cache(9).get_file("kernel.hsaco") == str(first)
    assert (first.read_bytes(), first.stat().st_ino, os.listdir(first.parent)) == (b"first", inode, [first.name])


def test_a_cache_that_was_moved_serves_again_after_one_compile(cache, monkeypatch, tmp_path):
    def compile_kernel():
        cache(0).put_group("kernel.json", {"kernel.hsaco": cache(0).put(b"code", "kernel.hsaco")})

    compile_kernel()
    monkeypatch.setenv("TRITON_CACHE_DIR", str((tmp_path / "cache").rename(tmp_path / "moved")))
    compile_kernel()
    assert Path(cache(0).get_group("kernel.json")["kernel.hsaco"]).is_relative_to(tmp_path / "moved")


def test_a_compile_that_the_user_forces_replaces_the_binary(cache, monkeypatch):
    cache(0).put(b"old", "kernel.hsaco")
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    assert Path(cache(0).put(b"new", "kernel.hsaco")).read_bytes() == b"new"


def test_a_file_system_without_hard_links_holds_the_cache_too(cache, monkeypatch):
    monkeypatch.setattr(os, "link", Mock(side_effect=PermissionError))
    assert Path(cache(0).put("text", "kernel.json")).read_text() == "text"


def test_a_full_quota_is_named(cache, monkeypatch):
    def over_quota(*_):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setattr(os, "mkdir", over_quota)
    with pytest.raises(UserError, match=r"cache: Disk quota exceeded.*TRITON_CACHE_DIR"):
        cache(0).put(b"code", "kernel.hsaco")
