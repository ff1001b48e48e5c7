"""How fast the planner takes a device to be at each kind of work, and how far it trusts that."""

import math
from dataclasses import dataclass

from primus_hybrid.config import Config
from primus_hybrid.config.schema import default_value, dotted
from primus_hybrid.planning.layout import GPUS_PER_NODE
from primus_hybrid.shapes.base import Traffic
from primus_hybrid.shapes.optimizer import MUON

FP8_SHORTFALL = 0.83
"""FP8 products are assumed to come this much less near to their peak than those in bf16."""
DEFAULT_MFU = 0.3
"""Of a device whose memory bandwidth is not stated, such as a CPU."""
EFFICIENCIES = dotted("matmul_efficiency attention_efficiency scan_efficiency pointwise_efficiency")
FITTED_PROFILES = ("mi300x",)
LONGEST_PUBLISHED_ROW = 8192
FITTED_SPREAD, ASSUMED_SPREAD = 1.25, 1.5
"""A run may be this many times faster or slower than its estimate."""


@dataclass(frozen=True)
class Rates:
    """FLOPs a second, and then bytes a second."""

    products: float
    fp8_products: float
    attention: float
    scans: float = math.inf
    other: float = math.inf

    @classmethod
    def of(cls, config: Config) -> "Rates":
        hardware = config.hardware
        peak, fp8_peak = 1e12 * hardware.peak_tflops, 1e12 * (hardware.peak_fp8_tflops or hardware.peak_tflops)
        if hardware.assumed_mfu or not hardware.memory_gb_per_s:
            # That rate stands for the whole step, and FP8 takes off only what its products save at the peak.
            rate = peak * (hardware.assumed_mfu or DEFAULT_MFU)
            return cls(rate, 1 / (1 / min(rate, peak) - 1 / peak + 1 / fp8_peak), rate)
        bandwidth = 1e9 * hardware.memory_gb_per_s
        return cls(
            peak * hardware.matmul_efficiency,
            max(peak, fp8_peak * FP8_SHORTFALL) * hardware.matmul_efficiency,
            peak * hardware.attention_efficiency,
            bandwidth * hardware.scan_efficiency,
            bandwidth * hardware.pointwise_efficiency,
        )

    @property
    def counts_bytes(self) -> bool:
        return self.other < math.inf

    def seconds_to_move(self, traffic: Traffic) -> float:
        return traffic.scans / self.scans + traffic.other / self.other


def _is_fitted(config: Config) -> bool:
    has_fitted_rates = Rates.of(config).counts_bytes and all(config[it] == default_value(it) for it in EFFICIENCIES)
    return config.hardware.profile in FITTED_PROFILES and has_fitted_rates


def spread(config: Config, ranks: int) -> float:
    """The narrow range is for runs like the published ones of GDN and KDA, which the estimate is known to meet."""
    training, layers = config.training, set(config.model.pattern.symbols)
    matches_published_runs = (
        training.precision == "bf16"
        and training.seq_length <= LONGEST_PUBLISHED_ROW
        and not training.teacher
        and ranks <= GPUS_PER_NODE
        and config.parallel.ranks_per_replica == 1
        and config.optimizer.optimizer != MUON.name
        and not layers.isdisjoint("KG")
        and layers <= set("KG+-")
    )
    return FITTED_SPREAD if _is_fitted(config) and matches_published_runs else ASSUMED_SPREAD


def _computing(config: Config) -> str:
    hardware, rates = config.hardware, Rates.of(config)
    if not rates.counts_bytes:
        share = hardware.assumed_mfu or DEFAULT_MFU
        return f"{share:.0%} of {hardware.peak_tflops:g} TFLOP/s per device while it computes"
    source = "after a fit to Primus's published runs" if _is_fitted(config) else "which no run on this GPU has tested"
    return (
        f"{rates.products / 1e12:.0f} TFLOP/s in matrix products, {rates.attention / 1e12:.0f} in attention over whole "
        f"rows, {rates.scans / 1e9:,.0f} GB/s in scans and {rates.other / 1e9:,.0f} in other kernels ({source})"
    )


def _fp8(config: Config) -> str:
    if config.training.precision != "fp8":
        return ""
    if config.hardware.peak_fp8_tflops:
        return f". FP8 shortens only the layers' matrix products, to {Rates.of(config).fp8_products / 1e12:.0f} TFLOP/s"
    return ". FP8 is given bf16's time for its products, because this hardware states no peak_fp8_tflops"


def assumption(config: Config) -> str:
    hardware = config.hardware
    muon = "Muon's iteration, " if config.optimizer.optimizer == MUON.name else ""
    return (
        f"{_computing(config)}, plus recompute, {muon}pipeline bubbles, and communication at "
        f"{hardware.link_gb_per_s:g} GB/s inside a node of {GPUS_PER_NODE} and {hardware.network_gb_per_s:g} GB/s "
        f"between nodes{_fp8(config)}"
    )
