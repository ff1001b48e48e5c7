"""A tokenizer's chat template, filled in by transformers."""

import datetime
import json
import re
from functools import cached_property
from typing import Any

import tokenizers

from primus_hybrid.data.chat.calls import CallShape, call_shapes
from primus_hybrid.data.chat.messages import Message
from primus_hybrid.data.chat.turns import Turn, probe_turn
from primus_hybrid.data.formats import BadRecord
from primus_hybrid.data.memo import digest
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.errors import UserError

HOW_TO_GET_ONE = (
    "Put a chat_template.jinja into a copy of its folder, and give that as tokenizer_model= or --tokenizer. Or take "
    "the tokenizer of the model's chat version, with `primus-cli convert MODEL --to checkpoint --tokenizer NAME`."
)
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


def template_digest(tokenizer: Tokenizer) -> str | None:
    template = tokenizer.settings.get("chat_template")
    return digest(template)[:16] if template else None


def tells_the_date(tokenizer: Tokenizer) -> bool:
    return "strftime_now" in str(tokenizer.settings.get("chat_template"))


def today() -> str:
    return datetime.date.today().isoformat()


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, day: str | None = None) -> None:
        """`day` is the date that the template takes for today's."""
        stated = tokenizer.settings.get("chat_template")
        if not stated:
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
        self.backend: tokenizers.Tokenizer = tokenizer.chat_backend()
        added = self.backend.get_added_tokens_decoder()
        self.markup = {token: it.content for token, it in added.items() if it.content.strip()}
        """The tokens that are not part of the vocabulary proper."""

    def render(self, messages: list[Message], variables: dict[str, Any] | None = None, prompt: bool = False) -> str:
        """With `prompt`, the text ends where the assistant is to begin."""
        from transformers.utils.chat_template_utils import render_jinja_template

        variables = self._tokens | (variables or {})
        template = self._templates.get("tool_use" if "tools" in variables else "default", self._templates["default"])
        # transformers offers reasoning under its two other names.
        messages = [it | {"reasoning": it["reasoning_content"]} if "reasoning_content" in it else it for it in messages]
        try:
            texts = render_jinja_template([messages], chat_template=template, add_generation_prompt=prompt, **variables)
        except Exception as error:  # A template is a program, and may fail in any way.
            cause = str(error).strip().rstrip(".")
            raise BadRecord(f"the chat template refuses it ({cause}). Mend the messages, or the template") from None
        return texts[0][0]

    def encode(self, text: str) -> list[int]:
        """The ids of a filled-in template, with nothing added."""
        return self.backend.encode(text, add_special_tokens=False).ids

    @cached_property
    def call_shapes(self) -> list[CallShape]:
        return call_shapes(self.render)

    @cached_property
    def turn(self) -> Turn:
        try:
            return probe_turn(self.render, self.backend, self.tokenizer.stops, self.call_shapes)
        except BadRecord as cause:
            raise UserError(
                f"The tokenizer {self.tokenizer.name} cannot write a plain conversation: {cause}."
            ) from None

    @cached_property
    def stops(self) -> list[int]:
        """The ids that end a reply. The loss of each reply ends with one of them."""
        return list(dict.fromkeys([*self.turn.ends, *self.tokenizer.stops]))

    @cached_property
    def stop_pattern(self) -> re.Pattern[str]:
        """Finds those tokens in a text."""
        return re.compile("|".join(re.escape(self.markup[token]) for token in self.stops if token in self.markup))

    def stopping_tokenizer(self) -> Tokenizer:
        """The tokenizer of a model that has learnt conversations. It stops where their replies end."""
        tokenizer = self.tokenizer.for_chat()
        if set(self.stops) == set(tokenizer.stops):
            return tokenizer
        return tokenizer.with_settings({}, tokenizer.generation | {"eos_token_id": self.stops})
