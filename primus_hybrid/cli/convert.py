"""Export a run to transformers or GGUF, or import a model of transformers, FLA or Primus."""

import argparse
import dataclasses
import json
import shlex


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="RUN, RUN@STEP, Primus's checkpoints, a model's folder, or its Hugging Face name",
    )
    parser.add_argument("--to", required=True, choices=("hf", "gguf", "checkpoint"))
    parser.add_argument("--out", required=True, metavar="PATH", help="a folder, or for gguf a file")
    parser.add_argument(
        "--native",
        action="store_true",
        help="for hf: the model at its trained size, with the shipped modeling file; the vLLM plugin serves it",
    )
    parser.add_argument(
        "--dtype",
        type=str.lower,
        choices=("fp32", "bf16", "q8_0", "mxfp4"),
        help="default: the run's precision; q8_0 and mxfp4 (experts in MXFP4, the rest in Q8_0) are for gguf",
    )
    parser.add_argument("--tokenizer", help="for a source that has none: `bytes`, a Hugging Face name, or a folder")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code that comes with the tokenizer")
    parser.add_argument("--config", metavar="FILE", help="the Primus file of a checkpoint that has no saved arguments")
    parser.add_argument("--weights-only", action="store_true", help="leave out the optimizer of Primus's checkpoint")
    parser.add_argument("--no-verify", action="store_true", help="do not reload the result and compare its logits")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier result at PATH")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")


def run(args: argparse.Namespace) -> None:
    from primus_hybrid.api import export

    result = export(
        args.source,
        args.out,
        to=args.to,
        native=args.native,
        dtype=args.dtype,
        tokenizer=args.tokenizer,
        verify=not args.no_verify,
        overwrite=args.overwrite,
        trust_remote_code=args.trust_remote_code,
        config=args.config,
        weights_only=args.weights_only,
    )
    if args.json:
        print(json.dumps(dataclasses.asdict(result)))
        return
    print(f"Wrote {result.out} ({result.kind}, {result.dtype}) from {result.source}.\n{result.verification}")
    result.print_notes()
    if not result.has_tokenizer:
        print("The source has no tokenizer, so the result has none. --tokenizer adds one.")
    if result.step:
        print(f"Go on after step {result.step} with:", shlex.quote(f"branch={result.out}"))
    elif args.to == "checkpoint":
        print("Train on from it with:", shlex.quote(f"load={result.out}"))
