"""Lets transformers' attention kernels, such as flash attention, run on a rank's own heads."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch

from metaopt.model.split.attention import attend
from metaopt.model.split.tensor import followed_in, replaced, whole_of
from metaopt.torch_private import starts_no_graph


def follow_attention_kernels() -> None:
    """For good, and with no effect on plain tensors. Without it, their inputs would be gathered."""
    modeling: Any = sys.modules.get("transformers.modeling_utils")
    for name, kernel in list(modeling.ALL_ATTENTION_FUNCTIONS.items()) if modeling else ():
        if ("flash" in name or "flex" in name) and not hasattr(kernel, "takes_split_tensors"):
            modeling.AttentionInterface.register(name, _taking_split_tensors(kernel))


def _taking_split_tensors(kernel: Any) -> Any:
    @functools.wraps(kernel)
    @starts_no_graph
    def attention(module: Any, *args: Any, **kwargs: Any) -> Any:
        run = _on_own_heads if followed_in(args[:3], {}) else lambda f, *a, **k: f(*a, **k)
        return run(kernel, module, *args, **kwargs)

    vars(attention)["takes_split_tensors"] = True
    return attention


def _on_own_heads(
    kernel: Any, module: Any, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any
) -> Any:
    args, kwargs = replaced(whole_of, args, kwargs)  # type: ignore[assignment]
    sinks, others = kwargs.get("s_aux"), (*args, *kwargs.values())
    if any(isinstance(t, torch.Tensor) and t.ndim > 3 and t.shape[1] > 1 for t in others):
        return kernel(module, *map(whole_of, (query, key, value)), *args, **kwargs)

    def run(query: Any, key: Any, value: Any, sinks: Any) -> Any:
        own = kwargs if sinks is None else kwargs | {"s_aux": sinks.flatten()}
        return kernel(module, query, key, value, *args, **own)[0].transpose(1, 2)

    by_head = None if sinks is None else sinks[:, None, None]
    output = attend(run, query, key, value, by_head, bool(kwargs.get("dropout")))
    return output.transpose(1, 2), None
