"""`with_metaopt`, which puts our `Trainer` under any Trainer class."""

from __future__ import annotations

import functools
from typing import Any

import transformers

from metaopt.errors import StrategyError
from metaopt.integrations.huggingface.distillation import Distilling
from metaopt.integrations.huggingface.meta_device import (
    building_reference_on_meta,
    building_without_values,
)
from metaopt.integrations.huggingface.online import Online
from metaopt.integrations.huggingface.sentences import Sentences
from metaopt.integrations.huggingface.trainer import Trainer
from metaopt.integrations.huggingface.weights import StartingWeights, Weights, argument
from metaopt.strategy import DistributedStrategy

_MIXINS = (Distilling, Online, Sentences)


@functools.cache
def with_metaopt(cls: type[transformers.Trainer]) -> type[Any]:
    """A subclass of any `transformers.Trainer` class that also takes `strategy=` and `weights=`.

        trainer = with_metaopt(SFTTrainer)(model, args, train_dataset=dataset, strategy=strategy)

    metaopt's `Trainer` comes between `cls` and the stock class, so the methods of `cls` still run.
    `weights` may also map `"model"`, `"ref_model"` and `"teacher_model"` to names of their own.
    """
    if not (isinstance(cls, type) and issubclass(cls, transformers.Trainer)):
        raise StrategyError(
            f"with_metaopt needs a subclass of transformers.Trainer, but got {cls!r:.80}."
        )
    if issubclass(cls, Trainer):
        return cls
    if cls is transformers.Trainer:
        return Trainer
    mixins = [mixin for mixin in _MIXINS if mixin.suits(cls)]

    class Subclass(*mixins, cls, Trainer):  # type: ignore[valid-type, misc]
        def __init__(
            self,
            *args: Any,
            strategy: DistributedStrategy | None = None,
            weights: Weights = None,
            **kwargs: Any,
        ):
            starts = StartingWeights(weights, argument(cls, "teacher_model", args, kwargs))
            self._take(strategy, starts)
            model = args[0] if args else kwargs.get("model")
            with (
                building_without_values(cls, model, has_weights=starts.of_model is not None),
                building_reference_on_meta(self, starts.cover_reference),
            ):
                super().__init__(*args, **kwargs)
            starts.require_claimed()

    Subclass.__name__ = Subclass.__qualname__ = cls.__name__
    Subclass.__doc__ = cls.__doc__
    return Subclass
