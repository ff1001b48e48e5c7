"""The runs of the GPU check."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from primus_hybrid.bench.matrix import Case
from primus_hybrid.config.catalog import QUICKSTART, preset_names

MAIN = "hylo_llama_kda_1B"
WITH_PEERS = ("kda_1B", "gdn_1B")
"""FLA has no class with both MLA and KDA."""
BESIDE_PEERS: dict[str, Any] = {"micro_batch_size": "max", "transformer_impl": "local"}


@dataclass(frozen=True)
class Cases:
    tiny: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    """The user's overrides, for the 1B models."""
    text: dict[str, Any] = field(default_factory=dict)
    """The settings that make the main job train on the user's corpus."""
    steps: int | None = None

    def _case(self, experiment: str, settings: dict[str, Any], steps: int) -> Case:
        steps = self.steps or steps
        return Case(experiment, settings, steps=steps, warmup_steps=min(2, steps - 1))

    def large(self, model: str, fp8: bool = False) -> Case:
        """The main job has its experiment's own batch, as a user starts it. The others have whole rows, as their
        peers do, one micro-batch of the largest size that fits, and our own kernels in place of Transformer Engine."""
        main = model == MAIN
        settings = {"reset_at_documents": True, **self.text} if main else BESIDE_PEERS.copy()
        experiment = f"{model}_BF16-pretrain.yaml"
        if self.tiny:
            experiment = str(QUICKSTART)
            settings |= {"model": model.replace("1B", "tiny"), "seq_length": 64, "micro_batch_size": 2}
        settings |= self.settings | ({"precision": "fp8"} if fp8 else {})
        case = self._case(experiment, settings, 8 if main and not self.tiny else 6)
        return dataclasses.replace(case, synthetic=not (main and self.text))

    def families(self) -> list[Case]:
        models = ["mamba_tiny"] if self.tiny else [name for name in preset_names("model") if name.endswith("_tiny")]
        precision = "fp32" if self.tiny else "bf16"  # Many CPUs take minutes over a few bf16 steps.
        settings = {"precision": precision, "seq_length": 128, "micro_batch_size": 2, "reset_at_documents": True}
        return [self._case(str(QUICKSTART), {"model": model, **settings}, 8) for model in models]
