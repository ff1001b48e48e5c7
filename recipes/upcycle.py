"""From a trained Transformer to a hybrid in transformers' format, with a table against the teacher.

    uv run recipes/upcycle.py HuggingFaceTB/SmolLM2-135M --data corpus.jsonl --out up

It calibrates, aligns on short samples and distils on long ones. The defaults suit a small model on a laptop. Further
words override the config of every training stage, as for `primus-cli train`. Run it again to resume.
"""

import argparse
import dataclasses
import sys
from pathlib import Path

from primus_hybrid.cli import exit_status
from primus_hybrid.cli.options import positive
from primus_hybrid.cli.upcycle import add_design, design_options
from primus_hybrid.compat.quiet import import_megatron
from primus_hybrid.hardware.devices import visible_gpus
from primus_hybrid.upcycle.result import Request
from primus_hybrid.upcycle.stages import Budget


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    add_design(parser)
    add = parser.add_argument
    add("--out", required=True, type=Path, metavar="DIR", help="the folder for each stage's run, hf/ and the table")
    add("--held-out", metavar="FILE", help="text for the table; default: 5%% of the data's documents")
    add("--align-tokens", type=int, metavar="N", help="tokens of alignment, or 0; default: %(default)s")
    add("--distill-tokens", type=int, metavar="N", help="tokens of distillation, or 0; default: %(default)s")
    add("--distill-length", type=positive, metavar="N", help="tokens a sample of that; default: %(default)s")
    add("--nproc", type=positive, default=1, help="devices, each with one sample a step; default: %(default)s")
    parser.set_defaults(**dataclasses.asdict(Budget()))
    args, overrides = parser.parse_known_args()

    import_megatron(cpu=not visible_gpus())
    from primus_hybrid.upcycle.recipe import Recipe

    budget = Budget(args.align_tokens, args.distill_tokens, args.distill_length)
    request, out = Request(**design_options(args)), args.out.expanduser()
    Recipe(args.source, args.data, out, request, budget, args.held_out, args.nproc, overrides).run()


if __name__ == "__main__":
    sys.exit(exit_status(main))
