"""Lets transformers' attention kernels run on a rank's own heads, or on some of the positions."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from metaopt.model.split.attention import attend
from metaopt.model.split.tensor import followed_in, replaced, whole_of
from metaopt.torch_private import starts_no_graph

_stand_in = ContextVar[Callable[..., Any] | None]("attention", default=None)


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


@contextlib.contextmanager
def attending_with(attend: Callable[..., torch.Tensor | None]) -> Iterator[None]:
    """Inside, plain causal attention calls `attend(kernel, query, key, value, mask)`.

    That may call the kernel on parts of the four, or return `None` to have it run as usual.
    """
    modeling: Any = sys.modules.get("transformers.modeling_utils")
    if modeling and not hasattr(kernel := modeling.ALL_ATTENTION_FUNCTIONS["sdpa"], "has_stand_in"):
        modeling.AttentionInterface.register("sdpa", _with_stand_in(kernel))
    token = _stand_in.set(attend)
    try:
        yield
    finally:
        _stand_in.reset(token)


def _with_stand_in(kernel: Any) -> Any:
    @functools.wraps(kernel)
    def attention(module: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (attend := _stand_in.get()) is None:
            return kernel(module, *args, **kwargs)
        options = {k: v for k, v in kwargs.items() if k not in ("position_ids", "attention_mask")}
        given = (*args, kwargs["attention_mask"]) if "attention_mask" in kwargs else args
        is_causal = getattr(module, "is_causal", False) and options.get("is_causal") is not False
        is_plain = len(given) == 4 and all(t is None or type(t) is torch.Tensor for t in given)
        has_more = any(torch.is_tensor(each) and each.ndim for each in options.values())
        if is_causal and is_plain and not (has_more or options.get("dropout")):
            output = attend(lambda *own: kernel(module, *own, **options)[0], *given)
            if output is not None:
                return output, None
        return kernel(module, *args, **kwargs)

    vars(attention)["has_stand_in"] = True
    return attention
