"""Runs each block on one rank's positions. The model's code around the blocks sees all of them.

So masks, positions and packed documents are whatever the model makes of the whole sequence.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from metaopt import torch_private
from metaopt.errors import MetaoptError
from metaopt.meta.context_parallel.attention import adapt_attention
from metaopt.meta.context_parallel.sequence import Sequence, Unjoined
from metaopt.plugin import (
    ForkedGenerators,
    Group,
    Placeholder,
    WrappedForward,
    full_float32,
    map_tensors,
    recorded_outputs,
    tensors_in,
)


class CutBlock(WrappedForward):
    """Its first call also runs on the whole sequence, to check that cutting changes nothing."""

    def __init__(self, module: nn.Module, name: str, group: Group, is_last: bool) -> None:
        self.names = list(inspect.signature(module.forward).parameters)
        super().__init__(module)
        self.name, self.group, self.is_last = name, group, is_last
        self.cut_attention = adapt_attention(module)
        self.dims: dict[tuple[str, int], int | None] = {}
        """For each tensor of each argument, the dimension of the positions."""
        self.is_checked = not group.has_real_peers

    def __reduce__(self) -> NoReturn:
        raise MetaoptError("A split model can't be pickled or copied. Use metaopt.full_state_dict.")

    @torch_private.pausing_compiler
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hidden = tensors_in((args, kwargs))[0]
        if hidden.ndim != 3:
            raise MetaoptError(
                f"Under context_parallel, the first input of {self.name} must have the shape "
                f"(batch, positions, features), but has {tuple(hidden.shape)}."
            )
        if any(map(_is_cache, (*args, *kwargs.values()))):
            if not (torch.is_grad_enabled() or self.module.training):  # As in generation.
                return self._run_whole(args, kwargs)
            args = tuple(None if _is_cache(each) else each for each in args)
            kwargs = {key: None if _is_cache(each) else each for key, each in kwargs.items()}
        if not self.is_checked:
            self._check(hidden, args, kwargs)
        return self._run_cut(hidden, args, kwargs, joins=self.is_last)

    def _run_whole(self, args: Any, kwargs: Any) -> Any:
        args, kwargs = map_tensors(Placeholder.resolve, (args, kwargs))
        return self.__wrapped__(*args, **kwargs)

    def _run_cut(self, hidden: torch.Tensor, args: Any, kwargs: Any, joins: bool) -> Any:
        if hidden.shape[1] < self.group.size:
            return self._run_whole(args, kwargs)
        sequence, generators = (
            Sequence(hidden.shape[1], self.group),
            ForkedGenerators(hidden.device),
        )
        names = [*self.names, *map(str, range(len(args)))]
        args = [self._cut(name, arg, sequence) for name, arg in zip(names, args, strict=False)]
        kwargs = {name: self._cut(name, arg, sequence) for name, arg in kwargs.items()}
        logits = recorded_outputs().get("router_logits", [])
        earlier = len(logits)
        with self.cut_attention(sequence), generators.stream(self.group.rank):
            output = torch_private.resuming_compiler(self.__wrapped__, args, kwargs)
        if generators.has_drawn:
            generators.advance()
        for index in range(earlier, len(logits)):  # The auxiliary loss couples all tokens.
            own = logits[index].reshape(len(hidden), sequence.size, -1)
            logits[index] = sequence.join(own).view(-1, *logits[index].shape[1:])

        def as_whole(own: Any) -> torch.Tensor:
            if own.ndim != 3 or own.shape[:2] != (len(hidden), sequence.size):
                return own  # type: ignore[no-any-return]
            own = own.full_tensor() if hasattr(own, "full_tensor") else own
            return sequence.join(own) if joins else Unjoined.of(own, sequence)

        return map_tensors(as_whole, output)

    def _cut(self, name: str, argument: Any, sequence: Sequence) -> Any:
        """Attention sees all positions, so its masks and biases stay whole."""
        places = iter(range(len(tensors_in(argument))))

        def cut(tensor: torch.Tensor) -> torch.Tensor:
            if (key := (name, next(places))) not in self.dims:
                stays = any(word in name for word in ("mask", "bias", "cu_seq"))
                self.dims[key] = None if stays else _dim_of_positions(tensor, sequence.length)
            dim = self.dims[key]
            if dim is None or tensor.shape[dim : dim + 1] != (sequence.length,):
                return Placeholder.resolve(tensor)
            return sequence.cut(tensor, dim)

        return map_tensors(cut, argument)

    def _check(self, hidden: torch.Tensor, args: Any, kwargs: Any) -> None:
        """Collective."""
        self.is_checked = True
        with self._as_trial(), full_float32():
            expected = tensors_in(self._run_whole(args, kwargs))
            found = tensors_in(self._run_cut(hidden, args, kwargs, joins=True))
            start = Placeholder.resolve(hidden)
            is_half = hidden.itemsize < 4 or torch.is_autocast_enabled(hidden.device.type)
            for one, other in zip(expected, found, strict=True):
                one = one.full_tensor() if hasattr(one, "full_tensor") else one
                if not _agree(one, other, start, rounding=2**-7 if is_half else 2**-20):
                    raise MetaoptError(
                        f"{self.name} gives another result on a part of the sequence, so it can't "
                        "run under context_parallel. A block may mix positions only in "
                        "scaled_dot_product_attention, nn.MultiheadAttention or transformers' "
                        "attention interface, and must get positions and masks as arguments."
                    )

    @contextlib.contextmanager
    def _as_trial(self) -> Iterator[None]:
        """With no dropout, and no trace in what the model records or autocast keeps."""
        modes = {module: module.training for module in self.module.modules()}
        recorded = [(entries, len(entries)) for entries in recorded_outputs().values()]
        caches = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            for module in modes:
                module.training = False
            with torch.no_grad():
                yield
        finally:
            torch.set_autocast_cache_enabled(caches)
            for module, mode in modes.items():
                module.training = mode
            for entries, length in recorded:
                del entries[length:]


def _dim_of_positions(tensor: torch.Tensor, length: int) -> int | None:
    """Tables of two dimensions have a row for each position, and indices one for each sample."""
    dims = {1: [0], 2: [0] if tensor.is_floating_point() else [1], 3: [1], 4: [2, 1]}
    return next((dim for dim in dims.get(tensor.ndim, ()) if tensor.shape[dim] == length), None)


def _agree(expected: Any, found: Any, start: torch.Tensor, rounding: float) -> bool:
    """Means, since rounding may send a few tokens to other experts."""
    if expected.shape != found.shape:
        return False
    if expected.shape != start.shape:
        return True
    gap, size, change = (
        each.float().nan_to_num(0, 0, 0).abs().mean()
        for each in (found - expected, expected, expected - start)
    )
    return bool(gap <= rounding * (size + 8 * change))


def _is_cache(value: object) -> bool:
    return hasattr(type(value), "get_seq_length")
