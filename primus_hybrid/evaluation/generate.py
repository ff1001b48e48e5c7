"""Sampling from a run. It goes through the model that an export would give, whose layers keep a cache."""

import sys
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from primus_hybrid.convert.hf.configs import quiet_transformers
from primus_hybrid.convert.hf.export import hf_model
from primus_hybrid.convert.source import open_source
from primus_hybrid.data.chat.replies import render_prompt
from primus_hybrid.data.chat.template import ChatTemplate
from primus_hybrid.data.formats import BadRecord
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.errors import UserError


@dataclass(frozen=True)
class _Prompt:
    tokenizer: Tokenizer
    ids: list[int]
    stops: list[int]
    stop_text: str = ""
    """Ends a reply under a chat template that has no token for that."""

    def text(self, new: list[int]) -> str:
        """Decoded with the prompt, because a decoder may take a space away from the beginning of a text."""
        whole = self.tokenizer.decode(self.ids + [token for token in new if token not in self.stops])
        return whole[len(self.tokenizer.decode(self.ids)) :]

    def answer(self, new: list[int]) -> str:
        return self.text(new).partition(self.stop_text)[0] if self.stop_text else self.text(new)

    def has_stop_text(self, ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        return torch.tensor([self.stop_text in self.text(ids[0, len(self.ids) :].tolist())], device=ids.device)


def _chat_request(tokenizer: Tokenizer, prompt: str, system: str | None) -> _Prompt:
    template = ChatTemplate(tokenizer)
    messages = [{"role": "user", "content": prompt}]
    if system is not None:
        messages.insert(0, {"role": "system", "content": system})
    try:
        ids = template.encode(render_prompt(messages, template))
    except BadRecord as cause:
        raise UserError(f"Cannot make the prompt: {cause}.") from None
    return _Prompt(tokenizer, ids, template.stops, template.turn.stop_text)


class _Printer(transformers.generation.BaseStreamer):
    """Prints text as it comes, and holds back a character until its last byte has come, and what may be a stop."""

    def __init__(self, request: _Prompt, shows_prompt: bool) -> None:
        self._request, self._new, self._printed = request, list[int](), 0
        tokenizer = request.tokenizer
        shown = [token for token in request.ids if token not in (tokenizer.eod, *tokenizer.start)]
        self._prompt = tokenizer.decode(shown) if shows_prompt else ""

    def put(self, value: torch.Tensor) -> None:
        # The prompt comes first, as a batch.
        self._new += value.tolist() if value.ndim == 1 else []
        text = self._request.answer(self._new).rstrip("\ufffd")
        self._print(text[: max(len(text) - len(self._request.stop_text), 0)])

    def end(self) -> None:
        self._print(self._request.answer(self._new) + "\n")

    def _print(self, answer: str) -> None:
        text = self._prompt + answer
        sys.stdout.write(text[self._printed :])
        sys.stdout.flush()
        self._printed = max(self._printed, len(text))


def generate(
    run: str | Path,
    prompt: str,
    *,
    max_new_tokens: int,
    temperature: float,
    top_p: float,
    seed: int,
    stream: bool,
    chat: bool,
    system: str | None,
) -> dict:
    """Continues or answers the prompt, until a stop token. A temperature of 0 takes the likeliest token."""
    if max_new_tokens < 1 or not temperature >= 0 or not 0 < top_p <= 1:
        raise UserError("--max-new-tokens must be 1 or more, --temperature 0 or more, and --top-p in (0, 1].")
    if system is not None and not chat:
        raise UserError("--system needs --chat.")
    quiet_transformers()
    source = open_source(run)
    tokenizer = source.tokenizer
    if tokenizer is None:
        raise UserError(f"{run} has no tokenizer, so it cannot read a prompt. Train it with train_data_path=...")
    if chat:
        request = _chat_request(tokenizer, prompt, system)
    else:
        request = _Prompt(tokenizer, tokenizer.encode_prompt(prompt) or [tokenizer.eod], tokenizer.stops)
    on_gpu = torch.cuda.is_available()
    model = hf_model(source.weights, torch.bfloat16 if on_gpu and source.dtype == "bf16" else torch.float32)
    ids = torch.tensor([request.ids], device="cuda" if on_gpu else "cpu")
    sampling = {"do_sample": True, "temperature": float(temperature), "top_p": top_p, "top_k": 0} if temperature else {}
    torch.manual_seed(seed)
    output = model.to(ids.device).generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=max_new_tokens,
        eos_token_id=request.stops,
        stopping_criteria=[request.has_stop_text] if request.stop_text else None,
        pad_token_id=tokenizer.eod,
        suppress_tokens=list(range(tokenizer.vocab_size, source.weights.model.vocab_size)) or None,
        streamer=_Printer(request, shows_prompt=not chat) if stream else None,
        use_cache=True,
        **sampling,
    )
    new = output[0, ids.shape[1] :].tolist()
    return {"prompt": prompt, "text": request.answer(new), "token_ids": new}
