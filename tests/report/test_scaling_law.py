"""The fit and its interval, on ladders drawn from known laws."""

import math

import numpy as np
import pytest

from primus_hybrid.report.scaling_law import predict
from primus_hybrid.run.ladder import Rung

WIDTHS, LENGTHS = (256, 384, 512), (10, 20, 40)


def rung(width, length):
    parameters = 144 * width**2
    tokens = length * parameters
    return Rung(f"{width}x{length}", width, parameters, tokens, 1000, 6.0 * parameters * tokens)


def chinchilla(it):
    return 1.69 + 406.4 / it.parameters**0.34 + 410.7 / it.tokens**0.28


def kaplan(it):
    """Not of the form that is fitted."""
    return ((6.4e13 / it.parameters) ** (0.076 / 0.103) + 1.8e13 / it.tokens) ** 0.103


def ladder(law, widths=WIDTHS, noise=0.0, shared=0.0, seed=0):
    """`shared` is an error that the rungs of a width have in common."""
    random = np.random.default_rng(seed)
    errors = {width: random.normal(0, shared) for width in widths}
    rungs = [rung(width, length) for width in widths for length in LENGTHS]
    return [(it, law(it) * math.exp(errors[it.width] + random.normal(0, noise))) for it in rungs]


def test_exact_losses_give_back_their_law_and_still_an_interval():
    target = rung(1024, 20)
    prediction = predict(ladder(chinchilla), target)
    assert prediction.loss == pytest.approx(chinchilla(target), rel=1e-4)
    assert (prediction.law.E, prediction.law.alpha, prediction.law.beta) == pytest.approx((1.69, 0.34, 0.28), rel=0.01)
    low, high = prediction.interval
    assert low < 0.995 * prediction.loss and 1.005 * prediction.loss < high


def test_the_interval_widens_with_distance_until_there_is_no_prediction():
    results = ladder(chinchilla, noise=0.008, seed=1)
    near, far, beyond = (predict(results, rung(width, 20)) for width in (640, 1024, 65536))
    assert far.interval[1] / far.interval[0] > 1.05 * near.interval[1] / near.interval[0]
    assert (beyond.loss, beyond.interval) == (None, None) and "Add larger widths" in beyond.reason
    assert beyond.law == near.law


def test_a_fourth_width_is_held_out_whole_and_its_error_is_not_hidden_by_the_fit():
    results = ladder(chinchilla, (*WIDTHS, 768))
    results = [(it, loss * (1.02 if it.width == 768 else 1)) for it, loss in results]
    held_out = predict(results, rung(1024, 20)).held_out
    assert (held_out.run, held_out.compute_ratio) == ("768x40", pytest.approx(1.5**4))
    assert held_out.error == pytest.approx(1 / 1.02 - 1, abs=1e-3)


@pytest.mark.parametrize(
    ("law", "said"),
    [
        (lambda it: 3.0, "does not fall"),
        (lambda it: 2 + 400 / it.tokens**0.28, "does not fall with the width"),
        (lambda it: 2 + 400 / it.parameters**0.34, "does not fall with the tokens"),
        (lambda it: 10 - chinchilla(it), "scatter"),
        (lambda it: chinchilla(it) * (1.045 if it.name == "512x40" else 1), "without 512x40 misses it"),
    ],
)
def test_losses_that_follow_no_such_law_give_no_prediction(law, said):
    prediction = predict(ladder(law), rung(1024, 20))
    assert (prediction.loss, prediction.interval, prediction.law) == (None, None, None)
    assert said in prediction.reason


@pytest.mark.parametrize("noise", [0.002, 0.2])
def test_noise_alone_gives_no_prediction(noise):
    junk = [ladder(lambda it: 3.0, noise=noise, seed=seed) for seed in range(5)]
    assert [predict(results, rung(1024, 20)).loss for results in junk] == [None] * 5


def test_too_few_rungs_or_widths_give_no_prediction():
    assert "There are 7, at 3" in predict(ladder(chinchilla)[:7], rung(1024, 20)).reason
    two_widths = [(it, chinchilla(it)) for it in (rung(width, n) for width in (256, 512) for n in range(10, 15))]
    assert "There are 10, at 2" in predict(two_widths, rung(1024, 20)).reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("law", "widths", "noise", "shared", "width"),
    [
        (chinchilla, WIDTHS, 0.005, 0.0, 1024),
        (chinchilla, WIDTHS, 0.002, 0.004, 1024),
        (kaplan, (*WIDTHS, 768), 0.002, 0.002, 4096),
    ],
)
def test_the_interval_covers_the_loss_of_a_far_larger_run(law, widths, noise, shared, width):
    """Of 30 intervals that each cover with a chance of 95%, fewer than 26 do so once in 60 times."""
    target, random = rung(width, 20), np.random.default_rng(99)
    predictions = [predict(ladder(law, widths, noise, shared, seed), target) for seed in range(30)]
    intervals = np.array([it.interval for it in predictions if it.interval])
    losses = law(target) * np.exp(random.normal(0, math.hypot(noise, shared), len(intervals)))
    covered = (intervals[:, 0] <= losses) & (losses <= intervals[:, 1])
    assert len(intervals) >= 26 and (~covered).sum() <= 4
    assert np.median(intervals[:, 1] / intervals[:, 0]) < 1.25
