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
    """A file, the export in a folder, or else all safetensors files of that folder."""
    if not path.is_dir():
        return [path]
    if files := standard_files_of(path) or other_files_of(path):
        return files
    if (path / "manifest.json").exists() or any(path.glob("checkpoint-*/manifest.json")):
        raise CheckpointError(
            f"{path} is a checkpoint, and weights= takes an exported model. After compose, call "
            "metaopt.load(folder, model, optimizer, weights_only=True), or convert it with "
            "metaopt export."
        )
    found = sorted(entry.name for entry in path.iterdir())
    raise CheckpointError(
        f"{path} has no {STANDARD_NAMES[0]} or other file of weights. "
        + (
            f"It holds {len(found)} other entries, such as {found[:3]}."
            if found
            else "It is empty."
        )
    )


def standard_files_of(folder: Path) -> list[Path]:
    """Those that `from_pretrained` reads. Empty if it would find none."""
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    named = config.get("transformers_weights")
    paths = [_inside(folder / "config.json", named)] if isinstance(named, str) else []
    paths = paths or [folder / name for name in STANDARD_NAMES]
    for path in [*filter(os.path.exists, paths), *filter(os.path.lexists, paths)]:
        return files_in_index(path) if path.suffix == ".json" else [path]
    return []


def other_files_of(folder: Path) -> list[Path]:
    standard = {folder / STANDARD_NAMES[0], *standard_files_of(folder)}
    return sorted(set(filter(os.path.exists, folder.glob("*.safetensors"))) - standard)


def files_in_index(index: Path) -> list[Path]:
    entries = read_json(index).get("weight_map")
    if not isinstance(entries, dict) or {type(name) for name in entries.values()} != {str}:
        raise CheckpointError(f"{index} has no weight_map from the names of tensors to files.")
    return [_inside(index, name) for name in sorted(set(entries.values()))]


def _inside(source: Path, name: str) -> Path:
    """The file that `source` names."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise CheckpointError(f"{source} names {name!r:.200}, which is outside its folder.")
    return source.parent / name


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} can't be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} holds a {type(content).__name__}, not a JSON object.")
    return content


def tensors_in(files: list[Path]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    homes: dict[str, Path] = {}
    for file in files:
        is_pickle = file.name.startswith("pytorch_model") and file.suffix == ".bin"
        _require_format(file, is_pickle)
        for key, tensor in (_in_pickle(file) if is_pickle else _in_safetensors(file)).items():
            if homes.setdefault(key, file) != file and _home_of(key, file) is None:
                raise CheckpointError(
                    f"Both {homes[key]} and {file} have {key}, and no index says which counts. "
                    "Name one file, or move the other away."
                )
            if key not in tensors or _home_of(key, file) == file.name:
                tensors[key] = tensor
    return tensors


def _home_of(key: str, file: Path) -> Any:
    """The name of the file that has `key`, according to the index beside `file`."""
    indices = (index for name in STANDARD_NAMES[1::2] if (index := file.parent / name).is_file())
    return next((read_json(index).get("weight_map", {}).get(key) for index in indices), None)


def _require_format(path: Path, is_pickle: bool) -> None:
    """The libraries' own errors for these cases speak of a header that is too large."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise CheckpointError(f"{path} can't be read: {error.strerror}.") from None
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a git-LFS pointer, not the weights. Run git lfs pull.")
    if start.startswith((b"PK\x03\x04", b"\x80\x02\x8a\x0a")) and not is_pickle:
        raise CheckpointError(
            f"{path} was written by torch.save, and weights= takes safetensors. Convert it with "
            "safetensors.torch.save_file, or load it with model.load_state_dict before compose."
        )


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
