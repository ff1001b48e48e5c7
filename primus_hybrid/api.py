"""The Python interface. Importing it is light; torch and Megatron-Core load with the first model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from primus_hybrid import log
from primus_hybrid.compat.quiet import import_megatron
from primus_hybrid.config import Config, read_run_config
from primus_hybrid.config.compose import read_layers
from primus_hybrid.config.derived import Resolver
from primus_hybrid.config.kinds import KINDS, SHIPPED_SYMBOLS, LayerKind
from primus_hybrid.config.layers import REMOTE_RUN_DIR, RUN_DIR
from primus_hybrid.config.resolve import layers_of
from primus_hybrid.config.schema import TrainingConfig, add_model_setting
from primus_hybrid.errors import UserError
from primus_hybrid.evaluation.recall import Recall
from primus_hybrid.evaluation.requests import Sampling
from primus_hybrid.evaluation.tasks import Tasks, require_lm_eval
from primus_hybrid.evaluation.trained import open_trained
from primus_hybrid.hardware.devices import visible_gpus
from primus_hybrid.launch.apart import call_apart, is_one_of_several_ranks
from primus_hybrid.launch.prepare import ThisMachine
from primus_hybrid.launch.start import launch
from primus_hybrid.model.objectives import Objective
from primus_hybrid.run import Record, RunFolder
from primus_hybrid.shapes import LayerShape
from primus_hybrid.training.callbacks import Callback
from primus_hybrid.training.signals import stopping_at_once

if TYPE_CHECKING:
    from primus_hybrid.convert.conversion import Conversion
    from primus_hybrid.evaluation.harness import HybridLM
    from primus_hybrid.layers.base import Layer


@dataclass(frozen=True)
class Run:
    """A run folder, or one step of it. It stands wherever `RUN` or `RUN@STEP` does, and reads the folder afresh."""

    path: Path
    step: int | None = None
    url: str | None = None
    """Of a run in a bucket, whose `path` is its copy in the cache."""

    def __str__(self) -> str:
        name = self.url or str(self.path)
        return name if self.step is None else f"{name}@{self.step}"

    def _folder(self) -> RunFolder:
        return RunFolder.parse(self.url)[0] if self.url else RunFolder(self.path)

    def __fspath__(self) -> str:
        return str(self.path)

    def at(self, step: int) -> "Run":
        return open_run(f"{self.url or self.path}@{step}")

    @property
    def saved_steps(self) -> list[int]:
        return self._folder().saved_steps()

    @property
    def config(self) -> Config:
        """A copy of the saved config, which may be changed and given to `train`."""
        config = read_run_config(self._folder(), self.step)
        layers = read_layers(RunFolder(self.path).config_file_of(self.step or 2**63))
        own = {REMOTE_RUN_DIR: self.url} if self.url else {RUN_DIR: str(self.path)}
        layers = replace(layers, saved=layers.saved | own, saved_by=self.path)
        config.provenance = replace(config.provenance, layers=layers)
        return config

    def metrics(self) -> list[Record]:
        return list(self._folder().metrics_file.read(until=self.step))


def open_run(run: str | Path | Run) -> Run:
    folder, step = RunFolder.parse(str(run))
    read_run_config(folder)
    if step is not None:
        RunFolder.locate(str(run))
    return Run(folder.path, step, str(folder) if folder.place else None)


def train(
    config: Config,
    *,
    nproc: int | None = None,
    force: bool = False,
    callbacks: Sequence[Callback] = (),
    objective: Objective | None = None,
) -> Run:
    """Trains or resumes the run, as `primus-cli train` does. `force` tries a run that the planner says cannot fit."""
    if not all(isinstance(callback, Callback) for callback in callbacks) or not isinstance(objective, Objective | None):
        raise TypeError("train() takes instances of Callback as `callbacks`, and one of Objective as `objective`.")
    layers = layers_of(config)
    with stopping_at_once():
        launch(layers, ThisMachine(nproc, force), callbacks, objective, in_a_program=True)
    return Run(Path(Resolver(layers.values)["run_dir"]))


def evaluate(
    run: str | Path | Run,
    *,
    data: str | Path | None = None,
    text: str | None = None,
    seq_length: int | None = None,
    max_samples: int | None = None,
    by_position: bool = False,
    text_field: str | None = None,
    trust_shards: bool = False,
    precision: str | None = None,
    recall: bool = False,
    tasks: str | Sequence[str] = (),
    num_fewshot: int | None = None,
    apply_chat_template: bool = False,
    seed: int | None = None,
) -> dict[str, Any]:
    """What `primus-cli eval --json` prints: the loss on a corpus or on one text, recall, and the scores of tasks."""
    has_loss = data is not None or text is not None
    if (data is not None and text is not None) or not (has_loss or recall or tasks):
        raise UserError("Give evaluate() either data or text, or recall or tasks.")
    for name, value, least in (("seq_length", seq_length, 1), ("max_samples", max_samples, 1), ("seed", seed, 0)):
        if value is not None and value < least:
            raise UserError(f"{name} is {value}, but must be at least {least}.")
    for is_unused, words in (
        (by_position and not has_loss, "--by-position needs --data or --text"),
        (text_field and not has_loss, "--text-field needs --data"),
        (trust_shards and data is None, "--trust-shards needs --data"),
        (seed is not None and not recall, "--seed needs --recall"),
        (num_fewshot is not None and (num_fewshot < 0 or not tasks), "--num-fewshot is 0 or more, and needs --tasks"),
        (apply_chat_template and not tasks, "--apply-chat-template needs --tasks"),
    ):
        if is_unused:
            raise UserError(f"{words}.")
    if text is not None:
        sizes = {} if recall or tasks else {"--seq-length": seq_length, "--max-samples": max_samples}
        for name, given in (sizes | {"--text-field": text_field}).items():
            if given:
                log.note(f"{name} does not apply to --text, which is scored whole.")
    trained = open_trained(str(run))
    from primus_hybrid.evaluation.loss import open_for_scoring, score_samples, score_text

    tokenizer, length = trained.tokenizer, seq_length or trained.config.training.seq_length
    samples = None
    if data is not None:
        samples = open_for_scoring(str(data), tokenizer, trained.config, length, text_field, trust_shards)
    recall_suite = task_suite = None
    if recall:
        recall_suite = Recall(tokenizer, length, max_samples or TrainingConfig.eval_recall_samples, seed or 0)
    if tasks:
        names = [tasks] if isinstance(tasks, str) else [*map(str, tasks)]
        task_suite = Tasks(names, tokenizer, length, max_samples, num_fewshot, apply_chat_template)
    model = trained.load(precision or ("bf16" if text is None and visible_gpus() else "fp32"))
    from primus_hybrid.evaluation.decoder import Decoder
    from primus_hybrid.evaluation.scorer import Scorer

    scorer = Scorer.for_length(model, length)
    result = {} if text is None else score_text(scorer, tokenizer, text)
    result |= {} if samples is None else score_samples(scorer, tokenizer, samples, max_samples, by_position)
    if recall_suite:
        result["recall"] = recall_suite.measure(scorer)
    if task_suite:
        result["tasks"] = task_suite.measure(scorer, Decoder(scorer, tokenizer))
    return result


def lm_eval_model(run: str | Path | Run, *, seq_length: int | None = None, precision: str | None = None) -> "HybridLM":
    """A model for `lm_eval.simple_evaluate`, which runs straight on a checkpoint."""
    require_lm_eval()
    trained = open_trained(str(run))
    model = trained.load(precision or ("bf16" if visible_gpus() else "fp32"))
    from primus_hybrid.evaluation.decoder import Decoder
    from primus_hybrid.evaluation.harness import HybridLM
    from primus_hybrid.evaluation.scorer import Scorer

    length = seq_length or trained.config.training.seq_length
    scorer = Scorer.for_length(model, length)
    return HybridLM(scorer, Decoder(scorer, trained.tokenizer), trained.tokenizer, length, log.note)


def generate(
    run: str | Path | Run,
    prompt: str | None = None,
    *,
    prompts: str | Path | Sequence[str | dict | list] | None = None,
    max_new_tokens: int = 200,
    temperature: float = 0.8,
    top_p: float = 0.95,
    seed: int = 0,
    stream: bool = False,
    chat: bool = False,
    system: str | None = None,
    tools: str | Path | Sequence[dict] | None = None,
) -> Any:
    """What `primus-cli generate --json` prints: the `prompt`, and the new `text` and `token_ids`.

    With `chat`, the prompt is a user's message, after the `system` message if there is one, and the text is the reply.
    `prompts` gives a list of such results. It and `tools` are each a file, or a list of what a file's lines hold.
    """
    if (prompt is None) == (prompts is None):
        raise UserError("Give generate() either prompt or prompts.")
    if not isinstance(prompt, str | None):
        raise UserError("generate() takes one text as prompt. Give several, or a conversation, as prompts=[...].")
    if max_new_tokens < 1 or not 0 <= temperature < math.inf or not 0 < top_p <= 1:
        raise UserError("--max-new-tokens must be 1 or more, --temperature 0 or more, and --top-p in (0, 1].")
    if is_one_of_several_ranks():
        options: dict[str, Any] = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_p": top_p}
        options |= {"seed": seed, "stream": stream, "chat": chat, "system": system, "tools": tools}
        return call_apart(partial(generate, str(run), prompt, prompts=prompts, **options))
    from primus_hybrid.evaluation.generate import answer
    from primus_hybrid.evaluation.prompts import PromptWriter, read_tools

    trained = open_trained(str(run))
    writer = PromptWriter(trained.tokenizer, chat, system, [] if tools is None else read_tools(tools))
    questions = [writer.from_text(prompt or "")] if prompts is None else writer.from_records(prompts)
    results = answer(trained, questions, max_new_tokens, Sampling(temperature, top_p=top_p), seed, stream)
    return results[0] if prompts is None else results


def export(
    run: str | Path | Run,
    out: str | Path,
    *,
    to: str = "hf",
    native: bool = False,
    dtype: str | None = None,
    tokenizer: str | None = None,
    verify: bool = True,
    overwrite: bool = False,
    trust_remote_code: bool = False,
    config: str | Path | None = None,
    weights_only: bool = False,
) -> "Conversion":
    """Writes what `primus-cli convert` does. The result's fields are those that `--json` prints."""
    if verify:
        import_megatron(cpu=not visible_gpus())
    from primus_hybrid.convert.conversion import convert

    return convert(
        str(run),
        to,
        out,
        native=native,
        dtype=dtype,
        tokenizer=tokenizer,
        verify=verify,
        overwrite=overwrite,
        trust_remote_code=trust_remote_code,
        config=config,
        weights_only=weights_only,
    )


def register_mixer(
    symbol: str,
    shape: type[LayerShape],
    layer: type["Layer"],
    options: Mapping[str, bool | int | float | str] | None = None,
) -> None:
    """Makes a capital letter usable in `hybrid_layer_pattern`. Call it before `load_config`.

    `options` are the mixer's own settings with their defaults. They become keys of the `model` section.
    """
    taken = symbol in KINDS and KINDS[symbol].shape_class is not shape
    if len(symbol) != 1 or not symbol.isupper() or taken:
        raise ValueError(f"A mixer's symbol is one capital letter other than {', '.join(KINDS)}, not {symbol!r}.")
    for name, default in (options or {}).items():
        add_model_setting(name, default)
    inherited = KINDS[symbol].options if symbol in SHIPPED_SYMBOLS else ()
    KINDS[symbol] = LayerKind(layer.__name__, shape, layer, (*inherited, *(options or ())))
