"""Describes a checkpoint and exports its model, with no cluster."""

import math
import reprlib
import tempfile
from pathlib import Path

import safetensors.torch
import torch

from metaopt.checkpoint.files import MANIFEST, writing
from metaopt.checkpoint.paths import local_path
from metaopt.checkpoint.reader import Reader
from metaopt.checkpoint.rotation import checkpoints_in
from metaopt.errors import CheckpointError


def inspect(folder: str) -> None:
    reader = _open(folder)
    reader.verify(range(len(reader.indices)))
    manifest, shapes = reader.manifest, [p["shape"] for p in reader.manifest["parameters"].values()]
    size = sum(record[1] for index in reader.indices for record in index["records"].values())
    rows = {
        "checkpoint": f"{reader.path.parent}, version {manifest['version']}",
        "data": f"{size / 1e6:.1f} MB, all checksums right",
        "ranks": manifest["world_size"],
        "replicas": len(reader.replicas),
        "plan": ", ".join(manifest["plan"]),
        "optimizer": manifest["optimizer"],
        "parameters": f"{sum(map(math.prod, shapes)):,} in {len(shapes)} tensors",
        "updates": reader.value(0, "updates"),
        "windows": f"{manifest['windows']}, and {manifest['micro_batches']} micro-batches",
        "extra": reprlib.repr(reader.value(0, "extra")),
    }
    for label, value in rows.items():
        print(f"{label:<11} {value}")


def export(folder: str, file: str) -> None:
    output = local_path(file)
    with writing(output):
        if not _is_replaceable(output):
            raise CheckpointError(f"{file} exists and is not a safetensors file. Name another.")
    state = _open(folder).state_dict()
    tensors = {k: v.contiguous() for k, v in state.items() if isinstance(v, torch.Tensor)}
    # A failure must not cost the old file, and a link is replaced, not the file that it points to.
    with writing(output), tempfile.TemporaryDirectory(dir=output.parent) as scratch:
        draft = Path(scratch, output.name)
        try:
            safetensors.torch.save_file(tensors, draft, metadata={"format": "pt"})
        except safetensors.SafetensorError as error:
            raise CheckpointError(f"{output} can't be written: {error}") from None
        draft.replace(output)
    print(f"wrote {len(tensors)} tensors to {file}")
    for key in state.keys() - tensors.keys():
        print(f"left out {key}, which is not a tensor")


def _is_replaceable(output: Path) -> bool:
    """Weights may replace weights, but not a script or the checkpoint's own manifest."""
    if not output.is_file():
        return not output.exists()
    try:
        return output.stat().st_size == 0 or bool(safetensors.safe_open(output, "pt"))
    except safetensors.SafetensorError:
        return False


def _open(given: str) -> Reader:
    folder = local_path(given)
    if not (folder / MANIFEST).exists():
        complete = [each for each in checkpoints_in(folder) if (each / MANIFEST).exists()]
        folder = complete[-1] if complete else folder
    return Reader(folder)
