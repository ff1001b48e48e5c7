"""Tokenize text, JSON Lines or Parquet into Megatron's .bin/.idx files."""

import argparse
import json
import time


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="a .txt, .jsonl (also .gz or .zst) or .parquet file, or a folder"
    )
    parser.add_argument("--out", required=True, metavar="PREFIX", help="writes PREFIX.bin, .idx and .meta.json")
    parser.add_argument("--tokenizer", required=True, help="`bytes`, a Hugging Face name, or a folder")
    parser.add_argument("--text-field", default="text", help="the field or column that holds the text (default: text)")
    parser.add_argument("--overwrite", action="store_true", help="replace files at PREFIX made from other inputs")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")


def run(args: argparse.Namespace) -> None:
    from primus_hybrid.data.indexed import as_prefix
    from primus_hybrid.data.prepare import prepare
    from primus_hybrid.data.tokenizer import load_tokenizer

    tokenizer = load_tokenizer(args.tokenizer)
    start = time.perf_counter()
    summary = prepare(args.inputs, args.out, tokenizer, text_field=args.text_field, overwrite=args.overwrite)
    if args.json:
        print(json.dumps(summary))
        return
    prefix = as_prefix(args.out)
    print(
        f"Wrote {prefix}.bin and .idx in {time.perf_counter() - start:.1f} s. "
        f"Files: {summary['files']:,}; documents: {summary['documents']:,}; tokens: {summary['tokens']:,}.\n"
        f"Train on it with: train_data_path={prefix} tokenizer_model={args.tokenizer}"
    )
