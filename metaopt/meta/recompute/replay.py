"""Runs a block under a checkpoint, so that its second run finds what the first one did."""

import collections
import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from metaopt import torch_private
from metaopt.errors import MetaoptError
from metaopt.meta.recompute.products import Products
from metaopt.plugin import families, in_slice, local_of, tensors_in


@torch_private.starts_no_graph
def checkpointed(
    block: nn.Module, forward: Any, config: Any, args: Any, kwargs: Any, rows: range | None = None
) -> Any:
    """Dynamo traces a checkpoint only if it has no side effect. Else this runs uncompiled."""
    is_plain = config.policy == "full" and not config.offload
    if torch.compiler.is_compiling() and is_plain and not list(block.buffers()):
        return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)
    return _with_effects(block, forward, config, args, kwargs, rows)


@torch_private.never_compiled
def _with_effects(
    block: nn.Module, forward: Any, config: Any, args: Any, kwargs: Any, rows: range | None
) -> Any:
    """Forward gets the caller's own arguments, so that what it adds to a cache is kept.

    The second run gets copies of them as they were, so that nothing is added twice.
    """
    # torch finds the generators to restore from the devices of positional tensors.
    tensors = [local_of(tensor) for tensor in tensors_in((args, kwargs))]
    offloads = config.offload and bool(tensors) and tensors[0].device.type != "cpu"
    # The other arguments, such as masks, are the same for all blocks, and stay anyway.
    moves_first = offloads and bool(args) and args[0] is tensors[0]
    cached: list[torch.Tensor] = []
    given = [(args, kwargs)]
    earlier = _copy_containers((args[moves_first:], kwargs), cached)
    versions, attributes = torch_private.versions(cached), EarlierAttributes(block)
    products = Products(offloads) if config.policy == "selective" else contextlib.nullcontext()

    def run(*saved: torch.Tensor) -> Any:
        with in_slice(rows), products:
            if given:
                args, kwargs = given.pop()
                return forward(*args, **kwargs)
            args, kwargs = _copy_containers(earlier, [])
            with attributes.restored():
                return forward(*saved[:moves_first], *args, **kwargs)

    contexts = contextlib.nullcontext(), EarlierBuffers(block)
    options: Any = {"context_fn": lambda: contexts} if any(True for _ in block.buffers()) else {}
    on_host = torch.autograd.graph.save_on_cpu(torch.cuda.is_available())
    with on_host if moves_first else contextlib.nullcontext():
        kept = tensors[:1] if moves_first else tensors
        output = checkpoint(run, *kept, use_reentrant=False, **options)
    attributes.keep_changed()
    if versions != torch_private.versions(cached):
        raise MetaoptError(
            f"{type(block).__name__} wrote into its cache in place, so recompute can't "
            "run it again. Train with use_cache=False, or with a DynamicCache."
        )
    return output


def _copy_containers(value: Any, cached: list[torch.Tensor], in_cache: bool = False) -> Any:
    """Copy lists, dicts and Hugging Face's caches. List the caches' tensors in `cached`."""
    if type(value) in (list, tuple):
        return type(value)(_copy_containers(item, cached, in_cache) for item in value)
    if type(value) is dict:
        return {key: _copy_containers(item, cached, in_cache) for key, item in value.items()}
    if isinstance(value, collections.UserDict):  # As the keys are that later layers share.
        return type(value)(_copy_containers(value.data, cached, in_cache))
    if isinstance(value, torch.Tensor):
        if in_cache and not value.ndim:  # A recurrent layer counts its positions in place.
            return value.clone()
        cached += [local_of(value)] if in_cache else []
    elif families.is_cache(value):
        value = copy.copy(value)
        vars(value).update(_copy_containers(vars(value), cached, in_cache=True))
    return value


class EarlierAttributes:
    """The tensors that a module keeps in attributes, as a recurrent layer may keep its state."""

    def __init__(self, module: nn.Module) -> None:
        self._before = [(vars(each), vars(each).copy()) for each in module.modules()]
        self._changed: list[tuple[dict[str, Any], str, Any]] = []

    def keep_changed(self) -> None:
        """Call it after the first run."""
        for now, before in self._before:
            keys = [k for k, v in now.items() if v is not before.get(k, v) and torch.is_tensor(v)]
            self._changed += [(now, key, before[key]) for key in keys]
        self._before = []

    def take_back(self) -> bool:
        """Undo what a run has stored. Returns whether there was anything."""
        is_changed = False
        for now, before in self._before:
            for key in [k for k, v in now.items() if torch.is_tensor(v) and v is not before.get(k)]:
                is_changed = True
                del now[key]
            now |= {key: value for key, value in before.items() if key not in now}
        return is_changed

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for attributes, key, value in self._changed:
                undo.callback(attributes.__setitem__, key, attributes.get(key))
                attributes[key] = value
            yield


class EarlierBuffers:
    """Inside, a module has copies of the buffers that it had when this was made."""

    def __init__(self, module: nn.Module) -> None:
        self._tables = [torch_private.tensor_tables(each)[1] for each in module.modules()]
        self._earlier = list(_copies(self._tables))

    def __enter__(self) -> None:
        self._current = [dict(table) for table in self._tables]
        for table, buffers in zip(self._tables, _copies(self._earlier), strict=True):
            table.update(buffers)

    def have_changed(self) -> bool:
        """Inside, whether the module has changed one of the copies."""
        pairs = zip(self._tables, self._earlier, strict=True)
        return any(
            before is not None and not torch.equal(now[key], before)
            for now, earlier in pairs
            for key, before in earlier.items()
        )

    def __exit__(self, *_: object) -> None:
        for table, buffers in zip(self._tables, self._current, strict=True):
            table.update(buffers)


def _copies(tables: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for table in tables:
        yield {key: None if value is None else value.clone() for key, value in table.items()}
