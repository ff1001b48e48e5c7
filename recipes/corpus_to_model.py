"""From a corpus to a trained model, exported to transformers and scored by lm-eval.

    uv run --group lm-eval recipes/corpus_to_model.py train.jsonl --held-out test.jsonl --out runs/mine train_iters=300

Further words override the config, as for `primus-cli train`. Run it again to resume.
"""

import argparse
import importlib.util
import json
import sys
from itertools import islice
from pathlib import Path

from primus_hybrid import export as export_run
from primus_hybrid import load_config, train
from primus_hybrid.data.corpus import find_files, read_pieces
from primus_hybrid.data.prepare import prepare
from primus_hybrid.data.tokenizer import load_tokenizer
from primus_hybrid.errors import RunError, UserError


def held_out_task(corpus: str, text_field: str | None, limit: int | None, folder: Path) -> dict:
    """An lm-eval task that needs no download: the likelihood of the user's own documents."""
    pieces = (piece for path in find_files([corpus]) for piece in read_pieces(path, text_field, lambda _: None))
    documents = folder / "held_out.jsonl"
    documents.write_text("".join(json.dumps({"text": piece.text}) + "\n" for piece in islice(pieces, limit)))
    return {
        "task": "held_out",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(documents)}},
        "test_split": "test",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "bits_per_byte", "aggregation": "bits_per_byte", "higher_is_better": False}],
    }


def score(export: Path, tasks: list, context: int, limit: int | None) -> dict:
    import lm_eval
    import torch
    from lm_eval.models.huggingface import HFLM
    from transformers import AutoTokenizer

    from primus_hybrid.convert.hf.configs import model_class
    from primus_hybrid.convert.hf.reader import read_hf_config

    # By class, since training on a GPU has imported FLA, which takes over the Auto classes' `mamba2`.
    model = model_class(read_hf_config(export).model_type).from_pretrained(export)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer = AutoTokenizer.from_pretrained(export, config=model.config)
    harness = HFLM(model, tokenizer=tokenizer, backend="causal", max_length=context, batch_size=8)
    results = lm_eval.simple_evaluate(harness, tasks=tasks, limit=limit, bootstrap_iters=0)
    print(lm_eval.utils.make_table(results))
    return results["results"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", help="the training text: a file or a folder")
    parser.add_argument("--held-out", required=True, help="text to validate and score on")
    parser.add_argument("--out", required=True, type=Path, help="the folder for data/, run/, hf/ and scores.json")
    parser.add_argument("--config", default="quickstart")
    parser.add_argument("--task", action="append", default=[], help="also score this lm-eval task, such as arc_easy")
    parser.add_argument("--limit", type=int, help="score only this many documents of each task")
    args, overrides = parser.parse_known_args()
    if importlib.util.find_spec("lm_eval") is None:
        raise UserError("This recipe needs lm-eval. Run it with `uv run --group lm-eval`.")

    data, run, export = args.out / "data", args.out / "run", args.out / "hf"
    places = [f"train_data_path={data / 'train'}", f"valid_data_path={data / 'valid'}", f"run_dir={run}"]
    config = load_config(args.config, [*places, *overrides])
    tokenizer = load_tokenizer(config.data.tokenizer_model)
    for name, corpus in (("train", args.corpus), ("valid", args.held_out)):
        prepare([corpus], data / name, tokenizer, text_field=config.data.text_field)
    train(config)
    print(export_run(run, export, overwrite=True).verification)
    task = held_out_task(args.held_out, config.data.text_field, args.limit, data)
    scores = score(export, [task, *args.task], config.training.seq_length, args.limit)
    (args.out / "scores.json").write_text(json.dumps(scores, indent=2) + "\n")


if __name__ == "__main__":
    try:
        main()
    except (UserError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
