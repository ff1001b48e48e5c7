"""Whether prepared data was made with the tokenizer in use.

Our shards record theirs. Those of Megatron's tools do not, so their ids are examined.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from primus_hybrid import log
from primus_hybrid.data import format_1
from primus_hybrid.data.chat.account import check_template
from primus_hybrid.data.doubts import TRUST_SHARDS, Doubt
from primus_hybrid.data.indexed import recorded_tokenizer
from primus_hybrid.data.shards import Shard, spread
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.errors import UserError
from primus_hybrid.units import some


def _one_of_each(shards: Sequence[Shard]) -> list[Shard]:
    """A shard for each tokenizer that is recorded."""
    return list({shard.sidecar.get("tokenizer_fingerprint"): shard for shard in shards[::-1] if shard.sidecar}.values())


def _lacking_the_start(shards: Sequence[Shard], tokenizer: Tokenizer) -> list[Shard]:
    """How a conversation begins is up to the chat template."""
    texts = (shard for shard in shards if not shard.sidecar.get("conversations"))
    return [shard for shard in texts if tokenizer.start and tokenizer.start[0] not in shard.first_tokens]


def fitted_to(shards: Sequence[Shard], tokenizer: Tokenizer) -> Tokenizer:
    """For a model that starts from nothing: the tokenizer as its data has used it, which its exports must do too."""
    recorded = _one_of_each(shards)
    if len(recorded) == 1 and (adopted := format_1.adopted_tokenizer(recorded[0], tokenizer)):
        return adopted
    if shards and len(_lacking_the_start(shards, tokenizer)) == len(shards):
        start = tokenizer.decode(tokenizer.start)
        log.note(f"No shard's documents begin with {start}, so the run and its exports add none.")
        return tokenizer.without_start()
    return tokenizer


def check_tokenizer(shards: Sequence[Shard], tokenizer: Tokenizer) -> None:
    """Refuses data that another tokenizer made."""
    for shard in _one_of_each(shards):
        then = format_1.as_in_shard(tokenizer, shard.sidecar)
        if not then:
            raise UserError(
                f"{shard.prefix}.bin was made with tokenizer {shard.sidecar.get('tokenizer')}, which differs from "
                f"{tokenizer.name}. Prepare the corpus again with --tokenizer {tokenizer.name}. For a model that "
                f"starts from nothing, you may give tokenizer_model={recorded_tokenizer(shard.prefix, shard.sidecar)}."
            )
        format_1.warn_of_other_ids(shard, tokenizer, then)
    check_template(shards, tokenizer)


def missing_start(shards: Sequence[Shard], tokenizer: Tokenizer) -> list[Doubt]:
    """At most one doubt."""
    lacking = [shard.prefix for shard in _lacking_the_start(shards, tokenizer)]
    if not lacking:
        return []
    start = tokenizer.decode(tokenizer.start)
    finding = f"The documents of {some(lacking, 3)} do not begin with {start}, as this model's prompts do."
    return [Doubt(finding, "Prepare them again.", TRUST_SHARDS)]


SHARDS_READ = 16
"""So many are read of each group of shards whose documents end alike."""
DOCUMENTS_READ = 32
EXCERPT_TOKENS = 128
FEWEST_DOCUMENTS = 4
"""Fewer may end alike by chance."""
FEWEST_PAIRS = 64
MOST_UNNATURAL = 0.05
"""The largest share of neighbouring ids that the tokenizer would not give for the text that they spell."""
_ENDS_OF_TEXT = (".", "?", "。", "\n")


def _excerpts(shard: Shard) -> list[list[int]]:
    """The beginnings of some documents, without their last tokens."""
    reader = shard.open()

    def excerpt(document: int) -> list[int]:
        start, stop = reader.document_start(document), reader.document_start(document + 1)
        return reader.tokens(start, min(stop - start - 1, EXCERPT_TOKENS)).tolist() if stop - start > 1 else []

    return list(filter(None, reader.map(excerpt, spread(range(shard.documents), DOCUMENTS_READ))))


def _is_foreign_end(token: int, excerpts: list[list[int]], tokenizer: Tokenizer) -> bool:
    """Without an end token, documents may all end alike too: in a full stop, or in what they also hold elsewhere."""
    if token == tokenizer.eod or tokenizer.is_added(token) or tokenizer.decode([token]).endswith(_ENDS_OF_TEXT):
        return False
    # Some tokenizers begin a document with the token that ends one.
    return not any(token in excerpt[1:] for excerpt in excerpts)


def _to_a_whole_character(excerpt: list[int], tokenizer: Tokenizer) -> list[int]:
    """A character may take up to four tokens."""
    shortened = (excerpt[: len(excerpt) - cut] for cut in range(4))
    return next((ids for ids in shortened if not tokenizer.decode(ids).endswith("\ufffd")), excerpt)


def unnatural_share(excerpts: list[list[int]], tokenizer: Tokenizer) -> float:
    """A tokenizer's own ids come back when their text is encoded again. Another's spell words in pieces that merge."""
    pairs = unnatural = 0
    for excerpt in excerpts:
        ids = _to_a_whole_character(excerpt, tokenizer)
        natural = set(pairwise(tokenizer.encode(tokenizer.decode(ids))))
        # The ends of an excerpt, and the neighbours of a special token, may come back otherwise.
        own = [pair for pair in pairwise(ids[2:-2]) if not any(map(tokenizer.is_added, pair))]
        pairs += len(own)
        unnatural += sum(pair not in natural for pair in own)
    return unnatural / pairs if pairs >= FEWEST_PAIRS else 0.0


def _sign_of_another_tokenizer(shard: Shard, tokenizer: Tokenizer) -> str | None:
    excerpts, token = _excerpts(shard), shard.last_token
    if token is not None and shard.documents >= FEWEST_DOCUMENTS and _is_foreign_end(token, excerpts, tokenizer):
        return f"Its documents end in the id {token}, and the end token of {tokenizer.name} is {tokenizer.eod}"
    merges_bytes = len(tokenizer.ordinary_ids) > 256
    if merges_bytes and unnatural_share(excerpts, tokenizer) > MOST_UNNATURAL:
        return f"{tokenizer.name} reads its ids as {tokenizer.decode(excerpts[0][:12])!r}"
    return None


def foreign_shards(shards: Sequence[Shard], tokenizer: Tokenizer) -> list[Doubt]:
    """At most one doubt. Shards that `prepare` wrote are known by their record instead."""
    by_ending: dict[int | None, list[Shard]] = defaultdict(list)
    for shard in shards:
        if not shard.sidecar:
            by_ending[shard.last_token if shard.documents >= FEWEST_DOCUMENTS else None].append(shard)
    for group in by_ending.values():
        for shard in spread(group, SHARDS_READ):
            if sign := _sign_of_another_tokenizer(shard, tokenizer):
                finding = f"{shard.prefix}.bin seems to come from another tokenizer. {sign}."
                remedy = f"Prepare its text with {tokenizer.name}, or give a new model the right tokenizer_model."
                return [Doubt(finding, remedy, TRUST_SHARDS)]
    return []
