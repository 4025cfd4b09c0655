"""Shows a trainer one rank for each batch, where several ranks read it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import accelerate.utils  # type: ignore[import-untyped]
import torch

from metaopt.cluster import Cluster
from metaopt.cluster.generators import generator_states, restore_generators
from metaopt.integrations.huggingface.imported import wrapping_imported
from metaopt.runtime.replaced import replaced
from metaopt.topology import MODEL_AXES, Grid


class SharedBatches:
    """Collective. For a job whose accelerator has been given to `follow_grid`."""

    def __init__(self, accelerator: Any, cluster: Cluster, grid: Grid) -> None:
        self.copies = cluster.process_groups.shared(grid.partition(*MODEL_AXES), cluster.device)
        """The ranks that read this rank's batch."""
        self.view = _AcceleratorOfReaders(accelerator, cluster, grid)

    @contextlib.contextmanager
    def counted_once(self, holder: Any) -> Iterator[None]:
        """Inside, `holder` counts batches where it would count ranks, and gathers each once.

        That holds for its `accelerator`, and for what its modules import from Accelerate.
        """

        def by_readers(name: str) -> Callable[[Any], Any]:
            stock = getattr(accelerate.utils, name)
            return lambda own: getattr(self.view, name) if own is stock else own

        wrappers = {name: by_readers(name) for name in ("gather", "gather_object")}
        with replaced(holder, accelerator=self.view), wrapping_imported(type(holder), **wrappers):
            yield

    def of_first(self, value: Any) -> Any:
        """Collective. What the first of the ranks that read this batch has."""
        return self.copies.gather_objects(None if self.copies.rank else value)[0]

    def draw_alike(self) -> None:
        """Collective. The ranks that read this batch take the first one's global generators."""
        device = self.copies.device
        restore_generators(self.of_first(generator_states(device)), device)


class _AcceleratorOfReaders:
    """An accelerator with a process for each distinct batch. The rest is the real one's."""

    def __init__(self, accelerator: Any, cluster: Cluster, grid: Grid) -> None:
        self._accelerator, self._everyone = accelerator, cluster.everyone
        self._readers = grid.readers
        self.num_processes, self.process_index = len(grid.readers), grid.data_rank(cluster.rank)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def gather_object(self, items: list[Any]) -> list[Any]:
        own = items if self._everyone.rank in self._readers else []
        return list(itertools.chain.from_iterable(self._everyone.gather_objects(own)))

    def reduce(self, tensor: torch.Tensor, reduction: str = "sum", scale: float = 1) -> Any:
        total = self._accelerator.gather(tensor[None]).sum(0) * scale
        return total / self.num_processes if reduction == "mean" else total
