"""What `train_batch` is given, and how a loss and its weight come from that."""

from __future__ import annotations

import functools
import itertools
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from metaopt.errors import MetaoptError
from metaopt.model.families.transformers_loss import items_in_loss
from metaopt.model.rows import Rows
from metaopt.model.split.tensor import SplitTensor, whole_of
from metaopt.torch_private import resuming_compiler

LossFunction = Callable[[Any, Any], tuple[torch.Tensor, float | torch.Tensor]]


@dataclass(frozen=True)
class Batch:
    """The arguments of `train_batch`."""

    args: tuple[Any, ...]
    """For the model."""
    kwargs: Mapping[str, Any]
    """With no `loss_fn`, they hold a Hugging Face model's `labels`."""
    targets: Any
    """For `loss_fn`."""
    loss_fn: LossFunction | None
    """Returns the mean loss and its weight."""
    forward: Callable[..., Any] | None = None
    """Is called in the place of the model, which it must call once."""
    model: nn.Module | None = field(default=None, repr=False)
    """The one that it is for, which says to which rows its images belong."""

    @classmethod
    def computed_by(
        cls, loss: Callable[[Any], Any], inputs: Any, model: nn.Module | None = None
    ) -> Batch:
        """For code that runs the model itself: `loss(inputs)` returns a mean and its weight."""
        if not isinstance(inputs, dict):
            return cls((inputs,), {}, None, lambda result, _: result, loss, model)
        return cls((), inputs, None, lambda result, _: result, lambda **own: loss(own), model)

    @classmethod
    def of(cls, model: nn.Module, inputs: Any, targets: Any, loss_fn: LossFunction | None) -> Batch:
        """From the forms that `train_batch` takes."""
        kwargs = dict(inputs) if isinstance(inputs, Mapping) else {}
        args = tuple(inputs) if type(inputs) in (tuple, list) else (inputs,)
        if loss_fn is None:
            if targets is not None:
                kwargs["labels"], targets = targets, None
            if not (isinstance(kwargs.get("labels"), torch.Tensor) and hasattr(model, "config")):
                raise MetaoptError(
                    "train_batch needs a loss_fn, or a Hugging Face model and its labels."
                )
        return cls(
            () if isinstance(inputs, Mapping) else args, kwargs, targets, loss_fn, None, model
        )

    @property
    def rows(self) -> int:
        """The length of `input_ids`, or else of the first tensor among the inputs."""
        return self._rows.count

    @property
    def obstacle(self) -> str | None:
        """Why it can't be cut into rows, if it can't."""
        return self._rows.obstacle

    def split(self, parts: int) -> list[Batch]:
        """Into so many, as evenly as can be, with a row or more in each. One if it can't be cut."""
        if (parts := min(self.rows, parts)) <= 1 or self.obstacle:
            return [self]
        size, longer = divmod(self.rows, parts)
        starts = (index * size + min(index, longer) for index in range(parts + 1))
        return [self.select(slice(*ends)) for ends in itertools.pairwise(starts)]

    def select(self, rows: slice) -> Batch:
        """With these rows of every tensor that has the batch's, and with their images."""
        args, kwargs, targets = self._rows.select(rows)
        return replace(self, args=args, kwargs=kwargs, targets=targets)

    @functools.cached_property
    def _rows(self) -> Rows:
        return Rows(self.model, self.args, self.kwargs, self.targets)

    def loss(self, model: nn.Module) -> tuple[torch.Tensor, float]:
        """Run forward. Returns the mean loss and its weight."""
        output = resuming_compiler(self.forward or model, self.args, self.kwargs)
        if self.loss_fn is None:
            loss, _ = checked_loss(output["loss"] if isinstance(output, Mapping) else output[0], 0)
            if (items := items_in_loss(model, self.kwargs, loss)) is None:
                raise MetaoptError(
                    f"The loss of {type(model).__name__} is a sum, or it is not known over how "
                    "many items it is a mean, so it has no weight. Give train_batch a loss_fn that "
                    "returns the mean loss and that number."
                )
            return checked_loss(loss, items)
        result = self.loss_fn(output, self.targets)
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise MetaoptError(
                "loss_fn must return the mean loss and the number of items in it, such as "
                f"(loss, len(targets)), but returned {result!r:.80}."
            )
        return checked_loss(*result)


def checked_loss(loss: Any, weight: Any) -> tuple[torch.Tensor, float]:
    if not (isinstance(loss, torch.Tensor) and loss.numel() == 1):
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else repr(loss)
        raise MetaoptError(f"The loss must be a tensor of one element, but got {found:.80}.")
    number = weight.item() if isinstance(weight, torch.Tensor) and weight.numel() == 1 else weight
    if not isinstance(number, numbers.Real):
        raise MetaoptError(f"weight must be a single number, but got {weight!r:.80}.")
    return whole_of(loss) if isinstance(loss, SplitTensor) else loss, float(number)
