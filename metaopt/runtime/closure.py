"""For an optimizer that evaluates the loss again inside its step, as SAM and L-BFGS do."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from metaopt.errors import MetaoptError
from metaopt.parameters.shard import Shard
from metaopt.parameters.update import lending
from metaopt.plugin.base import Layer
from metaopt.plugin.job import Job
from metaopt.reduce.gradient import Gradient


def calls_closure_once(optimizer: Optimizer) -> bool:
    """Whether it is known to do so, and before anything else."""
    is_known = type(optimizer).step.__module__.startswith(("torch.optim.", "metaopt.optim."))
    return is_known and not isinstance(optimizer, torch.optim.LBFGS)


class _SkippedError(Exception):
    """Leaves the user's optimizer when a member skips the gradient of a further evaluation."""


class Closure:
    """What the user's optimizer gets as its closure, for one `step`.

    Args:
        evaluate: Runs the script's closure as a window of its own, and gives its gradient to the
            function that it gets.
        gradient_tier: The outermost layer that may change or skip a reduced gradient, if any.
    """

    def __init__(
        self,
        job: Job,
        evaluate: Callable[[Callable[[Gradient | None], None]], Any],
        gradient_tier: Layer | None,
    ) -> None:
        self._job, self._evaluate, self._gradient_tier = job, evaluate, gradient_tier
        self.loss: Any = None
        """This rank's, from the first evaluation."""
        self.is_evaluated = False
        """Whether the window's gradient is from a call that the optimizer has yet to ask for."""
        self.has_run = False

    def step(self, optimizer: Optimizer, shards: Sequence[Shard]) -> None:
        """Collective. In the place of `optimizer.step()`."""
        job = self._job
        self._weight, self._micro_batches = job.window.weight, job.window.micro_batches
        # A further evaluation reduces into the same buffers, and its gradient may be skipped.
        gradients = {shard: shard.gradient.clone() for shard in shards}
        own = [shard for shard in job.shards.all if shard.param.optimizer is optimizer]
        before = {shard: shard.weight.clone() for shard in own}
        with contextlib.ExitStack() as lent:

            def closure() -> Any:
                if not job.window.group.largest([not self.is_evaluated])[0]:
                    self.is_evaluated = False
                    return self._mean(self.loss)
                left = {s: weight.grad for s, weight in weights.items() if weight.grad is not None}
                lent.close()
                loss, gradients = self._evaluate_again()
                weights.update(lent.enter_context(lending(optimizer, own, gradients, job.shards)))
                # As in one process, the closure adds to what nobody has cleared.
                for shard, earlier in () if job.window.was_cleared else left.items():
                    new = weights[shard].grad
                    weights[shard].grad = earlier if new is None else earlier.add_(new)
                return self._mean(loss)

            weights = dict(lent.enter_context(lending(optimizer, own, gradients, job.shards)))
            try:
                optimizer.step(closure)
            except _SkippedError:
                job.put_weights(before)

    def _evaluate_again(self) -> tuple[Any, Mapping[Shard, torch.Tensor]]:
        job, gradients = self._job, list[dict[Shard, torch.Tensor]]()

        def keep(gradient: Gradient | None) -> None:
            self._weight = job.window.weight
            if gradient is None:
                gradients.append({})
                return
            if self._micro_batches > 1:
                raise MetaoptError(
                    "The optimizer calls its closure again, which would cover only the last of "
                    f"the window's {self._micro_batches} micro-batches. Turn "
                    "gradient_accumulation off, and run all of them in the closure."
                )
            gradient.measure()

            def take() -> None:
                if not job.is_skipped():
                    gradients.append({shard: shard.gradient.clone() for shard in gradient.read()})

            job.in_place_of_update = take
            try:
                (self._gradient_tier.step if self._gradient_tier else take)()
            finally:
                job.in_place_of_update = None

        job.publish()
        loss = self._evaluate(keep)
        self.loss = loss if not self.has_run else self.loss
        self.is_evaluated, self.has_run = False, True
        if not gradients:
            raise _SkippedError
        return loss, gradients[0]

    def _mean(self, loss: Any) -> Any:
        """Collective. A line search must take the same turns on all ranks."""
        counts = self._weight and isinstance(loss, torch.Tensor | float)
        terms = (
            [float(torch.as_tensor(loss).detach()) * self._weight, self._weight]
            if counts
            else [0, 0]
        )
        own = torch.tensor(terms, dtype=torch.float64, device="cpu")
        total, weight = self._job.window.group.all_reduce(own).tolist()
        if not weight:
            return loss
        return loss.new_tensor(total / weight) if torch.is_tensor(loss) else total / weight
