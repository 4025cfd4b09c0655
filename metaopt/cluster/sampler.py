"""Splits a data set among ranks, and knows how far an epoch has got."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import gc
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.utils.data import Sampler

from metaopt.cluster.plain_loop import PlainLoop
from metaopt.cluster.progress import Position, Progress, Usage, left_by, merge
from metaopt.errors import CheckpointError, StrategyWarning

_Identity = tuple[int, bool, int]
"""The data set's size, `shuffle` and `seed`."""

_FOR_AN_EXACT_POSITION = (
    "For an exact position, pass the DataLoader itself to cluster.iterate, keep cluster.sampler in "
    "an attribute of its batch sampler, and have that yield the sampler's indices unchanged. A "
    "batch sampler that restores its own state needs a StatefulDataLoader, and workers must keep "
    "their batches in order. Or save between two epochs."
)


@dataclasses.dataclass
class Pass:
    """One rank's pass over `indices`, which is what `earlier` and `usage` had left to it."""

    epoch: int
    earlier: list[list[Usage]]
    usage: Usage
    indices: torch.Tensor
    skipped: int
    """How many of `indices` a loader with a state of its own had used before it resumed."""
    drawn: int
    used: Callable[[Pass], int | torch.Tensor | None] = lambda own: own.drawn
    """`iterate` replaces it, since loaders draw ahead of the loop. `None` means not known."""
    loop: PlainLoop | None = None
    """Set if a DataLoader reads it outside `iterate`."""
    deferred: bool = False
    """Whether it began inside `Samplers.preserved`, and counts only once it is read further."""
    batch_at: Callable[[int], list[int]] | None = None
    """Set if `indices` number batches, and not items."""

    def used_by_loop(self) -> int | None:
        items = self.loop.items(self.drawn - self.skipped) if self.loop else None
        return None if items is None else self.skipped + items

    def position(self) -> Position:
        used = self.used(self)
        own = self.drawn if used is None else used
        if self.batch_at is not None:
            items = [item for step in self.indices[:own].tolist() for item in self.batch_at(step)]
            own = torch.tensor(items, dtype=torch.int64, device="cpu")
        return Position(self.epoch, self.earlier, [*self.usage, own], used is not None)


class ShareSampler(Sampler[Any]):
    """Gives each index to exactly one rank. Shares differ in length by one at most."""

    _on_pass: Callable[[], None] | None = None
    _micro_batches = 1
    """In a window of the latest composed optimizer."""

    def __init__(self, size: int, rank: int, world_size: int, shuffle: bool, seed: int) -> None:
        self._identity = (size, bool(shuffle), seed)
        self._rank, self._world_size = rank, world_size
        self.epoch = 0
        """That of the next pass. After a `load`, it is the one that was under way."""
        self._progress: Progress | None = None
        """How far that epoch had got, if it was interrupted."""
        self._restored = False
        """Whether the next pass is the first since a `load`."""
        self._skip: int | None = None
        """Set if the loader resumes by itself. The next pass then repeats the interrupted one,
        less this many items."""
        self._pass: Pass | None = None
        self._fetched: Pass | None = None
        """The last pass, whose batches a loader's workers may still be handing over."""
        self._hold_pass = False
        """Set by `iterate`, whose loop is still in the pass when the indices have run out."""
        self._batches: list[Any] = []
        """The batches of indices that `iterate` has seen a batch sampler make in this pass."""

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. Without it, each pass follows on from the last."""
        if epoch != self.epoch:
            self.epoch, self._progress, self._skip, self._fetched = epoch, None, None, None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_on_pass": None, "_fetched": None}  # A copy is no part of the job.

    def __len__(self) -> int:
        if self._progress is None:
            return len(range(self._rank, self._identity[0], self._world_size))
        return len(self._remaining(*self._used_so_far()))

    def __iter__(self) -> Iterator[Any]:
        # A generator, because a DataLoader with workers makes iterators that it never reads.
        self._enter(own := self._next_pass())
        if not self._hold_pass and (loop := PlainLoop.reading(self)):
            own.loop, own.used = loop, Pass.used_by_loop
        if self._on_pass is not None:
            self._on_pass()
        try:
            for index in own.indices[own.skipped :].tolist():
                if own.deferred:
                    own.deferred = False
                    self._enter(own)
                own.drawn += 1
                yield index if own.batch_at is None else list(own.batch_at(index))
        finally:
            if self._pass is own and not self._hold_pass:
                self._pass, self._fetched = None, own

    @contextlib.contextmanager
    def _as_first_rank(self) -> Iterator[None]:
        """Its share is the longest."""
        rank, self._rank = self._rank, 0
        try:
            yield
        finally:
            self._rank = rank

    def state_dict(self) -> dict[str, int]:
        """For torchdata's `StatefulDataLoader`, which would otherwise skip a second time."""
        if self._pass is not None:
            epoch, drawn = self._pass.epoch, self._pass.drawn
        elif self._skip is not None:
            epoch, drawn = self.epoch, self._skip
        else:
            return {}
        return {"rank": self._rank, "ranks": self._world_size, "epoch": epoch, "drawn": drawn}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Another rank's state is ignored: only a checkpoint can divide an epoch anew."""
        if state and (state["rank"], state["ranks"]) == (self._rank, self._world_size):
            self.set_epoch(state["epoch"])
            self._skip = state["drawn"]

    def _next_pass(self) -> Pass:
        earlier, usage = self._used_so_far()
        if self._skip is not None:
            usage = usage[:-1]
        elif self._progress is not None and not self._progress.exact:
            warnings.warn(
                "This epoch resumes after the last item that its loader had fetched, so items that "
                f"were fetched ahead of the loop are left out of it. {_FOR_AN_EXACT_POSITION}",
                StrategyWarning,
                stacklevel=3,
            )
        return self._pass_over(earlier, usage, self._skip or 0)

    def _pass_over(self, earlier: list[list[Usage]], usage: Usage, skip: int) -> Pass:
        return Pass(self.epoch, earlier, usage, self._remaining(earlier, usage), skip, skip)

    def _enter(self, own: Pass) -> None:
        self._pass, self._fetched, self.epoch = own, None, own.epoch + 1
        self._progress, self._skip, self._restored = None, None, False

    def _used_so_far(self) -> tuple[list[list[Usage]], Usage]:
        return self._progress.of_rank(self._rank, self._world_size) if self._progress else ([], [])

    def _usages_like(self, usage: Usage) -> list[Usage]:
        """Every rank's, up to the interruption at which this rank's `usage` ends."""
        return (
            [each[: len(usage)] for each in self._progress.splits[-1]]
            if self._progress and usage
            else []
        )

    def _remaining(self, earlier: list[list[Usage]], usage: Usage) -> torch.Tensor:
        order = functools.reduce(left_by, earlier, self._order())
        share = order[self._rank :: self._world_size]
        # A copy, so that the pass does not keep the other ranks' indices in memory.
        usages = self._usages_like(usage)
        return share[torch.isin(share, left_by(order, usages))] if usages else share.clone()

    def _order(self) -> torch.Tensor:
        size, shuffle, seed = self._identity
        if not shuffle:
            return torch.arange(size, device="cpu")
        # Not seed + epoch, which would give seed 1 the orders of seed 0, one epoch early.
        generator = torch.Generator().manual_seed((seed * 1_000_003 + self.epoch) % 2**63)
        return torch.randperm(size, generator=generator, device="cpu")

    def _open_pass(self) -> Pass | None:
        last = self._fetched
        return last if last and last.loop and last.loop.is_ahead else self._pass

    def _position(self) -> Position:
        if (own := self._open_pass()) is not None:
            return own.position()
        if self._progress is None:
            return Position(self.epoch, [], None)
        return Position(self.epoch, *self._used_so_far(), self._progress.exact)

    def _restore(self, epoch: int, progress: Progress | None) -> None:
        self.epoch, self._progress, self._restored = epoch, progress, True
        self._pass = self._fetched = self._skip = None


Kind = TypeVar("Kind", bound=ShareSampler)


class Samplers:
    """A job's samplers, told apart by size, `shuffle` and `seed`, and then by age."""

    def __init__(self, data_rank: int, data_size: int, replicas: int = 1) -> None:
        self.share = (data_rank, data_size)
        self.replicas = replicas
        """How many jobs like this one share the data, under `elastic`."""
        self.saved_replicas = 1
        """The same for the next `restore`, which takes all of them to have read equally far."""
        self.is_repeating = False
        """Whether the latest batch that this rank has read is one that `iterate` repeats."""
        self._micro_batches = 1
        self._made: list[weakref.ref[ShareSampler]] = []
        self._unclaimed: dict[_Identity, list[ShareSampler]] = {}
        """Restored samplers that the script has not made again yet, oldest first."""

    def begin_repeat(self) -> None:
        self.is_repeating = True

    def end_repeat(self) -> None:
        self.is_repeating = False

    def live(self) -> list[ShareSampler]:
        """Oldest first."""
        return [sampler for each in self._made if (sampler := each()) is not None]

    def add(self, sampler: Kind) -> Kind:
        if self._unclaimed.get(sampler._identity):
            restored = self._unclaimed[sampler._identity].pop(0)
            sampler._restore(restored.epoch, restored._progress)
        sampler._rank, sampler._world_size = self.share
        sampler._micro_batches = self._micro_batches
        sampler._on_pass = self.end_repeat
        self._made = [*map(weakref.ref, self.live()), weakref.ref(sampler)]
        return sampler

    def split_over(self, data_rank: int, data_size: int, micro_batches: int = 1) -> None:
        """Passes that start from now on give each item to one of `data_size` data ranks."""
        self.share, self._micro_batches = (data_rank, data_size), micro_batches
        for sampler in self._all():
            sampler._rank, sampler._world_size = self.share
            sampler._micro_batches = micro_batches

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """For taking a loader's state, which must move neither a sampler nor torch's generator.

        Asked for its state before its first pass, a `StatefulDataLoader` starts that pass.
        """
        before = [(sampler, dict(vars(sampler))) for sampler in self.live()]
        was_repeating = self.is_repeating
        with torch.random.fork_rng(devices=[]):
            yield
        self.is_repeating = was_repeating
        for sampler, fields in before:
            if sampler.epoch != fields["epoch"] or sampler._pass is not fields["_pass"]:
                if sampler._pass is not None:
                    sampler._pass.deferred = True
                vars(sampler).update(fields)

    def positions(self) -> dict[_Identity, list[Position]]:
        if len({sampler._identity for sampler in self.live()}) < len(self.live()):
            gc.collect()  # A discarded sampler must not take the place of its successor.
        positions = collections.defaultdict(list)
        for sampler in self._all():
            positions[sampler._identity].append(sampler._position())
        return dict(positions)

    def require_exact_positions(self) -> None:
        """After a save."""
        if any((own := each._open_pass()) and not own.position().exact for each in self.live()):
            raise CheckpointError(
                "The checkpoint is saved, but it is not known which of the items that the loader "
                "has fetched have reached the loop, so a resumed epoch would leave some out. "
                + _FOR_AN_EXACT_POSITION
            )

    def restore(self, saved: Sequence[Mapping[_Identity, Any]]) -> None:
        """From every saved data rank's `positions`. A later sampler gets its own when made."""
        self._unclaimed = {}
        saved, self.saved_replicas = [*saved] * self.saved_replicas, 1
        for identity in saved[0]:
            # This leaves out samplers that only some ranks had.
            of_samplers = list(
                zip(*(_read(each.get(identity, [])) for each in saved), strict=False)
            )
            size, shuffle, seed = identity
            live = [sampler for sampler in self.live() if sampler._identity == identity]
            unclaimed = self._unclaimed[identity] = [
                ShareSampler(size, *self.share, shuffle, seed) for _ in of_samplers[len(live) :]
            ]
            newest = [*live, *unclaimed][-len(of_samplers) :]
            for sampler, positions in zip(newest, of_samplers, strict=False):
                sampler._restore(*merge(positions, size))

    def _all(self) -> list[ShareSampler]:
        return [*self.live(), *(each for group in self._unclaimed.values() for each in group)]


def _read(saved: Any) -> list[Position]:
    """One rank's positions for one identity. Version 1 has a single tuple."""
    if isinstance(saved, tuple):
        return [Position.of_version_1(*saved)]
    return [Position(*position) for position in saved]
