"""Predict a run's memory, batch size and time on any hardware. Needs no GPU.

primus-cli plan --config hylo_llama_kda_1B_BF16-pretrain.yaml hardware=mi300x --gpus 8
primus-cli plan --config ling_3_flash_BF16-pretrain.yaml hardware=mi355x --gpus 64 --search
"""

import argparse
import dataclasses
import json
import re
import textwrap
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from primus_hybrid.cli.options import add_config, positive
from primus_hybrid.units import device_hours, rounded

if TYPE_CHECKING:
    from primus_hybrid.config import Config
    from primus_hybrid.planning.forecast import Forecast
    from primus_hybrid.planning.plan import Plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "--gpus", type=positive, metavar="N", help="devices in all (default: those here, or the layout's)"
    )
    parser.add_argument("--search", action="store_true", help="rank the parallel layouts that fit")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _figures(plan: "Plan", asked: "Config", speed: "Forecast") -> dict[str, Any]:
    from primus_hybrid.planning.frozen import trained_parameters
    from primus_hybrid.planning.layout import passes_state, planned_steps, staged_pattern
    from primus_hybrid.planning.passes import step_flops
    from primus_hybrid.planning.plan import layout_overrides
    from primus_hybrid.planning.recipe import rule_values
    from primus_hybrid.shapes import ModelShape

    config, training = plan.config, plan.config.training
    shape = ModelShape.from_model(config.model)
    tokens = config.tokens_after(training.train_iters or 0)
    if "training.train_iters" in config.derived:
        tokens = training.train_tokens or tokens
    seconds = tokens / speed.tokens_per_s / plan.ranks
    hours = seconds * plan.ranks / 3600

    timeline, steps = config.timeline, planned_steps(config)
    first_steps = [1, *(last + 1 for last, _ in timeline.earlier if last < steps)]

    def around(value: float) -> list[float]:
        return [value / speed.spread, value * speed.spread]

    return {
        "model": config.model.preset,
        "hardware": config.hardware.profile,
        "gpus": plan.ranks,
        "overrides": layout_overrides(plan, asked),
        "linear_cp_mode": "chunkwise" if passes_state(config) else "headwise",
        "stages": list(staged_pattern(config).stages),
        "parameters": shape.parameters(),
        "active_parameters": shape.active_parameters(),
        "trained_parameters": trained_parameters(config),
        "flops_per_token": round(step_flops(config)),
        "memory_bytes": plan.memory.total,
        "memory": {name: size for name, size in dataclasses.asdict(plan.memory).items() if size or name != "teacher"},
        "budget_bytes": plan.budget.bytes,
        "fits": plan.fits,
        "micro_batch_size": plan.micro_batch_size,
        "max_micro_batch_size": plan.max_micro_batch_size,
        "keep_scan_states": plan.keep_scan_states,
        "global_batch_size": training.global_batch_size,
        "batches": [{"first_step": step, "global_batch_size": timeline.batch_of(step)} for step in first_steps],
        "steps": steps,
        "lr": config.optimizer.lr,
        "weight_decay": config.optimizer.weight_decay,
        "rule": dataclasses.asdict(rule_values(config)),
        "tokens": tokens,
        "estimated_seconds": seconds,
        "estimated_seconds_range": around(seconds),
        "estimated_gpu_hours": hours,
        "estimated_gpu_hours_range": around(hours),
        "estimated_tokens_per_s_per_device": speed.tokens_per_s,
        "estimated_tokens_per_s_per_device_range": around(speed.tokens_per_s),
        "speed_is_measured": speed.is_measured,
        "assumption": speed.assumption,
    }


def _with_range(figures: dict[str, Any], name: str, shown: Callable[[float], str], unit: str = "") -> str:
    least, most = map(shown, figures[f"{name}_range"])
    return f"about {shown(figures[name])}{unit} ({least} to {most})"


def _show_rejected(rejected: list[tuple[str, str]]) -> None:
    by_reason: dict[str, list[str]] = {}
    for layout, reason in rejected:
        by_reason.setdefault(reason, []).append(layout)
    print(f"\n{len(rejected)} other layouts were rejected. In short, with R for recompute:")
    short = {"tensor": "TP", "pipeline": "PP", "context": "CP", "expert": "EP"}
    for reason, layouts in by_reason.items():
        names = []
        for layout in layouts:
            sizes = re.findall(r"\b(tensor|pipeline|context|expert)_\w+=(\d+)", layout)
            parts = [f"{short[kind]}{size}" for kind, size in sizes if size != "1"]
            if "=full" in layout:
                parts.append("R")
            names.append("+".join(parts) or "DP")
        print(textwrap.fill(f"{reason} ({', '.join(names)})", 118, initial_indent="  ", subsequent_indent="      "))


def _scan_states(plan: "Plan") -> str:
    text = "their states are kept" if plan.keep_scan_states else "their states are computed again going backward"
    chosen = ", chosen for this micro-batch" if plan.config.training.keep_scan_states == "auto" else ""
    return f"{text} (keep_scan_states={json.dumps(plan.keep_scan_states)}{chosen})"


def _show_recipe(config: "Config", f: dict[str, Any]) -> None:
    from primus_hybrid.config.schedules import described_weights
    from primus_hybrid.units import count

    print(f"schedule: {f['steps']:,} steps, with a global batch of {config.timeline.described(f['steps'])}")
    for step, weights in config.blend_changes:
        print(f"blend: after step {step:,}, {described_weights(weights)}")
    rule = f["rule"]
    values = [f"{name}={f[name]} (rule: {rule[name]})" for name in ("lr", "weight_decay", "global_batch_size")]
    print(f"recipe: {', '.join(values)}")
    beyond = "" if rule["in_range"] else ", which is outside the range that it was fitted on"
    print(f"rule: {rule['name']} for {count(rule['parameters'])} parameters and {count(rule['tokens'])} tokens{beyond}")


def _show(plan: "Plan", f: dict[str, Any], gpu: bool) -> None:
    from primus_hybrid.hardware.devices import GIB
    from primus_hybrid.planning.layout import micro_batch_sizes
    from primus_hybrid.planning.plan import USABLE_SHARE, remedy
    from primus_hybrid.units import count, duration

    parts = ", ".join(f"{name} {size / GIB:.2f}" for name, size in f["memory"].items())
    print(f"model: {f['model']}, {f['parameters']:,} parameters ({count(f['active_parameters'])} active)")
    if f["trained_parameters"] < f["parameters"]:
        print(f"frozen: all but {f['trained_parameters']:,} parameters")
    if teacher := plan.config.training.teacher:
        print(f"objective: {plan.config.training.objective}; the figures include the teacher, {teacher}")
    print(f"compute: {f['flops_per_token'] / 1e9:.3g} GFLOP per token at seq_length={plan.config.training.seq_length}")
    print(f"hardware: {plan.ranks} x {f['hardware']}, budget {plan.budget}, of which {USABLE_SHARE:.0%} is for tensors")
    schedule = plan.config.training.step_batch_size_schedule
    batch = f'step_batch_size_schedule="{schedule}"' if schedule else f"global_batch_size={f['global_batch_size']}"
    print(f"layout: {f['overrides']} {batch}")
    _show_recipe(plan.config, f)
    if f["linear_cp_mode"] == "chunkwise":
        print("context: the recurrent layers pass their state on (linear_cp_mode=chunkwise)")
    takes_fla = gpu and plan.config.training.kernel_backend in ("auto", "fla")
    if takes_fla and set(plan.config.model.pattern.symbols) & set("KG"):
        print(f"scans: {_scan_states(plan)}")
    print(f"memory: {plan.memory.total / GIB:.2f} GiB on the fullest device ({parts})")
    if plan.fits:
        usable = max(size for size in micro_batch_sizes(plan.config, plan.ranks) if size <= plan.max_micro_batch_size)
        more = ""
        if plan.max_micro_batch_size > usable:
            more = f"; memory allows {plan.max_micro_batch_size} with a global batch to match"
        print(f"fits: yes, up to micro_batch_size={usable}{more}")
    else:
        print(f"fits: no. {remedy(plan, gpu)}")
    print(f"speed: {_with_range(f, 'estimated_tokens_per_s_per_device', rounded, ' tokens/s/device')}")
    print(f"cost: {_with_range(f, 'estimated_gpu_hours', rounded, ' ' + device_hours(f['hardware']))}")
    time = _with_range(f, "estimated_seconds", duration)
    print(f"time: {time} for {count(f['tokens'])} tokens, assuming {f['assumption']}")
    if not f["speed_is_measured"]:
        print("Once `primus-cli tune` has run with these settings, plan uses the speed that it measured.")


def run(args: argparse.Namespace) -> None:
    from primus_hybrid.config.compose import read_layers
    from primus_hybrid.hardware.devices import GIB
    from primus_hybrid.launch.prepare import AssumedMachine, planned_ranks, prepare_config, prepare_run
    from primus_hybrid.planning.forecast import estimated, forecast
    from primus_hybrid.planning.machine import check_back_ends, profile_budget
    from primus_hybrid.planning.plan import search_layouts
    from primus_hybrid.planning.rates import assumption
    from primus_hybrid.units import duration

    def ranks_of(config: "Config") -> int:
        return planned_ranks(config, args.gpus)

    layers = read_layers(args.config, args.overrides, args.config_dir)
    # A search tries other layouts, so the config's own need not be possible.
    plan = None if args.search else prepare_run(layers, AssumedMachine(ranks_of))
    config = plan.config if plan else prepare_config(layers)
    gpu = config.hardware.profile != "cpu"
    if not gpu:
        check_back_ends(config)
    if plan:
        figures = _figures(plan, config, forecast(plan, gpu))
        if args.json:
            print(json.dumps(figures))
        else:
            _show(plan, figures, gpu)
        return
    ranks = ranks_of(config)
    budget = profile_budget(config, ranks)
    rejected: list[tuple[str, str]] = []
    plans = search_layouts(config, ranks, budget, gpu, rejected=rejected)
    # A measured speed beside estimated ones would spoil the ranking.
    found = [_figures(plan, config, estimated(plan)) for plan in plans]
    if args.json:
        others = [{"overrides": layout, "reason": reason} for layout, reason in rejected]
        print(json.dumps({"fits": bool(found), "layouts": found, "rejected": others}))
        return
    if not found:
        print(
            f"No layout fits {ranks} x {config.hardware.profile} with {budget}. Try more --gpus or a lower seq_length."
        )
    else:
        print(f"{'estimated':>12} {'GPU-hours':>10} {'GiB':>6}  overrides")
        for f in found:
            cost = f"{duration(f['estimated_seconds']):>12} {rounded(f['estimated_gpu_hours']):>10}"
            print(f"{cost} {f['memory_bytes'] / GIB:6.1f}  {f['overrides']}")
        print(f"Times assume {assumption(config)}. Without --search, plan gives a layout's range.")
    _show_rejected(rejected)
