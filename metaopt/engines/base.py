"""The life of a window, whatever the number of ranks."""

from __future__ import annotations

import abc
import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from metaopt.comm.group import Group
from metaopt.engines import guard
from metaopt.engines.gradient import Gradient
from metaopt.engines.parameters import Parameters, Slot
from metaopt.engines.shard import Shard, fit_state
from metaopt.errors import MetaoptError

Update = Callable[[Gradient | None], None]


class Engine(abc.ABC):
    """Moves each micro-batch's gradients from `.grad` into a private sum, and reduces that.

    Subclasses decide where the sum lives and how it travels.
    """

    kind: str
    """Names the engine in saved state."""
    shard_count = 1
    """Into how many shares the replica divides an update. Rank r holds share r % shard_count."""

    offloads = False
    """Whether optimizer state lives in host memory."""

    def __init__(self, parameters: Parameters, group: Group) -> None:
        self.parameters = parameters
        self.group = group
        self.device = group.device
        self.shards: list[Shard] = []
        self.gradient: Gradient | None = None
        """It exists while `close_window` runs its update."""
        self.windows = 0
        self.after_backward = False
        """Whether the current micro-batch has had its `backward`."""
        self._collecting: float | None = None  # the weight, while autograd runs for us
        self._stand_ins: dict[Slot, guard.MovedGradient] = {}
        self._received: set[Slot] = set()
        self._empty_window()

    def _empty_window(self) -> None:
        self.micro_batches = 0
        self.factor = 1.0
        """Multiplies the window's gradient."""
        self._weight = 0.0
        self._scale = 1.0
        self._used: set[Slot] = set()
        self._fault: MetaoptError | None = None

    def refresh(self) -> None:
        """Take in parameters that were added or unfrozen."""
        if slots := self.parameters.refresh():
            self.shards += self._admit(slots)
            for slot in slots:
                self._watch(slot)
            self._fit_state(slots)

    def _watch(self, slot: Slot) -> None:
        hook = functools.partial(_on_gradient, weakref.ref(self), slot.index)
        handle = slot.parameter.register_post_accumulate_grad_hook(hook)
        weakref.finalize(self, handle.remove)

    def accept_layout(self) -> None:
        """Every rank is known to hold the same parameters, with the same values."""

    def backward(self, loss: torch.Tensor, weight: float, scale: float | None, last: bool) -> None:
        """Run one micro-batch. `last` says that `step` is expected to close the window."""
        if self.after_backward:
            raise _further_gradient()
        weight = self._checked(weight)
        present = self._present(final=False)
        if scale is not None:
            for _, gradient in present:
                gradient.mul_(scale)
            loss = loss.to(torch.promote_types(loss.dtype, torch.float32)) * scale

        self._open(last)
        self._collecting = weight
        try:
            if weight or loss.requires_grad:
                self._run_backward(loss)
        except BaseException as error:
            if self._received:  # What is in the sum can't be taken out again.
                self._fault = MetaoptError(f"The window is dropped: backward failed with {error!r}")
            raise
        finally:
            self._collecting = None
        self._finish(weight, [slot for slot, _ in present])
        self.after_backward = True
        for slot in self._received:
            if slot not in self._stand_ins or self._stand_ins[slot].shape != slot.parameter.shape:
                self._stand_ins[slot] = guard.MovedGradient(slot.parameter)
            slot.parameter.grad = self._stand_ins[slot]

    def end_micro_batch(self, weight: float, scale: float | None, last: bool) -> None:
        """Leave `.grad` empty. With no `backward` before, `.grad` is the micro-batch."""
        if self.after_backward:
            for slot in self.parameters.slots:
                if slot.trainable and guard.holds_values(slot.parameter.grad):
                    raise _further_gradient()
            for slot in self.parameters.slots:
                slot.parameter.grad = None
            self.after_backward = False
        else:
            present = self._present(final=last and self.group.size == 1 and not self.micro_batches)
            if present and scale is not None:
                raise MetaoptError(
                    "step() found gradients from a plain loss.backward(), which does not scale "
                    "the loss as float16 needs. Call optimizer.backward(loss) in its place."
                )
            self._open(last)
            self._finish(weight if present else 0.0, [slot for slot, _ in present])
        self.micro_batches += 1
        self._scale = scale or 1.0

    def close_window(self, update: Update) -> None:
        """Collective. Call `update` with the window's gradient, or with `None` if it has no weight.

        Any rank's fault is raised on all ranks instead.
        """
        self.windows += 1
        try:
            self._close(self.factor / self._scale, update)
        finally:
            self._release()
            self._empty_window()

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Around the rule. With offloading it runs on copies in host memory, where its state is."""
        if not self.offloads or self.gradient is None:
            yield
            return
        originals = [(shard, shard.gradient, shard.weight) for shard in self.gradient.read()]
        for shard, gradient, weight in originals:
            shard.attach(gradient.to("cpu", copy=True), weight.detach().to("cpu", copy=True))
        yield
        for shard, gradient, weight in originals:
            weight.copy_(shard.weight)
            shard.attach(gradient)

    def publish(self, everything: bool = True) -> None:
        """Collective. Copy shards to the other ranks: all, or those that had a gradient."""

    def sum_per_tensor(self, shards: Sequence[Shard], values: torch.Tensor) -> torch.Tensor:
        """Collective. Row i, a sum over `shards[i]`, becomes the sum over its whole tensor."""
        return values

    def fit_state(self) -> None:
        """Cut loaded optimizer state down to this rank's shards, and put it where it belongs."""
        self._fit_state(self.parameters.slots)

    def _fit_state(self, slots: Sequence[Slot]) -> None:
        fit_state(slots, self.shards)
        for shard in self.shards if self.offloads else ():
            state = shard.slot.optimizer.state.get(shard.slot.parameter, {})
            state.update({k: v.cpu() for k, v in state.items() if isinstance(v, torch.Tensor)})

    def require_between_micro_batches(self, call: str) -> None:
        if self.after_backward:
            raise MetaoptError(f"{call}() came between backward() and step(). Call step() first.")

    def layout(self) -> list[list[str]]:
        """The names of the parameters, grouped as the engine stores them."""
        return [[slot.name for slot in self.parameters.slots]]

    def window_state(self) -> dict[str, Any] | None:
        """This rank's open window, if there is one."""
        if not self.micro_batches:
            return None
        return {
            "micro_batches": self.micro_batches,
            "weight": self._weight,
            "scale": self._scale,
            "used": sorted(slot.name for slot in self._used),
            "sum": self._sum_state(),
        }

    def load_window_state(self, state: Mapping[str, Any] | None) -> None:
        """Replace the open window. `None` empties it."""
        self._release()
        self._empty_window()
        if state is not None:
            used = set(state["used"])
            self.micro_batches, self._weight = state["micro_batches"], state["weight"]
            self._scale = state["scale"]
            self._used = {slot for slot in self.parameters.slots if slot.name in used}
            self._load_sum_state(state["sum"])

    def _checked(self, weight: float) -> float:
        if 0 <= weight < math.inf:
            return weight
        error = MetaoptError(f"weight must be a finite number >= 0, but got {weight}.")
        if dist.get_world_size() == 1:
            raise error
        # It comes from the data, so the other ranks may be fine. They hear when the window closes.
        self._fault = error
        return 0.0

    def _present(self, final: bool) -> list[tuple[Slot, torch.Tensor]]:
        """What is in `.grad` already. Only a `final` gradient may have been edited."""
        present = []
        for slot in self.parameters.slots:
            if slot.trainable and (gradient := slot.parameter.grad) is not None:
                if isinstance(gradient, guard.MovedGradient):
                    raise MetaoptError(
                        f"Another composed optimizer has taken the gradient of {slot.name}, and "
                        "has not had its step() yet."
                    )
                if not final and guard.was_edited(gradient):
                    raise MetaoptError(
                        f"The gradient of {slot.name} was changed in place after backward, but "
                        f"it is only one rank's or one micro-batch's share. {guard.REMEDY}"
                    )
                present.append((slot, gradient))
        return present

    def _open(self, last: bool) -> None:
        for stand_in in self._stand_ins.values():
            stand_in.added_to = False
        self._received = set()
        self._begin(last)

    def _finish(self, weight: float, present: Sequence[Slot]) -> None:
        for slot in present:
            self._take(slot, weight)
        self._end()
        self._weight += weight

    def _take(self, slot: Slot, weight: float) -> None:
        gradient, slot.parameter.grad = slot.parameter.grad, None
        if gradient is None:
            return
        self._received.add(slot)
        if weight:
            self._used.add(slot)
            self._add(slot, gradient.to_dense() if gradient.is_sparse else gradient, weight)

    def _on_gradient(self, slot: Slot) -> None:
        if self._collecting is not None and slot.trainable:
            self._take(slot, self._collecting)
            self._arrived(slot)
        elif slot.parameter.grad is not None:
            guard.stamp(slot.parameter.grad)

    def _run_backward(self, loss: torch.Tensor) -> None:
        loss.backward()

    def _lend(self, gradient: Gradient, update: Update) -> None:
        self.gradient = gradient
        try:
            update(gradient)
        finally:
            self.gradient = None
            for shard in gradient.shards:
                shard.attach(None)

    @abc.abstractmethod
    def _admit(self, slots: Sequence[Slot]) -> list[Shard]:
        """Make room for new parameters, and return this rank's shards of them."""

    @abc.abstractmethod
    def _begin(self, last: bool) -> None:
        """A micro-batch's gradients are about to come."""

    @abc.abstractmethod
    def _add(self, slot: Slot, gradient: torch.Tensor, weight: float) -> None:
        """Add `weight` × `gradient` to the sum."""

    def _arrived(self, slot: Slot) -> None:
        """Autograd has delivered a gradient for `slot`, which is usually its only one."""

    def _end(self) -> None:
        """The micro-batch's gradients have all come."""

    @abc.abstractmethod
    def _close(self, factor: float, update: Update) -> None:
        """Collective. `_lend` out `factor` × the weighted mean."""

    @abc.abstractmethod
    def _release(self) -> None:
        """Forget the sum."""

    @abc.abstractmethod
    def _sum_state(self) -> Any: ...

    @abc.abstractmethod
    def _load_sum_state(self, state: Any) -> None: ...


def _on_gradient(reference: weakref.ref[Engine], index: int, _: torch.Tensor) -> None:
    # The parameter holds this hook, and must not keep a discarded optimizer's engine alive.
    if (engine := reference()) is not None:
        engine._on_gradient(engine.parameters.slots[index])


def _further_gradient() -> MetaoptError:
    return MetaoptError(
        "A further gradient came after optimizer.backward() and before step(). Add the losses and "
        "call backward once, or call step() after every backward, also under accumulation."
    )
