"""The sum of a window's gradients, and the meetings at which the ranks reduce it and close it.

Every rank has one round of buckets in a micro-batch that sends. Anything more is announced in a
census: a further round, the need for the reduced gradient, or a collective read. A rank that has
gone on to `step` takes part in those, and counts again until all ranks are there.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from metaopt.cluster import lone_saves
from metaopt.comm.accelerator import is_accelerator
from metaopt.comm.agreement import agree
from metaopt.comm.group import Group
from metaopt.comm.layout import flat_view
from metaopt.errors import ClusterError, MetaoptError
from metaopt.parameters.drift import DriftCheck, Fact, require_agreement, signed_sum
from metaopt.parameters.shard_set import ShardSet
from metaopt.parameters.table import Param
from metaopt.reduce.across_replicas import Meet, mean_of_replicas
from metaopt.reduce.carried import Carried
from metaopt.reduce.census import Census, has_user_hooks, loss_terms
from metaopt.reduce.copies import unify_copies
from metaopt.reduce.final_gradient import FinalGradient
from metaopt.reduce.grad_tensor import GradientOwner
from metaopt.reduce.gradient import Gradient
from metaopt.reduce.micro_batch import Compression, MicroBatch, Schedule
from metaopt.reduce.reducer import Names, Reduced, Reducer, Totals
from metaopt.reduce.unweighted import UnweightedCollectives
from metaopt.reduce.weighting import Weighting
from metaopt.topology import MODEL_AXES, Topology

Update = Callable[[Gradient | None], None]


class WindowSum(GradientOwner):
    """Hands the update the reduced gradient. `group` is the whole replica."""

    def __init__(
        self, reducer: Reducer, shards: ShardSet, topology: Topology, group: Group
    ) -> None:
        self.group, self.shards = group, shards
        self.closed = 0
        """The number of windows so far, skipped ones too."""
        self.items = 0.0
        """The weight of all the replica's closed windows."""
        self.gradient: Gradient | None = None
        """It exists while `close` runs its update."""
        self.has_step_hooks = False
        """Whether on any rank a hook of the user's watches an optimizer's `step`."""
        self.drift = DriftCheck(reducer.table, topology, group)
        self._reducer, self._table, self._topology = reducer, reducer.table, topology
        self._same_batch = topology.collectives(*MODEL_AXES)
        self._own_batch = frozenset(self._same_batch.ranks)
        can_watch = group.has_real_peers and not reducer.uses_shared_groups
        others = frozenset(group.ranks if can_watch else ()) - self._own_batch
        self._unweighted = UnweightedCollectives(
            topology.collectives("data"), others, topology.process_groups.is_private
        )
        self._agreed: list[Param] = []
        self.meet: Meet | None = None
        """How gradients reach the other replicas, if they must."""
        self._empty()

    def _empty(self) -> None:
        self._empty_sum()
        self.factor = 1.0
        """Multiplies the window's gradient."""
        self.changes = []
        self._fault: MetaoptError | None = None
        self._owes_round = True
        """Whether the other ranks expect this rank's next round with no announcement."""
        self._has_read = False
        """Whether the script has read `.grad` since this rank's last backward pass."""
        self._has_plain_pass = self._any_plain_pass = False
        self._unweighted.forget()

    def _empty_sum(self) -> None:
        self.micro_batches = 0
        self.weight = 0.0
        """Of this rank's micro-batches."""
        self.losses: list[tuple[torch.Tensor | None, float]] = []
        """Each with its weight. A plain `loss.backward()` leaves `None`."""
        self.used: set[Param] = set()
        self._loss_scale = 1.0
        self._carried: Carried | None = None
        self._final: FinalGradient | None = None
        """The reduced gradient, if a rank has needed it before `step`."""
        self._final_weight, self._final_factor = 0.0, 1.0
        self._met: Totals | MetaoptError | None = None

    def accept_parameters(self) -> None:
        """Every rank of the replica is known to train the same parameters, with the same values."""
        self._agreed = list(self._table.params)
        tensors = self._table.named_tensors().values()
        self._has_float16 = any(tensor.dtype is torch.float16 for tensor in tensors)
        self._reducer.accept_layout()
        self.drift.watch()

    def weighting(self, weight: float, schedule: Schedule, unit: float | None) -> Weighting:
        peers = self._topology.size("data")
        return Weighting(weight, schedule.loss_scale, unit, self._own_batch, peers)

    # Meetings

    def confirm_read(self, description: str) -> None:
        self.changes.append(description)
        with self._dropping_window_on_error():
            self._meet(Census(0), Compression())

    def _announce_round(self, schedule: Schedule) -> None:
        """Collective. The other ranks then take part in a further round of this micro-batch."""
        with self._dropping_window_on_error():
            self._meet(Census(0, starts_round=1), schedule.compression)

    def _reduce_early(self, schedule: Schedule) -> FinalGradient:
        """Collective. The window's gradient, before `step`."""
        self._loss_scale = schedule.loss_scale or 1.0
        with self._dropping_window_on_error():
            self._meet(Census(0, needs_sum=1), schedule.compression)
        assert self._final is not None
        if self._final_factor != schedule.factor:
            self._final.scale(schedule.factor / self._final_factor)
            self._final_factor = schedule.factor
        return self._final

    def _meet(self, own: Census, compression: Compression) -> tuple[Census, Totals]:
        """Collective. Take part in what other ranks announce, until it is this rank's turn."""
        is_audited = False
        while True:
            total, totals = self._count(own, compression)
            is_last = not (total.starts_round or total.needs_sum)
            if total.doubts or (total.drift and is_last and not (is_audited or total.changes)):
                self._audit()
                is_audited = is_last  # Only then do all ranks stay in this loop.
                continue
            self._require_same_changes(total)
            if total.starts_round:
                self._reopen()
                if own.starts_round:
                    return total, totals
                self._join_round(compression)
                continue
            if total.needs_sum and self._final is None:
                self._keep_final(totals)
            if is_last or own.needs_sum:
                return total, totals

    def _count(self, own: Census, compression: Compression) -> tuple[Census, Totals]:
        if self.group.size == 1 and len(self._agreed) != len(self._table.params):
            self.accept_parameters()
        if self._any_plain_pass:  # Another rank may be in a further forward pass.
            self._reducer.serve_gathers()
        rank, size = self.group.rank, self.group.size
        own = own._replace(
            weight=self._own_term_of_weight(),
            doubts=self._fault is not None or len(self._agreed) != len(self._table.params),
            changes=signed_sum(Fact("", change, rank, size, "") for change in self.changes),
            is_plain=self._has_plain_pass,
        )
        total, used, pending = own.total(
            self.group, self._agreed, self.used, self._reducer.pending()
        )
        self._any_plain_pass |= total.is_plain > 0
        return total, Totals(total.weight, used, pending, 1 / self._loss_scale, compression)

    def _require_same_changes(self, total: Census) -> None:
        changes, self.changes = self.changes, []
        if not total.changes:
            return
        everyones = dict(zip(self.group.ranks, self.group.gather_objects(changes), strict=True))
        pairs = ((one, other) for one in everyones for other in everyones)
        one, other, change = next(
            (one, other, change)
            for one, other in pairs
            for change in everyones[one]
            if everyones[one].count(change) > everyones[other].count(change)
        )
        raise MetaoptError(
            f"Rank {one} {change}, but rank {other} did not, so the window is dropped. After a "
            "backward pass, .grad is the mean over the ranks. All must edit and clear it alike, "
            "and where it is sharded or split, all must read it. For a rank that has no batch, use "
            "cluster.iterate, or clip with strategy.gradient_clip."
        )

    def _join_round(self, compression: Compression) -> None:
        if self._has_read:
            self._fault = self._fault or MetaoptError(
                "This rank had read .grad when another rank ran a further backward pass, so what "
                "it read was not the whole gradient, and the window is dropped. Run as many "
                "backward passes on every rank, or all but the last inside model.no_sync()."
            )
        schedule = Schedule(None, True, compression)
        nothing = self.weighting(0.0, schedule, None)
        self._reducer.begin(MicroBatch(schedule, nothing, self.weight, self.used))
        self._reducer.end()

    def _keep_final(self, totals: Totals) -> None:
        def keep(reduced: Reduced | None) -> None:
            assert reduced is not None
            whole, reduced = self._with_carried(totals, reduced)
            self._final = FinalGradient(reduced, whole.used, self.shards, self._loss_scale != 1)

        totals = self._with_carried_weight(totals)
        self._final_weight, self._final_factor = totals.weight, 1.0
        # Buffers that are made here are written to again, outside the caller's modes.
        with torch.inference_mode(False), torch.no_grad():
            if totals.weight:
                self._reducer.reduce(totals, keep)
            else:
                self._final = FinalGradient(Reduced({}, [], 1.0), (), self.shards, False)

    def _reopen(self) -> None:
        """Set the reduced gradient aside, with its edits, so that more can be added to it."""
        if (final := self._final) is None:
            return
        reduced = final.reduced(self._final_weight / self._topology.size("context"))
        factor = reduced.factor / self._final_factor
        sums = {shard.name: flat_view(g) * factor for shard, g in reduced.gradients.items()}
        weight = self._carried.weight if self._carried else 0.0
        self._carried = Carried(weight, sums, sorted(param.name for param in final.used))
        self._final, self.used = None, set()
        self._reducer.release()

    @contextlib.contextmanager
    def _dropping_window_on_error(self) -> Iterator[None]:
        """A rank that is in `step` raises too, and closes its window."""
        try:
            yield
        except MetaoptError:
            self._abandon()
            raise

    def _abandon(self) -> None:
        self.closed += 1
        self._drop()

    def _drop(self) -> None:
        self._reducer.release()
        self._empty()

    # Closing

    def close(self, update: Update, compression: Compression) -> None:
        """Collective. Call `update` with the window's gradient, or with `None` if it has no weight.

        Any rank's fault is raised on all ranks of the replica instead.
        """
        try:
            try:
                met = self._met or self._meet_to_close(compression)
            finally:
                self.closed += 1
            if isinstance(met, MetaoptError):
                raise met
            totals = replace(met, factor=self.factor / self._loss_scale, compression=compression)
            totals = self._with_carried_weight(totals)
            self.items += totals.weight / self._topology.size("context")
            try:
                self._update(update, totals)
            finally:
                self.drift.note_versions()
        finally:
            self._drop()

    def _meet_ahead(self, schedule: Schedule) -> None:
        """Collective. Have the closing meeting now, and keep its result for `close`.

        Another rank may wait for it in a backward pass, and so could not join a collective that a
        member makes before it closes the window.
        """
        try:
            self._met = self._meet_to_close(schedule.compression)
        except MetaoptError as error:
            self._met = error

    def _meet_to_close(self, compression: Compression) -> Totals:
        own = Census(
            0,
            False,
            signed_sum(self.drift.facts_of_window(self.closed + 1)),
            *loss_terms(self.losses, self._same_batch, self.group.size),
            any(map(has_user_hooks, self._table.optimizers)),
            self._unweighted.were_seen,
            lone_saves.take_note(),
        )
        total, totals = self._meet(own, compression)
        self.has_step_hooks = total.step_hooks > 0
        if 0 < total.savers < self.group.size:
            raise MetaoptError(lone_saves.PROBLEM)
        if total.unweighted:
            self._unweighted.require_equal_weights(self.group)
        if total.losses_differ:
            raise ClusterError(
                "Ranks that must read the same batch had different losses or weights, so the "
                "window is dropped. Split the data by optimizer.topology.data_rank, as "
                "cluster.sampler does."
            )
        return totals

    def _update(self, update: Update, totals: Totals) -> None:
        self.used = set(totals.used)
        run = functools.partial(self._run_with_replicas, update, totals)
        if not totals.weight:
            run(None)
        elif self._final is None:
            self._reducer.reduce(totals, run)
        else:
            self.used = self._final.used
            self._run(update, self._final.reduced(self.factor / self._final_factor))

    def _own_term_of_weight(self) -> float:
        """The gradient is the mean of those along the context axis, so each of them counts."""
        rank = self._topology.rank
        is_copy = (rank("pipeline") or rank("tensor")) and self.group.has_real_peers
        return 0.0 if is_copy else self.weight

    def _with_carried_weight(self, totals: Totals) -> Totals:
        weight = self._carried.weight * self._topology.size("context") if self._carried else 0.0
        return replace(totals, weight=totals.weight + weight)

    def _with_carried(self, totals: Totals, reduced: Reduced) -> tuple[Totals, Reduced]:
        if self._carried is None:
            return totals, reduced
        names = set(self._carried.used)
        used = {param for param in self._table.params if param.name in names}
        factor = totals.factor * self._loss_scale * self._topology.size("context") / totals.weight
        reduced = self._carried.added_to(reduced, self.shards, factor)
        return replace(totals, used=used.union(totals.used)), reduced

    def _audit(self) -> None:
        """Collective. Raise on all ranks unless they are free of faults and hold the same model."""
        agree(self.group, self._table.describe(), self._fault)
        if len(self._agreed) != len(self._table.params):
            self.drift.extend()
        require_agreement(self.group, self.drift.all_facts())
        self.accept_parameters()

    def _run_with_replicas(self, update: Update, totals: Totals, reduced: Reduced | None) -> None:
        if reduced is not None:
            totals, reduced = self._with_carried(totals, reduced)
        if self.meet is not None:
            totals, reduced = mean_of_replicas(self.meet, self.shards, totals, reduced)
        self.used = set(totals.used)
        if totals.weight:
            self._run(update, reduced)
        else:
            update(None)

    def _run(self, update: Update, reduced: Reduced | None) -> None:
        ahead = is_accelerator(self.group.device) and self.shards.are_float32
        ahead = ahead and not self.shards.offload
        if reduced is None:
            nan = torch.full((1,), math.nan, device=self.group.device)
            gradient = Gradient([], [], {self._table.params[0]: nan}, 1.0, self.group, ahead)
        else:
            shards = [shard for shard in self.shards.all if shard in reduced.gradients]
            for shard in shards:
                shard.attach(reduced.gradients[shard])
            owned = {s.param: s.gradient for s in shards if s in self.shards.owned}
            squares = self._final.known_squares(list(owned)) if self._final else None
            parts = shards, reduced.buffers, owned
            gradient = Gradient(*parts, reduced.factor, self.group, ahead, squares)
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
        self._reopen()
        self._audit()
        totals, sums = self._with_carried_weight(self._count(Census(0), Compression())[1]), {}
        weight = totals.weight / self._topology.size("context")

        def keep(reduced: Reduced | None) -> None:
            if reduced is not None:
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
        self._reopen()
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
        self._empty()
        self._restore_sum(state, layout)

    def _restore_sum(self, state: Mapping[str, Any] | None, layout: Names) -> None:
        self._reducer.release()
        self._empty_sum()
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
