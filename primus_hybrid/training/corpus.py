"""A run's tokenizer and samples."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from primus_hybrid import log
from primus_hybrid.config import Config, read_run_config
from primus_hybrid.config.schedules import Weights
from primus_hybrid.config.start import config_at
from primus_hybrid.data import format_1
from primus_hybrid.data.blend import Source, parse_blend
from primus_hybrid.data.chat.template import ChatTemplate, tells_the_date, template_digest, today
from primus_hybrid.data.doubts import TRAIN_ON_HELD_OUT, TRUST_SHARDS, Doubt, refuse_unless_meant
from primus_hybrid.data.order import hash_integers, taken
from primus_hybrid.data.overlap import held_out_in_training
from primus_hybrid.data.position import BlendStage, DataState
from primus_hybrid.data.provenance import missing_start
from primus_hybrid.data.ranges import patiently_if_unattended
from primus_hybrid.data.repeats import WithRepeats, from_the_corpus
from primus_hybrid.data.samples import BlendedSamples, PackedSamples, Samples, StagedSamples, SyntheticSamples, packed
from primus_hybrid.data.sources import OpenSource, Sources
from primus_hybrid.data.storage import canonical
from primus_hybrid.data.stream import TRAINING, VALIDATION
from primus_hybrid.data.tokenizer import Tokenizer
from primus_hybrid.data.tokenizing import RECORDS_VERSION
from primus_hybrid.errors import UserError
from primus_hybrid.planning.vocabulary import borrowed_weights, tokenizer_holder
from primus_hybrid.run import RunFolder
from primus_hybrid.run.checkpoints import Manifest
from primus_hybrid.training.tokenizer import choose_tokenizer, too_few_ids, vocabulary_for
from primus_hybrid.units import some

VALIDATION_SEED = 0
"""Validation draws the same samples from all over its data in every run, so that runs compare."""


Validated = list[tuple[PackedSamples, int]]
"""Each source, and how many of its samples a validation covers."""


@dataclass(frozen=True)
class Blend:
    """The weights of `train_data_path`, or of one entry of `blend_schedule`."""

    after_step: int
    samples: BlendedSamples
    """As a run would have them that began with this blend."""
    valid: Validated

    @property
    def sources(self) -> list[OpenSource]:
        return [samples.source for samples in self.samples.sources]


@dataclass
class Corpus:
    tokenizer: Tokenizer | None
    tokenizer_name: str
    train: Samples
    """Without the generated repeats, which `samples` adds."""
    vocab_size: int
    """The model's."""
    blends: list[Blend] = field(default_factory=list)
    """In the order of their steps. Synthetic tokens have none."""
    valid: Validated = field(default_factory=list)
    """At the launch's first step."""
    state: DataState = field(default_factory=DataState)
    has_conversations: bool = False
    doubts: list[Doubt] = field(default_factory=list)

    @property
    def fingerprints(self) -> dict[str, str]:
        return {"data": self.train.fingerprint, "tokenizer": self.tokenizer.fingerprint if self.tokenizer else ""}

    def fingerprints_in(self, manifest: Manifest) -> dict[str, str]:
        """Those of a checkpoint, but ours where only our way of reading the same files has changed."""
        found = dict(manifest.fingerprints)
        if self.tokenizer and self.tokenizer.made(found.get("tokenizer")):
            found["tokenizer"] = self.fingerprints["tokenizer"]
        if manifest.data and (corrected := self._corrected(manifest)):
            is_weighted = self._sources[0].spec.weight is not None
            if DataState.read(manifest.data).differs_only_in(corrected, self.state.stages[-1], is_weighted):
                found["data"] = self.fingerprints["data"]
        return found

    @property
    def _sources(self) -> list[OpenSource]:
        return list({source.spec.name: source for blend in self.blends for source in blend.sources}.values())

    def blend_at(self, step: int) -> Blend:
        return next(blend for blend in reversed(self.blends) if blend.after_step < step)

    def validated_at(self, step: int) -> Validated:
        return self.blend_at(step).valid

    def _corrected(self, manifest: Manifest) -> list[str]:
        return DataState.read(manifest.data).corrected(self._sources) if manifest.data else []

    @property
    def contents(self) -> dict[str, Any]:
        """What nodes compare."""
        return {
            "the content of train_data_path": self.train.fingerprint,
            "the content of valid_data_path": [(source.fingerprint, count) for source, count in self.valid] or "none",
            "the tokenizer": self.fingerprints["tokenizer"] or "none",
        }

    def samples(self, config: Config) -> Samples:
        """What the run trains on."""
        share = config.data.repeat_share
        if not share:
            return self.train
        tokenizer = self.tokenizer
        ids, start = (tokenizer.ordinary_ids, tokenizer.start) if tokenizer else (np.arange(self.vocab_size), [])
        return WithRepeats(self.train, share, config.training.seed, ids, start)

    def go_on_from(self, config: Config, run: RunFolder, manifest: Manifest) -> None:
        """Puts each source where that checkpoint left it."""
        if not self.blends:
            return
        is_same = manifest.fingerprints.get("data") == self.train.fingerprint
        if is_same and not manifest.data:
            return
        earlier = DataState.read(manifest.data) if manifest.data else _format_1_state(run, manifest)
        if corrected := self._corrected(manifest):
            log.note(
                f"An earlier version misread {some(corrected)}. From step {manifest.step + 1} on the run reads it "
                "rightly, so its samples and losses differ from that version's. CHANGELOG.md lists the corrections."
            )
        self.lay_out(config, manifest.step, earlier.until(used_up(config, manifest.step)), corrected)

    def lay_out(self, config: Config, done: int, state: DataState, corrected: Collection[str] = ()) -> None:
        """Joins the blends of the steps after `done` to those in `state`, for a branch and a schedule alike."""
        training, coming = config.training, []
        for step in sorted({max(blend.after_step, done) for blend in self.blends}):
            blend = self.blend_at(step + 1)
            wanted = BlendStage.of(blend.samples)
            if not state.stages:
                state = replace(state, stages=[wanted])
                coming.append(blend.samples)
                continue
            if not state.ends_with(wanted):
                state = state.then(wanted, used_up(config, step), () if coming else corrected)
            elif coming:
                continue
            *before, last = state.stages
            coming.append(last.blend(blend.sources, training.seq_length, training.seed))
            state = replace(state, stages=[*before, BlendStage.of(coming[-1], [share.number for share in last.shares])])
        self.train = StagedSamples(coming, self.train.fingerprint)
        self.state = replace(self.state, stages=state.stages)
        self.valid = self.validated_at(done + 1)


def used_up(config: Config, step: int) -> int:
    """How many samples the corpus has given after this step. Generated repeats take none of them."""
    return from_the_corpus(config.timeline.samples(step), config.data.repeat_share)


def _format_1_state(run: RunFolder, manifest: Manifest) -> DataState:
    """Format 1 recorded no sources, so they are opened."""
    config = config_at(run, manifest.step)
    config.checkpoint.run_dir, config.data.valid_data_path = str(run), []
    try:
        with log.captured():
            corpus = read_corpus(config)
        if corpus.train.fingerprint != manifest.fingerprints.get("data"):
            raise UserError("Its content has changed.")
    except UserError as error:
        raise UserError(f"To change the blend of {run}, its own data must be where it was. {error}") from error
    return corpus.state


def last_manifest(config: Config) -> tuple[RunFolder, Manifest] | None:
    """Of the run that this one goes on with. All steps of a run say the same about its data."""
    start = config.start
    if not (start and start.continues and start.step and start.manifest) or start.is_primus_step:
        return None
    return start.run, start.manifest


def _format_1_paths(config: Config) -> tuple[list[str | None], list[str]]:
    """Of each training source, where it is read as format 1 read it, and of such sources of validation."""
    found = last_manifest(config)
    if not found:
        return [], []
    run, manifest = found
    if manifest.data:
        state = DataState.read(manifest.data)
        paths = [source.released_path for stage in state.stages[-1:] for source in stage.shares]
        return paths, state.released_validation
    data = read_run_config(run, manifest.step).data
    if data.mock_data:
        return [], []
    return [*format_1.source_paths(data.train_data_path)], format_1.source_paths(data.valid_data_path)


def _first_day(config: Config) -> str | None:
    """A chat template that writes the date keeps to the run's first day, so that the samples stay the same."""
    found = last_manifest(config)
    return DataState.read(found[1].data).day if found and found[1].data else None


def _upgrade_advice(config: Config, tokenizer: Tokenizer) -> str | None:
    """How a run goes on if this version refuses the chat template that an earlier one took."""
    found = last_manifest(config)
    if not found or not template_digest(tokenizer):
        return None
    run, manifest = found
    if not manifest.data or DataState.read(manifest.data).records_version == RECORDS_VERSION:
        return None
    return (
        f"{run} was saved by an earlier version, which checked conversations less. If its chat template is at fault, "
        f"save a mended one as {run.tokenizer_folder / 'chat_template.jinja'}, and the run goes on from step "
        f"{manifest.step}. Its own is the chat_template in the tokenizer_config.json there."
    )


def _validated(sources: list[PackedSamples], wanted: int) -> Validated:
    blend = BlendedSamples(sources)
    counts = taken(min(wanted, blend.samples_per_pass), blend.cumulative_weights)
    if sum(counts) >= len(sources):
        for at in [at for at, count in enumerate(counts) if not count and not sources[at].source.is_format_1]:
            counts[counts.index(max(counts))] -= 1
            counts[at] = 1
    if unseen := [source.source.spec.name for source, count in zip(sources, counts, strict=True) if not count]:
        log.note(f"The {wanted:,} eval_samples are too few to reach {some(unseen)}.")
    return [(source, count) for source, count in zip(sources, counts, strict=True) if count]


def _find(config: Config, old_paths: list[str | None], old_valid_paths: list[str]) -> tuple[Sources, Sources | None]:
    data, valid = config.data, None
    resumes = bool(config.start and config.start.kind == "resume")
    paths = {os.path.realpath(path) for path in old_paths if path}
    valid_paths = set(map(os.path.realpath, old_valid_paths))

    def is_format_1(place: int, source: Source) -> bool:
        """A run may be resumed with its data in another place."""
        was = any(old_paths[place : place + 1]) if resumes else os.path.realpath(source.paths[0]) in paths
        return was and len(source.paths) == 1

    if data.valid_data_path:
        trained = {canonical(path) for source in parse_blend(data.train_data_path) for path in source.paths}
        try:
            valid = Sources(
                data.valid_data_path,
                "validate",
                data.data_cache_path,
                is_format_1=lambda _, source: (
                    len(source.paths) == 1 and os.path.realpath(source.paths[0]) in valid_paths
                ),
                long_conversations=data.long_conversations,
                trust_shards=data.trust_shards,
                trained=trained,
            )
        except UserError:
            if config.training.eval_samples:
                raise
    validated = valid.real_paths if valid else ()
    train = Sources(
        data.train_data_path,
        "train",
        data.data_cache_path,
        split=data.split,
        validated=validated,
        is_format_1=is_format_1,
        long_conversations=data.long_conversations,
        trust_shards=data.trust_shards,
        read_later={name for _, weights in config.blend_changes for name in weights if weights[name]},
    )
    if config.blend_changes and any(source.is_format_1 for source in train.sources):
        raise UserError(
            "blend_schedule cannot go on with the sources of a run of format 1. Change the blend with a branch that "
            "gives train_data_path."
        )
    return train, valid if config.training.eval_samples else None


def _weighted(sources: list[OpenSource], weights: Weights) -> list[OpenSource]:
    named = [source for source in sources if weights.get(source.spec.name)]
    return [replace(source, spec=replace(source.spec, weight=weights[source.spec.name])) for source in named]


def _blends(config: Config, train: Sources, valid: Sources | None) -> list[Blend]:
    """The share that `split` holds out is validated with the weights that train."""
    training = config.training

    def validated(sources: list[OpenSource], share: int) -> Validated:
        return _validated(packed(sources, share, training.seq_length, VALIDATION_SEED), training.eval_samples or 0)

    changes = [(step, _weighted(train.sources, weights)) for step, weights in config.blend_changes]
    first = [source for source in train.sources if source.spec.weight != 0]
    fixed = validated(valid.sources, TRAINING) if valid else []
    validates_split = not valid and any(config.data.split[1:2]) and training.eval_samples
    return [
        Blend(
            step,
            BlendedSamples(packed(sources, TRAINING, training.seq_length, training.seed)),
            validated(sources, VALIDATION) if validates_split else fixed,
        )
        for step, sources in [(0, first), *changes]
    ]


def _fingerprint(blends: list[Blend]) -> str:
    each = [blend.samples.fingerprint for blend in blends]
    return each[0] if len(each) == 1 else f"{hash_integers(*each):016x}"


def _has_trained_on(config: Config, corpus: Corpus) -> bool:
    """Whether the run goes on with the data that it has had, for training and for validation."""
    found = last_manifest(config)
    if not found:
        return False
    run, manifest = found
    same_validation = read_run_config(run, manifest.step).data.valid_data_path == config.data.valid_data_path
    return same_validation and corpus.fingerprints_in(manifest).get("data") == corpus.train.fingerprint


def open_corpus(config: Config) -> Corpus:
    """Refuses doubtful data, unless the user means it or the run has begun on it."""
    with log.each_once():  # Training and validation may have the same to say.
        corpus = patiently_if_unattended(lambda: read_corpus(config), config.parallel.distributed_timeout_minutes)
    data = config.data
    if corpus.doubts and not _has_trained_on(config, corpus):
        refuse_unless_meant(corpus.doubts, {TRUST_SHARDS: data.trust_shards, TRAIN_ON_HELD_OUT: data.train_on_held_out})
    for doubt in corpus.doubts:
        log.warn(doubt.finding)
    return corpus


def read_corpus(config: Config, old_paths: list[str | None] | None = None) -> Corpus:
    """Text is prepared by whichever process asks first. The blends are as a new run has them, until `go_on_from`.

    `old_paths` stands in for what the run's last blend says in `SourceState.released_path`.
    """
    data, training, vocab_size = config.data, config.training, config.model.vocab_size
    if data.mock_data:
        tokenizer, name = choose_tokenizer(config, [], is_format_1=False)
        if tokenizer and tokenizer_holder(config):
            vocab_size = vocabulary_for(config, tokenizer, name)
        return Corpus(tokenizer, name, SyntheticSamples(vocab_size, training.seq_length, training.seed), vocab_size)
    last, old_valid_paths = _format_1_paths(config)
    train, valid = _find(config, last if old_paths is None else old_paths, old_valid_paths)
    found = [train, *filter(None, [valid])]
    is_format_1 = any(source.is_format_1 for source in train.sources)
    tokenizer, name = choose_tokenizer(config, [shard for it in found for shard in it.prepared], is_format_1)
    assert tokenizer is not None
    vocab_size = vocabulary_for(config, tokenizer, name)
    if borrowed_weights(config):
        train.doubts += too_few_ids(config, tokenizer, name)
    kept_day = _first_day(config)
    day = kept_day or today()
    try:
        for sources in found:
            sources.open(tokenizer, data.text_field, data.skip_bad_records, day)
    except UserError as error:
        if advice := _upgrade_advice(config, tokenizer):
            raise UserError(f"{error}\n{advice}") from error
        raise
    if train.has_conversations:
        tokenizer = ChatTemplate(tokenizer).stopping_tokenizer()
    has_conversations = any(sources.has_conversations for sources in found)
    if has_conversations and not data.reset_at_documents:
        log.note("Conversations are isolated, whatever reset_at_documents says.")
    blends = _blends(config, train, valid)
    state = DataState([], old_valid_paths, day if has_conversations and tells_the_date(tokenizer) else kept_day)
    unjoined = StagedSamples([blends[0].samples], _fingerprint(blends))
    corpus = Corpus(tokenizer, name, unjoined, vocab_size, blends, state=state, has_conversations=has_conversations)
    corpus.lay_out(config, 0, state)
    if corpus.valid:
        corpus.doubts += held_out_in_training(train, valid)
    trained = {it.source.spec.name: it for blend in blends for it in blend.samples.sources}.values()
    for samples in trained:
        samples.report_packing()
    for samples, _ in corpus.valid:
        samples.report_packing(", in validation")
    corpus.doubts += dict.fromkeys(doubt for sources in found for doubt in sources.doubts)
    lacking_the_start = missing_start([shard for sources in found for shard in sources.prepared], tokenizer)
    if config.checkpoint.load or config.checkpoint.branch:
        corpus.doubts += lacking_the_start
    else:  # A new model learns to do with and without it.
        for doubt in lacking_the_start:
            log.warn(doubt.finding)
    if data.long_conversations == "auto":
        corpus.doubts += [doubt for samples in trained for doubt in samples.too_long()]
    return corpus
