"""For libraries that take a setting from the environment alone."""

import contextlib
import os
from collections.abc import Iterator, Mapping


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
