"""Finds out how many items the loss of a Hugging Face model is a mean over."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from metaopt import torch_private
from metaopt.model.families.peft import base_model

IGNORED_LABEL = -100

_OVER_LABELS = ("ForMaskedLM", "ForTokenClassification")
_COUPLING = re.compile("BatchNorm|Expert|Router|Mo[eE]")


def items_in_loss(model: Any, inputs: Mapping[str, Any], loss: torch.Tensor) -> float | None:
    """`None` if it is no mean, or several means over different items.

    The graph says how the loss was reduced. Where it does not, as after a fused or a compiled
    loss, the labels do if they are of a known kind.
    """
    labels, count = inputs["labels"], count_labels(model, inputs)
    if count is None:
        return len(labels)
    nodes = list(_nodes_that_give_one_value(loss))
    can_generate = hasattr(model, "can_generate") and model.can_generate()
    is_known = can_generate or is_causal(model) or getattr(model, "loss_type", "") in _OVER_LABELS
    usual = count if is_known and uses_stock_loss(model) else None
    if cross_entropies := {torch_private.items_of_nll_loss(node, usual) for node in nodes} - {None}:
        return cross_entropies.pop() if len(cross_entropies) == 1 else None
    if is_known or labels.ndim == 1:
        return count
    means = {torch_private.items_of_mean(node) for node in nodes} - {None}
    return means.pop() if len(means) == 1 else None


def count_labels(model: Any, inputs: Mapping[str, Any]) -> int | None:
    """The integer labels that a Hugging Face model's loss is a mean over, if there are any."""
    labels = inputs.get("shift_labels", inputs.get("labels"))
    if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
        return None
    if "shift_labels" not in inputs and is_causal(model):
        labels = labels[..., 1:]
    return int(labels.ne(IGNORED_LABEL).sum())


def is_causal(model: Any) -> bool:
    """Whether the model predicts each label from the positions before it."""
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return False
    generates = hasattr(model, "can_generate") and model.can_generate()
    return bool(generates or getattr(model, "loss_type", None) == "ForCausalLM")


def uses_stock_loss(model: Any) -> bool:
    """Whether it takes one of transformers' common losses, over the labels that it is given.

    A model with a loss of its own may not shift its labels, as BART's decoder does not.
    """
    forward = inspect.unwrap(type(base_model(model)).forward)
    return "loss_function" in getattr(getattr(forward, "__code__", None), "co_names", ())


def sums_over_rows(model: Any) -> bool:
    """Whether it is one of transformers' own causal models, in which no row sways another's loss.

    A router's side loss and its capacity count over a whole batch, as BatchNorm does.
    """
    base = base_model(model)
    is_stock = type(base).__module__.startswith("transformers.") and uses_stock_loss(model)
    couples_rows = any(_COUPLING.search(type(module).__name__) for module in model.modules())
    return is_stock and is_causal(base) and "_loss_function" not in vars(base) and not couples_rows


def _nodes_that_give_one_value(loss: torch.Tensor) -> Iterator[Any]:
    """From the loss back to the reductions of which it is made."""
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    for node in nodes:
        yield node
        for following, output in node.next_functions:
            is_new = following is not None and following not in nodes
            if is_new and not torch_private.shape_of_output(following, output):
                nodes.append(following)
