"""The teacher on one rank: opening it, and making sure that it is the right one."""

import hashlib
import json
import shlex
from typing import Any

import torch.distributed as dist
from torch import Tensor

from primus_hybrid import log
from primus_hybrid.config import Config, ModelConfig
from primus_hybrid.config.changes import is_fixed
from primus_hybrid.config.saved import trained_config
from primus_hybrid.data.tokenizer import Tokenizer, load_tokenizer
from primus_hybrid.errors import UserError
from primus_hybrid.hardware.topology import Topology
from primus_hybrid.model.teacher import Read, Teacher
from primus_hybrid.planning.teacher import teacher_model
from primus_hybrid.run import RunFolder
from primus_hybrid.shapes import ModelShape
from primus_hybrid.training.agreement import from_all_ranks, raise_together, require_the_same
from primus_hybrid.training.restore import named_checkpoint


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


def _check_ids(config: Config, model: ModelConfig, ours: Tokenizer | None, theirs: Tokenizer | None) -> None:
    name, own_size, size = config.training.teacher, config.model.vocab_size, model.vocab_size
    if not (ours and theirs):
        if size != own_size:
            raise UserError(
                f"teacher={name} has {size:,} token ids and the student {own_size:,}, and without both tokenizers "
                "nothing shows that they mean the same. Give a teacher with the student's tokenizer."
            )
        if ours:
            log.note(f"{name} has no tokenizer, so its token ids are taken to be the student's.")
        return
    known = theirs.backend.get_vocab()
    if other := [(number, token) for token, number in ours.backend.get_vocab().items() if known.get(token) != number]:
        number, token = min(other)
        raise UserError(
            f"teacher={name} has other token ids than the student: {number} is {theirs.backend.id_to_token(number)!r} "
            f"there and {token!r} here. Give a teacher with the student's tokenizer."
        )
    if size > own_size and config.training.needs.teacher_logits:
        log.note(f"The teacher's softmax is taken over the student's {own_size:,} ids, not its own {size:,}.")


def _refuse_another(config: Config, fingerprint: str) -> None:
    start = config.start
    if not (start and start.continues and start.manifest):
        return
    before, name = trained_config(start).training.teacher, config.training.teacher
    is_asked_for = start.kind == "branch" and before != name
    if start.manifest.fingerprints.get("teacher") not in (None, fingerprint) and not is_asked_for:
        cause = (
            f"the content of teacher {name} has changed" if before == name else f"teacher was {before} and is {name}"
        )
        raise UserError(
            f"{start} was trained with another teacher: {cause}. Give that teacher, or "
            f"{shlex.quote(f'load={start}')} and another run_dir to go on with this one."
        )


def open_teacher(config: Config, tokenizer: Tokenizer | None, cpu_group: dist.ProcessGroup) -> Teacher | None:
    """All ranks call this together."""
    name = config.training.teacher
    if not name:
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

            with log.captured() as notes:
                source = open_imported(name)
            model, read, theirs = source.weights.model, source.weights.read, source.tokenizer
            for note in notes.texts:
                log.note(f"Of the teacher: {note}")
        if model != teacher_model(config):
            raise UserError(f"teacher={name} has changed since this launch began. Run the same command again.")
        _check_ids(config, model, tokenizer, theirs)
    except UserError as error:
        mistake = error
    raise_together(mistake, cpu_group)
    fingerprint = _fingerprint(model, read, cpu_group)
    _refuse_another(config, fingerprint)
    return Teacher(model, read, fingerprint)
