"""Tokenize text or conversations, in plain files, JSON, CSV, Parquet or Arrow, into Megatron's .bin/.idx files.

primus-cli prepare corpus.jsonl --out data/corpus --tokenizer openai-community/gpt2
primus-cli prepare 'crawl/*.jsonl.zst' --out data/crawl --tokenizer NAME --shard $SLURM_ARRAY_TASK_ID/64
"""

import argparse
import contextlib
import json
import shlex
import time

from primus_hybrid import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="a file, a folder or a glob, on a disk or in a bucket"
    )
    parser.add_argument(
        "--out", required=True, metavar="PREFIX", help="writes PREFIX.bin, .idx and .meta.json; with --shard, a folder"
    )
    parser.add_argument("--tokenizer", required=True, help="`bytes`, a Hugging Face name, a folder or a file")
    parser.add_argument("--text-field", help="the field or column to read (default: text, or the conversation)")
    parser.add_argument("--shard", metavar="I/N", help="do the share of job I of N, and keep the parts that are done")
    parser.add_argument("--skip-bad-records", action="store_true", help="count and name them, and go on")
    parser.add_argument("--train-on-held-out", action="store_true", help="also read files named like a test split")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code that comes with the tokenizer")
    parser.add_argument("--overwrite", action="store_true", help="replace tokens at PREFIX made from other text")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")


def run(args: argparse.Namespace) -> None:
    from primus_hybrid.bucket import refuse_credentials
    from primus_hybrid.data.indexed import SKIPPED_SUFFIX, as_prefix
    from primus_hybrid.data.parts import parse_job, prepare_parts
    from primus_hybrid.data.prepare import prepare
    from primus_hybrid.data.storage import is_there, open_binary, place_of
    from primus_hybrid.data.tokenizer import load_tokenizer
    from primus_hybrid.data.tokenizing import Reading

    refuse_credentials(" ".join([*args.inputs, args.out, args.tokenizer]), "prepare")
    job = None if args.shard is None else parse_job(args.shard)
    start = time.perf_counter()
    with log.captured() as notes:
        tokenizer = load_tokenizer(args.tokenizer, trust_remote_code=args.trust_remote_code)
        if job:
            reading = Reading(tokenizer, args.text_field, args.skip_bad_records)
            summary = prepare_parts(args.inputs, args.out, reading, *job, args.overwrite, args.train_on_held_out)
        else:
            summary = prepare(
                args.inputs,
                args.out,
                tokenizer,
                text_field=args.text_field,
                overwrite=args.overwrite,
                skip_bad_records=args.skip_bad_records,
                train_on_held_out=args.train_on_held_out,
            )
    with contextlib.nullcontext() if args.json else log.on_stdout():
        notes.show()
    out = place_of(args.out) if job else as_prefix(args.out)
    written = f"the parts of job {args.shard} to {args.out}" if job else f"{out}.bin and .idx"
    possible = [place_of(f"{name}{SKIPPED_SUFFIX}") for name in summary.get("prefixes", [out])]
    if logs := [path for path in possible if is_there(path)]:
        with open_binary(logs[0]) as file:
            log.warn(
                f"Bad records that were skipped: {summary['skipped_records']:,}. The first is "
                f"{file.readline().decode()}All are named in {', '.join(map(str, logs))}."
            )
    if args.json:
        print(json.dumps(summary | {"notes": notes.texts}))
        return
    blank = f"; blank documents left out: {summary['blank_records']:,}" if summary["blank_records"] else ""
    chat = (
        f"Conversations: {summary['conversations']:,}; tokens with loss in them: {summary['reply_tokens']:,}; tokens "
        f"in the longest: {summary['longest_conversation']:,}.\n"
        if "conversations" in summary
        else ""
    )
    print(
        f"Wrote {written} in {time.perf_counter() - start:.1f} s. "
        f"Files: {summary['files']:,}; documents: {summary['documents']:,}; tokens: {summary['tokens']:,}{blank}.\n"
        f"{chat}{'When all jobs are done, train' if job and job[1] > 1 else 'Train'} on it with: "
        f"{shlex.quote(f'train_data_path={out}')}"
    )
