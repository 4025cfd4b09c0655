"""What is computed from sharded parameters alone."""

from __future__ import annotations

from typing import Any

import torch

from metaopt import torch_private


class WholeTensor(torch.Tensor):
    """A plain tensor with DTensor's two ways out, for code like `p.norm().full_tensor()`.

    An operation that involves any other tensor gives a plain one.
    """

    def full_tensor(self) -> torch.Tensor:
        return self.as_subclass(torch.Tensor)

    to_local = full_tensor

    def __format__(self, spec: str) -> str:
        return format(self.full_tensor(), spec)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.full_tensor())

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().as_subclass(torch.Tensor).clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().as_subclass(torch.Tensor).__reduce_ex__(protocol)

    @classmethod
    @torch_private.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (cls, torch.Tensor) for kind in types):
            return NotImplemented
        is_alone = all(
            type(tensor) is cls for tensor in torch_private.tensor_leaves((args, kwargs))
        )
        base: Any = super() if is_alone else torch.Tensor
        return base.__torch_function__(func, (), args, kwargs)
