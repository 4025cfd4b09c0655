"""The folders that `save_state` writes.

    model.safetensors, model_1.safetensors   whole weights, unless a hook has taken them
    metaopt/state.json                       the format's version, and the name of the next folder
    metaopt/<16 hex digits>/script.pt        schedulers, loaders and registered objects
    metaopt/<16 hex digits>/optimizer-<n>/   a checkpoint of ours

`state.json` is replaced last, so a kill at any moment leaves the old state or the new one.
"""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from accelerate.utils import clean_state_dict_for_safetensors  # type: ignore[import-untyped]

from metaopt.errors import CheckpointError
from metaopt.runtime.durability import sync

FORMAT_VERSION = 1

_OURS, _POINTER, _NAME = "metaopt", "state.json", "[0-9a-f]" * 16


def data_in(folder: Path, name: str) -> Path:
    return folder / _OURS / name


def commit(folder: Path, name: str) -> None:
    """Make the data of that name the folder's state, and remove what earlier saves have left."""
    text = json.dumps({"version": FORMAT_VERSION, "data": name})
    write_whole(folder / _OURS / _POINTER, lambda path: path.write_text(text))
    for old in (folder / _OURS).glob(_NAME):
        if old.name != name:
            shutil.rmtree(old, ignore_errors=True)


def committed(folder: Path) -> Path | None:
    """Where its data is, if a save of ours has finished there."""
    if not (pointer := folder / _OURS / _POINTER).exists():
        return None
    try:
        content = json.loads(pointer.read_text())
        if content["version"] > FORMAT_VERSION:
            raise CheckpointError(
                f"{pointer} has version {content['version']}, but this metaopt reads up to "
                f"{FORMAT_VERSION}. Upgrade metaopt."
            )
        if not re.fullmatch(_NAME, content["data"]):
            raise ValueError("It points outside its folder.")
    except (ValueError, LookupError, TypeError) as error:
        raise CheckpointError(f"{pointer} is damaged: {error!r:.200}") from error
    return data_in(folder, content["data"])


def is_complete(folder: Path) -> bool:
    """Whether a save has finished there. The stock class writes its generators' states last."""
    return (folder / _OURS / _POINTER).exists() or (folder / "random_states_0.pkl").exists()


def numbered_in(root: Path) -> list[Path]:
    """The folders that automatic naming has made, from the oldest on."""
    found = [path for path in root.glob("*") if re.fullmatch(r"checkpoint_\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.rpartition("_")[2]))


def file_of(folder: Path, stem: str, number: int, suffix: str) -> Path:
    """Accelerate's name for the file of a model, an optimizer or a scheduler."""
    return folder / f"{stem}{f'_{number}' if number else ''}.{suffix}"


def write_weights(folder: Path, number: int, state: Mapping[str, Any], is_safe: bool) -> None:
    safe = file_of(folder, "model", number, "safetensors")
    if is_safe:
        tensors = clean_state_dict_for_safetensors(dict(state))
        write_whole(safe, lambda path: safetensors.torch.save_file(tensors, path, {"format": "pt"}))
    else:
        write_whole(file_of(folder, "pytorch_model", number, "bin"), lambda p: torch.save(state, p))
        safe.unlink(missing_ok=True)  # An earlier save's would be read in its place.


def read_weights(folder: Path, number: int) -> dict[str, Any]:
    if (safe := file_of(folder, "model", number, "safetensors")).exists():
        return safetensors.torch.load_file(safe)
    if not (pickled := file_of(folder, "pytorch_model", number, "bin")).exists():
        raise CheckpointError(
            f"{safe} is missing. If a hook saved this model in its own way, register one that "
            "loads the model and takes it off the list."
        )
    return dict(torch.load(pickled, "cpu"))


def write_whole(path: Path, write: Callable[[Path], object]) -> None:
    """The file is replaced in one step, once the disk has all of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write(draft := path.with_name(f".{path.name}.draft"))
    sync(draft)
    os.replace(draft, path)
    sync(path.parent)
