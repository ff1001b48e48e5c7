"""The ordering under which every layout is tested does catch the mistakes that gloo would let pass."""

import math
import sys
from pathlib import Path

import nccl_ordering
import pytest
import torch
import torch.distributed as dist
from layout_runs import trajectory
from support import on_ranks

PP = "pipeline_model_parallel_size=2"
WAITS = {
    "linear.backward": ["tensor_model_parallel_size=2", "sequence_parallel=true"],
    "param_and_grad_buffer.finish_grad_sync": [],
    "param_and_grad_buffer.finish_param_sync": ["overlap_param_gather=true"],
    "p2p_communication._communicate": [PP],
    "schedules.pp_pre_backward": [PP, "virtual_pipeline_model_parallel_size=2"],
}
"""Functions that wait for an exchange, each with a layout in which it runs."""


def without_the_waits_in(place, layout):
    def unless_called_from_there(wait):
        def wait_or_not(work):
            caller = sys._getframe(1).f_code
            return f"{Path(caller.co_filename).stem}.{caller.co_name}" == place or wait(work)

        return wait_or_not

    for kind in (nccl_ordering.Pending, nccl_ordering.Coalesced):
        kind.wait = unless_called_from_there(kind.wait)
    try:
        results, *_ = trajectory(["hybrid_layer_pattern=----", "micro_batch_size=2", *layout], steps=2)
    except AssertionError as error:
        return "written while in flight" in str(error)
    return any(math.isnan(result.grad_norm) for result in results)


@pytest.mark.parametrize("place", WAITS)
def test_a_removed_wait_is_caught(place):
    assert any(on_ranks(2, without_the_waits_in, place, WAITS[place]))


def make_mistakes():
    dist.init_process_group("gloo")
    peer = 1 - dist.get_rank()
    with nccl_ordering.worst_nccl_ordering(patience=0.2):
        with pytest.raises(AssertionError, match="contiguous"):
            dist.all_reduce(torch.ones(2, 3).T)
        # Both ranks send before they receive, which gloo allows.
        group = dist.new_group()
        dist.isend(torch.ones(3), peer, group)
        with pytest.raises(AssertionError, match="would hang"):
            dist.irecv(torch.empty(3), peer, group).wait()
    with pytest.raises(AssertionError, match="written while in flight"), nccl_ordering.worst_nccl_ordering():
        sent = torch.ones(3)
        dist.batch_isend_irecv([dist.P2POp(dist.isend, sent, peer), dist.P2POp(dist.irecv, torch.empty(3), peer)])
        sent += 1


def test_strides_a_deadlock_and_a_reused_buffer_are_caught():
    on_ranks(2, make_mistakes)
