"""One record for each class of transformers or FLA. `convert.abilities` says which models each can hold."""

from primus_hybrid.convert.hf.architectures import fla, granite, kda, llama, mamba2, nemotron, olmo, qwen, shipped
from primus_hybrid.convert.hf.architectures.record import Architecture

ARCHITECTURES: dict[str, Architecture] = {
    record.model_type: record
    for module in (llama, qwen, nemotron, olmo, granite, mamba2, kda, shipped, fla)
    for record in module.RECORDS
}
