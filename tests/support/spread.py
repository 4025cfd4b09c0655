"""Cases that are spread over sizes and settings, where their full product would take too long.

With `FULL=1` all of it runs.
"""

import itertools
import os

import pytest


def on_sizes(names, cases):
    """Like `parametrize`, for a test on live ranks. Each case is (size, id, *values)."""

    def decorate(test):
        params = [pytest.param(n, *values, id=f"{label}-{n}ranks") for n, label, *values in cases]
        return pytest.mark.ranks()(pytest.mark.parametrize(("cluster", *names), params)(test))

    return decorate


def spread(**axes):
    """Half of the product of the axes and of 2 or 3 ranks. See `half`.

    Every combination of the axes runs, and every value of each axis runs at both sizes if there is
    another axis.
    """
    cases = _black_squares([*axes.values(), [3, 2]])
    return on_sizes(axes, [(size, "-".join(ids[:-1]), *rest) for ids, (*rest, size) in cases])


def half(**axes):
    """Like `parametrize`, for half of the product of the axes, taken like a chessboard's squares.

    Of three axes, any two values still meet. An axis is a list, or a dict from ids to values.
    """
    cases = [pytest.param(*each, id="-".join(ids)) for ids, each in _black_squares(axes.values())]
    return pytest.mark.parametrize(list(axes), cases)


def _black_squares(axes):
    named = [a if isinstance(a, dict) else {str(v): v for v in a} for a in axes]
    for choice in itertools.product(*(enumerate(axis.items()) for axis in named)):
        indices, items = zip(*choice, strict=True)
        if sum(indices) % 2 == 0 or os.environ.get("FULL"):
            yield tuple(zip(*items, strict=True))
