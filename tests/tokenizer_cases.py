"""Tokenizers of each make, and texts that are hard on them."""

import base64
import functools
import io
import json
import random
from pydoc_data.topics import topics

import tokenizers

from primus_hybrid.data.tokenizer.core import byte_letters
from primus_hybrid.data.tokenizer.loading import locate

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
T5, XLMR = "google-t5/t5-small", "FacebookAI/xlm-roberta-base"
LINES = [line for text in sorted(set(topics.values()))[:30] for line in text.splitlines() if line.strip()]
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|turn|>{% endfor %}"
_BITS = [
    *(
        "the",
        "The",
        "HTTPServer",
        "it's",
        "WE'LL",
        "naïve",
        "e\u0301",
        "1",
        "1969",
        "1234567",
        "3.14",
        "漢字",
        "你好。",
    ),
    *(
        "שלום",
        "🙂",
        "👩\u200d👧",
        " ",
        " ",
        " ",
        "  ",
        "    ",
        "\n",
        "\n\n",
        "\r\n",
        "\t",
        "\xa0",
        ".",
        "...",
        "(x)",
        "\x07",
    ),
    *("<|endoftext|>", "<|im_start|>", "<|im_end|", "<s>", "</s>", "<unk>", "<mask>", "<extra_id_0>", "[EOS]"),
    *("▁", "Ġ", "Ċ", "<0x41>", "##ing"),
]


def hard_texts(count, seed=0):
    """Seeded. Spaces before digits, and much that looks like a tokenizer's own markup."""
    draw = random.Random(seed)
    texts = ("".join(draw.choices(_BITS, k=draw.randint(1, 25))) for _ in range(count))
    return [text for text in texts if text.strip()]


def write_jsonl(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def write_settings(folder, **settings):
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def chat_tokenizer(folder, **settings):
    """Bytes, with a start token (256), an end token (257), one that ends a turn (258) and a chat template."""
    folder.mkdir(parents=True, exist_ok=True)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(byte_letters())}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|start|>", "<|end|>", "<|turn|>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<|start|> $A", None, [("<|start|>", 256)])
    backend.save(str(folder / "tokenizer.json"))
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<|start|>", "eos_token": "<|end|>"}
    write_settings(folder, **usual | {"model_max_length": 777} | settings)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@functools.cache
def llama_2_like_model():
    """A SentencePiece model with Llama 2's settings."""
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        split_digits=True,
        allow_whitespace_only_pieces=True,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def sentencepiece_folder(folder, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.model").write_bytes(llama_2_like_model())
    if settings:
        write_settings(folder, **settings)
    return folder


@functools.cache
def gpt2_ranks():
    """GPT-2's vocabulary is tiktoken's r50k_base."""
    values = {letter: byte for byte, letter in enumerate(byte_letters())}
    vocabulary = json.loads((locate(GPT2) / "tokenizer.json").read_text())["model"]["vocab"]
    return {bytes(map(values.get, token)): rank for token, rank in vocabulary.items() if rank < 50256}


def tiktoken_folder(folder, module=None, code="", **settings):
    folder.mkdir(parents=True, exist_ok=True)
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in gpt2_ranks().items())
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {"50256": {"content": "[BOS]", "special": True}, "50258": {"content": "[EOS]", "special": True}}
    if module:
        (folder / f"{module}.py").write_text(code)
        own = {"AutoTokenizer": [f"{module}.TikTokenTokenizer", None]}
        settings |= {"tokenizer_class": "TikTokenTokenizer", "auto_map": own}
    write_settings(folder, bos_token="[BOS]", eos_token="[EOS]", added_tokens_decoder=added, **settings)
    return folder
