"""The README of a transformers export."""

from collections.abc import Sequence

from primus_hybrid.checkpoint.reader import without_markup
from primus_hybrid.config.kinds import KINDS
from primus_hybrid.config.model import ModelConfig
from primus_hybrid.convert.targets import REMOTE_CODE
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.shapes import ModelShape


def _about_text(tokenizer: Tokenizer | None) -> list[str]:
    if not tokenizer:
        return ["The folder holds no tokenizer."]
    start = "The tokenizer begins each text with its start token" if tokenizer.start else "A text has no start token"
    notes = [f"{start}, and the end-of-sequence token separates documents."]
    if tokenizer.appended:
        notes.append("The tokenizer also ends each text that it is given, so take that token off a prompt.")
    if tokenizer.settings.get("chat_template"):
        notes.append("The tokenizer has a chat template, which suits the model only if it was tuned with it.")
    return notes


def model_card(
    model: ModelConfig, fitted: ModelConfig, model_type: str, tokenizer: Tokenizer | None, history: Sequence[str]
) -> str:
    trunk = model.pattern.trunk
    layers = ", ".join(f"{trunk.count(symbol)} {kind.name}" for symbol, kind in KINDS.items() if symbol in trunk)
    trained, stored = (ModelShape.from_model(version).parameters() for version in (model, fitted))
    remote = ", trust_remote_code=True" if model_type == REMOTE_CODE else ""
    prompt = f"[:, :-{len(tokenizer.appended)}]" if tokenizer and tokenizer.appended else ""
    notes = _about_text(tokenizer)
    if stored != trained:
        notes.append(f"The files hold {stored:,} parameters: the same logits, in the form that this class needs.")
    if model.pattern.mtp:
        kept = "stored, though transformers does not run them" if fitted.pattern.mtp else "left out"
        notes.append(f"The multi-token prediction weights are {kept}.")
    if model_type == "mamba2":
        notes.append("If your program imports `fla`, load with `transformers.Mamba2ForCausalLM`: FLA takes the name.")
    return f"""---
library_name: transformers
pipeline_tag: text-generation
---

# {without_markup(model.preset)}

{" ".join([f"A language model of {trained:,} parameters ({layers} layers).", *history])}
Its model type is `{model_type}`, and it needs transformers 5.27 or later.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(path{remote})
model = AutoModelForCausalLM.from_pretrained(path{remote})
prompt = tokenizer("The", return_tensors="pt").input_ids{prompt}
print(tokenizer.decode(model.generate(prompt, max_new_tokens=40)[0]))
```

{" ".join(notes)}
"""
