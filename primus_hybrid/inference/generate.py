"""Sampling from a run. It goes through the model that an export would give, whose layers keep a cache."""

import sys
from pathlib import Path

import torch
import transformers

from primus_hybrid.convert.hf.configs import quiet_transformers
from primus_hybrid.convert.hf.export import hf_model
from primus_hybrid.convert.source import open_source
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.errors import UserError


class _Printer(transformers.generation.BaseStreamer):
    """Prints text as it comes, and holds back a character until its last byte has come."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._ids, self._printed = tokenizer, list[int](), 0

    def put(self, value: torch.Tensor) -> None:
        # The prompt comes first, as a batch.
        unshown = [self._tokenizer.eod, *self._tokenizer.start] if value.ndim > 1 else self._tokenizer.stops
        self._ids += [token for token in value.flatten().tolist() if token not in unshown]
        self._print(self._tokenizer.decode(self._ids).rstrip("\ufffd"))

    def end(self) -> None:
        self._print(self._tokenizer.decode(self._ids) + "\n")

    def _print(self, text: str) -> None:
        sys.stdout.write(text[self._printed :])
        sys.stdout.flush()
        self._printed = len(text)


def generate(
    run: str | Path,
    prompt: str,
    *,
    max_new_tokens: int = 200,
    temperature: float = 0.8,
    top_p: float = 0.95,
    seed: int = 0,
    stream: bool = False,
) -> dict:
    """Continues the prompt until a stop token. A temperature of 0 takes the likeliest token."""
    if max_new_tokens < 1 or not temperature >= 0 or not 0 < top_p <= 1:
        raise UserError("--max-new-tokens must be 1 or more, --temperature 0 or more, and --top-p in (0, 1].")
    quiet_transformers()
    source = open_source(run)
    tokenizer = source.tokenizer
    if tokenizer is None:
        raise UserError(f"{run} has no tokenizer, so it cannot read a prompt. Train it with train_data_path=...")
    for note in (*source.notes, *tokenizer.notes):
        print(f"note: {note}", file=sys.stderr)
    on_gpu = torch.cuda.is_available()
    model = hf_model(source.weights, torch.bfloat16 if on_gpu and source.dtype == "bf16" else torch.float32)
    ids = torch.tensor([tokenizer.encode_prompt(prompt) or [tokenizer.eod]], device="cuda" if on_gpu else "cpu")
    sampling = {"do_sample": True, "temperature": float(temperature), "top_p": top_p, "top_k": 0} if temperature else {}
    torch.manual_seed(seed)
    output = model.to(ids.device).generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=max_new_tokens,
        eos_token_id=tokenizer.stops,
        pad_token_id=tokenizer.eod,
        suppress_tokens=list(range(tokenizer.vocab_size, source.weights.model.vocab_size)) or None,
        streamer=_Printer(tokenizer) if stream else None,
        use_cache=True,
        **sampling,
    )
    new = output[0, ids.shape[1] :].tolist()
    # With the prompt, because a decoder may take a space away from the beginning of a text.
    whole = tokenizer.decode(ids[0].tolist() + [token for token in new if token not in tokenizer.stops])
    text = whole[len(tokenizer.decode(ids[0].tolist())) :]
    return {"prompt": prompt, "text": text, "token_ids": new}
