"""Measure micro-batch sizes on this machine, and write the fastest as an experiment overlay.

The global batch, and so the maths, stays as it is. Train with: primus-cli train --config OVERLAY
From then on, plan uses the measured speed for these settings.
"""

import argparse
from pathlib import Path

from primus_hybrid.cli.options import add_config, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--nproc", type=positive, metavar="N", help="ranks (default: one per visible GPU)")
    parser.add_argument("--steps", type=positive, default=3, help="timed steps per trial (default: 3)")
    parser.add_argument("--out", type=Path, metavar="FILE", help="the overlay (default: NAME-tuned.yaml here)")
    parser.add_argument("--overwrite", action="store_true", help="replace that file if it exists")


def run(args: argparse.Namespace) -> None:
    from primus_hybrid import log
    from primus_hybrid.bench.tune import Trial, trial_batch, tune
    from primus_hybrid.config import Config, catalog
    from primus_hybrid.config.compose import read_layers
    from primus_hybrid.config.layers import Layers
    from primus_hybrid.config.resolve import editable, overlay_yaml
    from primus_hybrid.errors import UserError
    from primus_hybrid.hardware.devices import GIB
    from primus_hybrid.launch.prepare import ThisMachine, prepare_run
    from primus_hybrid.planning.machine import device_name, machine_budget, requested_topology
    from primus_hybrid.planning.measured import Measurement, remember, trial_name
    from primus_hybrid.planning.plan import with_training

    with log.on_stdout():
        layers = read_layers(args.config, args.overrides, args.config_dir)
        # The trials find out what fits.
        layers = layers.then(Layers(user={"training.micro_batch_size": "auto"}))
        config = editable(prepare_run(layers, ThisMachine(args.nproc, force=True)).config)
    source = catalog.find_experiment(args.config, config_dir=args.config_dir)[0]
    out = args.out or Path(f"{source.stem}-tuned.yaml")
    if out.exists() and (not args.overwrite or out.samefile(source)):
        raise UserError(f"{out} exists. Give another --out, or --overwrite unless it is the config itself.")
    out.parent.mkdir(parents=True, exist_ok=True)
    ranks = requested_topology(config, args.nproc).local_ranks
    # A shipped overlay's limit is an estimate, which is what this command is there to replace.
    if not any("max_micro_batch_size" in word.replace("-", "_") for word in args.overrides):
        config.training.max_micro_batch_size = None

    def measurement(trial: Trial) -> Measurement:
        size = trial.micro_batch_size
        return Measurement(size, trial_batch(config, ranks, size), trial.tokens_per_s)

    def as_tried(trial: Trial) -> Config:
        return with_training(config, keep_scan_states=trial.keep_scan_states)

    def show(trial: Trial) -> None:
        figures = f"{trial.memory_bytes / GIB:.2f} GiB, {trial.tokens_per_s:,.0f} tokens/s/device"
        print(f"micro_batch_size={trial.micro_batch_size}: {trial.failure or figures}", flush=True)
        if not trial.failure:
            remember(as_tried(trial), ranks, measurement(trial))

    best = tune(config, ranks, machine_budget(config, ranks), args.steps, show)
    measured = {
        "training.micro_batch_size": best.micro_batch_size,
        "annotation.source": "measured",
        "annotation.gpus": ranks,
        "annotation.peak_gib": round(best.memory_bytes / GIB, 2),
        "annotation.tokens_per_s": round(best.tokens_per_s, 1),
        "annotation.trial": trial_name(as_tried(best), ranks, measurement(best)),
    }
    if not config.training.step_batch_size_schedule:  # A batch in the overlay would replace it.
        measured["training.global_batch_size"] = config.training.global_batch_size
    if best.keep_scan_states != config.training.keep_scan_states:
        measured["training.keep_scan_states"] = best.keep_scan_states
    text = overlay_yaml(args.config, args.overrides, measured, args.config_dir)
    out.write_text(f"# Measured by primus-cli tune on {ranks} x {device_name(config)}.\n{text}", encoding="utf-8")
    print(f"Wrote {out} with micro_batch_size={best.micro_batch_size}.")
