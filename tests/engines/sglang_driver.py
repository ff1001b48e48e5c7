"""Runs in SGLang's environment. Writes what SGLang's own parser makes of each folder's config.json.

The values are read as its model classes read them.
"""

import json
import sys
from pathlib import Path

from sglang.srt.hf_transformers.common import get_context_length, get_rope_config
from sglang.srt.hf_transformers.config import get_config


def parsed(folder):
    config = get_config(folder, trust_remote_code=False)
    base, scaling = get_rope_config(config)
    if config.model_type in ("qwen3_next", "granitemoehybrid"):
        base, scaling = getattr(config, "rope_theta", 10000), config.rope_scaling
    return {
        "architecture": config.architectures[0],
        "attention_layers": getattr(config, "full_attention_layer_ids", None),
        "context": get_context_length(config),
        "base": base,
        "scaling": scaling or {},
        "rotated_share": getattr(config, "partial_rotary_factor", 1.0),
        **{name: getattr(config, name, None) for name in ("head_dim", "v_head_dim", "use_mla_nope")},
    }


results = {}
for folder in sys.argv[2:]:
    try:
        results[folder] = parsed(folder)
    except Exception as error:
        results[folder] = {"refusal": f"{type(error).__name__}: {error}"}
Path(sys.argv[1]).write_text(json.dumps(results))
