"""How fast each rank multiplies matrices and talks to its neighbours, and which ranks fall behind the others."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

SLOW_BELOW = 0.75
"""Of the median. Healthy GPUs of one model differ by less."""
REPEATS = 8
MATRIX_SIZE = {"cuda": 8192, "cpu": 384}
PRODUCTS_IN_A_ROW = {"cuda": 32, "cpu": 1}
"""A GPU that is badly cooled slows down only under a lasting load."""
MESSAGE_BYTES = {"cuda": 64 << 20, "cpu": 1 << 20}
"""A node of eight GPUs sends 288 of them, which must fit into doctor's time limit even over 10 Gb Ethernet."""
MEASURES = {
    "matmul_tflops": ("matrix products", "TFLOP/s"),
    "intra_node_gb_per_s": ("link inside the node", "GB/s"),
    "inter_node_gb_per_s": ("link between nodes", "GB/s"),
}


@dataclass(frozen=True)
class RankSpeeds:
    rank: int
    host: str
    local_rank: int
    matmul_tflops: float
    intra_node_gb_per_s: float | None = None
    inter_node_gb_per_s: float | None = None


@dataclass(frozen=True)
class Outlier:
    rank: int
    host: str
    local_rank: int
    measure: str
    value: float
    median: float

    def __str__(self) -> str:
        name, unit = MEASURES[self.measure]
        place = f"rank {self.rank} (device {self.local_rank} of {self.host})"
        return f"{place}: {name} at {self.value:.3g} {unit}, against a median of {self.median:.3g}"


def _times(work: Callable[[], object], device: str) -> list[float]:
    """In seconds, after a call that warms up."""
    import torch

    times = []
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return times[1:]


def matmul_tflops(device: str) -> float:
    import torch

    size, count = MATRIX_SIZE[device], PRODUCTS_IN_A_ROW[device]
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    left, right, out = torch.randn(3, size, size, device=device, dtype=dtype)

    def multiply() -> None:
        for _ in range(count):
            torch.matmul(left, right, out=out)

    return count * 2 * size**3 / statistics.median(_times(multiply, device)) / 1e12


def _link_gb_per_s(rank: int, peer: int, group: object, device: str) -> float:
    import torch
    import torch.distributed as dist

    message = torch.zeros(MESSAGE_BYTES[device], dtype=torch.uint8, device=device)

    def round_trip(sender: int) -> None:
        calls: list[Callable] = [dist.send, dist.recv] if rank == sender else [dist.recv, dist.send]
        for call in calls:
            call(message, peer, group=group)

    # Only the sender's clock spans a whole trip. All but its fastest may have waited for a busy peer.
    times = {sender: _times(partial(round_trip, sender), device) for sender in sorted((rank, peer))}
    return 2 * message.numel() / min(times[rank]) / 1e9


def _best_link(rank: int, ring: Sequence[int], group: object, device: str) -> float | None:
    """The faster of the links to a rank's two neighbours. Both are slow only for the rank that is at fault."""
    if len(ring) == 1:
        return None
    place = ring.index(rank)
    before, after = ring[place - 1], ring[(place + 1) % len(ring)]
    # Even places begin with the next rank and odd ones with the one before, so that the pairs measure side by side.
    peers = dict.fromkeys((before, after) if place % 2 else (after, before))
    return max(_link_gb_per_s(rank, peer, group, device) for peer in peers)


def measure_ranks(host: str, local_ranks: int, group: object, device: str) -> list[RankSpeeds]:
    """Every rank calls this, and gets the speeds of all. Between nodes, ranks of the same device number are paired."""
    import torch.distributed as dist

    rank, ranks = dist.get_rank(), dist.get_world_size()
    local_rank = rank % local_ranks
    same_node = range(rank - local_rank, rank - local_rank + local_ranks)
    same_device = range(local_rank, ranks, local_ranks)
    tflops = matmul_tflops(device)
    links = []
    for ring in (same_node, same_device):
        dist.barrier()
        links.append(_best_link(rank, ring, group, device))
    own = RankSpeeds(rank, host, local_rank, tflops, *links)
    speeds = [own] * ranks
    dist.all_gather_object(speeds, own)
    return speeds


def _measured(speeds: Sequence[RankSpeeds]) -> dict[str, list[float]]:
    columns = {measure: [getattr(rank, measure) for rank in speeds] for measure in MEASURES}
    return {measure: values for measure, values in columns.items() if values and None not in values}


def outliers(speeds: Sequence[RankSpeeds]) -> list[Outlier]:
    found = []
    for measure, values in _measured(speeds).items():
        median = statistics.median_high(values)
        for rank, value in zip(speeds, values, strict=True):
            if value < SLOW_BELOW * median:
                found.append(Outlier(rank.rank, rank.host, rank.local_rank, measure, value, median))
    return found


def speed_lines(speeds: Sequence[RankSpeeds]) -> list[str]:
    lines = []
    for measure, values in _measured(speeds).items():
        name, unit = MEASURES[measure]
        spread = f", from {min(values):.3g} to {max(values):.3g} over {len(values)} ranks" if values[1:] else ""
        lines.append(f"speed: {name}, {statistics.median_high(values):.3g} {unit}{spread}")
    return lines + [f"slow: {outlier}" for outlier in outliers(speeds)]
