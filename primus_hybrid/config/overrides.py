"""Command-line overrides, in Hydra's forms and Megatron's."""

from collections.abc import Iterator, Sequence

from primus_hybrid.errors import UserError


def unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def split_overrides(words: Sequence[str], keep_quotes: bool = False) -> Iterator[tuple[str, str]]:
    """(name, text) of each `a=1`, `+a=1`, `~a`, `--a=1`, `--a 1` or bare `--a`, which means true."""
    rest = list(words)
    while rest:
        word = rest.pop(0)
        name, equals, text = word.partition("=")
        if word.startswith("~"):
            text = "null"
        elif word.startswith("--") and not equals:
            # A layer pattern may begin with dashes, but a flag goes on with a lower-case letter.
            if rest and not _is_override(rest[0]):
                text = rest.pop(0)
                while name.endswith("path") and rest and not _is_override(rest[0]):
                    text += " " + rest.pop(0)
            else:
                text = "true"
        elif not equals:
            raise UserError(f"{word!r} is not an override. Write key=value or --key value.")
        yield name.lstrip("+-~").replace("-", "_"), text if keep_quotes else unquoted(text)


def _is_override(word: str) -> bool:
    if word.startswith("--"):
        return word[2:3].islower()
    name, equals, _ = word.partition("=")
    return bool(equals or name.startswith("~")) and name.lstrip("+~").replace(".", "_").isidentifier()
