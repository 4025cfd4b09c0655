"""Which custom autograd function's forward is under way."""

from __future__ import annotations

import contextvars

from metaopt import torch_private
from metaopt.errors import MetaoptError

function = contextvars.ContextVar[type | None]("custom_function", default=None)
"""The innermost one that `custom_functions.py` has seen start, but for metaopt's and DTensor's."""
is_own = contextvars.ContextVar("is_own_function", default=False)
"""Whether one of those two kinds is running."""


def refuse_unseen_function() -> None:
    """Call it where a tensor that only stands for values, which need a gradient, is read."""
    if torch_private.is_in_custom_forward() and not (function.get() or is_own.get()):
        raise MetaoptError(
            "A custom autograd function is called through another name for its `apply`, so its "
            "gradient would not reach a tensor that is split, or that comes from another stage. "
            "Write the call as MyFunction.apply(...)."
        )
