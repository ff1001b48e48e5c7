"""Fits `loss = E + A / N^alpha + B / D^beta` to a ladder's rungs, and says how far to trust it beyond them.

All errors are of the loss's logarithm, and so relative.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq, least_squares
from scipy.special import stdtrit

from primus_hybrid.config.ladder import FEWEST_WIDTHS
from primus_hybrid.run.ladder import Rung

CONFIDENCE = 0.95
CONSTANTS = 5
FEWEST_RUNGS = CONSTANTS + 3
LEAST_NOISE = 0.0025
"""Seeds differ by about this much, however closely a few rungs happen to lie on the law."""
MOST_NOISE, MOST_HELD_OUT_ERROR = 0.02, 0.03
WIDEST_INTERVAL = 1.5
"""Its upper end over its lower."""
_BOUNDS = ([0, 0, 0.02, 0, 0.02], [np.inf, np.inf, 1.5, np.inf, 1.5])
_FIRST_EXPONENTS = (0.1, 0.35, 1.0)
Result = tuple[Rung, float]
"""A rung and its loss."""


@dataclass(frozen=True)
class Law:
    E: float
    A: float
    alpha: float
    B: float
    beta: float

    def loss(self, parameters: float, tokens: float) -> float:
        return self.E + self.A / parameters**self.alpha + self.B / tokens**self.beta


@dataclass(frozen=True)
class HeldOut:
    """The largest rung, as a fit without it predicts it."""

    run: str
    loss: float
    predicted_loss: float
    error: float
    """The prediction over the loss, less 1."""
    compute_ratio: float
    """Its FLOPs over those of the largest rung in that fit."""


@dataclass(frozen=True)
class Prediction:
    """Either a loss with its interval, or the reason for which there is none."""

    reason: str | None = None
    loss: float | None = None
    interval: tuple[float, float] | None = None
    law: Law | None = None
    """Also if it suits the rungs, and only the experiment lies too far beyond them."""
    noise: float | None = None
    """The standard deviation of a rung about the law."""
    held_out: HeldOut | None = None


class _Fit:
    """Least squares in which the rungs of a width, which share a run, have an error in common as large as their own."""

    def __init__(self, results: Sequence[Result]) -> None:
        sizes = np.array([(rung.parameters, rung.tokens) for rung, _ in results], dtype=float)
        self.losses = np.array([loss for _, loss in results])
        self.largest = sizes.max(axis=0)
        self.sizes = sizes / self.largest
        widths = np.array([rung.width for rung, _ in results])
        covariance = np.eye(len(results)) + (widths[:, None] == widths)
        self.whitening = np.linalg.inv(np.linalg.cholesky(covariance))
        part = self.losses.min() / 3
        starts = [np.array([part, part, exponent, part, exponent]) for exponent in _FIRST_EXPONENTS]
        self.squares, self.constants = min((_solve(self._residuals, start) for start in starts), key=lambda it: it[0])
        self.freedom = len(results) - CONSTANTS

    @property
    def law(self) -> Law:
        floor, by_size, alpha, by_tokens, beta = self.constants.tolist()
        parameters, tokens = self.largest.tolist()
        return Law(floor, by_size * parameters**alpha, alpha, by_tokens * tokens**beta, beta)

    @property
    def noise(self) -> float:
        return math.sqrt(self.squares / self.freedom)

    @staticmethod
    def _log_losses(constants: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        return np.log(np.asarray(Law(*constants).loss(*sizes.T)))

    def _residuals(self, constants: np.ndarray) -> np.ndarray:
        return self.whitening @ (self._log_losses(constants, self.sizes) - np.log(self.losses))

    def reach(self, target: Rung, direction: int) -> float:
        """How far above (1) or below (-1) the law the target's loss may lie: an end of its profile likelihood interval.

        That is where the fit becomes significantly worse if the target joins the rungs with such a loss.
        """
        sizes = np.array([[target.parameters, target.tokens]]) / self.largest
        expected = self._log_losses(self.constants, sizes)
        allowed = stdtrit(self.freedom, (1 + CONFIDENCE) / 2) * max(self.noise, LEAST_NOISE)

        def excess(distance: float) -> float:
            def residuals(constants: np.ndarray) -> np.ndarray:
                error = self._log_losses(constants, sizes) - (expected + direction * distance)
                return np.append(self._residuals(constants), error / math.sqrt(2))

            squares, _ = _solve(residuals, self.constants)
            return math.sqrt(max(squares - self.squares, 0)) - allowed

        farthest = math.log(WIDEST_INTERVAL)
        return brentq(excess, 0, farthest, xtol=2e-4) if excess(farthest) > 0 else math.inf


def _solve(residuals: Callable[[np.ndarray], np.ndarray], start: np.ndarray) -> tuple[float, np.ndarray]:
    """The least sum of squares, and the constants that give it."""
    solution = least_squares(residuals, start, bounds=_BOUNDS, ftol=1e-5)
    return 2 * solution.cost, solution.x


def _too_few(results: Sequence[Result]) -> str | None:
    widths = [rung.width for rung, _ in results]
    full = sum(widths.count(width) > 1 for width in set(widths))
    if len(results) >= FEWEST_RUNGS and full >= FEWEST_WIDTHS:
        return None
    return (
        f"A fit takes {FEWEST_RUNGS} rungs, with two or more at each of {FEWEST_WIDTHS} widths. There are "
        f"{len(results)}, at {len(set(widths))} width(s)."
    )


def _held_out(results: Sequence[Result]) -> HeldOut:
    """The other rungs of its width share its run, so they are held out too if the ladder can spare them."""
    largest, loss = max(results, key=lambda result: result[0].flops)
    others = [result for result in results if result[0].width != largest.width]
    if _too_few(others):
        others = [result for result in results if result[0] is not largest]
    predicted = _Fit(others).law.loss(largest.parameters, largest.tokens)
    ratio = largest.flops / max(rung.flops for rung, _ in others)
    return HeldOut(largest.name, loss, predicted, predicted / loss - 1, ratio)


def _flaw(fit: _Fit, held_out: HeldOut) -> str | None:
    if fit.noise > MOST_NOISE:
        return f"The rungs scatter by {fit.noise:.1%} about the best law, and {MOST_NOISE:.0%} is the most."
    law, (parameters, tokens) = fit.law, fit.largest
    fewest_parameters, fewest_tokens = fit.sizes.min(axis=0) * fit.largest
    best = law.loss(parameters, tokens)
    gains = {"width": law.loss(fewest_parameters, tokens) / best, "tokens": law.loss(parameters, fewest_tokens) / best}
    for name, gain in gains.items():
        if math.log(gain) < 2 * max(fit.noise, LEAST_NOISE):
            return f"The loss does not fall with the {name} by more than its noise, so there is no law to extend."
    if abs(held_out.error) > MOST_HELD_OUT_ERROR:
        return (
            f"A fit without {held_out.run} misses it by {held_out.error:+.1%}, and {MOST_HELD_OUT_ERROR:.0%} is the "
            "most."
        )
    return None


def _drift(held_out: HeldOut, results: Sequence[Result], target: Rung) -> float:
    """The law's form may be wrong too. So the held-out error is taken to recur with each such step in compute."""
    distance = math.log(target.flops / max(rung.flops for rung, _ in results))
    steps = distance / math.log(max(held_out.compute_ratio, 2))
    return abs(math.log1p(held_out.error)) * max(steps, 1)


def predict(results: Sequence[Result], target: Rung) -> Prediction:
    if reason := _too_few(results):
        return Prediction(reason)
    fit, held_out = _Fit(results), _held_out(results)
    if reason := _flaw(fit, held_out):
        return Prediction(reason, noise=fit.noise, held_out=held_out)
    drift = _drift(held_out, results, target)
    below, above = (fit.reach(target, direction) + drift for direction in (-1, 1))
    if below + above > math.log(WIDEST_INTERVAL):
        reason = (
            f"The rungs leave the experiment's loss open by more than a factor of {WIDEST_INTERVAL}. Add larger widths."
        )
        return Prediction(reason, law=fit.law, noise=fit.noise, held_out=held_out)
    loss = fit.law.loss(target.parameters, target.tokens)
    return Prediction(None, loss, (loss / math.exp(below), loss * math.exp(above)), fit.law, fit.noise, held_out)
