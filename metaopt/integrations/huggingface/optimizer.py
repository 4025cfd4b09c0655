"""A composed optimizer as the Trainer's loop sees it."""

from __future__ import annotations

from typing import Any

import transformers
from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]

from metaopt.integrations import settings
from metaopt.runtime.optimizer import ComposedOptimizer


class WindowOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """The loop steps it once for each window. Other attributes are the composed optimizer's."""

    _is_accelerate_prepared = True  # So that Accelerate does not wrap it again.

    def __init__(self, optimizer: ComposedOptimizer) -> None:
        super().__init__(optimizer, device_placement=False)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def step(self, closure: None = None) -> None:
        self.optimizer.step()
        self.optimizer.flush()

    @property
    def step_was_skipped(self) -> bool:
        return settings.holds_schedule(self.optimizer)


class Endings(transformers.TrainerCallback):
    """Saves and stops after a signal, and leaves all ranks with one model."""

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if kwargs["optimizer"].should_stop:
            control.should_save = control.should_training_stop = True

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        kwargs["optimizer"].synchronize()
