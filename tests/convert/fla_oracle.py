"""Saves FLA's own KDA and GDN models with their logits. A script, since Triton's interpreter must come before FLA."""

import sys
from pathlib import Path

import torch

from primus_hybrid.compat import triton_offline

SIZES = {"vocab_size": 257, "hidden_size": 64, "num_hidden_layers": 1, "initializer_range": 0.15, "use_cache": False}
HEADS = {"num_heads": 1, "num_v_heads": 2, "head_dim": 16, "expand_v": 2.0}


def main(out: Path) -> None:
    triton_offline.interpret()
    from fla.models import GatedDeltaNetConfig, GatedDeltaNetForCausalLM, KDAConfig, KDAForCausalLM

    torch.manual_seed(0)
    ids = torch.randint(257, (1, 20))
    models = {
        "kda": KDAForCausalLM(KDAConfig(**SIZES, **HEADS)),
        "bounded_kda": KDAForCausalLM(KDAConfig(**SIZES, **HEADS, safe_gate=True, lower_bound=-3.0)),
        "gdn": GatedDeltaNetForCausalLM(GatedDeltaNetConfig(**SIZES, **HEADS, tie_word_embeddings=True)),
        "doubled_beta": GatedDeltaNetForCausalLM(GatedDeltaNetConfig(**SIZES, **HEADS, allow_neg_eigval=True)),
    }
    with torch.no_grad():
        for name, model in models.items():
            for parameter in model.parameters():
                parameter += 0.3 * torch.randn(parameter.shape) * (parameter.ndim == 1)
            model.save_pretrained(out / name)
            torch.save((ids, model.eval()(ids).logits), out / f"{name}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
