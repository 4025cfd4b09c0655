"""Cases that are spread over sizes and settings, where their full product would take too long."""

import itertools

import pytest


def on_sizes(names, cases):
    """Like `parametrize`, for a test on live ranks. Each case is (size, id, *values)."""

    def decorate(test):
        params = [pytest.param(n, *values, id=f"{label}-{n}ranks") for n, label, *values in cases]
        return pytest.mark.ranks()(pytest.mark.parametrize(("cluster", *names), params)(test))

    return decorate


def spread(**axes):
    """Half of the product of the axes and of 2 or 3 ranks, taken like a chessboard's black squares.

    Every combination of the axes runs, and every value of each axis runs at both sizes if there is
    another axis. An axis is a list, or a dict from ids to values.
    """
    named = [a if isinstance(a, dict) else {str(v): v for v in a} for a in axes.values()]
    cases = []
    for choice in itertools.product(*(enumerate(axis.items()) for axis in named)):
        indices, items = zip(*choice, strict=True)
        labels, values = zip(*items, strict=True)
        cases.append((3 - sum(indices) % 2, "-".join(labels), *values))
    return on_sizes(axes, cases)
