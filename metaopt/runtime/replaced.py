"""Replaces attributes for a while, where a library offers no hook."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def replaced(holder: object, **values: object) -> Iterator[None]:
    """Inside, `holder` has these attributes. Afterwards it has its own, or its class's, again."""
    with contextlib.ExitStack() as undo:
        for name, value in values.items():
            own = dict(vars(holder))
            setattr(holder, name, value)
            if name in own:
                undo.callback(setattr, holder, name, own[name])
            else:
                undo.callback(delattr, holder, name)
        yield
