"""Measure a run's loss on a corpus or a text, in nats per token.

primus-cli eval runs/quickstart --text "The quick brown fox" --json
primus-cli eval runs/quickstart@100 --data held_out.jsonl --seq-length 4096 --by-position
"""

import argparse
import json
import math
from typing import Any

from primus_hybrid.cli.options import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, or RUN@STEP")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", metavar="FILE", help="anything that train_data_path takes")
    source.add_argument("--text", help="also gives the token ids, and the log-probability of each after the first")
    parser.add_argument(
        "--seq-length", type=positive, help="tokens per sample; may exceed training's (default: the run's)"
    )
    parser.add_argument("--max-samples", type=positive, metavar="N", help="stop after this many samples")
    parser.add_argument("--by-position", action="store_true", help="also give the loss by length of context")
    parser.add_argument("--text-field", help="the field or column that holds the text (default: the run's)")
    parser.add_argument("--precision", choices=("fp32", "bf16"), help="default: bf16 for --data on a GPU, else fp32")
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


def run(args: argparse.Namespace) -> None:
    from primus_hybrid.api import evaluate

    options = ("data", "text", "seq_length", "max_samples", "by_position", "text_field", "precision")
    result = evaluate(args.run, **{name: getattr(args, name) for name in options})
    if args.json:
        print(json.dumps(result))
        return
    tokens = result.get("tokens") or len(result["logprobs"])
    print(
        f"loss {result['loss']:.4f} nats per token (perplexity {math.exp(result['loss']):.4g}) over {tokens:,} tokens"
        + (f"; {result['bits_per_byte']:.4f} bits per byte" if result["bits_per_byte"] else "")
    )
    if args.by_position:
        by_token = {"loss_by_position": [-p for p in result.get("logprobs", [])], "tokens_by_position": [1] * tokens}
        _show_positions(result if args.data else by_token)
