"""Writes a file that llama.cpp loads, one tensor or one expert at a time."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import BinaryIO

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Storage
from torch import Tensor
from tqdm import tqdm

from primus_hybrid.convert.gguf.architectures import ARCHITECTURES
from primus_hybrid.convert.gguf.vocabulary import add_tokenizer
from primus_hybrid.convert.naming import Rule
from primus_hybrid.convert.targets import gguf_architecture, gguf_obstacles
from primus_hybrid.convert.weights import Weights
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.errors import UserError

# By --dtype: the file's label, and how matrices and how routed experts are stored.
STORAGES = {
    "fp32": (gguf.LlamaFileType.ALL_F32, Storage.F32, Storage.F32),
    "bf16": (gguf.LlamaFileType.MOSTLY_BF16, Storage.BF16, Storage.BF16),
    "q8_0": (gguf.LlamaFileType.MOSTLY_Q8_0, Storage.Q8_0, Storage.Q8_0),
    "mxfp4": (gguf.LlamaFileType.MOSTLY_MXFP4_MOE, Storage.Q8_0, Storage.MXFP4),
}
ENCODE_ELEMENTS = 2**22


def write_gguf(
    weights: Weights, tokenizer: Tokenizer | None, path: Path, dtype: str, history: Sequence[str] = ()
) -> str:
    """Returns the architecture."""
    architecture, obstacles = gguf_architecture(weights.model), gguf_obstacles(weights.model)
    if architecture is None or obstacles:
        raise UserError(f"This model has no GGUF form; try --to hf.\n{' '.join(obstacles)} (That needs a new run.)")
    if dtype == "mxfp4" and "E" not in weights.model.pattern.trunk:
        raise UserError("--dtype mxfp4 applies to routed experts, and this model has none. Use --dtype q8_0.")
    record = ARCHITECTURES[architecture]
    fitted = record.fit(weights)
    tensors: dict[str, list[Rule]] = defaultdict(list)
    for name, rule in record.rules(fitted.model).items():
        tensors[name.partition("/")[0]].append(rule)

    with closing(gguf.GGUFWriter(path, architecture)) as writer:
        writer.add_name(weights.model.preset)
        writer.add_description(" ".join(history))
        writer.add_file_type(STORAGES[dtype][0])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in record.keys(fitted.model).items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(f"{architecture}.{key}", value, kind)
        add_tokenizer(writer, tokenizer, fitted.model.vocab_size)
        shapes = Weights.shapes_only(fitted.model)
        storages = {name: _declare(writer, name, parts, shapes, dtype) for name, parts in tensors.items()}
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        # The writer's own call takes whole tensors, and Ling's stacked experts would be 4 GB each.
        assert writer.fout
        file = writer.fout[0]
        for name, parts in tqdm(tensors.items(), desc="Writing", unit="tensor", disable=None, leave=False):
            writer.write_padding(file, file.tell())
            for part in parts:
                _write_rows(file, part.make(fitted), storages[name])
        writer.write_padding(file, file.tell())
    return architecture


def _fails_on_amx(shape: tuple[int, ...]) -> bool:
    """In Q8_0, llama.cpp there keeps only the first of a stack of heads, and sums a row of one block wrongly."""
    return len(shape) > 2 or shape[-1] == gguf.GGML_QUANT_SIZES[Storage.Q8_0][0]


def _declare(writer: gguf.GGUFWriter, name: str, parts: list[Rule], shapes: Weights, dtype: str) -> Storage:
    shape = tuple(parts[0].make(shapes).shape)
    _, storage, expert_storage = STORAGES[dtype]
    if len(parts) > 1:
        shape, storage = (len(parts), *shape), expert_storage
    elif storage == Storage.Q8_0 and _fails_on_amx(shape):
        storage = Storage.BF16
    if parts[0].needs_fp32:
        storage = Storage.F32
    elif shape[-1] % gguf.GGML_QUANT_SIZES[storage][0]:
        storage = Storage.BF16  # The rows are no whole number of blocks.
    size = math.prod(gguf.quant_shape_to_byte_shape(shape, storage))
    writer.add_tensor_info(name, shape, np.dtype(np.float32), size, raw_dtype=storage)
    return storage


def _write_rows(file: BinaryIO, tensor: Tensor, storage: Storage) -> None:
    rows = tensor.reshape(-1, tensor.shape[-1])
    for chunk in rows.split(max(1, ENCODE_ELEMENTS // rows.shape[1])):
        file.write(gguf.quantize(chunk.contiguous().numpy(), storage).data)
