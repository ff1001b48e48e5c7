"""What happens between two steps: how it counts in the logged speed, and what the ranks spend on agreeing."""

import os
import threading
import time

import psutil
import pytest
import torch.distributed as dist
from support import on_ranks, plant, records, train

READ_SECONDS, HOUR = 0.5, 3600


def with_slow_reads_saves_and_validation():
    """The second rank's reads of training data really wait. A save or a validation moves the clock by an hour."""

    def is_read_ahead_on_the_second_rank(*_):
        return os.environ["RANK"] == "1" and threading.current_thread() is not threading.main_thread()

    plant(
        "primus_hybrid.data.samples.Samples.rows", is_read_ahead_on_the_second_rank, lambda *_: time.sleep(READ_SECONDS)
    )
    real_clock, jumps = time.perf_counter, []
    time.perf_counter = lambda: real_clock() + sum(jumps)
    for place in ("saving.Saver.save", "step.Stepper.validate"):
        plant(f"primus_hybrid.training.{place}", lambda *_: True, lambda *_: jumps.append(HOUR))


def test_the_logged_speed_counts_the_wait_for_data_but_no_save_or_validation(tmp_path):
    words = ["hybrid_layer_pattern=-", "train_iters=4", "save_interval=3", "eval_interval=3", "eval_iters=1"]
    train(tmp_path, *words, "split=90,10,0", "--nproc=2", prepare=with_slow_reads_saves_and_validation).ok
    first, second, third, fourth = records(tmp_path)
    assert first["data_stall_s"] >= READ_SECONDS
    # The third step's data is asked for when the second begins.
    assert second["seconds"] + third["seconds"] >= READ_SECONDS
    assert third["tokens_per_s"] * third["seconds"] == pytest.approx(third["tokens"] - second["tokens"])
    assert "val_loss" in third
    assert fourth["save_stall_s"] >= HOUR > fourth["seconds"]


def sockets_of_a_new_gloo_group():
    from primus_hybrid.launch.rank import connect_gloo_on_demand
    from primus_hybrid.training.agreement import from_all_ranks

    def connections():
        return sum(it.status == psutil.CONN_ESTABLISHED for it in psutil.Process().net_connections())

    dist.init_process_group("gloo")
    dist.barrier()
    before = connections()
    connect_gloo_on_demand()
    group = dist.new_group(backend="gloo")
    assert from_all_ranks(group.rank(), group) == list(range(group.size()))
    return connections() - before


def test_gloo_connects_a_rank_only_to_those_that_it_talks_to():
    assert on_ranks(6, sockets_of_a_new_gloo_group) == [2] * 6
