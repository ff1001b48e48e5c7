"""Chat templates with the habits of well-known ones. Their generation tags let transformers say what the mask is."""

import json
import re

import numpy as np
from tokenizer_cases import chat_tokenizer

from primus_hybrid.data.chat import replies
from primus_hybrid.data.chat.records import form_in, read_conversation

_ON, _OFF = "{% generation %}", "{% endgeneration %}"
_ASK = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
TEMPLATES = {
    "chatml": (
        "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        f"{_ON}{{{{ m.content }}}}<|turn|>{_OFF}"
        "{% else %}{{ m.content }}<|turn|>{% endif %}{{ '\\n' }}{% endfor %}" + _ASK
    ),
    "trims, dates and begins with a token": (
        "{{ bos_token }}Today is {{ strftime_now('%d %b %Y') }}.<|turn|>"
        "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        f"{_ON}{{{{ m.content | trim }}}}<|turn|>{_OFF}"
        "{% else %}{{ m.content | trim }}<|turn|>{% endif %}{% endfor %}" + _ASK
    ),
    "keeps the last thought alone": (
        "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        "{% set parts = m.content.split('</think>') %}" + _ON + "{% if loop.last %}<think>"
        "{{ parts[0].split('<think>')[-1] if parts[1:] else '' }}</think>{% endif %}{{ parts[-1] }}<|turn|>" + _OFF
        + "{% else %}{{ m.content }}<|turn|>{% endif %}{{ '\\n' }}{% endfor %}" + _ASK
    ),
    "moves the system message to the last question": (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
        "{% if loop.revindex <= 2 and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }}[/INST]{% else %}" + _ON + "{{ m.content + eos_token }}" + _OFF + "{% endif %}{% endfor %}"
    ),
    "adds an end token after the last turn": (
        "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}"
        f"{_ON}{{{{ m.content }}}}<|turn|>{_OFF}"
        "{% else %}{{ m.content }}<|turn|>{% endif %}{{ '\\n' }}{% endfor %}"
        "{{ '<assistant>' if add_generation_prompt else eos_token }}"
    ),
    "tools": (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "{% if m.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('No call') }}{% endif %}"
        "<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}" + _ON + "{{ m.content }}"
        "{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}<|turn|>" + _OFF
        + "{% else %}{{ m.content }}<|turn|>{% endif %}{% endfor %}" + _ASK
    ),
}  # fmt: skip


def untagged(template):
    """A block that does nothing takes each tag's place, so that Jinja trims the same white space."""
    return re.sub(r"{% (end)?generation %}", "{% if true %}{% endif %}", template)


def tokenizer_with(folder, template=TEMPLATES["chatml"], **settings):
    (chat_tokenizer(folder, **settings) / "chat_template.jinja").write_text(template)
    return folder


def turns(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def numbered(count, seed=0):
    """Conversations of unequal lengths, of one exchange or two, which all differ."""
    rng = np.random.default_rng(seed)
    texts = ([f"q{number}", "a" * rng.integers(1, 20), "and?", f"r{number}"] for number in range(count))
    return [{"messages": turns(*own[: 4 if rng.random() < 0.3 else 2])} for own in texts]


def by_transformers(folder, records, template=TEMPLATES["chatml"]):
    """The ids and the mask of each record."""
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    encoded = (
        tokenizer.apply_chat_template(
            it["messages"], it.get("tools"), chat_template=template, return_assistant_tokens_mask=True
        )
        for it in records
    )
    return [(it["input_ids"], it["assistant_masks"]) for it in encoded]


def shown(record, template):
    """Each document of a record, with the tokens that carry loss in [[ ]]."""
    rendered = replies.render(read_conversation(record, form_in(record)), template)
    documents = []
    for ids, stretches in replies.encode(rendered, template):
        texts = map(template.tokenizer.decode, np.split(ids, stretches.cumsum()[:-1]))
        documents.append("".join(f"[[{text}]]" if at % 2 else text for at, text in enumerate(texts)))
    return documents


def documents_of(samples, first=0, count=None):
    """The ids and the mask of each document in one pass, without the padding."""
    found = []
    for index in range(first, first + (count or samples.samples_per_pass)):
        row = samples.row(index)
        cuts = np.flatnonzero(row.starts[1:]) + 1
        parts = zip(np.split(row.tokens, cuts), np.split(row.scored.astype(int), cuts), strict=True)
        found += [(ids.tolist(), mask.tolist()) for ids, mask in parts if mask.any()]
    return found
