"""Check config files without training, and tell which engines will serve each.

With no file named, checks every shipped experiment and overlay, or all that --config-dir holds.
Overrides (key=value) apply to each file.
"""

import argparse
import dataclasses
import sys

from primus_hybrid.cli.options import add_config_dir


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("configs", nargs="*", metavar="NAME_OR_FILE", help="an experiment, a model preset or a file")
    parser.add_argument("--config", action="append", default=[], help="the same, spelt as for train")
    add_config_dir(parser)


def run(args: argparse.Namespace) -> None:
    from pathlib import Path

    from primus_hybrid import log
    from primus_hybrid.config import catalog
    from primus_hybrid.config.compose import read_layers
    from primus_hybrid.config.loading import exported_length
    from primus_hybrid.convert.serving import serving_lines
    from primus_hybrid.convert.targets import reachable_targets
    from primus_hybrid.errors import UserError
    from primus_hybrid.launch.prepare import AssumedMachine, prepare_run
    from primus_hybrid.planning.layout import fewest_ranks

    overrides = [word for word in args.configs if "=" in word and not Path(word).exists()]
    named = [word for word in args.configs if word not in overrides] + args.config
    overlays = [str(path.relative_to(catalog.EXPERIMENTS)) for path in catalog.overlay_paths()]
    own_models = catalog.own_names(args.config_dir, "model")
    named = named or [*catalog.own_names(args.config_dir), *own_models]
    names, failures = named or [*catalog.experiment_names(), *overlays], 0
    if not named:
        models = [("model", name) for name in catalog.preset_names("model") if not name.endswith(("_tiny", "_small"))]
        catalog.compose_presets(*models, *(("hardware", path.parent.name.lower()) for path in catalog.overlay_paths()))
    machine = AssumedMachine(lambda config: config.annotation.gpus or fewest_ranks(config))
    # Without data of the user's, a preset keeps its own vocabulary and does not take that of the quick start's bytes.
    has_data = any(word.partition("=")[0].endswith(("train_data_path", "mock_data")) for word in overrides)
    synthetic = [] if has_data else ["mock_data=true"]
    for name in names:
        is_model = name in [*catalog.preset_names("model"), *own_models] and not Path(name).exists()
        source = catalog.QUICKSTART if is_model else name
        words = [f"model={name}", *synthetic, *overrides] if is_model else overrides
        try:
            with log.captured() as notes:
                config = prepare_run(read_layers(source, words, args.config_dir), machine).config
        except UserError as error:
            if len(names) == 1:
                raise
            print(f"failed  {name}: {error}", file=sys.stderr)
            failures += 1
            continue
        targets = reachable_targets(config.model)
        print(
            f"ok  {name}  (exports to {', '.join(target for target, why in targets.items() if not why) or 'nothing'})"
        )
        if named:
            model = dataclasses.replace(config.model, max_position_embeddings=exported_length(config))
            for line in [*serving_lines(model), *notes.texts]:
                print(f"    {line}")
    if failures:
        raise UserError(f"{failures} of {len(names)} configs are not valid.")
