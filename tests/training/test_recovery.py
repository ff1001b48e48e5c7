"""A run that is left alone: it restarts, names the culprit, and gives up when that is right."""

import errno
import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from support import Command, cli, free_port, losses, plant, records, train, training

STEPS = 8
SMALL = ["hybrid_layer_pattern=K-", f"train_iters={STEPS}", "save_interval=2", "async_save=false"]
ENDLESS = ["train_iters=100000", f"lr_decay_iters={STEPS}"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The losses on two ranks."""
    run = tmp_path_factory.mktemp("unbroken")
    train(run, *SMALL, "--nproc=2").ok
    return losses(run)


def attempt():
    return int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def on_a_host_for_each_rank():
    plant(
        "primus_hybrid.launch.rank_process._prepare_process",
        lambda *_: True,
        lambda *_: os.environ.update(PRIMUS_HOST=f"gpu{os.environ['RANK']}"),
    )


def fault_at(steps, fault, rank=-1, place="step.Stepper.train"):
    """`steps` gives the step for each attempt. Later attempts go well."""

    def is_due(_, step, *rest):
        is_the_rank = int(os.environ["RANK"]) == rank % int(os.environ["WORLD_SIZE"])
        return is_the_rank and steps[attempt() : attempt() + 1] == [step]

    plant(f"primus_hybrid.training.{place}", is_due, fault)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def crash(*_):
    {}["the real cause"]


def report_of(run):
    return json.loads(cli("report", run, "--json").ok.out)


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in (run / "checkpoints").glob("step_*[0-9]"))


def test_a_run_survives_any_number_of_deaths_while_it_saves_new_steps(tmp_path, unbroken):
    result = train(
        tmp_path, *SMALL, "--nproc=2", prepare=partial(fault_at, [2, 4, 6, 8], die), env={"PRIMUS_HOST": "a"}
    )
    assert "(restart 4). Rank 1 on a was killed by SIGKILL" in result.ok.out
    assert losses(tmp_path) == unbroken
    report = report_of(tmp_path)
    (run,) = report["runs"]
    assert [(failure["step"], failure["host"]) for failure in run["failures"]] == [(step, "a") for step in (1, 3, 5, 7)]
    seconds = run["seconds"]
    assert min(seconds[name] for name in ("training", "start_up", "repeated_steps", "saves", "ending")) > 0
    first, *_, last = (json.loads(path.read_text()) for path in sorted((tmp_path / "attempts").iterdir()))
    assert report["goodput"] == pytest.approx(seconds["training"] / (last["last_seen"] - first["began"]), rel=0.01)


def test_a_single_rank_restarts_too_and_max_restarts_bounds_that(tmp_path):
    result = train(tmp_path, *SMALL, "max_restarts=1", prepare=partial(fault_at, [3, 5], die))
    assert "restart 1 of 1" in result.refused("max_restarts=1 ends the job", "same command resumes", code=1).out
    assert saved_steps(tmp_path) == [2, 4]


def test_three_attempts_that_save_nothing_end_the_job_with_the_ranks_own_error(tmp_path):
    result = train(tmp_path, *SMALL, "--nproc=2", prepare=partial(fault_at, [3] * 9, crash))
    assert (result.code, result.out.count("The ranks start again")) == (1, 3)
    assert "3 attempts in a row saved no new step" in result.err and "Rank 1 failed on" in result.err
    assert result.err.strip().endswith("KeyError: 'the real cause'")


def kill_the_launcher(*_):
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(100)


def test_the_count_goes_on_across_a_schedulers_turns_and_the_last_status_says_so(tmp_path):
    turn = partial(train, tmp_path, *SMALL, prepare=partial(fault_at, [1], kill_the_launcher))
    assert [turn(env={"PRIMUS_JOB_ID": "7"}).code for _ in range(3)] == [-signal.SIGKILL] * 3
    turn(env={"PRIMUS_JOB_ID": "7"}).refused("launcher was killed", "gives up", code=3)
    train(tmp_path, *SMALL, "exit_interval=1", env={"PRIMUS_JOB_ID": "7"}).ok


def poison(stepper, *_):
    stepper.model.parameters()[1].detach().fill_(float("nan"))


@pytest.mark.parametrize(("variables", "code"), [({}, 1), ({"PRIMUS_JOB_ID": "7"}, 3)])
def test_a_diverged_run_is_not_tried_again(tmp_path, variables, code):
    result = train(tmp_path, *SMALL, prepare=partial(fault_at, [3], poison), env=variables)
    assert "start again" not in result.refused("not finite", code=code).out


def exhaust_memory(*_):
    raise MemoryError


def test_a_lack_of_memory_is_tried_again_only_if_a_step_has_fitted(tmp_path):
    result = train(tmp_path / "first", *SMALL, prepare=partial(fault_at, [1], exhaust_memory))
    assert "start again" not in result.refused("Out of memory", code=1).out
    train(tmp_path / "later", *SMALL, prepare=partial(fault_at, [3, 3], exhaust_memory)).ok


def remove_the_folder(stepper, *_):
    subprocess.run(["rm", "-r", stepper.config.checkpoint.run_dir], check=True)
    die()


def test_a_run_whose_folder_is_gone_does_not_begin_again_at_step_one(tmp_path):
    train(tmp_path / "run", *SMALL, prepare=partial(fault_at, [3], remove_the_folder)).refused("no restart", code=1)
    assert not (tmp_path / "run").exists()


def empty_the_folder(stepper, *_):
    subprocess.run("rm -r ./*", shell=True, cwd=stepper.config.checkpoint.run_dir, check=True)
    die()


def test_nor_does_one_whose_folder_was_emptied(tmp_path):
    train(tmp_path, *SMALL, prepare=partial(fault_at, [3], empty_the_folder)).refused("no restart", code=1)


def stale_handle_once():
    def fail(*_):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    plant("primus_hybrid.checkpoint.writer.flush", lambda path: attempt() == 0 and "step_00000004" in str(path), fail)


def test_a_file_servers_passing_fault_in_a_save_is_tried_again(tmp_path):
    assert "Stale file handle" in train(tmp_path, *SMALL, prepare=stale_handle_once).ok.out
    assert saved_steps(tmp_path) == [2, 4, 6, 8]


def preempt_without_grace(stepper, *_):
    os.kill(os.getppid(), signal.SIGTERM)
    newest = max((Path(stepper.config.checkpoint.run_dir) / "attempts").glob("*.json"))
    while "terminated" not in newest.read_text():
        time.sleep(0.01)
    kill_the_launcher()


def test_a_kill_that_follows_sigterm_does_not_count_as_a_failure(tmp_path):
    for _ in range(3):
        train(tmp_path, *SMALL, prepare=partial(fault_at, [1], preempt_without_grace), env={"PRIMUS_JOB_ID": "7"})
    train(tmp_path, *SMALL, "exit_interval=1", env={"PRIMUS_JOB_ID": "7"}).ok


def test_a_symptom_that_several_hosts_share_blames_none_of_them():
    from primus_hybrid.launch.outcome import Kind, Outcome, first_cause

    def killed(rank, name):
        return Outcome(Kind.FAILURE, f"Rank {rank} on gpu{rank} was killed by {name}.", f"gpu{rank}", at=rank)

    bystanders = [killed(0, "SIGABRT"), killed(1, "SIGABRT")]
    assert first_cause(bystanders).host == ""
    assert first_cause([*bystanders, killed(2, "SIGSEGV")]).host == "gpu2"


def test_keep_last_counts_the_checkpoints_that_stay():
    from primus_hybrid.run.checkpoints import Retention

    assert Retention(3, [], None).stale([10, 20, 21, 22, 23], lambda step: step > 20) == [10, 21]


def test_under_slurm_a_host_that_fails_twice_makes_the_job_leave_its_nodes(tmp_path):
    variables = {"PRIMUS_JOB_ID": "7", "SLURM_JOB_ID": "7", "SLURMD_NODENAME": "gpu12"}
    result = train(tmp_path, *SMALL, prepare=partial(fault_at, [3, 5], die), env=variables)
    assert result.refused("next turn can avoid gpu12", code=1).out.count("start again") == 1
    assert [line.split("\t")[0] for line in (tmp_path / "bad_nodes.txt").read_text().splitlines()] == ["gpu12"] * 2


def spin_for_ever(*_):
    time.sleep(1000)


def freeze(*_):
    os.kill(os.getpid(), signal.SIGSTOP)


def nodes(run, *words, count=2, **options):
    """Starts one launcher of the job, by its number."""
    cluster = {"NNODES": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}

    def start(node):
        return Command(
            *training(run, *words), env=cluster | {"NODE_RANK": node, "PRIMUS_HOST": f"gpu{node}"}, **options
        )

    return start


@pytest.mark.slow
@pytest.mark.parametrize(("hang", "sign"), [(freeze, ", and gives no sign of life"), (spin_for_ever, "")])
def test_a_hung_rank_is_named_with_its_host_its_stack_and_the_collective_that_it_missed(tmp_path, unbroken, hang, sign):
    start = nodes(tmp_path, *SMALL, "min_hang_seconds=1", prepare=partial(fault_at, [6], hang))
    first, _ = (node.result().ok for node in [start(0), start(1)])
    assert "step 6 did not finish" in first.out
    assert f"Rank 1 on gpu1 has hung{sign}. The others wait for it in gloo:" in first.out
    assert f"in {hang.__name__}\n" in first.out
    assert (tmp_path / "bad_nodes.txt").read_text().startswith("gpu1\t")
    assert losses(tmp_path) == unbroken


@pytest.mark.slow
def test_a_hung_stage_of_a_pipeline_is_named_and_not_the_one_that_waits_for_it(tmp_path):
    words = [*SMALL, "--nproc=2", "pipeline_model_parallel_size=2", "min_hang_seconds=1", "max_restarts=0"]
    result = train(tmp_path, *words, prepare=partial(fault_at, [6], spin_for_ever))
    assert "Rank 1 on" in result.refused("Timeout", "has hung", code=1).err and "So have" not in result.err


def save_slowly_on_one_rank():
    plant("primus_hybrid.training.saving._in_files_of", lambda *_: os.environ["RANK"] == "1", lambda *_: time.sleep(4))


@pytest.mark.slow
def test_ranks_that_wait_for_a_slow_save_have_not_hung(tmp_path):
    words = ["hybrid_layer_pattern=-", "train_iters=5", "save_interval=4", "--nproc=2", "min_hang_seconds=2"]
    assert "start again" not in train(tmp_path, *words, prepare=save_slowly_on_one_rank).ok.out


def logged(run):
    path = run / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


@pytest.mark.slow
def test_a_job_that_was_suspended_has_not_hung(tmp_path):
    command = Command(*training(tmp_path, *SMALL, *ENDLESS, "save_interval=1000", "min_hang_seconds=3"))
    command.wait_until(lambda: logged(tmp_path) > 3)
    os.killpg(command.pid, signal.SIGSTOP)
    time.sleep(5)
    os.killpg(command.pid, signal.SIGCONT)
    steps = logged(tmp_path)
    command.wait_until(lambda: logged(tmp_path) > steps + 3)
    os.kill(command.pid, signal.SIGUSR1)
    assert "start again" not in command.result().ok.out


@pytest.mark.slow
@pytest.mark.parametrize("lost", [0, 1])
def test_a_node_that_is_started_again_joins_the_others(tmp_path, unbroken, lost):
    start = nodes(tmp_path, *SMALL, prepare=partial(pause_once, tmp_path / "paused"))
    started = [start(0), start(1)]
    started[0].wait_until((tmp_path / "paused").exists)
    os.killpg(started[lost].pid, signal.SIGKILL)
    started[lost].result()
    started[lost] = start(lost)
    results = [node.result().ok for node in started]
    assert ["Node 0 was lost", "Node 1 (gpu1) was lost"][lost] in results[1 - lost].out
    assert losses(tmp_path) == unbroken
    assert len(list((tmp_path / "attempts").iterdir())) == 2


def pause_once(mark):
    def pause(*_):
        mark.touch()
        time.sleep(1000)

    def is_due(_, step, *rest):
        return step == 6 and os.environ["RANK"] == "1" and not mark.exists()

    plant("primus_hybrid.training.step.Stepper.train", is_due, pause)


def test_sigterm_on_one_node_saves_and_ends_all_as_unfinished(tmp_path):
    start = nodes(tmp_path, *SMALL, *ENDLESS, "save_interval=1000")
    first, second = start(0), start(1)
    first.wait_until(lambda: logged(tmp_path) > 2)
    os.kill(second.pid, signal.SIGTERM)
    assert [first.result().code, second.result().code] == [143, 143]
    assert saved_steps(tmp_path) == [logged(tmp_path)]


def test_a_mistake_on_the_first_node_ends_the_others_at_once(tmp_path):
    (tmp_path / "file").touch()
    start = nodes(tmp_path / "file" / "run", *SMALL)
    for node in [start(0), start(1)]:
        node.result().refused("Cannot write to run_dir")


def slow_down_rank_one():
    on_a_host_for_each_rank()
    plant("primus_hybrid.training.step.run_stage", lambda *_: os.environ["RANK"] == "1", lambda *_: time.sleep(0.2))


@pytest.mark.slow
def test_a_slow_rank_is_named_with_its_host(tmp_path):
    words = ["hybrid_layer_pattern=-", "train_iters=20", "--nproc=2"]
    assert "the others waited for rank 1 on gpu1 (" in train(tmp_path, *words, prepare=slow_down_rank_one).ok.out
    assert sum(it["slowest_rank"] == 1 and it["slowest_rank_ratio"] > 2 for it in records(tmp_path)) > 15
    assert (tmp_path / "bad_nodes.txt").read_text().startswith("gpu1\t")


def test_a_rank_is_compared_with_its_own_stage_of_the_pipeline():
    from primus_hybrid.training.stragglers import Stragglers

    stragglers = Stragglers(list("aaabbb"), [0, 0, 0, 1, 1, 1])
    assert stragglers.compare([1, 1.5, 1, 4, 4, 4.4]) == {"slowest_rank": 1, "slowest_rank_ratio": 1.5}


def flip_a_bit_before_the_save():
    def flip(trainer, *_):
        import torch

        weight = trainer.stepper.model.parameters()[1].detach().view(-1)
        weight.view(torch.int32 if weight.element_size() == 4 else torch.int16)[-3] ^= 1

    def is_due(trainer, *_):
        return (os.environ["RANK"], attempt(), trainer.training.step) == ("1", 0, 4)

    on_a_host_for_each_rank()
    plant("primus_hybrid.training.trainer.Trainer._save", is_due, flip)


@pytest.mark.parametrize("words", [["precision=fp32"], pytest.param(["precision=bf16"], marks=pytest.mark.slow)])
def test_a_flipped_bit_is_named_with_its_rank_and_host_and_never_saved(tmp_path, words):
    words = [*SMALL, *words, "hybrid_layer_pattern=-", "--nproc=3", "global_batch_size=6", "max_restarts=0"]
    result = train(tmp_path, *words, prepare=flip_a_bit_before_the_save)
    result.refused("of rank 1 on gpu1 differs from its 2 other copies", "Step 4 was not saved", code=1)
    assert saved_steps(tmp_path) == [2]


def flip_a_bit_of_a_moment():
    def flip(trainer, *_):
        import torch

        optimizer = trainer.stepper.optimizer
        optimizer.replicated_state(optimizer.model.param_slices[1])["exp_avg"].view(torch.int32)[0] ^= 1

    plant("primus_hybrid.training.trainer.Trainer._save", lambda *_: os.environ["RANK"] == "0", flip)


def test_copies_of_the_optimizers_state_are_compared_too(tmp_path):
    words = [*SMALL, "--nproc=2", "use_distributed_optimizer=false", "max_restarts=0"]
    train(tmp_path, *words, prepare=flip_a_bit_of_a_moment).refused("the copies of exp_avg/", code=1)


def test_two_copies_that_differ_are_both_named_and_the_run_goes_on_from_before(tmp_path, unbroken):
    result = train(tmp_path, *SMALL, "--nproc=2", prepare=flip_a_bit_before_the_save).ok
    assert "between rank 0 on gpu0, rank 1 on gpu1" in result.out
    assert losses(tmp_path) == unbroken


def test_the_clock_saves_too_and_its_checkpoints_replace_each_other(tmp_path, unbroken):
    train(tmp_path, *SMALL, "--nproc=2", "save_interval=3", "save_interval_in_mins=1e-9").ok
    assert saved_steps(tmp_path) == [3, 5, 6, 7, 8]
    train(tmp_path / "branch", *SMALL, "--nproc=2", f"branch={tmp_path}@5").ok
    assert losses(tmp_path / "branch") == unbroken


SIGTERM_IN_A_PROGRAM = """
import os, signal, sys, primus_hybrid

class Preempt(primus_hybrid.Callback):
    def before_step(self, training):
        os.kill(os.getpid(), signal.SIGTERM)

primus_hybrid.train(primus_hybrid.load_config("quickstart", sys.argv[1:]), callbacks=[Preempt()])
print("exporting")
"""


@pytest.mark.slow
def test_sigterm_ends_a_program_so_that_it_does_not_export_half_a_run(tmp_path):
    words = training(tmp_path, *SMALL)[3:]
    done = subprocess.run([sys.executable, "-c", SIGTERM_IN_A_PROGRAM, *words], capture_output=True, text=True)
    assert (done.returncode, "exporting" in done.stdout, saved_steps(tmp_path)) == (143, False, [1])
