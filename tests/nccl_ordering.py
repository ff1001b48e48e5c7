"""Makes gloo behave as NCCL may at worst, so that a missing wait or a wrong order fails on a CPU, and every time.

- Tensors must be contiguous.
- A collective, or a batch of sends and receives, holds the rank until its peers have issued it too.
- Single sends and receives between two ranks of a group run one at a time, and a send ends only when it is received.
- An asynchronous result arrives at `wait()`. Until then its buffer holds NaN.
- Nothing may write to the buffers of an operation before `wait()`.
"""

import contextlib
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist

COLLECTIVES = (
    *("all_reduce", "broadcast", "all_gather", "all_gather_into_tensor"),
    *("reduce_scatter_tensor", "all_to_all_single"),
)
"""Each writes its first argument. If its second is a tensor, that is the input."""


def _bits(tensor):
    return tensor.new_empty(tensor.numel()).copy_(tensor.detach().flatten()).view(torch.uint8).numpy().tobytes()


def _poison(tensor):
    tensor.data.fill_(torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max)


def _require_contiguous(name, arguments):
    for tensor in filter(torch.is_tensor, arguments):
        assert tensor.is_contiguous(), f"NCCL's {name} needs contiguous tensors, not strides {tensor.stride()}"


class Pending:
    """An operation in flight. `finish` blocks until the peers are done, and gives the values of `outputs`."""

    def __init__(self, name, outputs, inputs, finish):
        self.name, self.outputs, self.finish = name, outputs, finish
        self.watched = [(buffer.detach(), _bits(buffer)) for buffer in (*outputs, *inputs)]

    def require_untouched(self):
        for buffer, bits in self.watched:
            assert _bits(buffer) == bits, f"a buffer of {self.name} was written while in flight"

    def wait(self):
        if self.watched:
            self.require_untouched()
            for output, values in zip(self.outputs, self.finish(), strict=True):
                output.data.copy_(values)
            self.outputs, self.watched, self.finish = [], [], None
        return True


class Coalesced:
    def __init__(self):
        self.works = []

    def wait(self):
        for work in self.works:
            work.wait()


class WorstNccl:
    def __init__(self, patience):
        self.patience, self.issued = patience, []
        self.streams = defaultdict(partial(ThreadPoolExecutor, 1))
        """One for each group and peer, as NCCL has."""
        self.gloo_send, self.gloo_receive = dist.isend, dist.irecv

    def _issue(self, *arguments):
        self.issued.append(Pending(*arguments))
        return self.issued[-1]

    def collective(self, name, on_gloo, *arguments, async_op=False, **options):
        _require_contiguous(name, arguments)
        on_gloo(*arguments, **options)
        if not async_op:
            return None
        outputs = [arguments[0]] if torch.is_tensor(arguments[0]) else arguments[0]
        inputs = list(filter(torch.is_tensor, arguments[1:2]))
        results = [output.detach().clone() for output in outputs]
        # A gather in place leaves the rank's own share as it is.
        shares = [(share, share.detach().clone()) for share in inputs if "gather" in name]
        for output in outputs:
            _poison(output)
        for share, values in shares:
            share.data.copy_(values)
        return self._issue(name, outputs, inputs, lambda: results)

    @contextlib.contextmanager
    def coalescing_manager(self, group, async_ops=False):
        first, coalesced = len(self.issued), Coalesced()
        yield coalesced
        coalesced.works = self.issued[first:]

    def _transfer(self, sends, tensor, peer, group):
        """gloo works on a copy. Gives the call that starts it, and the operation's buffers."""
        _require_contiguous("send" if sends else "receive", [tensor])
        copy = tensor.detach().clone()
        if sends:
            return partial(self.gloo_send, copy, peer, group), [], [tensor], []
        _poison(tensor)
        return partial(self.gloo_receive, copy, peer, group), [tensor], [], [copy]

    def _single(self, sends, tensor, peer, group):
        start, outputs, inputs, results = self._transfer(sends, tensor, peer, group)
        name = f"the {'send to' if sends else 'receive from'} rank {peer}"
        done = self.streams[group or dist.group.WORLD, peer].submit(lambda: start().wait())

        def finish():
            try:
                done.result(self.patience)
            except TimeoutError:
                raise AssertionError(f"NCCL would hang in {name}") from None
            return results

        return self._issue(name, outputs, inputs, finish)

    def isend(self, tensor, dst, group=None):
        return self._single(True, tensor, dst, group)

    def irecv(self, tensor, src, group=None):
        return self._single(False, tensor, src, group)

    def p2p_op(self, op, tensor, peer, group=None):
        """Stands for `P2POp`, which accepts only torch's own two functions."""
        return op == self.isend, tensor, peer, group

    def batch_isend_irecv(self, ops):
        transfers = [self._transfer(*op) for op in ops]
        for work in [start() for start, *_ in transfers]:
            work.wait()
        return [
            self._issue("a batch of sends and receives", outputs, inputs, results.copy)
            for _, outputs, inputs, results in transfers
        ]


@contextlib.contextmanager
def worst_nccl_ordering(patience=120):
    """Import Megatron-Core first: its modules keep some of these functions under names of their own.

    A send or a receive that takes more than `patience` seconds counts as a deadlock.
    """
    nccl = WorstNccl(patience)
    replacements = {name: partial(nccl.collective, name, getattr(dist, name)) for name in COLLECTIVES}
    replacements |= {name: getattr(nccl, name) for name in ("isend", "irecv", "batch_isend_irecv")}
    replacements |= {"P2POp": nccl.p2p_op, "_coalescing_manager": nccl.coalescing_manager}
    by_original = {id(getattr(dist, name)): replacement for name, replacement in replacements.items()}
    modules = [module for name, module in sys.modules.items() if name.startswith(("megatron.", "primus_hybrid."))]
    with contextlib.ExitStack() as stack:
        for module in (dist, *modules):
            for name, value in list(vars(module).items()):
                if id(value) in by_original:
                    stack.enter_context(mock.patch.object(module, name, by_original[id(value)]))
        yield
    for pending in nccl.issued:  # A send need not be waited for, if its buffer is left alone.
        pending.require_untouched()
