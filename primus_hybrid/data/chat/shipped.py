"""The chat template that we ship: ChatML's turns, and tool calls in the notation that vLLM's `hermes` parser reads."""

from pathlib import Path

from primus_hybrid.data.tokenizer import Tokenizer

TEMPLATE = Path(__file__).with_name("chatml.jinja").read_text("utf-8")
END_OF_TURN = "<|im_end|>"
TURN_TOKENS = ("<|im_start|>", END_OF_TURN)
CALL_TOKENS = ("<tool_call>", "</tool_call>")
"""They are not special, because a server drops special tokens from a reply before it looks for calls."""


def with_shipped_template(tokenizer: Tokenizer) -> Tokenizer:
    """With the template, the tokens that it writes, and the end of a turn among the stop tokens."""
    grown = tokenizer.with_tokens(TURN_TOKENS).with_tokens(CALL_TOKENS, special=False)
    start = "{{- bos_token -}}\n" if grown.start else ""
    stops = [grown.backend.token_to_id(END_OF_TURN), *grown.stops]
    generation = grown.generation | {"eos_token_id": list(dict.fromkeys(stops))}
    return grown.with_settings({"chat_template": start + TEMPLATE}, generation).for_chat()


def has_shipped_template(tokenizer: Tokenizer) -> bool:
    return str(tokenizer.settings.get("chat_template")).endswith(TEMPLATE)
