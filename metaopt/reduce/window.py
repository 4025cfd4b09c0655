"""The micro-batches of one update: their weights, their faults, and how they are closed."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from metaopt.comm.accelerator import is_accelerator
from metaopt.comm.agreement import agree
from metaopt.comm.group import Group
from metaopt.comm.layout import flat_view
from metaopt.errors import ClusterError, MetaoptError
from metaopt.parameters import saved_shares
from metaopt.parameters.drift import DriftCheck, require_agreement, signed_sum
from metaopt.parameters.shard_set import ShardSet
from metaopt.parameters.table import Param
from metaopt.reduce.across_replicas import Meet, mean_of_replicas
from metaopt.reduce.carried import Carried
from metaopt.reduce.census import Census, has_user_hooks, loss_terms
from metaopt.reduce.copies import unify_copies
from metaopt.reduce.gradient import Gradient
from metaopt.reduce.guard import GradGuard
from metaopt.reduce.micro_batch import Compression, MicroBatch, Schedule
from metaopt.reduce.reducer import Names, Reduced, Reducer, Totals
from metaopt.reduce.unweighted import UnweightedCollectives
from metaopt.reduce.user_hooks import hidden_from_user
from metaopt.reduce.weighting import Weighting, largest_weight
from metaopt.topology import MODEL_AXES, Topology

Update = Callable[[Gradient | None], None]


class Window:
    """Runs backward, and hands the update the reduced gradient. `group` is the whole replica."""

    def __init__(
        self, reducer: Reducer, shards: ShardSet, topology: Topology, group: Group
    ) -> None:
        self.group = group
        self.closed = 0
        """The number of windows so far, skipped ones too."""
        self.items = 0.0
        """The weight of all the replica's closed windows."""
        self.gradient: Gradient | None = None
        """It exists while `close` runs its update."""
        self.after_backward = False
        """Whether the current micro-batch has had its `backward`."""
        self.has_step_hooks = False
        """Whether on any rank a hook of the user's watches an optimizer's `step`."""
        self.drift = DriftCheck(reducer.table, topology, group)
        self._reducer, self._shards, self._table = reducer, shards, reducer.table
        self._same_batch = topology.collectives(*MODEL_AXES)
        self._topology = topology
        self._guard = GradGuard(reducer.table)
        self._own_batch = frozenset(self._same_batch.ranks)
        can_watch = group.has_real_peers and not reducer.uses_shared_groups
        others = frozenset(group.ranks if can_watch else ()) - self._own_batch
        self._unweighted = UnweightedCollectives(
            topology.collectives("data"), others, topology.process_groups.is_private
        )
        reducer.gradient_may_be_final = group.size == 1
        self._agreed: list[Param] = []
        self.unit: float | None = None
        """Under float16, what the current micro-batch's weight is divided by, once it is known."""
        self.last_unit: float | None = None
        self.meet: Meet | None = None
        """How gradients reach the other replicas, if they must."""
        self._empty()

    def _empty(self) -> None:
        self.micro_batches = 0
        self.factor = 1.0
        """Multiplies the window's gradient."""
        self.weight = 0.0
        """Of this rank's micro-batches."""
        self.losses: list[tuple[torch.Tensor | None, float]] = []
        """Each with its weight. A plain `loss.backward()` leaves `None`."""
        self.used: set[Param] = set()
        self._loss_scale = 1.0
        self._fault: MetaoptError | None = None
        self._carried: Carried | None = None
        self._unweighted.forget()

    def accept_parameters(self) -> None:
        """Every rank of the replica is known to train the same parameters, with the same values."""
        self._agreed = list(self._table.params)
        tensors = self._table.named_tensors().values()
        self._has_float16 = any(tensor.dtype is torch.float16 for tensor in tensors)
        self._reducer.accept_layout()
        self.drift.watch()

    def require_between_micro_batches(self, call: str) -> None:
        if self.after_backward:
            raise MetaoptError(f"{call}() came between backward() and step(). Call step() first.")

    # A micro-batch

    def backward(self, loss: torch.Tensor, weight: float, schedule: Schedule) -> None:
        if self.after_backward:
            raise self._guard.further_gradient()
        weight, unscaled = self.checked(weight), loss.detach()
        present = self._guard.present(self._reducer.stamped, may_be_edited=False)
        weighting = self.weighting(weight, schedule, self.agree_on_unit(weight, schedule))
        for gradient in present if weighting.factor != 1 else ():
            gradient.mul_(weighting.factor)
        root = weighting.of_loss(loss)

        batch = MicroBatch(schedule, weighting, self.weight, self.used)
        with self.backward_pass(batch, loss):
            if weight or loss.requires_grad:
                self._reducer.backward(root)
        self.end_backward(unscaled, weight, batch.received)

    def weighting(self, weight: float, schedule: Schedule, unit: float | None) -> Weighting:
        peers = self._topology.size("data")
        return Weighting(weight, schedule.loss_scale, unit, self._own_batch, peers)

    @contextlib.contextmanager
    def backward_pass(self, batch: MicroBatch, loss: torch.Tensor | None) -> Iterator[None]:
        """Collective. Gradients that autograd delivers inside join the sum."""
        weighting = batch.weighting
        self._unweighted.note(batch.weight)
        self._reducer.begin(batch)
        batch.in_backward = True
        try:
            with (
                self._unweighted.watching(weighting),
                weighting.applied(),
                hidden_from_user(weighting, loss, self._reducer),
            ):
                yield
        except BaseException as error:
            if batch.has_begun:  # What is in the sum can't be taken out again.
                weighting.unit = 0.0
                batch.take(self._reducer.params)
                self._fault = MetaoptError(f"The window is dropped: backward failed with {error!r}")
            raise
        finally:
            batch.in_backward = False
        self._reducer.end()

    def end_backward(self, loss: torch.Tensor, weight: float, moved: set[Param]) -> None:
        self._count(loss, weight)
        self.after_backward = True
        self._guard.place_stand_ins(moved)

    def end_micro_batch(self, weight: float, schedule: Schedule) -> None:
        """Leave `.grad` empty. With no `backward` before, `.grad` is the micro-batch."""
        if self.after_backward:
            if (error := self._guard.remove_stand_ins()) is not None:
                self._fault = self._fault or error
            self.after_backward = False
        else:
            present = self._guard.present(self._reducer.stamped, self.grad_is_final(schedule))
            if present and schedule.loss_scale is not None:
                raise MetaoptError(
                    "step() found gradients from a plain loss.backward(), which does not scale "
                    "the loss as float16 needs. Call optimizer.backward(loss) in its place."
                )
            weight = weight if present else 0.0
            self.agree_on_unit(weight, schedule)  # The other ranks may be asking in `backward`.
            self._unweighted.note(weight)
            weighting = self.weighting(weight, schedule, None)
            batch = MicroBatch(schedule, weighting, self.weight, self.used)
            self._reducer.begin(batch)
            self._reducer.end()
            self._count(None, weight)
        self._reducer.before_step()
        self._reducer.gradient_may_be_final &= self.grad_is_final(schedule)
        self.micro_batches += 1
        self._loss_scale = schedule.loss_scale or 1.0
        self.last_unit, self.unit = self.unit, None

    def grad_is_final(self, schedule: Schedule) -> bool:
        """Whether a plain backward pass now leaves the window's whole gradient in `.grad`."""
        is_alone = self.group.size == 1 and self.meet is None
        return is_alone and schedule.is_last and not self.micro_batches

    def checked(self, weight: float) -> float:
        if 0 <= weight < math.inf:
            return weight
        error = MetaoptError(f"weight must be a finite number >= 0, but got {weight}.")
        if dist.get_world_size() == 1:
            raise error
        # It comes from the data, so the other ranks may be fine. All raise as the window closes.
        self._fault = error
        return 0.0

    def has_shared_unit(self, schedule: Schedule) -> bool:
        return self._has_float16 or schedule.loss_scale is not None

    def agree_on_unit(self, weight: float, schedule: Schedule) -> float | None:
        """Ranks agree once for each micro-batch, though a failed `backward` may be tried again."""
        if not self.has_shared_unit(schedule):
            return None
        if self.unit is None or (self._reducer.group.size == 1 and not self.unit):
            self.unit = largest_weight(weight, self._reducer.group)
        return self.unit

    def _count(self, loss: torch.Tensor | None, weight: float) -> None:
        self.weight += weight
        if weight:
            self.losses.append((loss, weight))

    # Closing

    def close(self, update: Update, compression: Compression) -> None:
        """Collective. Call `update` with the window's gradient, or with `None` if it has no weight.

        Any rank's fault is raised on all ranks of the replica instead.
        """
        self.closed += 1
        try:
            totals, is_sound = self._exchange(compression)
            if not is_sound:
                self._audit()
                totals, _ = self._exchange(compression)
            if self._carried is not None:
                totals = self._with_carried_weight(totals)
            self.used = set(totals.used)
            self.items += totals.weight / self._topology.size("context")
            try:
                run = functools.partial(self._run_with_replicas, update, totals)
                if totals.weight:
                    self._reducer.reduce(totals, run)
                else:
                    run(None)
            finally:
                self.drift.note_versions()
        finally:
            self._reducer.release()
            self._empty()

    def _exchange(self, compression: Compression) -> tuple[Totals, bool]:
        """Collective. The replica's totals, and whether all is known to be well."""
        if self.group.size == 1 and len(self._agreed) != len(self._table.params):
            self.accept_parameters()
        own = Census(
            self._own_term_of_weight(),
            self._fault is not None or len(self._agreed) != len(self._table.params),
            signed_sum(self.drift.facts_of_window(self.closed)),
            *loss_terms(self.losses, self._same_batch, self.group.size),
            any(map(has_user_hooks, self._table.optimizers)),
            self._unweighted.were_seen,
            saved_shares.take_note(),
        )
        total, used, pending = own.total(
            self.group, self._agreed, self.used, self._reducer.pending()
        )
        self.has_step_hooks, is_sound = total.step_hooks > 0, not (total.doubts or total.drift)
        if 0 < total.savers < self.group.size:
            raise MetaoptError(saved_shares.PROBLEM)
        if total.unweighted:
            self._unweighted.require_equal_weights(self.group)
        if total.losses_differ and is_sound:
            raise ClusterError(
                "Ranks that must read the same batch had different losses or weights, so the "
                "window is dropped. Split the data by optimizer.topology.data_rank, as "
                "cluster.sampler does."
            )
        factor = self.factor / self._loss_scale
        return Totals(total.weight, used, pending, factor, compression), is_sound

    def _own_term_of_weight(self) -> float:
        """The gradient is the mean of those along the context axis, so each of them counts."""
        rank = self._topology.rank
        is_copy = (rank("pipeline") or rank("tensor")) and self.group.has_real_peers
        return 0.0 if is_copy else self.weight

    def _with_carried_weight(self, totals: Totals) -> Totals:
        weight = self._carried.weight * self._topology.size("context") if self._carried else 0.0
        return replace(totals, weight=totals.weight + weight)

    def _with_carried(self, totals: Totals, reduced: Reduced) -> tuple[Totals, Reduced]:
        assert self._carried is not None
        used = {param for param in self._table.params if param.name in self._carried.used}
        factor = totals.factor * self._loss_scale * self._topology.size("context") / totals.weight
        reduced = self._carried.added_to(reduced, self._shards, factor)
        return replace(totals, used=used.union(totals.used)), reduced

    def _audit(self) -> None:
        """Collective. Raise on all ranks unless they are free of faults and hold the same model."""
        agree(self.group, self._table.describe(), self._fault)
        if len(self._agreed) != len(self._table.params):
            self.drift.extend()
        require_agreement(self.group, self.drift.all_facts())
        self.accept_parameters()

    def _run_with_replicas(self, update: Update, totals: Totals, reduced: Reduced | None) -> None:
        if self._carried is not None and reduced is not None:
            totals, reduced = self._with_carried(totals, reduced)
            self.used = set(totals.used)
        if self.meet is not None:
            totals, reduced = mean_of_replicas(self.meet, self._shards, totals, reduced)
            self.used = set(totals.used)
        if totals.weight:
            self._run(update, reduced)
        else:
            update(None)

    def _run(self, update: Update, reduced: Reduced | None) -> None:
        ahead = is_accelerator(self.group.device) and self._shards.are_float32
        ahead = ahead and not self._shards.offload
        if reduced is None:
            nan = torch.full((1,), math.nan, device=self.group.device)
            gradient = Gradient([], [], {self._table.params[0]: nan}, 1.0, self.group, ahead)
        else:
            shards = [shard for shard in self._shards.all if shard in reduced.gradients]
            for shard in shards:
                shard.attach(reduced.gradients[shard])
            owned = {s.param: s.gradient for s in shards if s in self._shards.owned}
            gradient = Gradient(shards, reduced.buffers, owned, reduced.factor, self.group, ahead)
        self.gradient = gradient
        try:
            if (tensor_axis := self._topology.collectives("tensor")).size > 1:
                unify_copies(gradient.shards, self._table.params, tensor_axis, self.group)
            update(gradient)
        finally:
            self.gradient = None
            for shard in gradient.shards:
                shard.attach(None)

    # State

    def sum_so_far(self) -> Carried:
        """Collective. The open window's sum over the replica's ranks. The window stays as it is."""
        self._audit()
        total, used, pending = Census(self._own_term_of_weight()).total(
            self.group, self._table.params, self.used, self._reducer.pending()
        )
        totals = Totals(total.weight, used, pending, 1 / self._loss_scale, Compression())
        totals, sums = self._with_carried_weight(totals), {}
        weight = totals.weight / self._topology.size("context")

        def keep(reduced: Reduced | None) -> None:
            if reduced is not None:
                if self._carried is not None:
                    reduced = self._with_carried(totals, reduced)[1]
                for shard, gradient in reduced.gradients.items():
                    sums[shard.name] = flat_view(gradient) * (reduced.factor * weight)

        if weight:
            terms, layout = self._reducer.state_dict(), self._reducer.layout()
            self._reducer.reduce(totals, keep)
            self._reducer.release()
            self._reducer.load_state_dict(terms, layout)
        return Carried(weight, sums, [])

    def state_dict(self) -> dict[str, Any] | None:
        """This rank's open window, if there is one."""
        if not self.micro_batches:
            return None
        return {
            "micro_batches": self.micro_batches,
            "weight": self.weight,
            "losses": [(x if x is None else x.item(), weight) for x, weight in self.losses],
            "scale": self._loss_scale,
            "used": sorted(param.name for param in self.used),
            "sum": self._reducer.state_dict(),
        } | ({"carried": self._carried._asdict()} if self._carried else {})

    def load_state_dict(self, state: Mapping[str, Any] | None, layout: Names) -> None:
        """Replace the open window by one that was saved with `layout`. `None` empties it."""
        self._reducer.release()
        self._empty()
        if state is not None:
            self.micro_batches = state["micro_batches"]
            self._carried = Carried(**state["carried"]) if "carried" in state else None
        if state is not None and "sum" in state:
            used, self.weight = set(state["used"]), state["weight"]
            self.losses = [
                (x if x is None else torch.tensor(x, dtype=torch.float64), weight)
                for x, weight in state.get("losses", ())
            ]
            self._loss_scale = state["scale"]
            self.used = {param for param in self._table.params if param.name in used}
            self._reducer.load_state_dict(state["sum"], layout)
