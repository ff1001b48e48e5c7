"""The `primus-cli` command. Each subcommand is one module with `add_arguments` and `run`."""

import argparse
import atexit
import gc
import importlib
import io
import os
import re
import sys
import tomllib
from collections.abc import Callable, Sequence
from importlib.metadata import PackageNotFoundError, version
from itertools import pairwise
from pathlib import Path
from typing import NoReturn

from primus_hybrid import log
from primus_hybrid.bucket import refuse_url
from primus_hybrid.config.keys import nearest
from primus_hybrid.errors import TERMINATED, RunError, Terminated, UserError, status_of
from primus_hybrid.simulation import refuse_simulation

COMMANDS = (
    *("train", "prepare", "tokenizer", "eval", "generate", "report", "batch", "average", "convert", "upcycle"),
    *("presets", "validate", "plan", "tune", "ladder", "slurm", "kubernetes", "doctor", "bench"),
)
_END_OF_LIST = "--end-of-list"
"""No command has this option, so argparse passes it on."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. `{self.prog} --help` shows the usage.")


def _version() -> str:
    try:
        return version("primus-hybrid")
    except PackageNotFoundError:  # A checkout that is not installed.
        return tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))["project"]["version"]


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="primus-cli",
        description="Pretrain hybrid language models.",
        epilog="Begin with: primus-cli train --config quickstart",
    )
    parser.add_argument("--version", action="version", version=f"primus-hybrid {_version()}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        text = module.__doc__ or ""
        command = commands.add_parser(
            name,
            help=text.splitlines()[0],
            description=text,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.add_arguments(command)
        command.set_defaults(run_command=module.run)
    return parser


def _from_primus_form(words: list[str]) -> list[str]:
    """`primus-cli [direct [--env K=V] [--single] --] train pretrain ...` is `primus-cli train ...`."""
    if "--" in words and "direct" in words[: words.index("--")]:
        from primus_hybrid.config.files import passed_on

        launcher = _Parser(prog="primus-cli direct", allow_abbrev=False)
        launcher.add_argument("mode", choices=["direct"])
        launcher.add_argument("--env", action="append", default=[], metavar="NAME=VALUE")
        launcher.add_argument("--single", action="store_true")
        launcher.add_argument("--dry-run", action="store_true")
        options, unused = launcher.parse_known_args(words[: words.index("--")])
        if unused:
            log.note(f"these launcher options have no effect here: {' '.join(unused)}")
        for name, equals, value in (entry.partition("=") for entry in options.env):
            if name and equals:
                os.environ[name] = passed_on(name, value)
        words = words[words.index("--") + 1 :]
        if options.single:
            words.append("--nproc=1")
        if options.dry_run:
            words.append("--dry-run")
    if words[:1] == ["container"] or words[:2] == ["train", "posttrain"]:
        raise UserError(
            "Only pretraining is offered, in place: run `primus-cli train --config FILE` in your container."
        )
    return ["train", *words[2:]] if words[:2] == ["train", "pretrain"] else words


def _with_lists_ended(words: list[str]) -> list[str]:
    """argparse would take the override in `--widths 256 384 lr=1e-3` for one more width."""
    marked = words[:1]
    for before, word in pairwise(words):
        if re.fullmatch(r"[\d.][\d.e+-]*", before) and re.match(r"~\w|\+*[\w.]+=", word):
            marked.append(_END_OF_LIST)
        marked.append(word)
    return marked


def _dispatch(words: list[str]) -> None:
    words, parser = _from_primus_form(words), _parser()
    if words and not words[0].startswith("-") and words[0] not in COMMANDS:
        raise UserError(f"There is no command {words[0]!r}. Did you mean {nearest(words[0], COMMANDS)}?")
    args, rest = parser.parse_known_args(_with_lists_ended(words) if words[:1] == ["ladder"] else words)
    rest = [word for word in rest if word != _END_OF_LIST]
    if args.command is None:
        parser.print_help()
        return
    if hasattr(args, "overrides"):
        args.overrides = rest
    elif rest:
        raise UserError(
            f"{args.command} does not take {' '.join(rest)}. `primus-cli {args.command} --help` shows what it does."
        )
    for name, value in vars(args).items():
        if isinstance(value, Path):
            refuse_url(value, f"--{name.replace('_', '-')}")
    if args.command in ("eval", "generate", "convert", "upcycle", "average", "tune", "bench"):
        refuse_simulation(f"`{args.command}`")
    args.run_command(args)


def exit_status(work: Callable[[], None]) -> int:
    """Does the work, and reports a mistake in a line and not by a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A batch job's locale may be ASCII, and a name that it cannot show must not end the run.
        sys.stdout.reconfigure(errors="backslashreplace")
    # With torch loaded, Python's last collection of garbage would take a second, and frees nothing that matters.
    atexit.register(gc.freeze)
    try:
        work()
    except (UserError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return status_of(error)
    except Terminated:
        return TERMINATED
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:
        return 141
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return exit_status(lambda: _dispatch(list(sys.argv[1:] if argv is None else argv)))
