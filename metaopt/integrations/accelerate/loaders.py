"""Accelerate's loaders, which here also meet the other ranks and keep their order in a resume."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from accelerate.data_loader import (  # type: ignore[import-untyped]
    DataLoaderDispatcher,
    DataLoaderShard,
)

from metaopt.integrations.accelerate.meetings import Meetings


class Order:
    """What decides the order of a loader's items: its count of epochs, and its generator.

    A loader shares it with the copies that `skip_first_batches` makes.
    """

    def __init__(self, loader: Any) -> None:
        self._loader, self._generator = loader, getattr(loader, "synchronized_generator", None)
        self._start: dict[str, Any] | None = None
        """The state at which the pass under way began."""

    def begin(self, epoch: int) -> None:
        self._start = self._state_at(epoch)

    def end(self, epoch: int) -> None:
        self._start, self._loader.iteration = None, epoch + 1

    def state_dict(self) -> dict[str, Any]:
        """From it, the pass that is under way, or else the next one, has the same order again."""
        state = self._start or self._state_at(self._loader.iteration)
        is_stateful = self._loader.use_stateful_dataloader
        return state | ({"loader": self._loader.state_dict()} if is_stateful else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._start, self._loader.iteration = None, state["epoch"]
        if self._generator is not None and state["generator"] is not None:
            self._generator.set_state(state["generator"])
        if self._loader.use_stateful_dataloader and "loader" in state:
            self._loader.load_state_dict(state["loader"])

    def _state_at(self, epoch: int) -> dict[str, Any]:
        return {"epoch": epoch, "generator": self._generator and self._generator.get_state()}


class _Prepared:
    meetings: Meetings | None
    order: Order
    iteration: int
    end_of_dataloader: bool

    def _pass(self, batches: Iterator[Any]) -> Iterator[Any]:
        self.order.begin(epoch := self.iteration)
        for batch in batches:
            if self.end_of_dataloader:
                self.order.end(epoch)
            yield batch
        self.order.end(epoch)


class _Shard(_Prepared, DataLoaderShard):  # type: ignore[misc]
    def __iter__(self) -> Iterator[Any]:
        if self.meetings and self.rng_types:  # Rank 0 is about to send its generator's state.
            self.meetings.meet("starts a pass over a shuffled loader")
        yield from self._pass(super().__iter__())


class _Dispatcher(_Prepared, DataLoaderDispatcher):  # type: ignore[misc]
    def __iter__(self) -> Iterator[Any]:
        self._meet()
        for batch in self._pass(super().__iter__()):
            yield batch
            self._meet()

    def _meet(self) -> None:
        if self.meetings:
            self.meetings.meet("waits for a batch from rank 0")


def adopted(loader: Any, meetings: Meetings, order: Order | None = None) -> Any:
    """One of Accelerate's loaders as one of ours. Its `__class__` is a property with no setter."""
    ours = object.__new__(_Dispatcher if isinstance(loader, DataLoaderDispatcher) else _Shard)
    vars(ours).update(vars(loader))
    ours.meetings, ours.order = meetings, order or Order(ours)
    return ours
