"""Describes a checkpoint and exports its model, with no cluster."""

import math
import reprlib
import tempfile
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch

from metaopt.checkpoint.files import MANIFEST, read_manifest, reading, writing
from metaopt.checkpoint.location import Local, Location
from metaopt.checkpoint.paths import label_of, locate
from metaopt.checkpoint.reader import Reader
from metaopt.checkpoint.rotation import checkpoints_in
from metaopt.errors import CheckpointError
from metaopt.progress import progress_bar


def inspect(folder: str) -> None:
    with progress_bar("Checking", None, "B") as bar:
        reader = _open(folder, bar.update)
        size, summary = reader.verify(range(reader.world_size)), reader.summary
    parameters = summary["parameters"].values()
    rows = {
        "checkpoint": f"{reader.folder}, version {reader.version}",
        "data": f"{size / 1e6:.1f} MB, all checksums right",
        "ranks": reader.world_size,
        "replicas": len(reader.replicas),
        "plan": ", ".join(summary["plan"]),
        "optimizer": summary["optimizer"],
        "parameters": _count([p["shape"] for p in parameters if "checksum" not in p]),
        "left out": _left_out(reader),
        "updates": reader.value(0, "updates"),
        "windows": f"{summary['windows']}, and {summary['micro_batches']} micro-batches",
        "extra": reprlib.repr(reader.value(0, "extra")),
    }
    for label, value in rows.items():
        if value is not None:
            print(f"{label:<11} {value}")


def export(folder: str, file: str) -> None:
    output = locate(file)
    with writing(output):
        if not _is_replaceable(output):
            raise CheckpointError(f"{output} exists and is not a safetensors file. Name another.")
    with progress_bar("Reading", None, "B") as bar:
        state = (reader := _open(folder, bar.update)).state_dict()
    tensors = {k: v.contiguous() for k, v in state.items() if isinstance(v, torch.Tensor)}
    # A failure must not cost the old file, and a link is replaced, not the file that it points to.
    beside = output.path.parent if isinstance(output, Local) else None
    with writing(output), tempfile.TemporaryDirectory(dir=beside) as scratch:
        draft = Path(scratch, output.name)
        try:
            safetensors.torch.save_file(tensors, draft, metadata={"format": "pt"})
        except safetensors.SafetensorError as error:
            raise CheckpointError(f"{output} can't be written: {error}") from None
        if isinstance(output, Local):
            Local(draft).sync()
            draft.replace(output.path)
        else:
            output.upload(draft)
    print(f"wrote {len(tensors)} tensors to {label_of(file)}")
    for key in state.keys() - tensors.keys():
        print(f"left out {key}, which is not a tensor")
    if left_out := _left_out(reader):
        print(f"left out {left_out}")


def _count(shapes: list[list[int]]) -> str:
    return f"{sum(map(math.prod, shapes)):,} in {len(shapes)} tensors"


def _left_out(reader: Reader) -> str | None:
    shapes = [p["shape"] for p in reader.summary["parameters"].values() if "checksum" in p]
    return f"the frozen parameters, {_count(shapes)}" if shapes else None


def _is_replaceable(output: Location) -> bool:
    """Weights may replace weights, but not a script or the checkpoint's own manifest."""
    if isinstance(output, Local) and output.path.exists() and not output.path.is_file():
        return False
    try:
        start = output.read(0, 9)
    except FileNotFoundError:
        return True
    # Such a file starts with the length of its header in eight bytes, and that header is JSON.
    return not start or start[4:] == b"\0\0\0\0{"


def _open(given: str, on_read: Callable[[int], object] | None = None) -> Reader:
    folder: Location = locate(given)
    with reading(folder):
        entries = folder.entries()
    if MANIFEST not in entries:
        complete = [each.location for each in checkpoints_in(folder, entries) if each.has_manifest]
        folder = complete[-1] if complete else folder
    return Reader(folder, read_manifest(folder), on_read)
