"""Stage 3: a rank stores only its share of the weights, so there is nothing to publish.

Autograd leaves whole gradients in `.grad`, a block's all at once. They move into the block's bucket
together, and the gatherer's order says when that may leave.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Sequence, Set
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from metaopt.comm.accelerator import is_accelerator
from metaopt.comm.layout import balance, lay_out, lay_out_rows
from metaopt.comm.process_groups import ProcessGroups
from metaopt.errors import MetaoptError
from metaopt.parameters.initial_values import InitialValues
from metaopt.parameters.placement import SHARD_DIM, is_sharded, placement_of, share_of
from metaopt.parameters.table import Param, held
from metaopt.reduce.bucket import Bucket
from metaopt.reduce.micro_batch import MicroBatch
from metaopt.reduce.packing import Packing
from metaopt.reduce.reducer import Names, Peers
from metaopt.reduce.row_bucket import OwnerBucket, RowBucket, regroup
from metaopt.reduce.sharded import Stage2Reducer
from metaopt.stage3.gatherer import Gatherer
from metaopt.stage3.order import Request
from metaopt.stage3.shard_model import INNER_DIM, Sharers, shard_model
from metaopt.topology import DATA_AXES, STAGE_AXES, Grid


class Stage3Reducer(Stage2Reducer):
    """Parameters that can't be sharded stay whole, and are handled as at stage 2."""

    kind = "stage 3"
    gathers_in_backward = True
    gatherer: Gatherer

    def use_gatherer(self, gatherer: Gatherer) -> None:
        """For a model that another reducer has sharded, in place of `shard_model`."""
        self.gatherer, self._order = gatherer, gatherer.order
        if self._settings.keep_whole:
            self.kind = Stage2Reducer.kind  # A rank's own state is laid out as it is there.

    def shard_model(self, initial: InitialValues, groups: ProcessGroups, grid: Grid) -> None:
        """Collective."""
        settings = self._settings
        sharers: dict[str | None, Sharers] = {
            None: self._sharers(groups, grid, self.peers, DATA_AXES, "tensor")
        }
        if self.expert_peers is not None:
            sharers["expert"] = self._sharers(
                groups, grid, self.expert_peers, ["expert_data"], "expert"
            )
        # All ranks of a stage vote, so that an error which a vote finds reaches them all.
        voters = groups.private(grid.partition(*STAGE_AXES), torch.device("cpu"))
        overlaps = sharers[None].group.overlaps
        self.use_gatherer(Gatherer(voters, overlaps, settings.reshard_after_forward))
        owners = self._choose_owners()

        def sharers_of(tensor: torch.Tensor) -> Sharers:
            return sharers.get(placement_of(tensor).split_axis, sharers[None])

        shard_model(
            self.table, self.masters, initial, self.gatherer, sharers_of, settings.wrap, owners.get
        )
        trained = {
            share_of(p) for p in self.table.model.parameters() if is_sharded(p) and p.requires_grad
        }
        self.gatherer.keep_first(settings.units_kept(self.gatherer.units), trained)

    def _sharers(
        self, groups: ProcessGroups, grid: Grid, peers: Peers, axes: Sequence[str], split_axis: str
    ) -> Sharers:
        """Collective. A split parameter's shards lie on two dimensions of the mesh."""
        group, device = peers.sharers, self.group.device
        if is_accelerator(device):  # With a group of their own, gathers overlap reductions.
            group = groups.private(grid.subdivide(group.size, axes)[0], device, bulky=True)
        ranks, parts = torch.tensor(grid.ranks, device="cpu"), grid.size(split_axis)
        inside = grid.size("tensor") if split_axis == "expert" else 1
        ranks = ranks.view(-1, group.size, parts, inside).movedim(-1, 0).flatten(0, 1)
        along = [ranks.movedim(dim, -1).flatten(0, 1).sort().values.tolist() for dim in range(3)]
        handles = [groups.shared(partition, device).handle for partition in along]
        names = ("metaopt_outer", SHARD_DIM, INNER_DIM)
        mesh = DeviceMesh.from_group(handles, device.type, ranks, mesh_dim_names=names)
        return Sharers(group, functools.cache(mesh.__getitem__))  # Slicing takes about 1 ms.

    def _choose_owners(self) -> dict[torch.Tensor, int]:
        """For an optimizer that must see whole tensors. Those that it trains are balanced first."""
        if not self._settings.keep_whole:
            return {}
        entries = held(self.table.model, self.table.optimizers).values()
        trained = dict.fromkeys(tensor for tensor, *_ in reversed(entries) if tensor.requires_grad)
        others = [p for p in self.table.model.parameters() if p not in trained]
        alike = collections.defaultdict(list)
        for tensor in (*trained, *(p for p in others if p.is_floating_point())):
            if not (placement := placement_of(tensor)).is_remote:
                alike[tensor in trained, self.peers_of(placement).sharers.size].append(tensor)
        owners: dict[torch.Tensor, int] = {}
        for (_, ranks), tensors in alike.items():
            sizes = [placement_of(tensor).local_shape.numel() for tensor in tensors]
            owners.update(zip(tensors, balance(sizes, ranks), strict=True))
        return owners

    # Parameters

    def _make_buckets(
        self, params: Sequence[Param], peers: Peers, size: int, aligned: bool
    ) -> list[Bucket]:
        sharded, ranks = [p for p in params if is_sharded(p.tensor)], peers.sharers.size
        dtypes = [param.tensor.dtype for param in sharded]
        if self._settings.keep_whole:
            sizes, owners = [p.numel for p in sharded], [share_of(p.tensor).owner for p in sharded]
            layouts = lay_out(
                sizes, dtypes, bucket_bytes=size, ranks=ranks, owners=owners, aligned=aligned
            )
            buckets = [self._make_bucket(OwnerBucket, layout, sharded) for layout in layouts]
        else:
            shapes = [param.placement.local_shape for param in sharded]
            units = [self.gatherer.unit_of(share_of(param.tensor)) for param in sharded]
            layouts = lay_out_rows(shapes, dtypes, units, bucket_bytes=size, ranks=ranks)
            buckets = [self._make_bucket(RowBucket, layout, sharded) for layout in layouts]
        whole = [param for param in params if not is_sharded(param.tensor)]
        buckets += super()._make_buckets(whole, peers, size, aligned)
        return sorted(buckets, key=lambda bucket: -min(param.index for param in bucket.params))

    def accepts(self, layout: Names, packing: Packing | None) -> bool:
        """Rows fit whichever buckets they were saved in."""

        def essence(layout: Names) -> tuple[set[str], list[list[str]]]:
            rows = {p.name for b in self._buckets if isinstance(b, RowBucket) for p in b.params}
            others = sorted(names for names in layout if not rows.issuperset(names))
            return set(itertools.chain(*layout)), others

        return essence(layout) == essence(self._layout_under(packing or self.packing))

    def load_state_dict(self, state: list[Any], layout: Names) -> None:
        if layout != self.layout():
            state = regroup(state, layout, self._buckets)
        super().load_state_dict(state, self.layout())

    # A micro-batch

    def is_busy(self) -> bool:
        return self._order.buckets not in (None, self)

    def serve_gathers(self) -> None:
        self._order.request(Request.END_OF_MICRO_BATCH)

    def begin(self, batch: MicroBatch) -> None:
        # If the order has buckets already, this is a second try of a backward that raised.
        if batch.may_send and self._order.buckets is None:
            self._order.open(kind=2 + len(self._agreed))
            self._order.request(Request.START_OF_BACKWARD)
            self._order.buckets = self
        self._reached: set[Bucket] = set()
        super().begin(batch)

    def on_gradient(self, param: Param) -> None:
        if (gradient := param.tensor.grad) is not None and is_sharded(gradient):
            param.tensor.grad = None
            raise MetaoptError(
                f"The loss depends on {param.name}.to_local(), which is only this rank's share. "
                "Use the parameter itself."
            )
        if self.in_backward and param.trainable and param.placement.shard is not None:
            self.batch.has_begun = True
            self._reached.add(self._bucket_of[param])
            self._arrived(param)
        else:
            super().on_gradient(param)

    def _send_ready(self) -> None:
        self._order.send_recorded()

    def count_ready(self) -> int:
        """A bucket that backward has left well behind is ready, though it lacks unused ones."""
        reached = [index for index, bucket in enumerate(self._due) if bucket in self._reached]
        return max(self._count_ready(), reached[-3] + 1 if len(reached) > 2 else 0)

    def send_next(self, count: int) -> None:
        self._send_due(min(count, len(self._due)))

    def end(self) -> None:
        self.gatherer.drop()
        self._collect(self.params)
        if self.batch.may_send:
            self.gatherer.agree_on_casts()
            self._order.close(Request.END_OF_BACKWARD)
        super().end()

    # The window

    def publish(self, params: Set[Param] | None) -> None:
        self.gatherer.note_update([share_of(p.tensor) for p in self.params if is_sharded(p.tensor)])
        self._order.note_edit("the updated weights")
        super().publish(params)
