"""Ulysses: for attention, the ranks trade their positions of all heads for all of some heads."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from metaopt.errors import MetaoptError
from metaopt.meta.context_parallel.sequence import Sequence
from metaopt.plugin import WrappedForward, substituted
from metaopt.torch_private import (
    never_compiled,
    pausing_compiler,
    resuming_compiler,
    starts_no_graph,
)

_NAME = "metaopt_ulysses"
"""Among Hugging Face's implementations of attention."""

_CHECKPOINT = "_gradient_checkpointing_func"

_current: contextvars.ContextVar[Sequence | None] = contextvars.ContextVar("sequence", default=None)


def adapt_attention(
    block: nn.Module,
) -> Callable[[Sequence], contextlib.AbstractContextManager[Any]]:
    """Returns a context inside which the block's attention takes its inputs to be cut."""
    modules = [module for module in block.modules() if _uses_attention_interface(module)]
    for module in modules:
        _ThroughUlysses(module)
    for module in block.modules():
        if isinstance(module, nn.MultiheadAttention):
            _OnWholeSequence(module)

    @contextlib.contextmanager
    def cut(sequence: Sequence) -> Iterator[None]:
        with _with_sequence(sequence), contextlib.nullcontext() if modules else _Intercept():
            # A Hugging Face block checkpoints itself, so backward runs it again outside of this.
            if (checkpoint := vars(block).get(_CHECKPOINT)) is None:
                yield
                return

            def cut_again(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
                return checkpoint(_with_sequence(sequence)(function), *args, **kwargs)

            vars(block)[_CHECKPOINT] = cut_again
            try:
                yield
            finally:
                vars(block)[_CHECKPOINT] = checkpoint

    return cut


@contextlib.contextmanager
def _with_sequence(sequence: Sequence | None) -> Iterator[None]:
    token = _current.set(sequence)
    try:
        yield
    finally:
        _current.reset(token)


def _exchange(sequence: Sequence, *tensors: torch.Tensor) -> list[torch.Tensor]:
    """Collective. Query, key and value, with this rank's heads at all positions."""
    (query, *others), ranks = tensors, sequence.group.size
    if query.ndim != 4 or any(tensor.shape[2] != sequence.size for tensor in tensors):
        raise MetaoptError(
            "context_parallel needs self-attention on tensors of shape (batch, heads, positions, "
            f"features), but got {[tuple(tensor.shape) for tensor in tensors]}."
        )
    if query.shape[1] % ranks:
        raise MetaoptError(
            f"Attention has {query.shape[1]} heads on each rank, which a context_parallel degree "
            f"of {ranks} does not divide."
        )
    if (repeats := ranks // math.gcd(others[0].shape[1], ranks)) > 1:
        others = [tensor.repeat_interleave(repeats, 1) for tensor in others]
    return [sequence.to_heads(tensor) for tensor in (query, *others)]


def _own_heads(value: Any, dim: int, sequence: Sequence) -> Any:
    """Of a mask or a bias that may have a row for each head."""
    if not isinstance(value, torch.Tensor) or value.ndim < -dim or value.shape[dim] == 1:
        return value
    return value.chunk(sequence.group.size, dim)[sequence.group.rank]


# Hugging Face models


def _uses_attention_interface(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return (
        hasattr(module, "config")
        and code is not None
        and "ALL_ATTENTION_FUNCTIONS" in code.co_names
    )


class _ThroughUlysses(WrappedForward):
    """Only this module sees another implementation, so the model's masks stay what they were."""

    def __init__(self, module: nn.Module) -> None:
        from transformers import AttentionInterface

        super().__init__(module)
        AttentionInterface.register(_NAME, _attend)

    @pausing_compiler
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _current.get() is None:
            return resuming_compiler(self.__wrapped__, args, kwargs)
        attributes = vars(self.module)
        attributes["config"] = copy.copy(config := attributes["config"])
        vars(attributes["config"]).update(_attn_implementation_internal=_NAME, outer_config=config)
        try:
            return resuming_compiler(self.__wrapped__, args, kwargs)
        finally:
            attributes["config"] = config


@never_compiled
def _attend(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **kwargs: Any
) -> Any:
    sequence, attributes = _current.get(), vars(module)
    assert sequence is not None
    query, key, value = _exchange(sequence, query, key, value)
    for name, dim in (("position_bias", -3), ("s_aux", -1)):
        if name in kwargs:
            kwargs[name] = _own_heads(kwargs[name], dim, sequence)
    if kwargs.get("position_ids") is not None:  # Flash attention finds packed documents by them.
        kwargs["position_ids"] = sequence.join(kwargs["position_ids"], -1)

    earlier, config = dict(attributes), module.config.outer_config
    attributes.update(config=config, num_key_value_groups=query.shape[1] // key.shape[1])
    code = vars(sys.modules[inspect.unwrap(type(module).forward).__module__])
    attend = code["ALL_ATTENTION_FUNCTIONS"].get_interface(
        vars(config)["_attn_implementation_internal"], code.get("eager_attention_forward")
    )
    mask = _own_heads(attention_mask, -3, sequence)
    # The eager function of a model with attention sinks reads them from the module.
    sinks = {"sinks": kwargs["s_aux"]} if "s_aux" in kwargs and hasattr(module, "sinks") else {}
    try:
        with substituted(module, sinks):
            output, _ = attend(module, query, key, value, mask, **kwargs)
    finally:
        attributes.clear()
        attributes.update(earlier)
    return sequence.to_positions(output), None


# Other models


class _Intercept(TorchFunctionMode):
    @starts_no_graph
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.scaled_dot_product_attention or (sequence := _current.get()) is None:
            return func(*args, **kwargs or {})
        return _scaled_dot_product_attention(sequence, *args, **kwargs or {})


@never_compiled
def _scaled_dot_product_attention(
    sequence: Sequence,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    query, key, value = _exchange(sequence, query, key, value)
    kwargs["enable_gqa"] = query.shape[1] != key.shape[1]
    mask = _own_heads(attn_mask, -3, sequence)
    output = F.scaled_dot_product_attention(query, key, value, mask, *args, **kwargs)
    return sequence.to_positions(output.transpose(1, 2)).transpose(1, 2)


class _OnWholeSequence(WrappedForward):
    """torch's own layer checks its masks against its inputs, so every rank runs all of it."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        # torch's transformer layers have a fast path around this module, unless it has a hook.
        module.register_forward_pre_hook(_do_nothing)

    def __call__(self, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        if (sequence := _current.get()) is None:
            return self.__wrapped__(query, key, value, *args, **kwargs)
        whole = {id(x): x for x in (query, key, value)}
        whole = {name: sequence.join(x) for name, x in whole.items()}
        with _with_sequence(None):
            inputs = (whole[id(x)] for x in (query, key, value))
            output, weights = self.__wrapped__(*inputs, *args, **kwargs)
        return sequence.cut(output, 1), weights


def _do_nothing(*_: Any) -> None:
    pass
