"""Which rows of a batch each tensor belongs to, and whether a loss treats each row by itself."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import nn

from metaopt.model.families.transformers_images import Bounds, compares_rows, media_bounds
from metaopt.model.forward import map_tensors, tensors_in

_PARALLEL = 1e-3
"""Two gradients point the same way if their angle, in radians, is at most this."""

_slice = ContextVar[range | None]("rows", default=None)


@contextlib.contextmanager
def in_slice(rows: range | None) -> Iterator[None]:
    """Around the call of a block that gets only these rows of the batch.

    `None` stands for all, and an empty range for values that are none of the batch's.
    """
    token = _slice.set(rows)
    try:
        yield
    finally:
        _slice.reset(token)


def rows_of_slice() -> range | None:
    """The rows of the batch that the running block has got, or `None` for all."""
    return _slice.get()


class Rows:
    """The rows of a model's arguments and of their targets."""

    def __init__(
        self, model: nn.Module | None, args: Any, kwargs: Mapping[str, Any], targets: Any
    ) -> None:
        self._values = args, dict(kwargs), targets
        self._media = media_bounds(model, kwargs)
        others = {name: value for name, value in kwargs.items() if name not in self._media}
        self._tensors = [t for t in tensors_in((args, others, targets)) if t.ndim]
        self._ids = ids if torch.is_tensor(ids := kwargs.get("input_ids")) else None
        first = self._ids if self._ids is not None else next(iter(self._tensors), ())
        self.count = len(first)
        self.obstacle = self._find_obstacle(model)
        """Why the batch can't be cut, if it can't."""

    def select(self, rows: slice) -> tuple[Any, dict[str, Any], Any]:
        """The arguments and targets of these rows. What all rows share stays whole."""
        args, kwargs, targets = self._values
        start, stop, _ = rows.indices(self.count)

        def cut(tensor: torch.Tensor) -> torch.Tensor:
            dim = self._dim_of(tensor)
            return tensor if dim is None else tensor.narrow(dim, start, stop - start)

        def own(name: str, value: Any) -> Any:
            bounds: Bounds | None = self._media.get(name)
            return (
                map_tensors(cut, value) if bounds is None else value[bounds[start] : bounds[stop]]
            )

        selected = {name: own(name, value) for name, value in kwargs.items()}
        kept = {k: v for k, v in selected.items() if k not in self._media or len(v)}
        return map_tensors(cut, args), kept, map_tensors(cut, targets)

    def _dim_of(self, tensor: torch.Tensor) -> int | None:
        text = None if self._ids is None or tensor.is_floating_point() else self._ids.shape
        if tensor.shape[1:] == text != tensor.shape[:2]:
            return 1  # Positions in time, height and width.
        return 0 if tensor.shape[:1] == (self.count,) else None

    def _find_obstacle(self, model: nn.Module | None) -> str | None:
        if compares_rows(model):
            return "the model compares each row with the others"
        if unknown := [name for name, bounds in self._media.items() if bounds is None]:
            return f"it is not known to which rows {unknown[0]} belongs"
        by_row = [tensor for tensor in self._tensors if self._dim_of(tensor) is not None]
        inner = {size for tensor in by_row for size in tensor.shape[1:]}
        for tensor in self._tensors:  # All rows may share a mask, or a table of positions.
            is_shared = len(tensor) == 1 or (tensor.ndim <= 2 and inner >= set(tensor.shape))
            if self._dim_of(tensor) is None and not is_shared:
                return "it is not known to which rows a tensor of another length belongs"
        args, kwargs, targets = self._values
        for value in (*args, *kwargs.values(), *_members(targets)):
            is_list = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim)
            if is_list and len(value) == self.count > 1:
                return "a list may have an item for each row"
        return None


def _members(targets: Any) -> list[Any]:
    if isinstance(targets, Mapping):
        return list(targets.values())
    return list(targets) if isinstance(targets, tuple | list) and tensors_in(targets) else [targets]


def pairs_rows(loss_fn: Callable[[Any, Any], Any], output: Any, targets: Any, rows: int) -> bool:
    """Whether a loss of these rows depends on which other rows are in the batch.

    It is tried on random outputs, alone and beside as many others. So neither the weights nor the
    precision decide. If each row counts by itself, the gradients differ only in their scale.
    """
    has_square = any(tensor.shape == (rows, rows) for tensor in tensors_in(output))
    # With twice the rows, a score for each pair is out of range, which a GPU does not survive.
    device = torch.device("cpu") if has_square else None
    try:
        alone, beside = (_gradient(loss_fn, output, targets, rows, n, device) for n in (1, 2))
    except Exception:  # It needs rows that it was not given.
        return True
    if not (alone.isfinite().all() or beside.isfinite().all()):
        return False  # These rows have no labels.
    scale = (alone @ beside) / (alone @ alone).clamp_min(torch.finfo(alone.dtype).tiny)
    return not bool((beside - scale * alone).norm() <= _PARALLEL * beside.norm())


def _other_values(tensor: torch.Tensor) -> torch.Tensor:
    """Targets for further rows, with another mean. 0 and 1 are valid for any label or mask."""
    draws = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    draws = draws.to(tensor.device)
    if tensor.is_floating_point():
        return (0.1 + 0.8 * draws).to(tensor.dtype)
    is_changed = (draws >= draws.median()) & (tensor >= 0) if tensor.numel() else draws > 0
    return torch.where(is_changed, (tensor == 0).to(tensor.dtype), tensor)


def _gradient(
    loss_fn: Any, output: Any, targets: Any, rows: int, copies: int, device: torch.device | None
) -> torch.Tensor:
    """With respect to the first copy's outputs, which are the same for any number of copies."""
    probes: list[torch.Tensor] = []

    def probe(tensor: torch.Tensor) -> torch.Tensor:
        if not (tensor.ndim and len(tensor) % rows == 0 and tensor.is_floating_point()):
            return repeated(tensor)
        dtype, place = torch.promote_types(tensor.dtype, torch.float32), device or tensor.device
        generator = torch.Generator(place).manual_seed(len(probes))
        draws = [  # Within the range of probabilities, so that any loss takes them.
            torch.empty(tensor.shape, dtype=dtype, device=place).uniform_(
                0.1, 0.9, generator=generator
            )
            for _ in range(copies)
        ]
        probes.append(draws[0].requires_grad_())
        return torch.cat(draws)

    def repeated(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.detach().to(device or tensor.device)
        if copies == 1 or not tensor.ndim or len(tensor) % rows:
            return tensor
        return torch.cat([tensor, _other_values(tensor)])

    with torch.enable_grad():
        loss = loss_fn(map_tensors(probe, output), map_tensors(repeated, targets))[0]
    found = (
        torch.autograd.grad(loss, probes, allow_unused=True)
        if probes and loss.requires_grad
        else ()
    )
    parts = [gradient.flatten() for gradient in found if gradient is not None]
    return torch.cat(parts) if parts else torch.zeros(1)
