"""Chooses the form in which a model goes into a transformers folder: one that no engine would misread."""

from dataclasses import dataclass, replace

from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert.engines import COMMON_LIMITS, ENGINES, SERVERS, Limit
from primus_hybrid.convert.hf.architectures import ARCHITECTURES
from primus_hybrid.convert.hf.architectures.record import Architecture, Fields
from primus_hybrid.convert.targets import REMOTE_CODE, exact_classes
from primus_hybrid.convert.weights import Weights
from primus_hybrid.shapes import ModelShape


@dataclass(frozen=True)
class Form:
    record: Architecture
    is_padded: bool
    model: ModelConfig
    """As the folder holds it."""
    trained: ModelConfig

    @classmethod
    def of(cls, trained: ModelConfig, model_type: str, is_padded: bool = False) -> "Form":
        form = cls(ARCHITECTURES[model_type], is_padded, trained, trained)
        return replace(form, model=form.fit(Weights.shapes_only(trained)).model)

    def fit(self, weights: Weights) -> Weights:
        """The same function in this form."""
        fitted = self.record.fit(weights)
        return self.record.pad(fitted) if self.is_padded else fitted

    @property
    def model_type(self) -> str:
        return self.record.model_type

    @property
    def parameters(self) -> int:
        return ModelShape.from_model(self.model).parameters()

    @property
    def head_is_embedding(self) -> bool:
        """Whether they have the same values. A tied head that has taken muP's factor has its own."""
        keeps_head = self.model.mup_ratio == self.trained.mup_ratio
        return keeps_head and not self.trained.untie_embeddings_and_output_weights

    def unmet(self, engine: str) -> list[Limit]:
        limits = () if self.model_type == REMOTE_CODE else (*self.record.limits, *COMMON_LIMITS)
        # The fit folds this epsilon into the weights, which is exact only for an engine that has transformers' own.
        model = replace(self.model, mla_layernorm_epsilon=self.trained.mla_layernorm_epsilon)
        return [limit for limit in limits if engine in limit.engines and not limit.holds(model)]

    def obstacle(self, engine: str) -> str:
        """What this engine needs and the form lacks, as a sentence. Empty if nothing."""
        needs = "; ".join(limit.needs for limit in self.unmet(engine))
        return f"{engine}'s class for {self.model_type} needs {needs}." if needs else ""

    @property
    def misreaders(self) -> list[str]:
        """The engines that would load the folder and compute something else."""
        unstoppable = [engine for engine in ENGINES if engine not in self.record.refusals]
        return [engine for engine in unstoppable if any(limit.is_silent for limit in self.unmet(engine))]

    @property
    def servers(self) -> list[str]:
        """Those that load it with a class of their own."""
        return [] if self.model_type == REMOTE_CODE else [engine for engine in SERVERS if not self.unmet(engine)]

    def further_fields(self) -> Fields:
        """What config.json states for other engines: the keys that they read, or one that stops them."""
        fields = self.record.further_fields(self.model)
        for engine, refusal in self.record.refusals.items():
            if self.unmet(engine):
                fields |= refusal(self.obstacle(engine))
        return fields


def stock_forms(model: ModelConfig) -> list[Form]:
    """Every form that a class of transformers computes exactly. An import keeps the sizes that it came with."""
    forms = []
    for model_type in exact_classes(model):
        plain, padded = (Form.of(model, model_type, is_padded) for is_padded in (False, True))
        # An import drops layers of zeros again, so padding with those alone changes no size.
        keeps_sizes = replace(padded.model, hybrid_layer_pattern=plain.model.hybrid_layer_pattern) == plain.model
        forms += [plain, padded] if keeps_sizes or model.preset != model_type else [plain]
    return forms


def choose_form(model: ModelConfig, native: bool = False) -> Form:
    """An import's own class, or else the first form that most servers load, or else our own modeling file."""
    right = [] if native else [form for form in stock_forms(model) if not form.misreaders]
    if not right:
        return Form.of(model, REMOTE_CODE)
    return max(right, key=lambda form: (form.model_type == model.preset, len(form.servers)))
