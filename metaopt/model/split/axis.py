"""The ranks over which tensors are split, and how values and their gradients move among them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from metaopt import torch_private
from metaopt.cluster.generators import ForkedGenerators
from metaopt.comm import autograd
from metaopt.comm.deadlock import expecting_all
from metaopt.errors import MetaoptError
from metaopt.model.fallbacks import note_fallback
from metaopt.model.split.layout import Layout, runs_between
from metaopt.topology import Topology

_WAITS = (
    "needs the whole of a split tensor, which takes all ranks that have a part. Read split "
    "weights, and activations inside the model, on all of them: a hook must not depend on the rank."
)


class SplitAxis:
    """Collective. The axis `"tensor"`, `"context"` or `"expert"`, for splitting tensors over.

    Along `"tensor"`, every rank has the true gradient of a whole tensor. Along the other two, the
    ranks' gradients add up to that of the sum of their losses, and the reducer takes the mean.

    Args:
        toggle: Under whose name the plan lists what had to be gathered.
        splits_sums: Whether a sum over the ranks is scattered along the sequence.
        keeps_logits: Whether an output that is split along its last dimension stays so in training.
    """

    def __init__(
        self,
        topology: Topology,
        name: str,
        toggle: str,
        splits_sums: bool = False,
        keeps_logits: bool = False,
    ) -> None:
        self.name = name
        """`"tensor"`, `"context"` or `"expert"`."""
        self.toggle = toggle
        self.splits_sums, self.keeps_logits = splits_sums, keeps_logits
        self.mesh = topology.mesh[name] if name == "tensor" else topology.mesh_of(name)
        self.group = topology.collectives(name)
        """The ranks of the axis."""
        self.rank = self.group.rank
        """This rank's place among them."""
        self.size = self.group.size
        """Their number."""
        self.running: list[nn.Module] = []
        """The modules whose `SplitForward` is under way, from the outside in."""
        self.inner: SplitAxis | None = None
        """For the context axis, the tensor axis that may split each of its parts again."""
        self._is_replicated = name == "tensor"
        # A read that only some ranks make must not meet the others' next collective.
        self._readers = topology.new_collectives(name)
        self._last_shared: tuple[torch.Tensor, int, torch.Tensor] | None = None

    def __reduce__(self) -> NoReturn:
        raise MetaoptError("A split model can't be pickled or copied. Use metaopt.full_state_dict.")

    def cut(self, whole: torch.Tensor, layout: Layout) -> torch.Tensor:
        """This rank's part of a tensor that all ranks have."""
        runs, dim = _by_repeat(whole, layout, sum(layout.sizes))
        if not (whole.requires_grad and torch.is_grad_enabled()):
            own = runs.narrow(dim, sum(layout.sizes[: self.rank]), layout.sizes[self.rank])
        else:
            own = autograd.scatter(runs, self.group, dim, layout.sizes, replicated=True)
            own = own if self._is_replicated else autograd.scale_gradient(own, 1 / self.size)
        return own if runs is whole else own.flatten(dim - 1, dim)

    def join(self, own: torch.Tensor, layout: Layout, is_shared: bool = False) -> torch.Tensor:
        """Collective. The whole tensor. If it `is_shared`, each rank uses it in its own way."""
        runs, dim = _by_repeat(own, layout, layout.sizes[self.rank])
        replicated = self._is_replicated and not is_shared
        with expecting_all(self._readers, _WAITS):
            whole = autograd.all_gather(
                runs, self._readers, dim, layout.sizes, replicated=replicated
            )
        return whole if runs is own else whole.flatten(dim - 1, dim)

    def share(self, whole: torch.Tensor) -> torch.Tensor:
        """A whole tensor, for each rank to use with its own part of another.

        Layers that take one tensor in turn, as query, key and value do, share one sum in backward.
        """
        if not (self._is_replicated and whole.requires_grad and torch.is_grad_enabled()):
            return whole
        last, version = self._last_shared, torch_private.version(whole)
        if last is None or last[0] is not whole or last[1] != version:
            last = self._last_shared = whole, version, autograd.sum_gradient(whole, self.group)
        return last[2]

    def add_up(self, term: torch.Tensor) -> torch.Tensor:
        """Collective. The whole sum of the ranks' terms."""
        self.forget()
        total = autograd.sum_partial(term, self.group)
        return total if self._is_replicated else autograd.sum_gradient(total, self.group).clone()

    def move(self, own: torch.Tensor, old: Layout, new: Layout) -> torch.Tensor:
        """Collective. This rank's part under another layout along the same dimension."""
        runs, ranks = runs_between(old, new), range(self.size)
        sent = [run for run in runs if run.source == self.rank]
        received = [run for run in runs if run.target == self.rank]
        parts = own.movedim(old.dim, 0).split([run.length for run in sent]) if sent else ()
        by_target = sorted(range(len(sent)), key=lambda index: sent[index].target)
        rows = autograd.all_to_all(
            torch.cat([parts[index] for index in by_target]) if sent else own.movedim(old.dim, 0),
            self.group,
            [sum(run.length for run in sent if run.target == rank) for rank in ranks],
            [sum(run.length for run in received if run.source == rank) for rank in ranks],
        )
        if not received:
            return rows.movedim(0, old.dim)
        by_source = sorted(range(len(received)), key=lambda index: received[index].source)
        arrived = rows.split([received[index].length for index in by_source])
        in_order = sorted(zip(by_source, arrived, strict=True), key=lambda pair: pair[0])
        return torch.cat([part.movedim(0, old.dim) for _, part in in_order], old.dim).contiguous()

    @contextlib.contextmanager
    def own_draws(self) -> Iterator[None]:
        """Inside, each rank draws other random numbers. Afterwards they draw alike again."""
        generators = ForkedGenerators(self.group.device, notes_draws=False)
        with generators.stream(self.rank):
            yield
        generators.advance()

    def note_gather(self, operation: Any) -> None:
        if self.running:
            note_fallback(self.running[-1], self.toggle, f"gathers the input of {operation}")

    def forget(self) -> None:
        """Drop what `share` keeps."""
        self._last_shared = None


def _by_repeat(tensor: torch.Tensor, layout: Layout, length: int) -> tuple[torch.Tensor, int]:
    """The tensor with a dimension for the repeats, and the dimension along which ranks differ."""
    if layout.repeats == 1:
        return tensor, layout.dim
    return tensor.unflatten(layout.dim, (layout.repeats, length)), layout.dim + 1
