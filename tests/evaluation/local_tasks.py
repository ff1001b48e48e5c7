"""Small lm-eval tasks of each kind, in files of their own."""

import json

import yaml

WORDS = ["class", "object", "method", "value", "string", "number", "module", "function"]


def _rows():
    for n in range(8):
        # Some prompts and texts are longer than the context, and one is empty.
        question = " ".join(WORDS[(n + at) % 8] for at in range(n * n // 3))
        yield {
            "question": question,
            "choices": [WORDS[n], WORDS[n - 3], "é"],
            "label": n % 3,
            "text": f"The {question}",
        }


def _metrics(*names):
    return {"metric_list": [{"metric": name} for name in names]}


KINDS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}
    | _metrics("acc", "acc_norm"),
    "last_word": {"output_type": "loglikelihood", "doc_to_target": " {{choices[0]}}"} | _metrics("perplexity", "acc"),
    "whole": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
    | _metrics("bits_per_byte"),
    "writing": {"output_type": "generate_until", "doc_to_target": "{{choices[0]}}"}
    | {"generation_kwargs": {"until": ["e", "W"], "max_gen_toks": 5}}
    | _metrics("exact_match"),
}


def write_task(folder, kind, **changes):
    (data := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in _rows()))
    task = {"task": kind, "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    task |= {"test_split": "test", "doc_to_text": "question", **KINDS[kind], **changes}
    (path := folder / f"{kind}.yaml").write_text(yaml.safe_dump(task))
    return str(path)
