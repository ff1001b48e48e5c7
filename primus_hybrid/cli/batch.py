"""Show the samples of one step: their source, their documents and their text.

The step need not be saved, or even reached yet. Run this from the folder that the run was started in.

    primus-cli batch runs/quickstart@57
"""

import argparse
import json

from primus_hybrid import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("step", metavar="RUN@STEP")
    parser.add_argument("--json", action="store_true", help="print JSON, with the token ids")


def _printable(text: str) -> str:
    """A corpus may hold anything, and a terminal would obey its control characters."""
    shown = "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)
    return "    " + shown.replace("\n", "\n    ")


def run(args: argparse.Namespace) -> None:
    from primus_hybrid.training.step_samples import step_samples

    with log.captured():  # The run has said its notes on the data.
        result = step_samples(args.step)
    if args.json:
        print(json.dumps(result))
        return
    for sample in result["samples"]:
        heading = f"sample {sample['sample']}, {sample['source']}"
        if "error" in sample:
            print(f"{heading}: {sample['error']}")
        for part in sample["documents"]:
            document = f", document {part['document']}" if part["document"] else ""
            if part["file"] and part["file"].removesuffix(".bin") != sample["source"].removesuffix(".bin"):
                document += f" (number {part['document_in_file']} in {part['file']})"
            size, text = f"{part['tokens']} tokens", part["text"]
            if "stretches" in part:
                size += f", of which the {part['tokens_with_loss']} in [[ ]] carry loss"
                text = "".join(f"[[{it}]]" if at % 2 else it for at, it in enumerate(part["stretches"]))
            print(f"{heading}{document}, {size}\n{_printable(text)}")
        if sample.get("padding"):
            print(f"{heading}, {sample['padding']} tokens of padding")
