"""`generating`: a model keeps its weights gathered, for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import nn

from metaopt.model.checks import require_module
from metaopt.parameters.link import links_of
from metaopt.stage3.forward import gatherers_in

_FOR_WEIGHTS = 0.75
"""Their share of the spare memory. The rest is for the cache and the activations."""


@contextlib.contextmanager
def generating(model: nn.Module) -> Iterator[None]:
    """Collective. Inside, `generate` gathers no weight again, as far as memory allows.

        with metaopt.generating(model):
            tokens = model.generate(**inputs, max_new_tokens=256)

    The weights that don't fit in `strategy.memory_gb` are gathered for each token, as they are
    outside. Data ranks may stop at different lengths, or not generate at all.
    """
    require_module(model, "generating")
    with contextlib.ExitStack() as stack:
        for link, modules in links_of(model).items():
            link.require_whole()
            parameters = [p for module in modules for p in module.parameters(recurse=False)]
            for gatherer, shares in gatherers_in(parameters).items():
                stack.enter_context(gatherer.holding(shares, link.spare_bytes * _FOR_WEIGHTS))
        yield
