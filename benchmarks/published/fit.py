"""Fits the constants by Gauss-Newton steps on logarithms, with Huber's loss and a prior."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from metaopt.planning.devices import Constants
from metaopt.runtime.rehearsal.whole import Rehearsal

from .rehearsals import tokens_per_second
from .runs import Run

Case = tuple[Run, Rehearsal]

_PRIOR = {
    "ampere_product": (0.85, 0.1),
    "hopper_product": (0.72, 0.1),
    "float8_product": (0.62, 0.15),
    "ampere_attention": (0.5, 0.2),
    "hopper_attention": (0.35, 0.3),
    "memory": (0.85, 0.05),
    "link": (0.78, 0.03),
    "node": (0.9, 0.03),
    "unhidden": (0.3, 0.5),
    "unfused": (0.25, 0.2),
    "contention": (0.15, 0.7),
}
"""A usual value, and the doubt in its logarithm. It holds a constant that the runs leave open.

The links are held tightly. Or else they would make up for an overlap that metaopt does not have.
"""
_USUAL, _DOUBT = np.array([_PRIOR[name] for name in Constants._fields]).T
_SCATTER = 0.07
"""Of a run's speed around a perfect forecast. Larger errors count linearly, not squared."""
_STEPS, _NUDGE = 3, 0.05


class Tangent(NamedTuple):
    """The logarithms of forecast over published speeds, and their slopes, at some constants."""

    constants: Constants
    errors: np.ndarray
    slopes: np.ndarray


def ratios(cases: Sequence[Case], constants: Constants) -> np.ndarray:
    """Forecast over published tokens a second."""
    return np.array([tokens_per_second(r, x, constants) / r.tokens_per_second for r, x in cases])


def tangent(cases: Sequence[Case], constants: Constants) -> Tangent:
    errors = np.log(ratios(cases, constants))
    nudged = [Constants(*row) for row in constants * np.exp(_NUDGE * np.eye(len(constants)))]
    slopes = [(np.log(ratios(cases, each)) - errors) / _NUDGE for each in nudged]
    return Tangent(constants, errors, np.array(slopes).T)


def weights_of(cases: Sequence[Case]) -> np.ndarray:
    """The runs of a family are not independent, so n of them count as the square root of n."""
    sizes = collections.Counter(run.family for run, _ in cases)
    return np.array([sizes[run.family] ** -0.5 for run, _ in cases])


def best_along(tangent: Tangent, weights: np.ndarray) -> Constants:
    """The best constants if the errors were linear in them, by reweighted least squares."""
    constants, errors, slopes = tangent
    pull, step = np.log(_USUAL / constants) / _DOUBT**2, np.zeros(len(constants))
    for _ in range(50):
        huber = weights / _SCATTER / np.maximum(abs(errors + slopes @ step), _SCATTER)
        weighted = slopes.T * huber
        step = np.linalg.solve(weighted @ slopes + np.diag(_DOUBT**-2), pull - weighted @ errors)
    return Constants(*(constants * np.exp(step)).round(3).tolist())


def fit(cases: Sequence[Case]) -> Constants:
    constants = Constants(*_USUAL)
    for _ in range(_STEPS):
        constants = best_along(tangent(cases, constants), weights_of(cases))
    return constants
