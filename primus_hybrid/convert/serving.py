"""Which engines will serve a model, at what size, and what stands in the way. Free of torch."""

from dataclasses import dataclass
from typing import Literal

from primus_hybrid.config.kinds import KINDS
from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert.abilities import FEED_FORWARD, HF_TARGETS
from primus_hybrid.convert.engines import SGLANG, VLLM
from primus_hybrid.convert.gguf.architectures import ARCHITECTURES as GGUF_ARCHITECTURES
from primus_hybrid.convert.hf.forms import Form, choose_form, stock_forms
from primus_hybrid.convert.plugin import plugin_obstacle
from primus_hybrid.convert.targets import REMOTE_CODE, gguf_architecture, gguf_obstacles, hf_obstacle
from primus_hybrid.convert.weights import Weights
from primus_hybrid.shapes import ModelShape

TRANSFORMERS, LLAMA_CPP = "transformers", "llama.cpp"


@dataclass(frozen=True)
class Serving:
    engine: str
    how: Literal["stock", "with the shipped file", "with the plugin", "not at all"]
    kind: str = ""
    """The model type or architecture of the export."""
    parameters: int = 0
    obstacle: str = ""
    """Why it is not stock, with the setting that would change that."""


def _why_no_class(model: ModelConfig) -> str:
    if forms := stock_forms(model):
        return forms[-1].obstacle(forms[-1].misreaders[0])
    if obstacles := [target.obstacles(model) for target in HF_TARGETS if target.has_mixers(model)]:
        nearest = min(obstacles, key=len)
        return " ".join(nearest)
    mixers = " beside ".join(
        kind.name for symbol, kind in KINDS.items() if symbol in set(model.pattern.trunk) - FEED_FORWARD
    )
    return f"No stock class has {mixers or 'no mixer'}. In hybrid_layer_pattern, put * beside G or M, and + beside K."


def _in_llama_cpp(model: ModelConfig) -> Serving:
    name, obstacles = gguf_architecture(model), gguf_obstacles(model)
    if name is None or obstacles:
        return Serving(LLAMA_CPP, "not at all", obstacle=" ".join(obstacles))
    fitted = GGUF_ARCHITECTURES[name].fit(Weights.shapes_only(model)).model
    return Serving(LLAMA_CPP, "stock", name, ModelShape.from_model(fitted).parameters())


def _in_server(engine: str, form: Form) -> Serving:
    model = form.trained
    if engine in form.servers:
        return Serving(engine, "stock", form.model_type, form.parameters)
    # The last form of the class is the padded one, which lacks only what no padding gives.
    own_class = [other for other in stock_forms(model) if other.model_type == form.model_type]
    obstacle = own_class[-1].obstacle(engine) if own_class else _why_no_class(model)
    if engine != VLLM:
        return Serving(engine, "not at all", obstacle=obstacle)
    if lacking := plugin_obstacle(model):
        return Serving(engine, "not at all", obstacle=f"{obstacle} {lacking}")
    return Serving(engine, "with the plugin", REMOTE_CODE, choose_form(model, native=True).parameters, obstacle)


def serving(model: ModelConfig) -> list[Serving]:
    """For transformers, vLLM, SGLang and llama.cpp."""
    if obstacle := hf_obstacle(model):
        from_a_folder = [Serving(engine, "not at all", obstacle=obstacle) for engine in (TRANSFORMERS, VLLM, SGLANG)]
        return [*from_a_folder, _in_llama_cpp(model)]
    form = choose_form(model)
    first = Serving(TRANSFORMERS, "stock", form.model_type, form.parameters)
    if form.model_type == REMOTE_CODE:
        first = Serving(TRANSFORMERS, "with the shipped file", REMOTE_CODE, form.parameters, _why_no_class(model))
    return [first, _in_server(VLLM, form), _in_server(SGLANG, form), _in_llama_cpp(model)]


def serving_lines(model: ModelConfig) -> list[str]:
    """What `validate` prints."""
    trained, lines, said = ModelShape.from_model(model).parameters(), [], set()
    for it in serving(model):
        line = f"{it.engine}: {it.how}"
        if it.kind:
            export = "from convert --native" if it.how == "with the plugin" else f"as {it.kind}"
            line += f", {export}, with {it.parameters:,} parameters for the {trained:,} trained"
        obstacle = "It is not stock for the same reason." if it.obstacle and it.obstacle in said else it.obstacle
        said.add(it.obstacle)
        lines.append(f"{line}. {obstacle}".rstrip())
    form = None if hf_obstacle(model) else choose_form(model)
    if form and form.record.imposed_split and model.preset != form.model_type:
        lines.append(f"{form.model_type} is for Qwen's tokenizer or bytes. With another, the export is the native one.")
    return lines
