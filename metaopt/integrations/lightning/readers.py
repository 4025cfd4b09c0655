"""Has Lightning share out data, and reduce metrics, by batches where it would go by ranks."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from metaopt.cluster import Cluster, init
from metaopt.comm.group import Group
from metaopt.topology import Grid


class ReadingStrategy(DDPStrategy):
    """Where several ranks read one batch, that batch counts once."""

    _cluster: Cluster
    _grid: Grid
    _across_batches: Group | None = None
    """Where ranks share batches, this rank and one for each of the other batches."""

    def _follow_grid(self, grid: Grid) -> None:
        """Collective."""
        self._grid, self._across_batches = grid, None
        if len(grid.readers) < self.world_size:
            partition = grid.partition("replica", "data")
            self._across_batches = self._cluster.process_groups.shared(partition, self.root_device)

    def _follow_in_metrics(self, module: nn.Module) -> None:
        """torchmetrics' modules gather their states by themselves."""
        for each in module.modules() if self._across_batches is not None else ():
            if vars(each).get("dist_sync_fn", True) is None and each.process_group is None:
                vars(each)["dist_sync_fn"] = functools.partial(_of_readers, self._grid.readers)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        if self._across_batches is None:
            return super().distributed_sampler_kwargs
        readers, rank = self._grid.readers, self._grid.data_rank(self.global_rank)
        return {"num_replicas": len(readers), "rank": rank}

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if (ours := self._group_for(group)) is None:
            return super().reduce(tensor, group, reduce_op)
        return super().reduce(tensor, ours.handle, reduce_op) if ours.size > 1 else tensor

    def all_gather(
        self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False
    ) -> torch.Tensor:
        if (ours := self._group_for(group)) is None:
            return super().all_gather(tensor, group, sync_grads)
        if ours.size == 1:
            return (tensor if sync_grads else tensor.detach()).unsqueeze(0)
        return super().all_gather(tensor, ours.handle, sync_grads)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """Every rank has a say in whether to stop or to save."""
        any_is_for, any_is_against = self._cluster.everyone.largest([bool(decision), not decision])
        return not any_is_against if all else bool(any_is_for)

    def _group_for(self, group: Any) -> Group | None:
        return self._across_batches if group is None or group is dist.group.WORLD else None


def _of_readers(readers: Sequence[int], tensor: torch.Tensor, group: None) -> list[torch.Tensor]:
    everyones = init().everyone.gather_objects(tensor.detach().to("cpu", copy=True))
    return [everyones[rank].to(tensor.device) for rank in readers]
