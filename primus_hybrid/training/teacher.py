"""The teacher on one rank: opening it, making sure that it is the right one, and building this rank's part."""

import dataclasses
import hashlib
import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from primus_hybrid.config import Config, ModelConfig
from primus_hybrid.config.changes import is_fixed
from primus_hybrid.config.schema import DISTILL
from primus_hybrid.data.tokenizer import Tokenizer, load_tokenizer
from primus_hybrid.errors import UserError
from primus_hybrid.hardware.topology import Topology
from primus_hybrid.model.model import ParallelModel
from primus_hybrid.model.runtime import Runtime, kernels_for
from primus_hybrid.model.slices import ParamSlice
from primus_hybrid.planning.teacher import teacher_config, teacher_model
from primus_hybrid.run import RunFolder
from primus_hybrid.shapes import ModelShape
from primus_hybrid.training.agreement import from_all_ranks, raise_together, require_the_same
from primus_hybrid.training.align import Align
from primus_hybrid.training.distill import Distill
from primus_hybrid.training.start import Start, named_checkpoint

Read = Callable[[str], Tensor]


@dataclass(frozen=True)
class Teacher:
    model: ModelConfig
    read: Read
    fingerprint: str
    """Of its settings and weights, wherever they are stored."""

    def setting(self, config: Config, runtime: Runtime) -> tuple[Config, Runtime]:
        """The student's layout and groups, with kernels that never round to FP8."""
        own = teacher_config(config)
        return own, dataclasses.replace(runtime, kernels=kernels_for(own, runtime.device, runtime.engine))

    def objective(self, config: Config, runtime: Runtime) -> Align | Distill:
        return (Distill if config.training.objective == DISTILL else Align)(config, self._build(config, runtime))

    def _build(self, config: Config, runtime: Runtime) -> ParallelModel:
        model = ParallelModel(*self.setting(config, runtime))

        def values(piece: ParamSlice) -> Tensor:
            whole = self.read(piece.name)
            if (missing := model.specs[piece.name].shape[0] - len(whole)) > 0:
                whole = F.pad(whole, (0, 0, 0, missing))  # The student's vocabulary is the larger one.
            return whole[piece.region.slices]

        model.fill(values)
        for chunk in model.chunks:
            chunk.requires_grad_(False).eval()
        return model


def tensor_digest(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.float().contiguous().numpy().data).hexdigest()


def deciding_settings(model: ModelConfig) -> dict[str, Any]:
    """A setting that a later release adds has its default in an older model, and so is not among them."""
    defaults = vars(ModelConfig())
    return {name: it for name, it in vars(model).items() if is_fixed(f"model.{name}") and it != defaults.get(name)}


def _fingerprint(model: ModelConfig, read: Read, cpu_group: dist.ProcessGroup) -> str:
    """The ranks of each node share the work, and the nodes must agree."""
    ranks = Topology.of_this_rank().local_ranks
    node, place = divmod(cpu_group.rank(), ranks)
    share = list(ModelShape.from_model(model).tensors())[place::ranks]
    own = {name: tensor_digest(read(name)) for name in share}
    shares = from_all_ranks(own, cpu_group)[node * ranks : (node + 1) * ranks]
    digests = {name: digest for found in shares for name, digest in found.items()}
    settings = deciding_settings(model)
    fingerprint = hashlib.sha256(json.dumps([settings, digests], sort_keys=True).encode()).hexdigest()[:16]
    require_the_same({"the teacher": fingerprint}, cpu_group, "Give every node the same teacher.")
    return fingerprint


def _check_ids(config: Config, model: ModelConfig, ours: Tokenizer | None, theirs: Tokenizer | None) -> list[str]:
    """Gives notes."""
    name, own_size, size = config.training.teacher, config.model.vocab_size, model.vocab_size
    if not (ours and theirs):
        if size != own_size:
            raise UserError(
                f"teacher={name} has {size:,} token ids and the student {own_size:,}, and without both tokenizers "
                "nothing shows that they mean the same. Give a teacher with the student's tokenizer."
            )
        return [f"{name} has no tokenizer, so its token ids are taken to be the student's."] * bool(ours)
    known = theirs.backend.get_vocab()
    if other := [(number, token) for token, number in ours.backend.get_vocab().items() if known.get(token) != number]:
        number, token = min(other)
        raise UserError(
            f"teacher={name} has other token ids than the student: {number} is {theirs.backend.id_to_token(number)!r} "
            f"there and {token!r} here. Give a teacher with the student's tokenizer."
        )
    is_cut = size > own_size and config.training.objective == DISTILL
    return [f"The teacher's softmax is taken over the student's {own_size:,} ids, not its own {size:,}."] * is_cut


def _refuse_another(config: Config, start: Start, fingerprint: str) -> None:
    if not start.done or not start.checkpoint:
        return
    before, name = start.trained.training.teacher, config.training.teacher
    is_asked_for = start.kind == "branch" and before != name
    if start.checkpoint.manifest.fingerprints.get("teacher") not in (None, fingerprint) and not is_asked_for:
        cause = (
            f"the content of teacher {name} has changed" if before == name else f"teacher was {before} and is {name}"
        )
        raise UserError(
            f"{start.checkpoint} was trained with another teacher: {cause}. Give that teacher, or "
            f"{shlex.quote(f'load={start.checkpoint}')} and another run_dir to go on with this one."
        )


def open_teacher(
    config: Config, tokenizer: Tokenizer | None, start: Start, cpu_group: dist.ProcessGroup
) -> Teacher | None:
    """All ranks call this together. It adds to the config's notes."""
    if not (name := config.training.teacher):
        return None
    run, step = RunFolder.parse(name)
    checkpoint, mistake = None if step is None else named_checkpoint(name, cpu_group), None
    try:
        if checkpoint:
            model = checkpoint.config.model
            read: Read = checkpoint.read
            theirs = load_tokenizer(str(run.tokenizer_folder)) if run.tokenizer_folder.is_dir() else None
        else:
            from primus_hybrid.training.imported_teacher import open_imported

            source = open_imported(name)
            model, read, theirs = source.weights.model, source.weights.read, source.tokenizer
            config.notes += [f"Of the teacher: {note}" for note in source.notes]
        if model != teacher_model(config):
            raise UserError(f"teacher={name} has changed since this launch began. Run the same command again.")
        config.notes += _check_ids(config, model, tokenizer, theirs)
    except UserError as error:
        mistake = error
    raise_together(mistake, cpu_group)
    _refuse_another(config, start, fingerprint := _fingerprint(model, read, cpu_group))
    return Teacher(model, read, fingerprint)
