"""Finds a Hugging Face model's folder, on this host or on the hub."""

from __future__ import annotations

import glob
import os
from pathlib import Path

from metaopt.errors import CheckpointError
from metaopt.parameters.loading.formats import STANDARD_NAMES, standard_files_of

ADAPTER_NAMES = ("adapter_config.json", "adapter_model.safetensors")


def locate(weights: str | os.PathLike[str], revision: str | None = None) -> Path:
    """A string that is no path is a name on the hub, from which only what is needed is fetched.

    The cache locks each file, so the ranks that share a cache download it once.
    """
    path = Path(weights).expanduser()
    if not isinstance(weights, str) or os.path.lexists(path):
        return path
    configs = ["config.json", "generation_config.json", ADAPTER_NAMES[0]]
    for names in (STANDARD_NAMES[:2], ADAPTER_NAMES, STANDARD_NAMES[2:]):
        folder = _download(weights, [*configs, *names], revision)
        files = standard_files_of(folder)
        wanted = files + [folder / ADAPTER_NAMES[1]] * (folder / ADAPTER_NAMES[0]).exists()
        if absent := [file.relative_to(folder).as_posix() for file in wanted if not file.exists()]:
            _download(weights, absent, revision=folder.name)
        if files or (folder / ADAPTER_NAMES[1]).exists():
            return folder
    raise CheckpointError(
        f"{weights} has no {STANDARD_NAMES[0]} or other weights in this host's cache. Either it "
        "has none on the Hugging Face hub, or the hub can't be reached."
    )


def _download(name: str, files: list[str], revision: str | None = None) -> Path:
    import huggingface_hub

    patterns = [glob.escape(file) for file in files]
    try:
        folder = huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns)
    except Exception as error:  # Its HTTP client's errors share no base with its own.
        raise CheckpointError(
            f"{name} is no file or folder, and can't be read from the Hugging Face hub at "
            f"{huggingface_hub.constants.ENDPOINT}: {error}"
        ) from error
    return Path(folder)
