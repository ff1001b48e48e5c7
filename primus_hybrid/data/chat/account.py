"""What is said about the conversations in prepared data."""

from collections import Counter
from collections.abc import Iterable, Sequence

from primus_hybrid import log
from primus_hybrid.data.chat.template import ChatTemplate, template_digest
from primus_hybrid.data.indexed import recorded_tokenizer
from primus_hybrid.data.shards import Shard
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.errors import UserError
from primus_hybrid.units import some

CHAT_COUNTS = ("conversations", "reply_tokens", "beside_text")


def summed(sidecars: Sequence[dict]) -> dict:
    """What these sidecars together say about conversations."""
    fields = sum((Counter(sidecar.get("fields_left_out")) for sidecar in sidecars), Counter[str]())
    sums = {name: sum(sidecar.get(name, 0) for sidecar in sidecars) for name in CHAT_COUNTS}
    longest = max((sidecar.get("longest_conversation", 0) for sidecar in sidecars), default=0)
    whole = sums | {"longest_conversation": longest, "fields_left_out": dict(fields)}
    return {name: value for name, value in whole.items() if value}


def note_left_out(sidecar: dict, prefix: str = "") -> None:
    if count := sidecar.get("beside_text"):
        log.note(
            f"{prefix}Records that were read as plain text, so that their conversation is left out: {count:,}. To read "
            "that, give --text-field messages, or text_field=messages."
        )
    if fields := sidecar.get("fields_left_out"):
        named = some([f"{name} ({count:,})" for name, count in sorted(fields.items())], 20)
        log.note(f"{prefix}Left out of conversations, as the chat template does not write them: {named}.")


def warn_of_endless_turns(tokenizer: Tokenizer) -> None:
    """For data that an earlier release prepared with a template which is now refused."""
    turn = ChatTemplate(tokenizer).turn
    if not turn.ends:
        log.warn(
            f"The chat template ends a reply with {turn.stop_text!r}, which is no special token of {tokenizer.name}, "
            "so other programs will not stop there. Let it end a reply with eos_token, and prepare the conversations "
            "again."
        )


def check_template(shards: Iterable[Shard], tokenizer: Tokenizer) -> None:
    """A model must keep the template that it learns, because its exports and `generate` use that."""
    own = template_digest(tokenizer)
    for shard in shards:
        if shard.sidecar.get("chat_template", own) != own:
            raise UserError(
                f"The conversations of {shard.prefix}.bin were prepared with a chat template that the tokenizer "
                f"{tokenizer.name} does not have. Prepare them again with that tokenizer, or in a new run give "
                f"tokenizer_model={recorded_tokenizer(shard.prefix, shard.sidecar)}."
            )
