"""Turn a trained Transformer into a hybrid, as a run folder to train on from.

Each attention layer gets a recurrent mixer that is calibrated on it. The layers that would lose most keep attention.
"""

import argparse
import dataclasses
import json
import shlex
from pathlib import Path
from typing import Any

from primus_hybrid.cli.options import positive
from primus_hybrid.config.values import setting_value
from primus_hybrid.upcycle import UpcycleOptions, make_hybrid
from primus_hybrid.upcycle.design import ATTENTION, MIXERS
from primus_hybrid.upcycle.stages import TokenBudget


def _layers(text: str) -> list[int]:
    words = text.strip("[] ").replace(",", " ").split()
    if not words or not all(word.isdecimal() for word in words):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of layers such as 0,8,15")
    return [int(word) for word in words]


def _shares(text: str) -> list[float]:
    return setting_value("data.split", text, "--split")


def _add_design(parser: argparse.ArgumentParser) -> None:
    """The source, the data and an argument for each field of a `UpcycleOptions`."""
    add = parser.add_argument
    add("source", metavar="SOURCE", help="RUN, RUN@STEP, a model's folder, or its Hugging Face name")
    add("--data", required=True, metavar="FILE", help="text, in any form that `train` reads")
    add("--mixer", type=str.lower, choices=tuple(MIXERS), help="what replaces attention; default: %(default)s")
    add("--keep", type=int, metavar="N", help="layers that keep attention, chosen by measurement; default: a quarter")
    add("--keep-layers", type=_layers, metavar="0,8,15", help="or name them, counting from 0")
    add("--attention", type=str.lower, choices=tuple(ATTENTION), help="what they become; default: %(default)s")
    add("--kv-rank", type=positive, metavar="N", help="MLA's latent; default: what halves a layer's cache")
    add("--stock", action="store_true", help="take the form that a class of transformers and llama.cpp can run")
    add("--samples", type=positive, metavar="N", help="samples that calibrate each layer; default: %(default)s")
    add("--seq-length", type=positive, metavar="N", help="tokens of each; default: %(default)s")
    add("--seed", type=int, help="chooses the samples; default: %(default)s")
    add("--split", type=_shares, metavar="95,5", help="read only the training share, as `train` would with that split")
    add("--text-field", help="the field or column that holds the text; default: `text`, or the conversation")
    add("--tokenizer", help="for a source that has none: `bytes`, a Hugging Face name, or a folder")
    add("--trust-remote-code", action="store_true", help="run the code that comes with the tokenizer")
    add("--trust-shards", action="store_true", help="read shards whose tokens look damaged, or made for another model")
    add("--train-on-held-out", action="store_true", help="learn from text that is held out, or named as such")
    parser.set_defaults(**dataclasses.asdict(UpcycleOptions()))


def add_upcycle_arguments(parser: argparse.ArgumentParser) -> None:
    """An argument for each keyword of `upcycle_and_train`."""
    _add_design(parser)
    add = parser.add_argument
    add("--out", required=True, type=Path, metavar="DIR", help="the folder for each stage's run, hf/ and the table")
    add("--held-out", metavar="FILE", help="text for the table; default: 5%% of the data's documents")
    add("--align-tokens", type=int, metavar="N", help="tokens of alignment, or 0; default: %(default)s")
    add("--distill-tokens", type=int, metavar="N", help="tokens of distillation, or 0; default: %(default)s")
    add("--distill-length", type=positive, metavar="N", help="tokens a sample of that; default: %(default)s")
    add("--nproc", type=positive, default=1, help="devices, each with one sample a step; default: %(default)s")
    parser.set_defaults(**dataclasses.asdict(TokenBudget()))


def _design_options(args: argparse.Namespace) -> dict[str, Any]:
    return {field.name: getattr(args, field.name) for field in dataclasses.fields(UpcycleOptions)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _add_design(parser)
    parser.add_argument("--out", required=True, metavar="RUN", help="the run folder to write")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier result at RUN")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")


def run(args: argparse.Namespace) -> None:
    result = make_hybrid(args.source, args.out, data=args.data, overwrite=args.overwrite, **_design_options(args))
    if args.json:
        print(json.dumps(dataclasses.asdict(result)))
        return
    words = shlex.join([f"load={result.out}", "objective=align", f"teacher={result.source}"])
    print(f"{result}\nWrote {result.out}. Train on from it with: {words}")
