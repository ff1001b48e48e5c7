"""What an export says of itself: its model card, and how to serve it."""

import json
import shlex
from collections.abc import Sequence

from primus_hybrid.checkpoint.reader import without_markup
from primus_hybrid.config.kinds import KINDS
from primus_hybrid.convert.engines import SERVERS, SGLANG, VLLM
from primus_hybrid.convert.hf.forms import Form
from primus_hybrid.convert.plugin import plugin_obstacle
from primus_hybrid.convert.targets import REMOTE_CODE
from primus_hybrid.data.chat.shipped import has_shipped_template
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.shapes import ModelShape

PLUGIN = "primus-hybrid's plugin for vLLM (tools/vllm_plugin)"


def serve_commands(form: Form, folder: str, tokenizer: Tokenizer | None) -> list[str]:
    """One for each server that loads an export of this form."""
    commands = []
    if VLLM in form.servers or (form.model_type == REMOTE_CODE and not plugin_obstacle(form.model)):
        words = ["vllm", "serve", folder]
        if overrides := form.record.vllm_overrides(form.model):
            words += ["--hf-overrides", json.dumps(overrides)]
        if tokenizer and has_shipped_template(tokenizer):
            words += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
        commands.append(words)
    if SGLANG in form.servers:
        commands.append(["python", "-m", "sglang.launch_server", "--model-path", folder])
    return [shlex.join(words) for words in commands]


def about_serving(form: Form) -> list[str]:
    """Sentences on the export's size, and on each server that does not load it as it comes."""
    model = form.trained
    if form.model_type == REMOTE_CODE:
        lacking = plugin_obstacle(model)
        return [f"No server loads it. {lacking}" if lacking else f"vLLM needs {PLUGIN}, and SGLang cannot load it."]
    sentences = [f"{engine} does not load it: {form.obstacle(engine)}" for engine in SERVERS if form.unmet(engine)]
    trained = ModelShape.from_model(model).parameters()
    if form.parameters != trained:
        sentences.append(
            f"The files hold {form.parameters:,} parameters for the {trained:,} that were trained: the same logits, "
            "in the form that this class needs."
        )
    if (form.parameters > trained or VLLM not in form.servers) and not plugin_obstacle(model):
        sentences.append(f"`convert --native` keeps the trained size, and {PLUGIN} serves that.")
    return sentences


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


def model_card(form: Form, tokenizer: Tokenizer | None, history: Sequence[str]) -> str:
    model = form.trained
    trunk = model.pattern.trunk
    layers = ", ".join(f"{trunk.count(symbol)} {kind.name}" for symbol, kind in KINDS.items() if symbol in trunk)
    trained = ModelShape.from_model(model).parameters()
    remote = ", trust_remote_code=True" if form.model_type == REMOTE_CODE else ""
    prompt = f"[:, :-{len(tokenizer.appended)}]" if tokenizer and tokenizer.appended else ""
    notes = _about_text(tokenizer)
    if model.pattern.mtp:
        kept = "stored, though transformers does not run them" if form.model.pattern.mtp else "left out"
        notes.append(f"The multi-token prediction weights are {kept}.")
    if form.model_type == "mamba2":
        notes.append("If your program imports `fla`, load with `transformers.Mamba2ForCausalLM`: FLA takes the name.")
    commands = "\n".join(serve_commands(form, "FOLDER", tokenizer))
    serving = [f"```sh\n{commands}\n```" if commands else "", " ".join(about_serving(form))]
    return f"""---
library_name: transformers
pipeline_tag: text-generation
---

# {without_markup(model.preset)}

{" ".join([f"A language model of {trained:,} parameters ({layers} layers).", *history])}
Its model type is `{form.model_type}`, and it was written for transformers 5.27 or later.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(path{remote})
model = AutoModelForCausalLM.from_pretrained(path{remote})
prompt = tokenizer("The", return_tensors="pt").input_ids{prompt}
print(tokenizer.decode(model.generate(prompt, max_new_tokens=40)[0]))
```

{" ".join(notes)}

## Serving

{"\n\n".join(filter(None, serving))}
"""
