"""Finds in a model's inputs which positions are padding, and which repeat an earlier row's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import nn

from metaopt.plugin import Batch, families, tensors_in

Mask = npt.NDArray[np.bool_]
Numbers = npt.NDArray[np.int64]

_IGNORED = -100
_LABELS = ("labels", "shift_labels")


@dataclass(frozen=True)
class Positions:
    """Of one batch. Each array has a row for each of its rows, and a column for each position."""

    real: Mask
    """Those that the attention mask leaves in."""
    padding: Mask
    """Those that it leaves out, and that predict no label."""
    twins: Numbers
    """Two positions have one number if their rows are the same up to there."""
    copies: Numbers
    """The same, but a row's last common position has its own, so that it can be compared."""
    device: torch.device

    @property
    def kinds_of_padding(self) -> str:
        """A model may bear one kind and not another, as a recurrent one bears only the first."""
        later = np.maximum.accumulate(~self.padding[:, ::-1], axis=1)[:, ::-1]
        kinds = {
            "trailing": self.padding & ~later,
            "leading": self.padding & later,
            "predicting": ~self.padding & ~self.real,
        }
        return " ".join(kind for kind, where in kinds.items() if where.any())


def read_positions(
    model: nn.Module, inputs: Mapping[str, Any], removes_padding: bool, shares: bool
) -> Positions | None:
    """The host waits for the device once. `None` if the inputs do not tell."""
    tensors = {name: value for name, value in inputs.items() if type(value) is torch.Tensor}
    grids = {name: t for name, t in tensors.items() if t.ndim == 2 and name not in _LABELS}
    tokens = (t for name, t in grids.items() if "mask" not in name and not t.is_floating_point())
    ids, mask = grids.get("input_ids", next(tokens, None)), grids.get("attention_mask")
    shares = shares and ids is not None and len(ids) > 1 and "inputs_embeds" not in tensors
    like = ids if shares else mask if removes_padding else None
    if like is None or like.is_meta or not like.numel():
        return None
    if mask is not None and mask.shape != like.shape:
        return None
    labels = {n: tensors[n] for n in _LABELS if n in tensors and tensors[n].shape == like.shape}
    keys = _keys(model, inputs, like) if shares else []
    planes = [torch.ones_like(like) if mask is None else mask != 0, *keys]
    planes += [each != _IGNORED for each in labels.values()]
    real, *read = (
        torch.stack([plane.to(like.device, torch.int64) for plane in planes]).cpu().numpy()
    )

    real = real.astype(bool)
    labelled = np.any(read[len(keys) :], axis=0) if labels else real
    needed = real | labelled | (not removes_padding)
    if "shift_labels" not in labels:
        needed[:, :-1] |= labelled[:, 1:]
    own = np.arange(real.size).reshape(real.shape)
    twins, copies = (
        _common_prefixes(np.stack([real, *read[: len(keys)]], -1)) if keys else (own, own)
    )
    twins, copies = (np.where(real, each, real.size + own) for each in (twins, copies))
    return Positions(real, ~needed, twins, copies, like.device)


def _keys(model: nn.Module, inputs: Mapping[str, Any], ids: torch.Tensor) -> list[torch.Tensor]:
    """Integers in the shape of `ids`, in which two rows must agree. Empty if that is not known."""
    keys, others = [], dict[str, Any]()
    for name, value in inputs.items():
        if name in _LABELS or families.is_only_for_head(name):
            continue
        is_whole = type(value) is torch.Tensor and not value.is_floating_point()
        if is_whole and value.ndim in (2, 3) and value.shape[-2:] == ids.shape:
            keys += value.reshape(-1, *ids.shape).unbind()
        elif not (torch.is_tensor(value) and (not value.ndim or len(value) == 1 == value.ndim - 1)):
            others[name] = value
    if not (tensors := tensors_in(others)) and not any(type(v) is list for v in others.values()):
        return keys
    batch = Batch((), {"input_ids": ids, **others}, None, None, model=model)
    if batch.obstacle or any(type(t) is not torch.Tensor or t.requires_grad for t in tensors):
        return []
    rows = (batch.select(slice(row, row + 1)).kwargs for row in range(len(ids)))
    prints = [_fingerprint({**row, "input_ids": None}, ids.device) for row in rows]
    return [*keys, torch.stack(prints)[:, None].expand_as(ids)]


def _fingerprint(inputs: Any, device: torch.device) -> torch.Tensor:
    """A number that is the same for equal inputs, such as a row's images, and else differs."""
    flat = [
        t.flatten().to(device, torch.float64).nan_to_num(0.5, 1e9, -1e9) for t in tensors_in(inputs)
    ]
    values = torch.cat([torch.ones(1, dtype=torch.float64, device=device), *flat]).asinh()
    weights = torch.arange(len(values), dtype=torch.float64, device=device).cos()
    return ((values + 1) * weights).sum().view(torch.int64)


def _common_prefixes(keys: Numbers) -> tuple[Numbers, Numbers]:
    """In sorted order, a row has its longest common prefix with the row before it."""
    rows, length = keys.shape[:2]
    order = np.array(sorted(range(rows), key=lambda row: keys[row].tobytes()))
    is_equal = (keys[order[1:]] == keys[order[:-1]]).all(-1)
    common = np.r_[0, np.minimum.accumulate(is_equal, axis=1).sum(1)][:, None]
    columns = np.arange(length)

    def numbers(lengths: Numbers) -> Numbers:
        first = np.maximum.accumulate(np.where(columns < lengths, 0, np.arange(rows)[:, None]))
        return (first * length + columns)[np.argsort(order)]  # type: ignore[no-any-return]

    return numbers(common), numbers(common - 1)
