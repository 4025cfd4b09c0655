"""The optimizers and schedulers that `prepare` returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]
from accelerate.scheduler import AcceleratedScheduler  # type: ignore[import-untyped]
from torch.optim import Optimizer

from metaopt.integrations import settings
from metaopt.integrations.accelerate.accumulation import drop_window
from metaopt.integrations.accelerate.meetings import Meetings
from metaopt.runtime.optimizer import driver_of


class PreparedOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """It updates when `sync_gradients` is true. Other attributes are the composed optimizer's.

    Args:
        number: Its place among the Accelerator's optimizers.
        begin: Does what must precede a step, where no `backward` has done so.
    """

    _is_accelerate_prepared = True

    def __init__(
        self, plain: Optimizer, number: int, meetings: Meetings, begin: Callable[[], None]
    ) -> None:
        super().__init__(plain, device_placement=False)
        self.plain = plain
        """The one that the script has built. `optimizer` is the composed one, once there is one."""
        self._number, self._meetings, self._begin = number, meetings, begin
        self._was_skipped = False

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
        self._begin()
        driver_of(self.optimizer).end_window_early()
        loss = self.optimizer.step(closure)
        self._was_skipped = settings.holds_schedule(self.optimizer)
        self._meetings.note_update()
        return loss

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """When `sync_gradients` is true, it clears the earlier micro-batches' gradient too."""
        super().zero_grad(set_to_none)
        if self.gradient_state.sync_gradients and self.is_composed:
            drop_window(driver_of(self.optimizer))

    def state_dict(self) -> Any:
        """The whole state, also where each rank has a share. One rank may ask for it alone."""
        if self.is_composed and not driver_of(self.optimizer).job.shards.are_everything:
            return self._meetings.request("optimizer.state_dict", self._number)
        return super().state_dict()

    @property
    def step_was_skipped(self) -> bool:
        return self._was_skipped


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
