"""BatchNorm over the rows of all the ranks of a replica."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from metaopt.optim.norms import widened
from metaopt.plugin import (
    Context,
    Group,
    ModelTier,
    Refusal,
    Topology,
    WrappedForward,
    exchange_gradient,
    register,
)
from metaopt.torch_private import never_compiled

_LAYERS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


@register
class SyncBatchNorm(ModelTier):
    """BatchNorm layers take their statistics from the micro-batches of all the ranks of a replica.

        μ = Σᵣ nᵣ·μᵣ / Σᵣ nᵣ        σ² = Σᵣ nᵣ·(σᵣ² + (μᵣ − μ)²) / Σᵣ nᵣ

    So outputs, gradients and running statistics are those of one process on all the rows. Batches
    may be unequal or empty, but in training every rank must call the same layers.
    """

    name = "sync_batch_norm"
    order = 30

    @classmethod
    def can_apply(cls, context: Context) -> bool | Refusal:
        if not _layers_in(context.model):
            return Refusal("the model has no BatchNorm layer.")
        if context.axis_size("pipeline", "context") > 1:
            return Refusal(
                "a layer sees only a part of each rank's batch at a time in this layout."
            )
        return True

    @classmethod
    def advice(cls, context: Context) -> str | None:
        is_split = context.axis_size("data") > 1 and _layers_in(context.model)
        return "each rank's BatchNorm sees only its own rows" if is_split else None

    @classmethod
    def notes(cls, context: Context) -> list[str]:
        return [f"{len(_layers_in(context.model))} layers, over {context.axis_size('data')} ranks"]

    @classmethod
    def transform_model(cls, model: nn.Module, topology: Topology, context: Context) -> None:
        for layer in _layers_in(model):
            if type(layer).forward is nn.SyncBatchNorm.forward:
                _AsPlainLayer(layer)

    def setup(self) -> None:
        self.statistics_to_keep: dict[nn.Module, dict[str, torch.Tensor]] = {}
        """A rank that repeats a batch gets its buffers back as they were, but these must move."""
        if self.job.topology.size("data") > 1:
            for layer in _layers_in(self.model):
                _Synchronized(layer, self)

    def step(self) -> None:
        while self.statistics_to_keep:
            layer, statistics = self.statistics_to_keep.popitem()
            for name, values in statistics.items():
                layer.get_buffer(name).copy_(values)
        self.inner.step()


def _layers_in(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, _LAYERS)]


class _AsPlainLayer(WrappedForward):
    """torch's own synchronised layer takes only CUDA tensors."""

    slot, toggle = "layer", "sync_batch_norm"

    def __call__(self, input: torch.Tensor) -> Any:
        return nn.BatchNorm1d.forward(self.module, input)  # type: ignore[arg-type]


class _Synchronized(WrappedForward):
    """The layer's own forward runs, since a subclass may add to it."""

    slot, toggle = "layer", "sync_batch_norm"

    def __init__(self, layer: nn.Module, member: SyncBatchNorm) -> None:
        super().__init__(layer)
        self.member = member

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.without("member")

    @never_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer, job = self.module, self.member.job
        if not layer.training:
            return self.__wrapped__(*args, **kwargs)
        with _AcrossRanks(job.topology.collectives("data"), counts=not job.is_replaying):
            output = self.__wrapped__(*args, **kwargs)
        if job.is_replaying:
            buffers = layer.named_buffers(recurse=False)
            self.member.statistics_to_keep[layer] = {name: b.clone() for name, b in buffers}
        return output


class _AcrossRanks(TorchFunctionMode):
    def __init__(self, group: Group, counts: bool) -> None:
        self._group, self._counts = group, counts

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (self._batch_norm if function is F.batch_norm else function)(*args, **kwargs or {})

    @never_compiled
    def _batch_norm(
        self,
        input: torch.Tensor,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        weight: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Any:
        if not training:
            return F.batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
        count, mean, variance = _statistics(
            input.detach()[: self._counts * len(input)], self._group
        )
        if running_mean is not None and running_var is not None:
            rate = (count > 1).to(running_mean.dtype) * momentum
            unbiased = variance * count / (count - 1).clamp(min=1)
            running_mean.data.lerp_(mean.to(rate.dtype), rate)
            running_var.data.lerp_(unbiased.to(rate.dtype), rate)
        statistics = count.clamp(min=1), mean, (variance + eps).rsqrt()
        return _Normalize.apply(input, weight, bias, *statistics, self._group, self._counts)  # type: ignore[no-untyped-call]


def _statistics(rows: torch.Tensor, group: Group) -> tuple[torch.Tensor, ...]:
    """Collective. Each channel's number of values on all ranks, their mean and their variance."""
    table = rows.new_zeros(group.size, 3, rows.shape[1], dtype=widened(rows.dtype))
    if rows.numel():
        variance, mean = torch.var_mean(rows.to(table.dtype), _other_dims(rows), correction=0)
        own = table[group.rank]
        own[0], own[1], own[2] = rows.numel() // rows.shape[1], mean, variance
    group.gather_rows(table.flatten(1))
    counts, means, variances = table.unbind(1)
    shares = counts / (count := counts.sum(0)).clamp(min=1)
    mean = (shares * means).sum(0)
    return count, mean, (shares * (variances + (means - mean).square())).sum(0)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, *rest: Any) -> torch.Tensor:
        weight, bias, count, mean, inverse_std, ctx.group, ctx.counts = rest
        ctx.save_for_backward(input, weight, count, mean, inverse_std)
        scale = inverse_std if weight is None else inverse_std * weight
        output = (input - _by_channel(mean, input)).mul_(_by_channel(scale, input))
        return (output if bias is None else output.add_(_by_channel(bias, input))).to(input.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    @never_compiled
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        input, weight, count, mean, inverse_std = ctx.saved_tensors
        normal = (input - _by_channel(mean, input)).mul_(_by_channel(inverse_std, input))
        gradient = gradient.to(normal.dtype) if ctx.counts else torch.zeros_like(normal)
        sums = torch.stack([each.sum(_other_dims(input)) for each in (gradient * normal, gradient)])
        gradients = [None, *sums]
        if ctx.needs_input_grad[0]:
            totals = exchange_gradient(ctx.group.all_reduce, sums.clone(), ctx.group)
            slope, shift = totals / count * ctx.counts
            scale = inverse_std if weight is None else inverse_std * weight
            centred = gradient - normal.mul_(_by_channel(slope, input)) - _by_channel(shift, input)
            gradients[0] = centred.mul_(_by_channel(scale, input))
        wanted = [
            g if needs else None
            for g, needs in zip(gradients, ctx.needs_input_grad[:3], strict=True)
        ]
        return *wanted, *[None] * 5


def _other_dims(tensor: torch.Tensor) -> list[int]:
    return [0, *range(2, tensor.ndim)]


def _by_channel(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return values.view(-1, *[1] * (like.ndim - 2))
