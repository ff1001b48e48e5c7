"""From a trained Transformer to a hybrid in transformers' format, with a table against the teacher.

    uv run recipes/upcycle.py HuggingFaceTB/SmolLM2-135M --data corpus.jsonl --out up

It calibrates, aligns on short samples and distils on long ones. The defaults suit a small model on a laptop. Further
words override the config of every training stage, as for `primus-cli train`. Run it again to resume.
"""

import argparse
import sys

from primus_hybrid import add_upcycle_arguments, exit_status, upcycle_and_train


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    add_upcycle_arguments(parser)
    args, overrides = parser.parse_known_args()
    upcycle_and_train(**vars(args), overrides=overrides)


if __name__ == "__main__":
    sys.exit(exit_status(main))
