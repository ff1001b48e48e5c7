"""A tokenizer's chat template, filled in by transformers, and what it shows about the shape of a turn."""

import datetime
import json
import re
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from primus_hybrid.data.chat.records import Message
from primus_hybrid.data.formats import BadRecord
from primus_hybrid.data.memo import digest
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.errors import UserError

MARK = "q7Zx0Kv9w"
"""Stands in for a message's text, to show where the template puts it."""
HOW_TO_GET_ONE = (
    "Put a chat_template.jinja into a copy of its folder, and give that as tokenizer_model= or --tokenizer. Or take "
    "the tokenizer of the model's chat version, with `primus-cli convert MODEL --to checkpoint --tokenizer NAME`."
)
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


def template_digest(tokenizer: Tokenizer) -> str | None:
    return digest(template)[:16] if (template := tokenizer.settings.get("chat_template")) else None


def tells_the_date(tokenizer: Tokenizer) -> bool:
    return "strftime_now" in str(tokenizer.settings.get("chat_template"))


def today() -> str:
    return datetime.date.today().isoformat()


class Turn(NamedTuple):
    """What the template puts around an assistant's text."""

    opening: str
    """What follows the prompt for a reply and precedes the text, such as an empty think block. The model writes it."""
    ends: list[int]
    """The tokens that end a turn. Some templates end the last turn with one of its own."""
    closing: str
    """Where no token does: the text that ends a turn."""
    separator: str
    """All between a reply and the user's next message."""


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, day: str | None = None) -> None:
        """`day` is the date that the template takes for today's."""
        if not (stated := tokenizer.settings.get("chat_template")):
            raise UserError(f"The tokenizer {tokenizer.name} has no chat template. {HOW_TO_GET_ONE}")
        if isinstance(stated, list):
            stated = {entry["name"]: entry["template"] for entry in stated}
        named = stated if isinstance(stated, dict) else {"default": stated}
        if "default" not in named:
            raise UserError(f"No chat template of {tokenizer.name} is named default. {HOW_TO_GET_ONE}")
        self.tokenizer, date = tokenizer, datetime.date.fromisoformat(day or today())
        self._templates = {
            name: _TODAY.sub(lambda call: json.dumps(date.strftime(call[2]), ensure_ascii=False), template)
            for name, template in named.items()
        }
        settings = json.loads(tokenizer.files()["tokenizer_config.json"])
        extra = settings.get("extra_special_tokens")
        self._tokens: dict[str, Any] = {
            name: it for name, it in settings.items() if name.endswith("_token") and isinstance(it, str)
        }
        self._tokens |= extra if isinstance(extra, dict) else {}
        added = tokenizer.backend.get_added_tokens_decoder()
        self.markup = {token: it.content for token, it in added.items() if it.content.strip()}
        """The tokens that are not part of the vocabulary proper."""

    def render(self, messages: list[Message], variables: dict[str, Any] | None = None, prompt: bool = False) -> str:
        """With `prompt`, the text ends where the assistant is to begin."""
        from transformers.utils.chat_template_utils import render_jinja_template

        variables = self._tokens | (variables or {})
        template = self._templates.get("tool_use" if "tools" in variables else "default", self._templates["default"])
        try:
            texts = render_jinja_template([messages], chat_template=template, add_generation_prompt=prompt, **variables)
        except Exception as error:  # A template is a program, and may fail in any way.
            cause = str(error).strip().rstrip(".")
            raise BadRecord(f"the chat template refuses it ({cause}). Mend the messages, or the template") from None
        return texts[0][0]

    @cached_property
    def turn(self) -> Turn:
        question, reply = {"role": "user", "content": "?"}, {"role": "assistant", "content": MARK}
        try:
            prompt, last = self.render([question], prompt=True), self.render([question, reply])
            inner = self.render([question, reply, {"role": "user", "content": MARK}, reply])
            if MARK not in last or inner.count(MARK) < 2:
                raise BadRecord("it does not write a reply's text. Mend it")
        except BadRecord as cause:
            raise UserError(
                f"The tokenizer {self.tokenizer.name} cannot write a plain conversation: {cause}."
            ) from None
        before, *_, after = last.split(MARK)
        between = inner.split(MARK)[1]
        tails = [self.tokenizer.encode(text) for text in (after, between)]
        agreed = takewhile(lambda pair: pair[0] == pair[1], zip(*tails, strict=False))
        shared = [token for token, _ in agreed if token in self.tokenizer.stops]
        firsts = [token for tail in tails for token in [token for token in tail if token in self.markup][:1]]
        ends_in_text = after.strip() and not self.markup.keys() & tails[0]
        return Turn(
            before[len(prompt) :] if before.startswith(prompt) else "",
            [] if ends_in_text else shared[:1] or list(dict.fromkeys(firsts)),
            after.rstrip() or after,
            between.rstrip(),
        )

    @property
    def stops(self) -> list[int]:
        """The ids that end a reply."""
        return list(dict.fromkeys([*self.turn.ends, *self.tokenizer.stops]))

    def stopping_tokenizer(self) -> Tokenizer:
        """The same tokenizer, with the end of a turn among its stop tokens."""
        tokenizer = self.tokenizer
        if set(self.stops) == set(tokenizer.stops):
            return tokenizer
        return tokenizer.with_settings({}, tokenizer.generation | {"eos_token_id": self.stops})
