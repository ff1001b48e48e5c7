"""Runs a GGUF file in llama.cpp, through the optional package llama-cpp-python.

llama.cpp ends the process when it dislikes a file, so it runs in a child: this module is that child's script too.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from primus_hybrid.errors import RunError


def is_installed() -> bool:
    return importlib.util.find_spec("llama_cpp") is not None


def run_llama_cpp(path: Path, ids: list[int], text: str | None = None) -> tuple[np.ndarray, list[int]]:
    """The logits at every position of `ids`, and the ids that llama.cpp makes of `text`."""
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "result.npz")
        child = subprocess.run(
            [sys.executable, "-m", __name__, str(path), str(result)],
            input=json.dumps([ids, text]).encode(),
            capture_output=True,
        )
        if child.returncode:
            lines = child.stderr.decode(errors="replace").strip().splitlines()
            causes = [line for line in lines if "error" in line.lower() or "ASSERT" in line] or lines[-1:]
            raise RunError(f"llama.cpp cannot run the file (it takes llama-cpp-python 0.3.38 or later): {causes[:2]}")
        with np.load(result) as arrays:
            return arrays["logits"], arrays["ids"].tolist()


def _main(path: str, result: str) -> None:
    import llama_cpp as lib

    ids, text = json.load(sys.stdin)
    lib.llama_backend_init()
    model = lib.llama_model_load_from_file(path.encode(), lib.llama_model_default_params())
    if not model:
        sys.exit(1)
    options = lib.llama_context_default_params()
    options.n_ctx = options.n_batch = options.n_ubatch = max(len(ids), 256)
    options.n_threads = options.n_threads_batch = _threads(Path(path))
    # The default half-precision cache would hide small errors of ours under its own.
    options.type_k = options.type_v = lib.GGML_TYPE_F32
    options.flash_attn_type = lib.LLAMA_FLASH_ATTN_TYPE_DISABLED
    context = lib.llama_init_from_model(model, options)
    batch = lib.llama_batch_init(len(ids), 0, 1)
    batch.n_tokens = len(ids)
    for position, token in enumerate(ids):
        batch.token[position], batch.pos[position], batch.logits[position] = token, position, True
        batch.n_seq_id[position], batch.seq_id[position][0] = 1, 0
    if not context or lib.llama_decode(context, batch):
        sys.exit(1)
    vocabulary = lib.llama_model_get_vocab(model)
    logits = np.ctypeslib.as_array(lib.llama_get_logits(context), (len(ids), lib.llama_vocab_n_tokens(vocabulary)))
    encoded = (text or "").encode()
    tokens = (lib.llama_token * (len(encoded) + 2))()
    count = lib.llama_tokenize(vocabulary, encoded, len(encoded), tokens, len(tokens), True, False) if text else 0
    np.savez(result, logits=logits, ids=np.array(tokens[:count], dtype=np.int64))


def _threads(path: Path) -> int:
    """llama.cpp's threads spin while they wait, which on a busy machine costs a small model more than they give."""
    return 1 if path.stat().st_size < 2**28 else max(1, (os.cpu_count() or 1) // 2)


if __name__ == "__main__":
    _main(*sys.argv[1:])
