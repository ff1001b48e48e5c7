"""Run folders with random weights, as teachers and as students."""

from primus_hybrid import load_config
from primus_hybrid.checkpoint import open_checkpoint, write_imported_run
from primus_hybrid.config import Config
from primus_hybrid.data.tokenizer import load_tokenizer
from primus_hybrid.model.init import initial_tensor
from primus_hybrid.shapes import ModelShape

TEACHER = ["model=llama_tiny", "hybrid_layer_pattern=*-*-*-", "ffn_hidden_size=64"]
STUDENT = [*TEACHER, "hybrid_layer_pattern=G-*-M-"]


def random_run(folder, *overrides, tokenizer="bytes"):
    """Its weights are large enough for predictions that are far from even."""
    config = load_config("quickstart", [*overrides, "mock_data=true", "init_method=primus", "init_method_std=0.1"])
    specs = ModelShape.from_model(config.model).tensors()
    folder.mkdir(exist_ok=True)
    if tokenizer:
        load_tokenizer(tokenizer).save(folder / "tokenizer")
    tensors = ((name, initial_tensor(name, spec, config)) for name, spec in specs.items())
    write_imported_run(folder, Config(model=config.model), tensors)
    return folder


def weights(run):
    checkpoint = open_checkpoint(run)
    return {name: checkpoint.read(name) for name in checkpoint.specs}


def moved(before, after):
    """The names of the tensors that differ in any bit."""
    old, new = weights(before), weights(after)
    return {name for name in old if not old[name].equal(new[name])}
