"""Has `generate` read a prompt once, however many rows of a batch are to complete it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn

from metaopt.meta.skipping.layers import draws
from metaopt.model.families.peft import base_model
from metaopt.model.families.transformers_loss import sums_over_rows

_BY_ROWS = ("input_ids", "attention_mask", "position_ids")


@contextlib.contextmanager
def reading_each_prompt_once(model: nn.Module) -> Iterator[None]:
    """Inside, the pass that starts a cache runs on the distinct rows, and its results are copied.

    A rank makes as many passes as before. A model in which rows sway each other, or which draws
    numbers for each row, runs as it is.
    """
    if any(map(_has_dropout, model.modules())) or not sums_over_rows(model):
        yield
        return
    causal, prefill = base_model(model), _Prefill()
    with (
        causal.register_forward_pre_hook(prefill.select, with_kwargs=True),
        causal.register_forward_hook(prefill.repeat, prepend=True),
    ):
        yield


def _has_dropout(module: nn.Module) -> bool:
    in_attention = getattr(module, "attention_dropout", 0)  # Its kernel takes it as a number.
    return draws(module) or (
        module.training and isinstance(in_attention, float) and in_attention > 0
    )


class _Prefill:
    def __init__(self) -> None:
        self._pass: tuple[Any, torch.Tensor] | None = None
        """The cache of the pass that is under way, and each row's place among the distinct ones."""

    def select(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        self._pass = None
        if args or (cache := _new_cache(kwargs)) is None:
            return None
        rows = {name: kwargs[name] for name in _BY_ROWS if kwargs.get(name) is not None}
        distinct, sources = torch.cat([*rows.values()], 1).unique(dim=0, return_inverse=True)
        if len(distinct) == len(sources):
            return None
        self._pass = cache, sources
        parts = zip(rows, distinct.split([each.shape[1] for each in rows.values()], 1), strict=True)
        return args, kwargs | {name: part.to(rows[name].dtype).contiguous() for name, part in parts}

    def repeat(self, _: nn.Module, args: Any, output: Any) -> None:
        if self._pass is not None:
            (cache, sources), self._pass = self._pass, None
            output.logits = output.logits[sources]
            cache.reorder_cache(sources)


def _new_cache(inputs: dict[str, Any]) -> Any:
    """The empty cache of a pass that takes only text, and gives only logits. Otherwise `None`."""
    others = [
        v for name, v in inputs.items() if not (name in _BY_ROWS or isinstance(v, int | None))
    ]
    if list(map(type, others)) != [transformers.DynamicCache] or others[0].get_seq_length():
        return None
    rows = [inputs[name] for name in _BY_ROWS if inputs.get(name) is not None]
    is_text = all(getattr(each, "ndim", 0) == 2 and len(each) == len(rows[0]) for each in rows)
    asks_more = any(value for name, value in inputs.items() if name.startswith("output_"))
    is_plain = inputs.get("return_dict") and not (asks_more or torch.is_grad_enabled())
    return others[0] if is_text and is_plain else None
