"""Python values to JSON and back, with tensors set aside. Decoding builds only the types below."""

from __future__ import annotations

import base64
import collections
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from metaopt.errors import CheckpointError

MAX_DEPTH = 64

_SEQUENCES: dict[str, type] = {"size": torch.Size, "tuple": tuple, "set": set}
_MAPPINGS: dict[str, type] = {"counter": collections.Counter, "dict": dict}


def encode(value: Any, put: Callable[[torch.Tensor], Any], where: str, depth: int = 0) -> Any:
    """`put` stores a tensor and returns its record. `where` names the value in an error."""

    def inner(item: Any, step: object) -> Any:
        return encode(item, put, f"{where}[{step!r}]", depth + 1)

    if depth > MAX_DEPTH:
        raise CheckpointError(f"{where:.60} is nested deeper than the limit of {MAX_DEPTH} levels.")
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {"array": put(torch.from_numpy(np.array(value)))}
    is_tensor = type(value) in (torch.Tensor, torch.nn.Parameter)
    if is_tensor and value.layout is torch.strided and not value.is_quantized:
        return {"tensor": put(value)}
    if isinstance(value, list):
        return [inner(item, index) for index, item in enumerate(value)]
    for tag, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            return {tag: [inner(item, index) for index, item in enumerate(value)]}  # type: ignore[var-annotated, arg-type]
    for tag, kind in _MAPPINGS.items():
        if isinstance(value, kind):
            return {tag: [[inner(k, k), inner(v, k)] for k, v in value.items()]}  # type: ignore[attr-defined]
    raise CheckpointError(
        f"{where} is a {type(value).__name__}, but a checkpoint holds only JSON values and tensors."
    )


def decode(data: Any, get: Callable[[Any], torch.Tensor]) -> Any:
    if isinstance(data, list):
        return [decode(item, get) for item in data]
    if not isinstance(data, dict):
        return data
    ((tag, content),) = data.items()
    if tag == "float":
        return float(content)
    if tag == "bytes":
        return base64.b64decode(content)
    if tag in ("tensor", "array"):
        return get(content) if tag == "tensor" else get(content).numpy()
    items = decode(content, get)
    return _SEQUENCES[tag](items) if tag in _SEQUENCES else _MAPPINGS[tag](dict(items))
