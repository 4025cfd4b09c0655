"""Splits experts over the expert axis, and takes each token to its experts and back."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor

from metaopt.errors import MetaoptError
from metaopt.meta.splitting import split_parameter
from metaopt.plugin import Group, Topology, WrappedForward, autograd, substituted, unsharded
from metaopt.torch_private import never_compiled


def split_experts(model: nn.Module, modules: Sequence[nn.Module], topology: Topology) -> None:
    """It sends nothing: every rank has the whole weights, or they are on the meta device."""
    group, mesh = topology.collectives("expert"), topology.mesh_of("expert")
    for module in modules:
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, split_parameter(parameter, mesh, 0))
        _Dispatch(module, group)
    for module in model.modules():
        if hasattr(module, "generate") and hasattr(module, "generation_config"):
            _Generate(module, "generate")
            if hasattr(module, "prepare_inputs_for_generation"):
                _InputsOfFinishedRank(module, "prepare_inputs_for_generation")


class _Dispatch(WrappedForward):
    """The module's own forward runs on the tokens that come, with one expert of weight 1 each."""

    def __init__(self, module: nn.Module, group: Group) -> None:
        self.signature = inspect.signature(module.forward)
        super().__init__(module)
        self.group, self.count = group, len(next(module.parameters()))

    def __reduce__(self) -> NoReturn:
        raise MetaoptError("A split model can't be pickled or copied. Use metaopt.full_state_dict.")

    @never_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = self.signature.bind(*args, **kwargs)
        tokens, indices, weights, *rest = given.args
        own: Any = {name: unsharded(p) for name, p in self.module.named_parameters(recurse=False)}
        if not all(isinstance(each, DTensor) for each in own.values()):  # In metaopt.gathered.
            return self.__wrapped__(*args, **kwargs)
        if not (tokens.ndim == 2 and indices.ndim == 2 and indices.shape == weights.shape):
            raise MetaoptError(
                f"{type(self.module).__name__} must get tokens of shape (n, features), and indices "
                f"and weights of shape (n, k), but got {[tuple(t.shape) for t in given.args[:3]]}."
            )
        experts, order = indices.flatten().sort(stable=True)
        sent, received, local = self._exchange_counts(experts)
        arrived = autograd.all_to_all(tokens[order // indices.shape[1]], self.group, sent, received)

        if not (size := len(arrived)):  # The weights must still get a gradient, as in one process.
            arrived, local = F.pad(arrived, (0, 0, 0, 1)), F.pad(local, (0, 1))
        with self._only_own_experts({name: p.to_local() for name, p in own.items()}):
            ones = weights.new_ones(len(arrived), 1)
            results = self.__wrapped__(arrived, local[:, None], ones, *rest, **given.kwargs)[:size]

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

    @contextlib.contextmanager
    def _only_own_experts(self, local: dict[str, torch.Tensor]) -> Iterator[None]:
        module: Any = self.module
        earlier = vars(module).get("num_experts")
        if earlier is not None:
            module.num_experts = self.count // self.group.size
        try:
            with substituted(module, local):
                yield
        finally:
            if earlier is not None:
                module.num_experts = earlier


class _Generate(WrappedForward):
    """A rank that has finished goes on running forward, since the others need its experts."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs | {"synced_gpus": True})


class _InputsOfFinishedRank(WrappedForward):
    """Such a rank's mask goes on growing while its tokens don't. Only a cache makes up for that."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self.__wrapped__(*args, **kwargs)
        side = "decoder_" if self.module.config.is_encoder_decoder else ""  # type: ignore[union-attr]
        ids, mask = inputs.get(f"{side}input_ids"), inputs.get(f"{side}attention_mask")
        if kwargs.get("use_cache") is False and ids is not None and getattr(mask, "ndim", 0) == 2:
            inputs[f"{side}attention_mask"] = mask[:, : ids.shape[1]]
        return inputs
