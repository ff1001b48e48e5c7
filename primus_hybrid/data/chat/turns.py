"""Which tokens end an assistant's turn. That is found by trying the template on short conversations."""

from collections.abc import Collection
from typing import NamedTuple

import tokenizers

from primus_hybrid.data.chat.anchors import ANCHOR, common_length
from primus_hybrid.data.chat.calls import PROBE_QUESTION, PROBE_RESULT, PROBE_TOOLS, CallShape, Render
from primus_hybrid.data.chat.messages import Message
from primus_hybrid.data.formats import BadRecord

_REPLY = {"role": "assistant", "content": ANCHOR}


class Turn(NamedTuple):
    ends: list[int]
    """The tokens that end a turn. The last turn, an earlier one and one that calls a tool may each have their own."""
    stop_text: str = ""
    """What follows a reply whose own turn has no such token. `generate` stops at it."""
    after_last_text: str = ""
    """The end that a conversation's last reply lacks, where a turn ends with the next speaker's header."""
    after_last_call: str = ""
    """The same for a last reply that calls a tool."""


class _End(NamedTuple):
    token: int
    text: str
    """All from the reply's last word up to and including the token."""


class _Prober:
    def __init__(self, render: Render, backend: tokenizers.Tokenizer, stops: Collection[int]) -> None:
        self._render, self._backend, self._stops = render, backend, stops
        self._added = {token: it for token, it in backend.get_added_tokens_decoder().items() if it.content.strip()}

    def gaps(self, messages: list[Message], variables: dict) -> list[str]:
        """The text that follows each anchor. A conversation that the template refuses has none."""
        try:
            return self._render([PROBE_QUESTION, *messages], variables).split(ANCHOR)[1:]
        except BadRecord:
            return []

    def candidates(self, gap: str) -> list[_End]:
        """Its added tokens, in order."""
        encoding = self._backend.encode(ANCHOR + gap, add_special_tokens=False)
        tokens = zip(encoding.ids, encoding.offsets, strict=True)
        return [_End(token, gap[: end - len(ANCHOR)].rstrip()) for token, (_, end) in tokens if token in self._added]

    def end_in(self, gap: str, passed_over: Collection[int]) -> _End | None:
        """A stop token of the tokenizer, or else the first special token, or else the first added one."""
        ends = [end for end in self.candidates(gap) if end.token not in passed_over]
        ranked = sorted(ends, key=lambda end: (end.token not in self._stops, not self._added[end.token].special))
        return next(iter(ranked), None)

    def tokens_inside(self, reply: Message, variables: dict) -> set[int]:
        """Those between the two anchors of a reply. To stop at one would cut that reply short."""
        gaps = self.gaps([reply], variables)
        inside = self.candidates(gaps[0]) if len(gaps) == 2 else []
        return {end.token for end in inside if end.token not in self._stops}

    def ends(self, last: str, inner: str, passed_over: Collection[int]) -> tuple[list[int], str]:
        """The tokens that end a reply, and the text to append to a last reply that has none.

        `last` is the text after a conversation's last reply, and `inner` that after an earlier one.
        """
        shared = last[: common_length(last, inner)]
        if end := self.end_in(shared, passed_over):
            return [end.token], ""
        own = self.end_in(last, passed_over)
        # Beyond the first token lies the next message, whose own end is not the reply's.
        following = [end for end in self.candidates(inner) if end.token not in passed_over][:1]
        tokens = [end.token for end in [own, *following] if end]
        if own or not following:
            return tokens, ""
        return tokens, following[0].text.removeprefix(shared)


def _call_ends(prober: _Prober, shape: CallShape, ends: list[int], passed_over: set[int]) -> tuple[list[int], str]:
    """As `_Prober.ends`, for a reply that calls a tool. It has none of its own if it ends as other replies do."""
    last = prober.gaps([shape.probe()], PROBE_TOOLS)[-1]
    after_two = prober.gaps([shape.probe(2)], PROBE_TOOLS)[-1:]
    if any(end.token in ends for gap in (last, *after_two) for end in prober.candidates(gap)):
        return [], ""
    inner = prober.gaps([shape.probe(), PROBE_RESULT], PROBE_TOOLS)
    between_calls = prober.tokens_inside(shape.probe(2), PROBE_TOOLS)
    return prober.ends(last, inner[0] if inner else last, passed_over | between_calls)


def probe_turn(render: Render, backend: tokenizers.Tokenizer, stops: list[int], shapes: list[CallShape]) -> Turn:
    prober, again = _Prober(render, backend, stops), {"role": "user", "content": ANCHOR}
    last = render([PROBE_QUESTION, _REPLY], {}).split(ANCHOR)[1:]
    inner = render([PROBE_QUESTION, _REPLY, again, _REPLY], {}).split(ANCHOR)[1:]
    if not last or len(inner) < 2:
        raise BadRecord("the chat template does not write a reply's text. Mend it")
    after_thought = prober.tokens_inside(_REPLY | {"reasoning_content": ANCHOR}, {})
    ends, after_text = prober.ends(last[-1], inner[0], after_thought)
    if not ends:
        return Turn([], stop_text=last[-1].strip() or inner[0].rstrip())
    call_ends, after_call = _call_ends(prober, shapes[0], ends, after_thought) if shapes else ([], "")
    stop_text = last[-1].strip() if after_text else ""
    return Turn(list(dict.fromkeys(ends + call_ends)), stop_text, after_text, after_call)
