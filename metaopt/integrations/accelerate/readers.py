"""How the Accelerator shares out data and gathers results, where ranks may read one batch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import accelerate  # type: ignore[import-untyped]
import torch
from accelerate.utils import recursively_apply  # type: ignore[import-untyped]

from metaopt.cluster import Cluster
from metaopt.errors import StrategyError
from metaopt.integrations.accelerate.loaders import adopted
from metaopt.integrations.accelerate.meetings import Meetings
from metaopt.runtime.replaced import replaced
from metaopt.topology import Grid

_GATHERS = "gathers or reduces a result"


class ReadingAccelerator(accelerate.Accelerator):  # type: ignore[misc]
    """To the script, the ranks that read one batch are one process."""

    _cluster: Cluster
    _grid: Grid
    _meetings: Meetings

    @property
    def num_processes(self) -> int:
        """The number of distinct batches, by which scripts scale schedules and batch sizes."""
        return len(self._grid.readers)

    @property
    def process_index(self) -> int:
        """Which of those batches this rank reads."""
        return self._grid.data_rank(self._cluster.rank)

    @property
    def is_last_process(self) -> bool:
        return self._cluster.rank == self._cluster.world_size - 1

    @property
    def _shares_batches(self) -> bool:
        return self.num_processes < self._cluster.world_size

    # Data

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(data_loader, "_is_accelerate_prepared", False):
            return super().prepare_data_loader(data_loader, *args, **kwargs)
        if self._shares_batches and self.dispatch_batches:
            raise StrategyError(
                "dispatch_batches gives each rank data of its own, but under this strategy several "
                "ranks read each batch. Turn it off."
            )
        dispatches = False if self._shares_batches else self.dispatch_batches
        with replaced(self.dataloader_config, dispatch_batches=dispatches):
            loader = super().prepare_data_loader(data_loader, *args, **kwargs)
        self._dataloaders[-1] = loader = adopted(loader, self._meetings)
        return loader

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        rest = super().skip_first_batches(dataloader, num_batches)
        is_prepared = any(dataloader is loader for loader in self._dataloaders)
        return adopted(rest, self._meetings, dataloader.order) if is_prepared else rest

    @contextlib.contextmanager
    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Iterator[Any]:
        state, place = accelerate.PartialState(), (self.num_processes, self.process_index)
        with (
            replaced(state, num_processes=place[0], process_index=place[1]),
            state.split_between_processes(inputs, apply_padding) as own,
        ):
            pass
        yield own

    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> Any:
        if not (self.even_batches if even_batches is None else even_batches):
            raise StrategyError(
                "join_uneven_inputs needs DDP. Leave even_batches on, so that all ranks have as "
                "many batches."
            )
        return contextlib.nullcontext()

    # Results

    def gather(self, tensor: Any) -> Any:
        """Collective. The rows of each distinct batch, once."""
        self._meetings.meet(_GATHERS)
        everyones = super().gather(tensor)
        return recursively_apply(self._of_readers, everyones) if self._shares_batches else everyones

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Collective. As `gather`, without the items that were repeated to fill the last batch."""
        if use_gather_object or not _has_only_tensors(input_data):
            self._meetings.meet(_GATHERS)
            is_reader = self._cluster.rank in self._grid.readers
            input_data, use_gather_object = input_data if is_reader else [], True
        return super().gather_for_metrics(input_data, use_gather_object)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """Collective. Each distinct batch counts once."""
        self._meetings.meet(_GATHERS)
        if self._shares_batches and reduction == "sum":
            is_reader = self._cluster.rank in self._grid.readers
            tensor = tensor if is_reader else recursively_apply(torch.zeros_like, tensor)
        return super().reduce(tensor, reduction, scale)

    def pad_across_processes(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        """Collective."""
        self._meetings.meet(_GATHERS)
        return super().pad_across_processes(tensor, *args, **kwargs)

    def check_trigger(self) -> bool:
        """Collective. Whether any rank has called `set_trigger`, reader or not."""
        self._meetings.meet("checks the trigger")
        with replaced(self, reduce=super().reduce):
            return bool(super().check_trigger())

    @contextlib.contextmanager
    def main_process_first(self) -> Iterator[None]:
        self._meetings.meet("enters main_process_first")
        with super().main_process_first():
            yield

    @contextlib.contextmanager
    def local_main_process_first(self) -> Iterator[None]:
        self._meetings.meet("enters local_main_process_first")
        with super().local_main_process_first():
            yield

    def _of_readers(self, rows: torch.Tensor) -> torch.Tensor:
        by_rank = torch.unflatten(rows, 0, (self._cluster.world_size, -1))
        return by_rank[self._grid.readers].flatten(0, 1)


def _has_only_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True
