"""Measure a model's loss on a corpus or a text, its recall by distance, or its scores on lm-eval's tasks.

primus-cli eval runs/quickstart --text "The quick brown fox" --json
primus-cli eval runs/quickstart@100 --data held_out.jsonl --seq-length 4096 --by-position
primus-cli eval runs/quickstart --recall --tasks arc_easy my_task.yaml
"""

import argparse
import json
import math
from typing import Any

from primus_hybrid.cli.options import positive
from primus_hybrid.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="RUN, RUN@STEP, a transformers folder or a Hub name")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--data", metavar="FILE", help="anything that train_data_path takes")
    source.add_argument("--text", help="also gives the token ids, and the log-probability of each after the first")
    parser.add_argument("--recall", action="store_true", help="accuracy of lookup and copying, by distance")
    parser.add_argument("--seed", type=int, help="draws the samples of --recall (default: 0)")
    parser.add_argument("--tasks", nargs="+", default=(), metavar="TASK", help="lm-eval's tasks, or YAML files")
    parser.add_argument("--num-fewshot", type=int, metavar="N", help="examples in a task's prompts (default: its own)")
    parser.add_argument("--apply-chat-template", action="store_true", help="write the tasks' prompts as conversations")
    parser.add_argument(
        "--seq-length", type=positive, help="tokens per sample; may exceed training's (default: the run's)"
    )
    parser.add_argument(
        "--max-samples", type=positive, metavar="N", help="of the corpus, of each task, and at each distance of recall"
    )
    parser.add_argument("--by-position", action="store_true", help="also give the loss by length of context")
    parser.add_argument("--text-field", help="the field or column that holds the text (default: the run's)")
    parser.add_argument("--trust-shards", action="store_true", help="score shards that look damaged or foreign")
    parser.add_argument("--precision", choices=("fp32", "bf16"), help="default: bf16 on a GPU, but fp32 for --text")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _show_positions(result: dict[str, Any]) -> None:
    pairs = list(zip(result["loss_by_position"], result["tokens_by_position"], strict=True))
    print(f"{'positions':>16} {'loss':>8} {'tokens':>12}")
    start = 0
    while start < len(pairs):
        stop = min(max(2 * start, 16), len(pairs))
        if tokens := sum(count for _, count in pairs[start:stop]):
            loss = sum(loss * count for loss, count in pairs[start:stop] if count) / tokens
            print(f"{f'{start}-{stop - 1}':>16} {loss:8.4f} {tokens:12,}")
        start = stop


def _show_loss(result: dict[str, Any], by_position: bool) -> None:
    tokens = result.get("tokens") or len(result["logprobs"])
    print(
        f"loss {result['loss']:.4f} nats per token (perplexity {math.exp(result['loss']):.4g}) over {tokens:,} tokens"
        + (f"; {result['bits_per_byte']:.4f} bits per byte" if result["bits_per_byte"] else "")
    )
    if by_position:
        by_token = {"loss_by_position": [-p for p in result.get("logprobs", [])], "tokens_by_position": [1] * tokens}
        _show_positions(by_token if "logprobs" in result else result)


def _show_recall(rows: list[dict[str, Any]]) -> None:
    accuracy = {(row["task"], row["distance"]): row["accuracy"] for row in rows}
    tasks, distances = (dict.fromkeys(column) for column in zip(*accuracy, strict=True))
    print(f"{'distance':>10}" + "".join(f"{task:>8}" for task in tasks))
    for distance in distances:
        print(f"{distance:10,}" + "".join(f"{accuracy[task, distance]:8.3f}" for task in tasks))


def run(args: argparse.Namespace) -> None:
    from primus_hybrid.api import evaluate

    if args.data is None and args.text is None and not args.recall and not args.tasks:
        raise UserError("Say what to measure, with --data, --text, --recall or --tasks.")
    options = ("data", "text", "seq_length", "max_samples", "by_position", "text_field", "trust_shards", "precision")
    names = (*options, "recall", "tasks", "num_fewshot", "apply_chat_template", "seed")
    result = evaluate(args.run, **{name: getattr(args, name) for name in names})
    if args.json:
        print(json.dumps(result))
        return
    if "loss" in result:
        _show_loss(result, args.by_position)
    if args.recall:
        _show_recall(result["recall"])
    for task, figures in result.get("tasks", {}).items():
        print("  ".join([task, *(f"{name} {value:.4f}" for name, value in figures.items())]))
