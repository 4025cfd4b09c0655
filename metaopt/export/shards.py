"""Safetensors files, named and cut as transformers does, that take one tensor at a time.

The library writes a file only from all of its tensors at once. But their shapes fix the header,
so here each tensor goes to its place in the file as it arrives.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from metaopt.errors import CheckpointError

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARD = r"model-\d{5}-of-\d{5}\.safetensors"


class ShardFiles:
    """Writes the index and the headers for tensors like `stand_ins`, and then takes the values."""

    def __init__(
        self,
        folder: Path,
        stand_ins: Mapping[str, torch.Tensor],
        limit: int,
        parameters: int,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        self._stand_ins, self._metadata = stand_ins, {**(metadata or {}), "format": "pt"}
        self._places: dict[str, tuple[Path, int]] = {}
        sizes = {name: tensor.nbytes for name, tensor in stand_ins.items()}
        shards = cut_into_shards(sizes, limit)
        if len(shards) == 1:
            self._start_file(folder / SINGLE, shards[0])
            return
        for number, names in enumerate(shards, 1):
            self._start_file(folder / f"model-{number:05}-of-{len(shards):05}.safetensors", names)
        index = {
            "metadata": {"total_parameters": parameters, "total_size": sum(sizes.values())},
            "weight_map": {name: path.name for name, (path, _) in self._places.items()},
        }
        (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")

    def _start_file(self, path: Path, names: list[str]) -> None:
        header: dict[str, Any] = {"__metadata__": self._metadata}
        end = 0
        # The widest dtypes come first, so that every tensor is aligned.
        for name in sorted(names, key=lambda name: (-self._stand_ins[name].itemsize, name)):
            tensor = self._stand_ins[name]
            start, end = end, end + tensor.nbytes
            header[name] = {
                "dtype": _dtype_code(tensor.dtype),
                "shape": tensor.shape,
                "data_offsets": [start, end],
            }
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        first = path.write_bytes(len(text).to_bytes(8, "little") + text)
        self._places |= {name: (path, first + header[name]["data_offsets"][0]) for name in names}

    def write(self, name: str, tensor: torch.Tensor) -> None:
        expected = self._stand_ins[name]
        if (tensor.shape, tensor.dtype) != (expected.shape, expected.dtype):
            raise CheckpointError(
                f"{name} was gathered as {tensor.dtype} {tuple(tensor.shape)}, but the model has "
                f"it as {expected.dtype} {tuple(expected.shape)}."
            )
        path, offset = self._places[name]
        with path.open("r+b") as file:
            file.seek(offset)
            if tensor.numel():
                file.write(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def cut_into_shards(sizes: Mapping[str, int], limit: int) -> list[list[str]]:
    """The names in each file. A tensor above the limit gets its own, ahead of the open one."""
    shards: list[list[str]] = []
    current: list[str] = []
    used = 0
    for name, size in sizes.items():
        if size > limit:
            shards.append([name])
            continue
        if used + size > limit:
            shards.append(current)
            current, used = [], 0
        current.append(name)
        used += size
    return [*shards, current] if current or not shards else shards


@functools.cache
def _dtype_code(dtype: torch.dtype) -> str:
    """The format's name for a dtype, as the library writes it."""
    [(_, entry)] = safetensors.deserialize(  # type: ignore[no-untyped-call]
        safetensors.torch.save({"": torch.empty(1, dtype=dtype)})
    )
    return str(entry["dtype"])
