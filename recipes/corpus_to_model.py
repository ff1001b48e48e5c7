"""From a corpus to a trained model, exported to transformers and scored by lm-eval.

    uv run --group lm-eval recipes/corpus_to_model.py train.jsonl --held-out test.jsonl --out runs/mine train_iters=300

Further words override the config, as for `primus-cli train`. Run it again to resume.
"""

import argparse
import importlib.util
import json
import sys
import tempfile
from itertools import islice
from pathlib import Path

from primus_hybrid import (
    Run,
    RunError,
    UserError,
    check_destination,
    exit_status,
    find_files,
    load_hf_model,
    load_with_values,
    prepare,
    read_texts,
    train,
)
from primus_hybrid import export as export_run


def training_inputs(corpus: str, held_out: str, ours: list[Path]) -> list[str | Path]:
    """The corpus, without the held-out files and our own results where it holds them."""
    files = find_files([corpus])
    unwanted = {path.resolve() for path in (*find_files([held_out]), *ours)}
    kept = [path for path in files if unwanted.isdisjoint([path.resolve(), *path.resolve().parents])]
    if not kept:
        raise UserError(f"--held-out {held_out} is all of {corpus}, so nothing is left to train on. Name other text.")
    return [corpus] if kept == files else [*kept]


def refuse_to_replace(run: Run, export: Path, scores: Path) -> None:
    """A later attempt replaces the export and the scores. Without the run, they could not be made again."""
    check_destination(export, "hf", overwrite=True)
    if scores.exists() and b'"bits_per_byte,none"' not in scores.read_bytes():
        raise UserError(f"{scores} exists, and this recipe did not write it. Move it, or choose another --out.")
    for result in (export / "config.json", scores):
        if result.exists() and not run.saved_steps:
            raise UserError(f"{result} is of another model, since {run} holds none. Choose another --out.")


def held_out_task(corpus: str, text_field: str | None, limit: int | None, folder: Path) -> dict:
    """An lm-eval task that needs no download: the likelihood of the user's own documents."""
    texts = islice(read_texts([corpus], text_field), limit)
    documents = folder / "held_out.jsonl"
    documents.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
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

    model = load_hf_model(export)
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

    data, run, export, scores = (args.out / name for name in ("data", "run", "hf", "scores.json"))
    places = {"train_data_path": [str(data / "train")], "valid_data_path": [str(data / "valid")], "run_dir": str(run)}
    config = load_with_values(args.config, overrides, places)
    refuse_to_replace(Run(run), export, scores)
    settings = config.data
    corpora = {"train": training_inputs(args.corpus, args.held_out, [run, export, scores]), "valid": [args.held_out]}
    for name, inputs in corpora.items():
        prepare(
            inputs,
            data / name,
            settings.tokenizer_model,
            text_field=settings.text_field,
            train_on_held_out=settings.train_on_held_out,
        )
    trained = train(config)
    if trained.saved_steps[-1:] != [trained.config.training.train_iters]:
        raise RunError(f"The run in {run} has stopped before its end. The same command goes on.")
    print(export_run(run, export, overwrite=True).verification)
    with tempfile.TemporaryDirectory() as folder:
        task = held_out_task(args.held_out, settings.text_field, args.limit, Path(folder))
        results = score(export, [task, *args.task], config.training.seq_length, args.limit)
    scores.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    sys.exit(exit_status(main))
