"""List the shipped models, hardware profiles and experiments, or every setting."""

import argparse

from primus_hybrid.cli.options import add_config_dir


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--keys", action="store_true", help="print the reference of all settings instead, as Markdown")
    add_config_dir(parser)


def run(args: argparse.Namespace) -> None:
    from primus_hybrid.cli.reference import key_reference
    from primus_hybrid.config import ModelConfig, catalog
    from primus_hybrid.shapes import ModelShape

    if args.keys:
        print(key_reference(), end="")
        return
    catalog.compose_presets(*(("model", name) for name in catalog.preset_names("model")))
    print("Models (model=NAME)")
    for name in catalog.preset_names("model"):
        model = ModelConfig(**catalog.preset_values("model", name))
        pattern = model.hybrid_layer_pattern
        shown = pattern if len(pattern) <= 32 else f"{pattern[:24]}... ({len(model.pattern.symbols)} sublayers)"
        print(f"  {name:24}{ModelShape.from_model(model).parameters():>16,}  {shown}")
    print("\nHardware (hardware=NAME; detected when not given)\n  " + "  ".join(catalog.preset_names("hardware")))
    print("\nExperiments (--config NAME)")
    for name in catalog.experiment_names():
        gpus = [path.parent.name for path in catalog.overlay_paths() if path.stem == name]
        print(f"  {name + '.yaml':42}{'overlays for ' + ', '.join(gpus) if gpus else ''}".rstrip())
    for group in ("model", "hardware", ""):
        if names := catalog.own_names(args.config_dir, group):
            print(f"\nYours in {args.config_dir / group}\n  " + "  ".join(names))
