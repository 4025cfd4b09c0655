"""What a rank really holds and sends, seen from outside metaopt."""

import contextlib
import ctypes
import gc
import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

_IO = Path("/proc/self/io")
needs_proc = pytest.mark.skipif(not _IO.exists(), reason="needs Linux's count of bytes written")


def tensor_bytes():
    gc.collect()
    storages = {}
    for thing in gc.get_objects():
        if type(thing) in (torch.Tensor, nn.Parameter) and thing.is_cpu and not thing.is_sparse:
            thing = thing.untyped_storage()
        if type(thing) is torch.UntypedStorage and thing.device.type == "cpu":
            storages[thing._cdata] = thing.nbytes() if _real(thing) else 0
    return sum(storages.values())


def _real(storage):
    try:
        return storage.data_ptr() != 0
    except RuntimeError:  # A DTensor's own, which has a size but no memory.
        return False


def tensor_peak(call):
    """The most bytes that `call` holds at once from torch's allocator, beyond those before it.

    The profiler misses what gloo's threads free, but under this flag the allocator's total has it.
    """
    library = ctypes.CDLL(str(next(Path(torch.__file__).parent.glob("lib/libc10.*"))))
    flag = ctypes.c_bool.in_dll(library, "FLAGS_caffe2_report_cpu_memory_usage")
    flag.value = True
    try:
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            call()
    finally:
        flag.value = False
    events = _allocations(profile.kineto_results.experimental_event_tree())
    changes = [event.extra_fields for event in sorted(events, key=lambda e: e.start_time_ns)]
    before = changes[0].total_allocated - changes[0].alloc_size
    return max(before, *(change.total_allocated for change in changes)) - before


def _allocations(events):
    for event in events:
        yield from [event] if event.name == "[memory]" else _allocations(event.children)


def bytes_written():
    """To sockets and files, by this process."""
    return int(re.search(r"wchar: (\d+)", _IO.read_text())[1])


@contextlib.contextmanager
def on_accelerator_path():
    """Inside, CPU ranks take the branches of a GPU."""
    with mock.patch.dict(os.environ, METAOPT_ACCELERATOR_PATH="1"):
        yield


@contextlib.contextmanager
def over_sockets():
    """What is composed inside sends as it would between hosts."""
    with mock.patch.dict(os.environ, METAOPT_SHARED_MEMORY="0"):
        yield


@contextlib.contextmanager
def saved_in(blocks, model):
    """Yields the bytes of each storage that autograd saves inside the blocks, but for weights."""
    sizes, running, kept = {}, [], []
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}

    def note(tensor):
        if running and (storage := tensor.untyped_storage()).data_ptr() not in weights:
            sizes[storage.data_ptr()] = storage.nbytes()
            kept.append(storage)
        return tensor.detach()

    with contextlib.ExitStack() as undo:
        for block in blocks:
            undo.enter_context(block.register_forward_pre_hook(lambda *_: running.append(None)))
            undo.enter_context(block.register_forward_hook(lambda *_: running.pop()))
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            yield sizes


class linear_operations(TorchDispatchMode):
    """Counts those of products with a matrix of weights, in `total`. Attention's are left out."""

    total = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if (name := op.overloadpacket.__name__) in ("mm", "addmm", "addmm_", "_grouped_mm"):
            a, b = args[1:3] if "add" in name else args[:2]
            self.total += 2 * a.shape[-2] * a.shape[-1] * b.shape[-1]
        return result


def distinct_tokens(ids, mask):
    """The nodes of the tree of the rows' beginnings."""
    nodes = {}
    for row, real in zip(ids.tolist(), mask.tolist(), strict=True):
        node = None
        for column, (token, is_real) in enumerate(zip(row, real, strict=True)):
            node = nodes.setdefault((node, column, token), len(nodes)) if is_real else node
    return len(nodes)
