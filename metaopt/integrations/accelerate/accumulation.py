"""Adds up the script's backward passes until it steps, as Accelerate's class does.

The stack's windows take sums here, since `backward` has divided each loss. A micro-batch that is
not the last is handed to the window, where it is sharded and saved like any other. Passes for which
the window has no room add up in `.grad`, as its last micro-batch.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from metaopt.errors import MetaoptError
from metaopt.integrations import losses
from metaopt.runtime.driver import Driver
from metaopt.runtime.optimizer import ComposedOptimizer, driver_of


class Accumulation:
    def __init__(self) -> None:
        self._open: dict[Driver, None] | None = None
        """Inside `earlier_micro_batch`, the drivers whose windows will take it."""
        self._closing: list[Driver] = []
        """Those whose windows hold earlier micro-batches, while the last one is in `.grad`."""

    @contextlib.contextmanager
    def earlier_micro_batch(self) -> Iterator[None]:
        """Collective. Around one that is not the last of its update."""
        if self._open is not None:
            yield
            return
        self._open = drivers = dict[Driver, None]()
        try:
            yield
        finally:
            self._open = None
        for driver in drivers:
            driver.step()

    def backward(
        self, loss: torch.Tensor, optimizers: Sequence[ComposedOptimizer], kwargs: Mapping[str, Any]
    ) -> None:
        """Collective."""
        if losses.takes_losses(optimizers[0]):
            self._hand_over(loss, driver_of(losses.optimizer_for(loss, optimizers, *kwargs)))
            return
        with contextlib.ExitStack() as stack:
            for optimizer in optimizers:
                # One of several may get a gradient that the script then clears through the model,
                # as a GAN's critic does. That would not reach the window's sum.
                if not self._joins_window(driver_of(optimizer), len(optimizers) == 1):
                    stack.enter_context(self._sending_only_last(optimizer))
            loss.backward(**kwargs)
        drivers = map(driver_of, optimizers) if self._open is None else ()
        self._closing = [driver for driver in drivers if driver.job.window.micro_batches]

    def notice_clearing(self) -> None:
        """A script that has cleared `.grad` in the place of a step means the whole gradient."""
        closing, self._closing = self._closing, []
        for driver in closing:
            if any(param.tensor.grad is not None for param in driver.job.table.params):
                self._closing.append(driver)
            else:
                drop_window(driver)

    def _hand_over(self, loss: torch.Tensor, driver: Driver) -> None:
        if driver.job.window.after_backward:
            raise MetaoptError(
                "Under float16, and with the DeepSpeed engine, a micro-batch takes one call of "
                "backward, but this one got two. Add the losses of a micro-batch, and accumulate "
                "with gradient_accumulation_steps and accelerator.accumulate."
            )
        self._joins_window(driver, True)
        driver.backward(loss, 1.0)

    def _joins_window(self, driver: Driver, may_join: bool) -> bool:
        """If it does not, this pass belongs to the micro-batch that the script's `step` ends."""
        if self._open is None or not may_join or driver.schedule().is_last:
            driver.end_window_early()
            return False
        self._open[driver] = None
        return True

    def _sending_only_last(self, optimizer: ComposedOptimizer) -> Any:
        """From stage 2 on every pass is sent, or a rank would hold a whole gradient."""
        model: Any = driver_of(optimizer).job.table.model
        waits = self._open is not None and optimizer.plan.reducer_settings().stage < 2
        return model.no_sync() if waits else contextlib.nullcontext()


def drop_window(driver: Driver) -> None:
    """Forget the earlier micro-batches, which clearing `.grad` does not reach."""
    window = driver.job.window
    if window.micro_batches and not window.after_backward:
        driver.zero_grad()
        window.load_state_dict(None, [])
