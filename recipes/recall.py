"""Trains a hybrid and a purely recurrent model of the same size on text that quotes itself, and compares their recall.

uv run recipes/recall.py --out runs/recall
"""

import argparse
import json
import random
import string
from itertools import groupby
from pathlib import Path

from primus_hybrid import evaluate, load_config, train

LENGTH, STEPS, BATCH = 128, 300, 8
PATTERNS = {"hybrid": "M*", "recurrent": "MM"}
SETTINGS = [
    *("model=mamba_tiny", "hidden_size=64", "kv_channels=32", "rope_type=none"),
    *(f"seq_length={LENGTH}", f"global_batch_size={BATCH}", f"micro_batch_size={BATCH}", f"train_iters={STEPS}"),
    *("optimizer=muon", "init_method_std=0.05", "lr=1e-2", "lr_decay_style=WSD"),
    *(f"save_interval={STEPS}", "log_interval=50"),
]


def document(rng: random.Random) -> str:
    """Random letters and digits, and then passages out of them. With its end token it fills one sample."""
    size = round(3 * (LENGTH / 3.5) ** rng.random())
    text = source = "".join(rng.choices(string.ascii_letters + string.digits, k=size))
    while len(text) < LENGTH:
        first = rng.randrange(size)
        text += (source * 32)[first : first + rng.randint(8, 32)]
    return text[: LENGTH - 1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="a folder for the corpus and the two runs")
    parser.add_argument("overrides", nargs="*", help="settings for both runs, such as seed=2")
    args = parser.parse_args()
    corpus, rng = args.out / "quotations.jsonl", random.Random(0)
    if not corpus.exists():
        args.out.mkdir(parents=True, exist_ok=True)
        corpus.write_text("".join(json.dumps({"text": document(rng)}) + "\n" for _ in range(STEPS * BATCH + 1)))
    lines = []
    for name, pattern in PATTERNS.items():
        config = load_config("quickstart", [*SETTINGS, f"hybrid_layer_pattern={pattern}", *args.overrides])
        config.data.train_data_path, config.checkpoint.run_dir = [str(corpus)], str(args.out / name)
        run = train(config)
        for task, rows in groupby(evaluate(run, recall=True)["recall"], lambda row: row["task"]):
            figures = "  ".join(f"{row['distance']}: {row['accuracy']:.2f}" for row in rows)
            lines.append(f"{name:10} {task:7} {figures}")
    print("\n".join(["Accuracy by distance", *lines]))


if __name__ == "__main__":
    main()
