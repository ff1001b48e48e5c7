"""What prepared data says about its tokenizer."""

from collections.abc import Sequence

from primus_hybrid.data.chat.account import check_template
from primus_hybrid.data.doubts import TRUST_SHARDS, Doubt
from primus_hybrid.data.indexed import recorded_tokenizer
from primus_hybrid.data.shards import Shard
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.data.tokenizer.released import as_recorded, difference
from primus_hybrid.errors import UserError
from primus_hybrid.units import some


def _one_of_each(shards: Sequence[Shard]) -> list[Shard]:
    """A shard for each tokenizer that is recorded."""
    return list({shard.sidecar.get("tokenizer_fingerprint"): shard for shard in shards[::-1] if shard.sidecar}.values())


def _reading_of(shard: Shard, tokenizer: Tokenizer) -> Tokenizer | None:
    fingerprint = str(shard.sidecar.get("tokenizer_fingerprint"))
    if shard.sidecar["format_version"] > 1:
        return tokenizer if tokenizer.fingerprint == fingerprint else None
    return as_recorded(tokenizer, fingerprint, *filter(None, [shard.sidecar.get("tokenizer")]))


def _lacking_the_start(shards: Sequence[Shard], tokenizer: Tokenizer) -> list[Shard]:
    """How a conversation begins is up to the chat template."""
    texts = (shard for shard in shards if not shard.sidecar.get("conversations"))
    return [shard for shard in texts if tokenizer.start and tokenizer.start[0] not in shard.first_tokens]


def fitted_to(shards: Sequence[Shard], tokenizer: Tokenizer) -> tuple[Tokenizer, list[str]]:
    """For a model that starts from nothing: the tokenizer as its data has used it, which its exports must do too."""
    recorded = _one_of_each(shards)
    if len(recorded) == 1 and (then := _reading_of(recorded[0], tokenizer)) and (change := difference(tokenizer, then)):
        return then, [
            f"{recorded[0].prefix} is of format 1, and the run tokenizes as that did. Prepared again, with "
            f"--overwrite, it would {change}."
        ]
    if shards and len(_lacking_the_start(shards, tokenizer)) == len(shards):
        start = tokenizer.decode(tokenizer.start)
        return tokenizer.without_start(), [
            f"No shard's documents begin with {start}, so the run and its exports add none."
        ]
    return tokenizer, []


def check_tokenizer(shards: Sequence[Shard], tokenizer: Tokenizer) -> list[str]:
    """Refuses data that another tokenizer made. Gives warnings."""
    warnings = []
    for shard in _one_of_each(shards):
        if not (then := _reading_of(shard, tokenizer)):
            raise UserError(
                f"{shard.prefix}.bin was made with tokenizer {shard.sidecar.get('tokenizer')}, which differs from "
                f"{tokenizer.name}. Prepare the corpus again with --tokenizer {tokenizer.name}. For a model that "
                f"starts from nothing, you may give tokenizer_model={recorded_tokenizer(shard.prefix, shard.sidecar)}."
            )
        if then.start == tokenizer.start and (change := difference(tokenizer, then)):
            warnings.append(f"{shard.prefix} is of format 1, and keeps its ids. {tokenizer.name} would {change}.")
    check_template(shards, tokenizer)
    return warnings


def missing_start(shards: Sequence[Shard], tokenizer: Tokenizer) -> list[Doubt]:
    """At most one doubt."""
    lacking = [shard.prefix for shard in _lacking_the_start(shards, tokenizer)]
    if not lacking:
        return []
    start = tokenizer.decode(tokenizer.start)
    finding = f"The documents of {some(lacking, 3)} do not begin with {start}, as this model's prompts do."
    return [Doubt(finding, "Prepare them again.", TRUST_SHARDS)]
