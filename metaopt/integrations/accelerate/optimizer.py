"""The optimizers and schedulers that `prepare` returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]
from accelerate.scheduler import AcceleratedScheduler  # type: ignore[import-untyped]
from torch.optim import Optimizer

from metaopt.errors import MetaoptError
from metaopt.integrations import settings
from metaopt.integrations.accelerate.meetings import TRAINING, Meetings
from metaopt.runtime.optimizer import ComposedOptimizer, driver_of


class PreparedOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """It updates when `sync_gradients` is true. Other attributes are the composed optimizer's.

    Args:
        settle: Composes the optimizers that still wait for some of their models.
    """

    _is_accelerate_prepared = True

    def __init__(self, plain: Optimizer, meetings: Meetings, settle: Callable[[], None]) -> None:
        super().__init__(plain, device_placement=False)
        self.plain = plain
        """The one that the script has built. `optimizer` is the composed one, once there is one."""
        self._meetings, self._settle, self._was_skipped = meetings, settle, False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    @property
    def is_composed(self) -> bool:
        return self.optimizer is not self.plain

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Collective."""
        if not self.gradient_state.sync_gradients:
            return None
        self._settle()
        self._meetings.meet_once(TRAINING)
        loss = self.optimizer.step(closure)
        self.optimizer.flush()
        self._was_skipped = settings.holds_schedule(self.optimizer)
        self._meetings.note_update()
        return loss

    @property
    def step_was_skipped(self) -> bool:
        return self._was_skipped


def add_micro_batch(optimizer: ComposedOptimizer, loss: torch.Tensor, is_last: bool) -> None:
    """Collective. Backward, for an optimizer that has to run it and to count its own windows."""
    driver, k = driver_of(optimizer), settings.k_steps(optimizer.plan.strategy)
    window = driver.job.window
    room = k - window.micro_batches
    if window.after_backward or (room == 1 and not is_last):
        raise MetaoptError(
            "Under float16, and with the DeepSpeed engine, an update takes one call of backward "
            f"for each of its {k} micro-batches, but it got more. Add the losses of a micro-batch, "
            "and accumulate with gradient_accumulation_steps and accelerator.accumulate."
        )
    if not is_last:
        driver.backward(loss, 1.0)
        driver.step()
        return
    if room > 1:
        driver.end_window_early()
    # The stack divides by a window's weight, and Accelerate divides a short window by k too.
    driver.backward(loss / room, float(room))


class PreparedScheduler(AcceleratedScheduler):  # type: ignore[misc]
    """For each update it takes `steps` steps, where Accelerate's takes one for each process."""

    def __init__(self, scheduler: Any, optimizers: Any, with_optimizer: bool, steps: int) -> None:
        super().__init__(scheduler, optimizers, with_optimizer, split_batches=True)
        self._steps = steps

    def step(self, *args: Any, **kwargs: Any) -> None:
        if not (self.step_with_optimizer and self.gradient_state.sync_gradients):
            super().step(*args, **kwargs)
            return
        for _ in range(self._steps):
            # The last batches may be repeats, for which `OneCycleLR` has no steps left.
            last = getattr(self.scheduler, "total_steps", None)
            if last is None or self.scheduler._step_count <= last:
                super().step(*args, **kwargs)
