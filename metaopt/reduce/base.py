"""The life of a window, whatever the number of ranks."""

from __future__ import annotations

import abc
import contextlib
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from metaopt.comm.group import Group
from metaopt.comm.layout import balance, flat_view
from metaopt.comm.meter import span
from metaopt.errors import MetaoptError
from metaopt.parameters.master_weights import Halving
from metaopt.parameters.placement import gathered
from metaopt.parameters.shard import Shard, fit_state
from metaopt.parameters.table import Parameters, Slot, names_in
from metaopt.reduce import guard
from metaopt.reduce.gradient import Gradient

Update = Callable[[Gradient | None], None]
Names = list[list[str]]

SMALL = 2**14
"""Gradients of fewer elements wait in `.grad` and are moved together, which spares Python."""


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

    def __init__(self, parameters: Parameters, group: Group, halving: Halving) -> None:
        self.parameters = parameters
        self.halving = halving
        parameters.on_load = halving.note_load
        self.group = group
        self.device = group.device
        self.shards: list[Shard] = []
        self.answers_for: set[Shard] = set()
        """Of the ranks that hold a shard, one counts it in a norm or writes it to a file."""
        self.gradient: Gradient | None = None
        """It exists while `close_window` runs its update."""
        self.windows = 0
        self.items = 0.0
        """The weight of all the replica's closed windows."""
        self.after_backward = False
        """Whether the current micro-batch has had its `backward`."""
        self._collecting: float | None = None  # the weight, while autograd runs for us
        self._has_collected = False
        self._takes_from: float = SMALL  # the size of a gradient that is moved as it arrives
        self._stand_ins: dict[Slot, guard.MovedGradient] = {}
        self._received: set[Slot] = set()
        self._empty_window()

    def _empty_window(self) -> None:
        self.micro_batches = 0
        self.factor = 1.0
        """Multiplies the window's gradient."""
        self.weight = 0.0
        """Of this rank's micro-batches."""
        self.losses: list[tuple[torch.Tensor | None, float]] = []
        """Each with its weight. A plain `loss.backward()` leaves `None`."""
        self._scale = 1.0
        self._used: set[Slot] = set()
        self._fault: MetaoptError | None = None

    def refresh(self) -> None:
        """Take in parameters that were added or unfrozen."""
        self.halving.release()
        if slots := self.parameters.refresh():
            shards = self._admit(slots)
            self.shards += shards
            self.halving.admit(shards)
            copy, copies = self.group.rank // self.shard_count, self.group.size // self.shard_count
            owners = balance([len(shard.elements) for shard in shards], copies)
            self.answers_for.update(s for s, o in zip(shards, owners, strict=True) if o == copy)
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
        weight, unscaled = self._checked(weight), loss.detach()
        present = self._present(final=False)
        if scale is not None:
            for gradient in present:
                gradient.mul_(scale)
            loss = loss.to(torch.promote_types(loss.dtype, torch.float32)) * scale

        self._open(weight, last)
        self._collecting, self._has_collected = weight, False
        try:
            if weight or loss.requires_grad:
                self._run_backward(loss)
        except BaseException as error:
            if self._has_collected:  # What is in the sum can't be taken out again.
                self._take(self.parameters.slots, 0.0)
                self._fault = MetaoptError(f"The window is dropped: backward failed with {error!r}")
            raise
        finally:
            self._collecting = None
        self._finish(weight, unscaled)
        self.after_backward = True
        stand_ins = self._stand_ins
        for slot in self._received:
            parameter, stand_in = slot.parameter, stand_ins.get(slot)
            if stand_in is None or (slot.scattered and stand_in.shape != parameter.shape):
                stand_in = stand_ins[slot] = guard.MovedGradient(parameter)
            stand_in.added_to = False
            parameter.grad = stand_in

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
            self._open(weight if present else 0.0, last)
            self._finish(weight if present else 0.0, None)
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
        """Collective. Copy shards to the model on all ranks: all, or those that had a gradient."""
        with span("publish"):
            self.halving.write_back(f"{self.windows} {everything}")
            self._share_weights(everything)

    def join(
        self, parts: Mapping[Shard, torch.Tensor], slots: Sequence[Slot]
    ) -> list[torch.Tensor]:
        """Collective. For each slot, a whole tensor from the ranks' `parts`, with 0 in the gaps."""
        wholes = {}
        for slot in slots:
            like = torch.empty(slot.shape, device="meta") if slot.scattered else slot.parameter
            wholes[slot] = torch.zeros_like(
                like, dtype=self.halving.sum_dtype(slot), device=self.device
            )
        for shard, values in parts.items():
            whole = wholes[shard.slot]
            (whole if shard.part is None else flat_view(whole, shard.part)).copy_(values)
        self._add_shares(list(wholes.values()))
        return list(wholes.values())

    def precise_weights(self) -> dict[torch.Tensor, torch.Tensor]:
        """Collective. Whole copies of the halved parameters, as precise as they are known."""
        halving = self.halving
        halving.release()
        slots = [slot for slot in self.parameters.slots if halving.has_master(slot.name)]
        with torch.no_grad():
            wholes = self.join({s: s.weight for s in halving.shards} if slots else {}, slots)
        halving.release()
        precise = {slot.parameter: whole for slot, whole in zip(slots, wholes, strict=True)}
        for parameter, name in names_in(self.parameters.model).items():
            if name in halving.former_dtypes and parameter not in precise:
                precise[parameter] = gathered(parameter).to(halving.former_dtypes[name])
        return precise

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

    def layout(self) -> Names:
        """The names of the parameters, grouped as the engine stores them."""
        return [[slot.name for slot in self.parameters.slots]]

    def accepts(self, layout: Names) -> bool:
        """Whether a rank's own state fits, if it was saved with that `layout`."""
        return layout == self.layout()

    def window_state(self) -> dict[str, Any] | None:
        """This rank's open window, if there is one."""
        if not self.micro_batches:
            return None
        return {
            "micro_batches": self.micro_batches,
            "weight": self.weight,
            "losses": [(x if x is None else x.item(), weight) for x, weight in self.losses],
            "scale": self._scale,
            "used": sorted(slot.name for slot in self._used),
            "sum": self._sum_state(),
        }

    def load_window_state(self, state: Mapping[str, Any] | None, layout: Names) -> None:
        """Replace the open window by one that was saved with `layout`. `None` empties it."""
        self._release()
        self._empty_window()
        if state is not None:
            used = set(state["used"])
            self.micro_batches, self.weight = state["micro_batches"], state["weight"]
            self.losses = [
                (x if x is None else torch.tensor(x, dtype=torch.float64), weight)
                for x, weight in state.get("losses", ())
            ]
            self._scale = state["scale"]
            self._used = {slot for slot in self.parameters.slots if slot.name in used}
            self._load_sum_state(state["sum"], layout)

    def _checked(self, weight: float) -> float:
        if 0 <= weight < math.inf:
            return weight
        error = MetaoptError(f"weight must be a finite number >= 0, but got {weight}.")
        if dist.get_world_size() == 1:
            raise error
        # It comes from the data, so the other ranks may be fine. They hear when the window closes.
        self._fault = error
        return 0.0

    def _present(self, final: bool) -> list[torch.Tensor]:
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
                present.append(gradient)
        return present

    def _open(self, weight: float, last: bool) -> None:
        self._received = set()
        self._begin(weight, last)

    def _finish(self, weight: float, loss: torch.Tensor | None) -> None:
        self._take(self.parameters.slots, weight)
        self._end()
        self.weight += weight
        if weight:
            self.losses.append((loss, weight))

    def _take(self, slots: Iterable[Slot], weight: float) -> None:
        """Move what these have in `.grad` into the sum."""
        gradients = {}
        for slot in slots:
            if slot.trainable and (gradient := slot.parameter.grad) is not None:
                gradients[slot] = gradient.to_dense() if gradient.is_sparse else gradient
                slot.parameter.grad = None
        self._received.update(gradients)
        if weight and gradients:
            self._used.update(gradients)
            self._add(gradients, weight)

    def _on_gradient(self, slot: Slot) -> None:
        if self._collecting is not None and slot.trainable:
            self._has_collected = True
            if slot.size >= self._takes_from or slot.scattered:
                self._take((slot,), self._collecting)
            self._arrived(slot)
        elif slot.parameter.grad is not None:
            guard.stamp(slot.parameter.grad)

    def _tally(
        self, slots: Sequence[Slot], flags: Sequence[bool]
    ) -> tuple[float, set[Slot], list[bool]]:
        """Collective. The replica's weight, the slots that any rank used, and its `flags`.

        The host knows all of this, so it needs nothing from a GPU.
        """
        local = [self.weight, *map(self._used.__contains__, slots), *flags]
        vector = torch.from_numpy(np.array(local, dtype=np.float64))
        weight, *counts = self.group.all_reduce(vector).tolist()
        return weight, set(itertools.compress(slots, counts)), [c > 0 for c in counts[len(slots) :]]

    def _run_backward(self, loss: torch.Tensor) -> None:
        loss.backward()

    def _lend(
        self,
        gradients: Mapping[Shard, torch.Tensor],
        buffers: Sequence[torch.Tensor],
        factor: float,
        update: Update,
    ) -> None:
        """Run the update on `factor` × `gradients`, which lie in `buffers`."""
        shards = [shard for shard in self.shards if shard in gradients]
        for shard in shards:
            shard.attach(gradients[shard])
        share = {shard.slot: gradients[shard] for shard in shards if shard in self.answers_for}
        self._run_update(Gradient(shards, buffers, share, factor, self.group), update)

    def _run_update(self, gradient: Gradient, update: Update) -> None:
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
    def _begin(self, weight: float, last: bool) -> None:
        """A micro-batch's gradients are about to come."""

    @abc.abstractmethod
    def _add(self, gradients: dict[Slot, torch.Tensor], weight: float) -> None:
        """Add `weight` × each gradient to the sum."""

    def _arrived(self, slot: Slot) -> None:
        """Autograd has delivered a gradient for `slot`, which is usually its only one."""

    def _end(self) -> None:
        """The micro-batch's gradients have all come."""

    def _share_weights(self, everything: bool) -> None:
        """Collective. Copy this rank's shards of the model to the ranks that have others."""

    def _add_shares(self, tensors: Sequence[torch.Tensor]) -> None:
        """Collective. Sum each tensor over ranks that have one share each."""

    @abc.abstractmethod
    def _close(self, factor: float, update: Update) -> None:
        """Collective. `_lend` out `factor` × the weighted mean."""

    @abc.abstractmethod
    def _release(self) -> None:
        """Forget the sum."""

    @abc.abstractmethod
    def _sum_state(self) -> Any: ...

    @abc.abstractmethod
    def _load_sum_state(self, state: Any, layout: Names) -> None: ...


def _on_gradient(reference: weakref.ref[Engine], index: int, _: torch.Tensor) -> None:
    # The parameter holds this hook, and must not keep a discarded optimizer's engine alive.
    if (engine := reference()) is not None:
        engine._on_gradient(engine.parameters.slots[index])


def _further_gradient() -> MetaoptError:
    return MetaoptError(
        "A further gradient came after optimizer.backward() and before step(). Add the losses and "
        "call backward once, or call step() after every backward, also under accumulation."
    )
