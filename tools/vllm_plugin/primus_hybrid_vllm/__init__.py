"""Serves primus-hybrid's native exports in vLLM. `settings` and `refusals` import neither torch nor vLLM."""

MODEL_TYPE = "primus_hybrid"
ARCHITECTURE = "PrimusHybridForCausalLM"


def register() -> None:
    """vLLM calls this in each of its processes."""
    from vllm import ModelRegistry
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP
    from vllm.transformers_utils.config import _CONFIG_REGISTRY
    from vllm.transformers_utils.model_arch_config_convertor import MODEL_ARCH_CONFIG_CONVERTORS

    from primus_hybrid_vllm import config

    _CONFIG_REGISTRY[MODEL_TYPE] = config.PrimusHybridConfig
    MODEL_ARCH_CONFIG_CONVERTORS[MODEL_TYPE] = config.ArchitectureReader
    MODELS_CONFIG_MAP[ARCHITECTURE] = config.EngineCheck
    # By name, because importing the layers would start CUDA in a process that forks later.
    ModelRegistry.register_model(ARCHITECTURE, f"primus_hybrid_vllm.model:{ARCHITECTURE}")
