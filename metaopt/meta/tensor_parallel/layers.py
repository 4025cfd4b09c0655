"""The forward of each style. A layer's own forward runs on this rank's part of its parameters."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from metaopt.errors import MetaoptError
from metaopt.meta.tensor_parallel.axis import TensorAxis
from metaopt.meta.tensor_parallel.logits import SplitLogits
from metaopt.meta.tensor_parallel.plan import Style
from metaopt.plugin import WrappedForward, autograd, substituted, unsharded
from metaopt.torch_private import keep_out_of_graphs, never_compiled


class SplitForward(WrappedForward):
    def __init__(self, module: nn.Module, axis: TensorAxis) -> None:
        super().__init__(module)
        self.axis, self.group = axis, axis.group
        own = module.named_parameters(recurse=False)
        self.dims = {name: axis.dims[p] for name, p in own if p in axis.dims}
        """Along which each of its split parameters is split."""
        # torch's transformer layers read their children's weights directly, unless one has a hook.
        module.register_forward_pre_hook(_do_nothing)

    @never_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def run_locally(self, x: torch.Tensor, **instead: torch.Tensor | None) -> torch.Tensor:
        own = self.module.named_parameters(recurse=False)
        local = {name: self._local(name, p) for name, p in own if name in self.dims}
        with substituted(self.module, local | instead):
            return self.__wrapped__(x)  # type: ignore[no-any-return]

    def _local(self, name: str, parameter: torch.Tensor) -> torch.Tensor:
        if isinstance(parameter := unsharded(parameter), DTensor):
            return parameter.to_local()
        return parameter.chunk(self.group.size, self.dims[name])[self.group.rank]  # It is gathered.

    def gather_features(self, y: torch.Tensor) -> torch.Tensor:
        sizes = [y.shape[-1]] * self.group.size
        return autograd.all_gather(y, self.group, -1, sizes, replicated=True)


class Colwise(SplitForward):
    def __init__(
        self, module: Any, axis: TensorAxis, name: str, style: Style, parts: int, is_head: bool
    ) -> None:
        super().__init__(module, axis)
        self.name, self.style, self.parts, self.is_head = name, style, parts, is_head
        if is_head:  # The shape of its logits is not that of their memory.
            keep_out_of_graphs(SplitLogits)
        if hasattr(module, "nf"):  # Conv1D shapes its output by it.
            module.nf //= self.group.size

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        y = self.run_locally(self.axis.shared_input(input))
        if self.style.is_closed:
            if self.is_head and y.requires_grad:
                return SplitLogits.of(y, self.group)
            return self.gather_features(y)
        self.axis.enter(self.name, self.module.training)
        return self._deal_out(y) if self.parts > 1 else y

    def _deal_out(self, y: torch.Tensor) -> torch.Tensor:
        """From one run of the packed features to a slice of each projection.

        The weight is split plainly, so that it is what its DTensor says it is. Of the `parts` × n
        slices, rank r has computed those from r × `parts` on, and needs every n-th from r on.
        """
        n, rank, parts = self.group.size, self.group.rank, self.parts
        targets = [(rank * parts + index) % n for index in range(parts)]
        sources = [(rank + index * n) // parts for index in range(parts)]
        slices = y.chunk(parts, -1)
        outgoing = torch.stack([slices[i] for i in sorted(range(parts), key=targets.__getitem__)])
        counts = [[ranks.count(r) for r in range(n)] for ranks in (targets, sources)]
        return torch.cat(autograd.all_to_all(outgoing, self.group, *counts).unbind(), -1)


class Rowwise(SplitForward):
    def __init__(
        self, module: Any, axis: TensorAxis, name: str, style: Style, scatters: bool
    ) -> None:
        super().__init__(module, axis)
        self.name, self.style, self.scatters = name, style, scatters
        self.width = module.weight.shape[isinstance(module, nn.Linear)] // self.group.size

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        axis, x, bias = self.axis, input, getattr(self.module, "bias", None)
        if self.style.is_closed:
            sizes = [self.width] * self.group.size
            x = autograd.scatter(axis.whole(x), self.group, -1, sizes, replicated=True)
        elif x.shape[-1] != self.width:
            raise MetaoptError(
                f"{self.name} is 'rowwise' and takes {self.width} features on each rank, but got "
                f"{x.shape[-1]}. Make the layers before it 'colwise', or it 'rowwise_split_input'."
            )
        axis.leave()
        partial = self.run_locally(x, **({} if bias is None else {"bias": torch.zeros_like(bias)}))
        if not (self.scatters and partial.shape[1:-1] == (axis.sequence_length,)):
            y = autograd.sum_partial(partial, self.group)
            return y if bias is None else y + bias.to(y.dtype)
        split = axis.scatter(partial, replicated=False)
        if bias is None:
            return split
        y = axis.local(split) + autograd.sum_gradient(bias, self.group).to(split.dtype)
        return axis.from_local(y, axis.sequence_length)


class VocabularyEmbedding(SplitForward):
    """Each rank looks up the ids that fall in its rows, and gives 0 for the others."""

    def __init__(self, module: Any, axis: TensorAxis) -> None:
        super().__init__(module, axis)
        rows = module.num_embeddings // self.group.size
        self.rows = range(self.group.rank * rows, (self.group.rank + 1) * rows)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        embedding: Any = self.module
        rows, padding = self.rows, embedding.padding_idx
        # An id that no rank has stays out of range, so that the lookup fails as it should.
        is_valid = (input >= 0) & (input < embedding.num_embeddings)
        elsewhere = ((input < rows.start) | (input >= rows.stop)) & is_valid
        is_own = padding is not None and padding in rows
        embedding.padding_idx = padding - rows.start if is_own else None
        try:
            y = self.run_locally((input - rows.start).masked_fill(elsewhere, 0))
        finally:
            embedding.padding_idx = padding
        return autograd.sum_partial(y.masked_fill(elsewhere[..., None], 0), self.group)


class FeatureEmbedding(SplitForward):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.gather_features(self.run_locally(input))


class SumsGradient(SplitForward):
    """A module that is whole on every rank, but sees only that rank's heads or positions."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        own = self.module.named_parameters(recurse=False)
        summed = {name: autograd.sum_gradient(p, self.group) for name, p in own}
        with substituted(self.module, summed):
            return self.__wrapped__(*args, **kwargs)


def _do_nothing(*_: Any) -> None:
    pass
