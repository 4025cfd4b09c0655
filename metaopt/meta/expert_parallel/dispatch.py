"""Splits experts over the expert axis, and takes each token to its experts and back."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from metaopt.errors import MetaoptError
from metaopt.meta.expert_parallel.own_experts import (
    only_experts,
    runs_on_some_experts,
    weights_by_expert,
    with_tensors,
)
from metaopt.plugin import (
    SplitAxis,
    Topology,
    WrappedForward,
    autograd,
    families,
    note_fallback,
    on_own_rows,
    split_parameters,
    unsharded,
)
from metaopt.torch_private import never_compiled


def split_experts(model: nn.Module, modules: Sequence[nn.Module], topology: Topology) -> None:
    axis = SplitAxis(topology, "expert", _Dispatch.toggle)
    split_parameters(model, {p: 0 for m in modules for p in weights_by_expert(m).values()}, axis)
    for module in modules:
        _Dispatch(module, axis)
    families.generate_in_step(model)


class _Dispatch(WrappedForward):
    """The module's own forward runs on the tokens that come, with one expert of weight 1 each.

    If that would give another result, the experts come to the tokens instead.
    """

    slot, toggle = "tokens", "expert_parallel"

    def __init__(self, module: nn.Module, axis: SplitAxis) -> None:
        self.signature = inspect.signature(module.forward)
        super().__init__(module)
        self.axis, self.group, self.count = axis, axis.group, len(next(module.parameters()))
        size = self.count // axis.size
        self.experts = range(axis.rank * size, (axis.rank + 1) * size)
        self.sends_tokens = True if families.takes_routed_tokens(module) else None

    @never_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        own: Any = {name: unsharded(p) for name, p in weights_by_expert(self.module).items()}
        if not all(hasattr(each, "to_local") for each in own.values()):  # In metaopt.gathered.
            return self.__wrapped__(*args, **kwargs)
        given = self.signature.bind(*args, **kwargs)
        if self.sends_tokens is None:
            differs = not runs_on_some_experts(self.module, given, self.experts)
            self.sends_tokens = not self.group.largest([differs])[0]
        if not self.sends_tokens:
            reason = "gathers its experts, since it gives another result on some of them"
            note_fallback(self.module, self.toggle, reason)
            with with_tensors(self.module, {name: p.full_tensor() for name, p in own.items()}):
                return self.__wrapped__(*args, **kwargs)
        local, rest = {name: p.to_local() for name, p in own.items()}, given.args[3:]

        def run(tokens: torch.Tensor, experts: torch.Tensor, weights: torch.Tensor) -> Any:
            with only_experts(self.module, local, self.count, self.experts.start):
                return self.__wrapped__(tokens, experts, weights, *rest, **given.kwargs)

        return on_own_rows(lambda *routed: self._send(run, *routed), *given.args[:3])

    def _send(
        self, run: Any, tokens: torch.Tensor, indices: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """Collective. `run` gets the tokens that have come for this rank's experts."""
        if not (tokens.ndim == 2 and indices.ndim == 2 and indices.shape == weights.shape):
            shapes = [tuple(tensor.shape) for tensor in (tokens, indices, weights)]
            raise MetaoptError(
                f"{type(self.module).__name__} must get tokens of shape (n, features), and indices "
                f"and weights of shape (n, k), but got {shapes}."
            )
        experts, order = indices.flatten().sort(stable=True)
        sent, received, local = self._exchange_counts(experts)
        arrived = autograd.all_to_all(tokens[order // indices.shape[1]], self.group, sent, received)

        if not (size := len(arrived)):  # The weights must still get a gradient, as in one process.
            arrived, local = F.pad(arrived, (0, 0, 0, 1)), F.pad(local, (0, 1))
        results = run(arrived, local[:, None], weights.new_ones(len(arrived), 1))[:size]

        returned = autograd.all_to_all(results, self.group, received, sent)
        terms = returned[order.argsort()].view(*indices.shape, returned.shape[-1])
        return (terms * weights[..., None]).sum(1).to(results.dtype)

    def _exchange_counts(self, experts: torch.Tensor) -> tuple[list[int], list[int], torch.Tensor]:
        """Collective. Rows to and from each rank, and the local expert of each row that comes.

        `experts` is sorted. The host waits for the device once, for the sizes of the all-to-all.
        """
        group, ones = self.group, [1] * self.group.size
        bounds = torch.arange(self.count + 1, dtype=experts.dtype, device=experts.device)
        outgoing = torch.searchsorted(experts, bounds).diff().view(group.size, -1)
        incoming = (
            autograd.all_to_all(outgoing, group, ones, ones) if group.has_real_peers else outgoing
        )
        sent, received = torch.stack([outgoing.sum(1), incoming.sum(1)]).tolist()
        if sum(sent) != len(experts):
            stray = int(experts[0] if experts[0] < 0 else experts[-1])
            raise MetaoptError(f"A token goes to expert {stray} of {self.count}.")
        own = torch.arange(outgoing.shape[1], device=experts.device).repeat(group.size)
        return sent, received, own.repeat_interleave(incoming.flatten(), output_size=sum(received))
