"""Lists the tensors in a file or a folder of weights. It reads headers and no values."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import safetensors
import torch

from metaopt import torch_private
from metaopt.errors import CheckpointError
from metaopt.parameters.loading.stored import FileOrigin, StoredTensor

STANDARD_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
"""`from_pretrained` takes the first of these that a folder has."""

_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


def files_of(path: Path) -> list[Path]:
    """A file, or all safetensors files of a folder. Those that an index names come last."""
    index = path / STANDARD_NAMES[1]
    named = files_in_index(index) if index.is_file() else []
    return [*sorted(set(path.glob("*.safetensors")) - set(named)), *named] or [path]


def standard_files_of(folder: Path) -> list[Path]:
    """Those that `from_pretrained` reads. Empty if it would find none."""
    for path in (folder / name for name in STANDARD_NAMES):
        if os.path.lexists(path):
            return files_in_index(path) if path.suffix == ".json" else [path]
    return []


def files_in_index(index: Path) -> list[Path]:
    entries = read_json(index).get("weight_map")
    if not isinstance(entries, dict) or {type(name) for name in entries.values()} != {str}:
        raise CheckpointError(f"{index} has no weight_map from the names of tensors to files.")
    names = sorted(set(entries.values()))
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise CheckpointError(f"{index} names {name!r:.200}, which is outside its folder.")
    return [index.parent / name for name in names]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} can't be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} holds a {type(content).__name__}, not a JSON object.")
    return content


def tensors_in(files: list[Path]) -> dict[str, StoredTensor]:
    """Of two with one key, the later file's counts."""
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        is_pickle = file.name.startswith("pytorch_model") and file.suffix == ".bin"
        tensors |= _in_pickle(file) if is_pickle else _in_safetensors(file)
    return tensors


def _in_safetensors(path: Path) -> dict[str, StoredTensor]:
    try:
        # The library checks the header against the file, but does not say where a tensor lies.
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"{path} can't be read as safetensors: {error}") from None
    header.pop("__metadata__", None)
    tensors = {}
    for key, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise CheckpointError(f"{path} has {key} as {entry['dtype']}, which can't be loaded.")
        view = torch.empty(entry["shape"], dtype=_DTYPES[entry["dtype"]], device="meta")
        origin = FileOrigin(path, 8 + length + entry["data_offsets"][0])
        tensors[key] = StoredTensor.of(origin, view)
    return tensors


def _in_pickle(path: Path) -> dict[str, StoredTensor]:
    tensors = {}
    by_place: dict[object, StoredTensor] = {}  # Tied weights are there under all their names.
    try:
        views = torch.load(path, map_location="meta", weights_only=True)
        for key, view in views.items():
            origin = FileOrigin(path, torch_private.offset_in_file(view))
            place = (origin, view.storage_offset(), view.shape, view.stride())
            tensors[key] = by_place.setdefault(place, StoredTensor.of(origin, view))
    except Exception as error:  # Unpickling can raise anything.
        raise CheckpointError(
            f"{path} can't be read as a state dict from torch 1.6 or later: {error!s:.300}"
        ) from None
    return tensors
