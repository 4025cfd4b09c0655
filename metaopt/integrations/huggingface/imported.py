"""Replaces functions that a class's modules have imported, where the class offers no hook."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from metaopt.runtime.replaced import replaced


@contextlib.contextmanager
def wrapping_imported(cls: type, **wrappers: Callable[[Any], Any]) -> Iterator[None]:
    """Inside, the modules of `cls` and of its bases have `wrapper(own)` under each such name."""
    with contextlib.ExitStack() as undo:
        for module in filter(None, {sys.modules.get(base.__module__) for base in cls.__mro__}):
            found = {name: own for name in wrappers if (own := vars(module).get(name))}
            undo.enter_context(replaced(module, **{n: wrappers[n](f) for n, f in found.items()}))
        yield
