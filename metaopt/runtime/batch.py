"""How `train_batch` gets a loss and its weight from a batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from metaopt.errors import MetaoptError

IGNORED_LABEL = -100

LossFunction = Callable[[Any, Any], tuple[torch.Tensor, float | torch.Tensor]]


def weighted_loss(
    model: nn.Module, inputs: Any, targets: Any, loss_fn: LossFunction | None
) -> tuple[torch.Tensor, float | torch.Tensor]:
    """Run forward."""
    args = (
        () if isinstance(inputs, Mapping) else inputs if type(inputs) in (tuple, list) else [inputs]
    )
    kwargs = dict(inputs) if isinstance(inputs, Mapping) else {}
    if loss_fn is not None:
        result = loss_fn(model(*args, **kwargs), targets)
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise MetaoptError(
                "loss_fn must return the mean loss and the number of items in it, such as "
                f"(loss, len(targets)), but returned {result!r:.80}."
            )
        return result[0], result[1]

    if targets is not None:
        kwargs["labels"] = targets
    if not (isinstance(kwargs.get("labels"), torch.Tensor) and hasattr(model, "config")):
        raise MetaoptError("train_batch needs a loss_fn, or a Hugging Face model and its labels.")
    output, count = model(*args, **kwargs), count_labels(model, kwargs)
    loss = output["loss"] if isinstance(output, Mapping) else output[0]
    return loss, len(kwargs["labels"]) if count is None else count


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
