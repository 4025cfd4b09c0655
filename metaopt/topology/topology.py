"""One rank's place on the axes of a running job."""

from __future__ import annotations

import functools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from metaopt.comm.group import Group
from metaopt.comm.process_groups import ProcessGroups
from metaopt.topology.grid import AXES, DATA_AXES, EXPERT_AXES, STAGE_AXES, Grid


class Topology:
    """Where this rank lies on the axes `replica`, `pipeline`, `data`, `context` and `tensor`.

    An axis that no toggle has claimed has size 1, and `data` takes the ranks that are left.
    The axis `expert` divides the ranks of `data` × `context`.
    """

    def __init__(
        self,
        grid: Grid,
        groups: ProcessGroups,
        device: torch.device,
        replica: tuple[int, int] | None = None,
    ) -> None:
        """Collective. With `replica`, the whole grid is the replica of that number, of so many."""
        self._replica = replica
        self.grid, self.process_groups, self._device = grid, groups, device
        axes = dict.fromkeys(AXES + EXPERT_AXES)
        self._ranks = {axis: grid.coordinate(groups.everyone.rank, axis) for axis in axes}
        self._data_rank = grid.data_rank(groups.everyone.rank)
        if replica is not None:
            self._ranks["replica"] = replica[0]
            self._data_rank += replica[0] * grid.size("data")
        self._known: dict[tuple[str, ...], Group] = {}
        for each in (*([axis] for axis in axes), DATA_AXES, STAGE_AXES):
            self.collectives(*each)

    def __repr__(self) -> str:
        axes = (*AXES, "expert") if self.size("expert") > 1 else AXES
        places = (f"{axis} {self.rank(axis)} of {self.size(axis)}" for axis in axes)
        return f"Topology({', '.join(places)})"

    @property
    def data_rank(self) -> int:
        """Which of the job's distinct batches this rank reads."""
        return self._data_rank

    @property
    def data_size(self) -> int:
        """The number of distinct batches: `replica` × `data`."""
        return self.size("replica") * self.size("data")

    def size(self, axis: str) -> int:
        """The number of ranks along the axis. Under `elastic`, `replica` counts dead ones too."""
        if axis == "replica" and self._replica is not None:
            return self._replica[1]
        return self.collectives(axis).size

    def rank(self, axis: str) -> int:
        """This rank's place along the axis."""
        return self._ranks[axis] if self.size(axis) > 1 else 0

    def group(self, axis: str) -> dist.ProcessGroup:
        """torch's process group of the ranks that differ from this one only on the axis."""
        return self.collectives(axis).handle  # type: ignore[no-any-return]

    def collectives(self, *axes: str) -> Group:
        """The ranks that differ from this one only on these axes, as a `metaopt.plugin.Group`.

        Collective the first time that several axes are asked for together.
        """
        if axes not in self._known:
            self._known[axes] = self.process_groups.shared(self.grid.partition(*axes), self._device)
        return self._known[axes]

    def new_collectives(self, axis: str) -> Group:
        """Collective. Like `collectives`, but its messages wait behind those of no other group.

        It suits large ones, since between hosts a gather or a scatter crosses each link once.
        """
        partition = self.grid.partition(axis)
        return self.process_groups.private(
            partition, self._device, self.process_groups.spans_hosts(partition)
        )

    def mesh_of(self, axis: str) -> DeviceMesh:
        """A torch `DeviceMesh` of one axis, which may be `expert`."""
        return DeviceMesh.from_group(self.group(axis), self._device.type, mesh_dim_names=(axis,))

    @functools.cached_property
    def mesh(self) -> DeviceMesh:
        """A torch `DeviceMesh` with a dimension for each axis."""
        return DeviceMesh.from_group(
            [self.group(axis) for axis in AXES],
            self._device.type,
            torch.tensor(self.grid.array, device="cpu"),
            mesh_dim_names=AXES,
        )
