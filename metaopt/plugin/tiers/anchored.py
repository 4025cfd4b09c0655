"""The base class of replica members that step from the weights at which the replicas last met."""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import Any

import torch

from metaopt.comm.meter import span
from metaopt.parameters.shard import Piece, Shard
from metaopt.plugin.context import Context
from metaopt.plugin.tiers import codes
from metaopt.plugin.tiers.anchor import Anchor
from metaopt.plugin.tiers.bundle import make_bundles
from metaopt.plugin.tiers.replica import ReplicaTier
from metaopt.plugin.tiers.stream import Stream, Streaming


class AnchoredReplicaTier(ReplicaTier):
    """At each meeting, all replicas take one outer step from their common *anchor*.

    Override `block_length` and `outer_step`. A `comm_dtype` in its `Config` names what is sent: a
    half-precision dtype, `"int8"` or `"int4"`. The anchor and its velocity are divided among all
    ranks. With integers, with `streaming` or under `elastic`, each replica has all of them.
    """

    keeps_velocity = True
    """Whether `outer_step` is given a velocity."""
    _stream: Stream | None = None
    _is_synchronizing = False

    @classmethod
    def block_length(cls, config: Any) -> int:
        """The number of windows in a block."""
        raise NotImplementedError

    @classmethod
    def streaming(cls, config: Any) -> tuple[int, int, float]:
        """Streaming DiLoCo's number of fragments, its delay in windows and its local share."""
        return Streaming()

    def block_ends(self) -> bool:
        return bool(self._due_fragments())

    def outer_step(self, drift: torch.Tensor, velocity: torch.Tensor) -> tuple[torch.Tensor, float]:
        """From a − mean of w, a direction and a rate: a ← a − rate·direction. By default, the mean.

        It may change both arguments, which are flat. Without `keeps_velocity`, `velocity` is empty.
        """
        return drift, 1.0

    def restart(self, names: Set[str]) -> None:
        """For these parameters, make the weights the anchor, and the velocity 0."""
        for anchor in self._current_anchors():
            anchor.restart(names)
        if self._stream is not None:
            self._stream.restart(names)

    @classmethod
    def _has_whole_anchors(cls, context: Context) -> bool:
        config = cls.config_in(context)
        is_coded = getattr(config, "comm_dtype", None) in codes.BITS
        return context.is_elastic or is_coded or cls.streaming(config) != Streaming()

    def setup(self) -> None:
        self._anchors: list[Anchor] = []
        self._anchored: list[Shard] = []
        self._trained: set[str] = set()
        """The parameters that were not frozen throughout, since they last equalled their anchor."""
        self._comm_dtype = getattr(self.config, "comm_dtype", None)
        if self._has_whole_anchors(self.context):
            streaming = Streaming(*self.streaming(self.config))
            self._stream = Stream(self._job, streaming, self.keeps_velocity, self._comm_dtype)
        else:
            self._replica_group = self.job.topology.new_collectives("replica")
        self._current_anchors()

    def step(self) -> None:
        self._current_anchors()
        self._trained.update(param.name for param in self.job.params if param.trainable)
        super().step()
        if self._stream is not None:
            with span("block_step"):
                if self._apply_arrivals(self._stream):
                    self.publish()

    def synchronize(self) -> None:
        self._is_synchronizing = True
        try:
            super().synchronize()
        finally:
            self._is_synchronizing = False

    def meet(self) -> None:
        if self._stream is not None:
            self._meet_at_whole_anchors(self._stream)
        elif self._trained:  # With no window since the last meeting, only momentum would move them.
            self.restart({shard.name for shard in self.shards()} - self._trained)
            for anchor in self._anchors:
                anchor.move(*self.outer_step(anchor.drift(), anchor.velocity), self._trained)
            self._trained.clear()

    def end_block(self) -> None:
        """For a `meet` that has made the weights agree in its own way: go on from them."""
        self.restart({shard.name for shard in self.shards()})
        self._trained.clear()

    def weights_loaded(self, names: Set[str]) -> None:
        self.restart(names)

    def _meet_at_whole_anchors(self, stream: Stream) -> None:
        fragments = list(range(self.streaming(self.config)[0]))
        if self._is_synchronizing:
            self._apply_arrivals(stream, everything=True)
            fragments = [n for n in fragments if stream.names_in([n]) & self._trained]
        elif len(fragments) > 1:
            fragments = self._due_fragments()
        if fragments and self._trained:
            self.restart(stream.names_in(fragments) - self._trained)
            stream.send(fragments, self._trained, at_once=self._is_synchronizing)
            self._apply_arrivals(stream, may_keep=not self._is_synchronizing)

    def _apply_arrivals(
        self, stream: Stream, everything: bool = False, may_keep: bool = True
    ) -> bool:
        were_any, at_anchor = stream.apply(self.outer_step, everything, may_keep)
        self._trained -= at_anchor
        return were_any

    def _due_fragments(self) -> list[int]:
        length, count = self.block_length(self.config), self.streaming(self.config)[0]
        since = [self.windows - number * length // count for number in range(count)]
        return [number for number, n in enumerate(since) if n % length == 0 and (n or not number)]

    def _current_anchors(self) -> list[Anchor]:
        """Parameters that were added or unfrozen come last, and have not been updated yet."""
        shards = self.shards()
        if shards != self._anchored:
            if shards[: len(self._anchored)] != self._anchored:  # A load has replaced them.
                self._anchors, self._anchored = [], []
                if self._stream is not None:
                    self._stream.clear()
            new, self._anchored = shards[len(self._anchored) :], shards
            if self._stream is not None:
                self._stream.add(new)
            else:
                dtype = getattr(torch, self._comm_dtype or "", None)
                bundles = make_bundles(new, self._job, self._replica_group)
                self._anchors += [Anchor(each, self.keeps_velocity, dtype) for each in bundles]
        return self._anchors

    def pieces(self) -> list[Piece]:
        pieces = [piece for anchor in self._current_anchors() for piece in anchor.pieces()]
        return pieces if self._stream is None else self._stream.pieces()

    def state_dict(self) -> dict[str, Any]:
        sent = {} if self._stream is None else self._stream.state_dict()
        return {"thawed": sorted(self._trained), **sent}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._trained = set(state["thawed"])
        for anchor in self._anchors:
            anchor.note_load()
        if self._stream is not None:
            self._stream.load_state_dict(state)
