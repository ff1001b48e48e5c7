"""Write a copy of a tokenizer with further tokens, or with the shipped chat template.

Every earlier token keeps its id, so a trained model takes the result as tokenizer_model= beside load=.

    primus-cli tokenizer runs/base --chat --out chat-tokenizer
"""

import argparse
from pathlib import Path

from primus_hybrid import log
from primus_hybrid.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a run, `bytes`, a tokenizer's folder, or a Hugging Face name")
    parser.add_argument("--out", required=True, type=Path, metavar="FOLDER", help="a new folder")
    parser.add_argument("--chat", action="store_true", help="add the shipped chat template and its four tokens")
    parser.add_argument("--add", nargs="+", action="extend", default=[], metavar="TOKEN", help="further special tokens")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code that comes with the tokenizer")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier result there")


def run(args: argparse.Namespace) -> None:
    from primus_hybrid.convert.destination import check_destination, drafting
    from primus_hybrid.data.chat.shipped import has_shipped_template, with_shipped_template
    from primus_hybrid.data.tokenizer.loading import load_tokenizer, run_tokenizer
    from primus_hybrid.run import RunFolder

    if not (args.chat or args.add):
        raise UserError("Give --chat, --add TOKEN, or both.")
    if not all(token.strip() for token in args.add):
        raise UserError("--add has an empty token. Leave it out.")
    out, folder = args.out.expanduser(), RunFolder.parse(args.source)[0]
    check_destination(out, "tokenizer", args.overwrite)
    with log.on_stdout():
        if folder.has_own_config():
            source = run_tokenizer(folder)
        else:
            source = load_tokenizer(args.source, trust_remote_code=args.trust_remote_code)
        if args.chat and source.settings.get("chat_template") and not has_shipped_template(source):
            log.note(f"The shipped chat template takes the place of the one in {args.source}.")
    for token in args.add:
        known = source.backend.token_to_id(token)
        if known is not None and not source.is_added(known):
            raise UserError(f"--add {token} is an ordinary token of {args.source}, which must stay text. Leave it out.")
    tokenizer = (with_shipped_template(source) if args.chat else source).with_tokens(args.add)
    with drafting(out, "tokenizer", args.overwrite) as result:
        tokenizer.save(result)
    print(f"Wrote {args.out}, with {tokenizer.vocab_size:,} ids for the {source.vocab_size:,} of {args.source}.")
