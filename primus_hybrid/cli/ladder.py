"""Train small copies of an experiment's model, from which `report` predicts the experiment's loss.

Each width has one stable run, and a decay that branches from it at each length. They take turns on this node. With
--submit or --out, each width is a Slurm job. The same command again does what is left.

    primus-cli ladder --config kda_hybrid_1B_BF16-pretrain --widths 256 384 512 train_data_path=data/web split=999,1
"""

import argparse
import math
import shlex
from dataclasses import replace
from typing import TYPE_CHECKING

from primus_hybrid import log
from primus_hybrid.cli import slurm
from primus_hybrid.cli.options import add_config, positive
from primus_hybrid.errors import UserError
from primus_hybrid.training.signals import stopping_at_once

if TYPE_CHECKING:
    from primus_hybrid.config import Config
    from primus_hybrid.config.ladder import WidthRuns
    from primus_hybrid.launch.ladder import Ladder


def _length(text: str) -> float:
    try:
        length = float(text)
    except ValueError:
        length = math.nan
    if not 0 < length < 1e9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0, such as 20")
    return length


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "--widths",
        type=positive,
        nargs="+",
        required=True,
        metavar="N",
        help="at least three, all below the experiment's own",
    )
    parser.add_argument(
        "--tokens-per-parameter",
        type=_length,
        nargs="+",
        metavar="X",
        help="at least three lengths (default: half of the experiment's own, that, and twice that)",
    )
    parser.add_argument(
        "--rung",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a setting for the rungs alone; may be repeated",
    )
    parser.add_argument("--gpus", type=positive, metavar="N", help="the experiment's devices, for its cost, as in plan")
    parser.add_argument(
        "--nproc", type=positive, metavar="N", help="most ranks on this node (default: one per visible GPU)"
    )
    parser.add_argument("--dry-run", action="store_true", help="list the runs and their estimated cost, and stop")
    slurm.add_job_arguments(parser)


def _check_options(args: argparse.Namespace) -> None:
    if args.submit or args.out:
        if args.nproc:
            raise UserError("--nproc is for a ladder on this node. For Slurm jobs, give --gpus-per-node.")
        return
    of_a_job = argparse.ArgumentParser()
    slurm.add_job_arguments(of_a_job)
    for name, default in vars(of_a_job.parse_args([])).items():
        if name != "force" and getattr(args, name) != default:
            raise UserError(f"--{name.replace('_', '-')} is for Slurm jobs. Add --submit, or --out job.sh.")


def _prepared(args: argparse.Namespace) -> "Ladder":
    from primus_hybrid.launch.ladder import LadderRequest, prepare_ladder, usable_ranks
    from primus_hybrid.planning.machine import requested_topology, runs_on_gpu

    def ranks(config: "Config") -> int:
        if args.nodes > 1:
            return args.nodes * args.gpus_per_node
        is_for_other_gpus = args.dry_run and config.hardware.profile != "cpu" and not runs_on_gpu(config)
        if args.submit or args.out or is_for_other_gpus:
            return usable_ranks(config, args.nproc or args.gpus_per_node)
        return usable_ranks(config, requested_topology(config, args.nproc).ranks)

    request = LadderRequest(
        args.config, args.overrides, args.config_dir, args.widths, args.tokens_per_parameter, args.rung, args.gpus
    )
    with log.each_once():
        return prepare_ladder(request, ranks)


def _show(ladder: "Ladder") -> None:
    from primus_hybrid.config.ladder import total_tokens
    from primus_hybrid.config.step_law import counted_parameters
    from primus_hybrid.launch.ladder import cost_of
    from primus_hybrid.units import aligned, count, device_hours, rounded

    cost, own = ladder.record.cost, ladder.record.experiment
    unit = device_hours(ladder.plans[ladder.runs[0].name].config.hardware.profile)
    table = [["run", "parameters", "tokens", "steps", "batch", "lr", "warm-up", "ranks", unit]]
    total = 0.0
    for run in ladder.runs:
        plan = ladder.plans[run.name]
        config, last = plan.config, plan.config.training.train_iters or 0
        inherited = run.parent[1] if run.parent else 0
        hours = cost_of(plan, total_tokens(config) - config.tokens_after(inherited)).gpu_hours
        total += hours
        sizes = [count(counted_parameters(config.model)), count(total_tokens(config)), f"{inherited + 1:,} to {last:,}"]
        recipe = [config.timeline.batch_of(last), config.optimizer.lr, config.optimizer.lr_warmup_iters]
        table.append([run.name, *sizes, *map(str, recipe), str(plan.ranks), rounded(hours)])
    print("\n".join(aligned(table)))
    print(f"The whole ladder is estimated at {rounded(total)} {unit}, without validation and start-up.")
    print(
        f"The experiment has {count(own.parameters)} parameters in its layers and {count(own.tokens)} tokens, and is "
        f"estimated at {rounded(cost.gpu_hours)} {device_hours(cost.hardware)} on {cost.gpus} x {cost.hardware}.",
        flush=True,
    )


def _queue(args: argparse.Namespace, ladder: "Ladder") -> None:
    from primus_hybrid.launch.ladder_data import with_data_checked

    def is_left(name: str) -> bool:
        config = ladder.plans[name].config
        return config.steps_done < (config.training.train_iters or 0)

    def job(width: "WidthRuns") -> slurm.PreparedJob:
        ranks = min(ladder.plans[run.name].ranks for run in width.runs)
        options = argparse.Namespace(**vars(args) | {"gpus_per_node": ranks // args.nodes})
        return slurm.prepare_job(options, width.runs, f"width={width.width}")

    with log.each_once():
        jobs = [job(width) for width in ladder.widths if any(is_left(run.name) for run in width.runs)]
    if args.force:
        log.note("With --force the data is not opened, so whether a rung repeats it is not known.")
    else:
        ladder = with_data_checked(ladder, force=False)
    ladder.write()
    slurm.hand_over(args, jobs)
    if not jobs:
        print("Every run of the ladder is done.")


def _train(args: argparse.Namespace, ladder: "Ladder") -> None:
    from primus_hybrid.launch.ladder_data import with_data_checked
    from primus_hybrid.launch.prepare import ThisMachine
    from primus_hybrid.launch.sweep import check_sweep, run_sweep

    machine = ThisMachine(args.nproc, args.force)
    runs = [replace(run, nproc=ladder.plans[run.name].ranks) for run in ladder.runs]
    configs = check_sweep(runs, machine, "A ladder runs on one node. --submit makes a Slurm job for each width.")
    with_data_checked(ladder, args.force).write()
    run_sweep(runs, configs, machine)


def run(args: argparse.Namespace) -> None:
    _check_options(args)
    with stopping_at_once():
        ladder = _prepared(args)
        _show(ladder)
        if args.dry_run:
            log.note("A launch also opens the data, and says whether a rung would repeat it.")
            return
        if args.submit or args.out:
            _queue(args, ladder)
        else:
            _train(args, ladder)
        print(f"`primus-cli report {shlex.quote(str(ladder.folder))}` fits the finished rungs.")
