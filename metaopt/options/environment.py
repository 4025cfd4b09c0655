"""Reads environment variables, and sets them for libraries that take a setting only there."""

import contextlib
import os
from collections.abc import Iterator, Mapping

from metaopt.errors import ClusterError


def whole_number(variable: str, text: str, low: int, high: int) -> int:
    if not (text.isdecimal() and len(text) < 12 and low <= int(text) <= high):
        raise ClusterError(
            f"{variable} must be a whole number from {low} to {high}, but is {text!r}."
        )
    return int(text)


@contextlib.contextmanager
def overridden(variables: Mapping[str, str]) -> Iterator[None]:
    """The variables have these values inside the block, and their own again after it."""
    earlier = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(earlier)
