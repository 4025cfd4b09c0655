"""`gathered`: a module's parameters as whole, plain tensors, for a while."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import NoReturn

import torch
from torch import nn

from metaopt import torch_private
from metaopt.comm.agreement import together
from metaopt.errors import MetaoptError
from metaopt.model.checks import require_module
from metaopt.model.names import names_in
from metaopt.parameters import placement
from metaopt.parameters.drift import checksum
from metaopt.parameters.link import links_of
from metaopt.reduce.deepspeed import import_deepspeed
from metaopt.topology import AXES


@contextlib.contextmanager
def gathered(module: nn.Module) -> Iterator[None]:
    """Collective. Inside, the module's parameters are whole, plain tensors on every rank.

        with metaopt.gathered(model.lm_head), torch.no_grad():
            model.lm_head.weight[pad_id] = 0

    Edits of their values hold, and must be the same on all ranks. Every rank needs the memory for
    all of `module`. Sharded or split parameters can't be trained inside.
    """
    require_module(module, "gathered")
    names = {p: name for p, name in names_in(module).items() if placement.is_partial(p)}
    if not (names and (links := links_of(module))):
        yield
        return
    replica = next(iter(links)).topology.collectives(*AXES[1:])
    is_deepspeeds = hasattr(next(iter(names)), "ds_tensor")
    facts: dict[str, str] = {}
    with (_by_deepspeed if is_deepspeeds else _substituted)(module, names) as wholes:
        before = {parameter: _checksum(whole) for parameter, whole in wholes.items()}
        with together(replica, facts):
            yield
            for parameter, whole in wholes.items():
                if whole.shape != placement.placement_of(parameter).shape:
                    raise _refuse_change(names[parameter])
            after = {parameter: _checksum(whole) for parameter, whole in wholes.items()}
            facts |= {f"the values of {names[p]}": f"checksum {c}" for p, c in after.items()}
        with torch.no_grad():
            for parameter in (p for p in wholes if before[p] != after[p]):
                placement.store(parameter, wholes[parameter])


@contextlib.contextmanager
def _substituted(
    module: nn.Module, names: dict[torch.Tensor, str]
) -> Iterator[dict[torch.Tensor, torch.Tensor]]:
    wholes: dict[torch.Tensor, torch.Tensor] = {}
    for parameter, name in names.items():
        whole: torch.Tensor = nn.Parameter(placement.gathered(parameter), parameter.requires_grad)
        wholes[parameter] = whole
        vars(whole).update(placement.attributes_of(parameter))
        if whole.requires_grad:
            whole.register_hook(functools.partial(_refuse_gradient, name))
    tables = [torch_private.tensor_tables(each)[0] for each in module.modules()]
    places = [(table, key, p) for table in tables for key, p in table.items() if p in wholes]
    with contextlib.ExitStack() as undo:
        for table, key, parameter in places:
            table[key] = wholes[parameter]
            undo.callback(table.__setitem__, key, parameter)
        for parameter, whole in wholes.items():
            if (share := placement.share_of(parameter)) is not None:
                # The user may also hold the sharded parameter, or reach it through a tied module.
                split = share.placement.split
                undo.callback(setattr, share, "pinned", share.pinned)
                share.pinned = split.of(whole.detach()) if split else whole.detach()
        yield wholes
        for table, key, parameter in places:
            if table.get(key) is not wholes[parameter]:
                raise _refuse_change(names[parameter])


@contextlib.contextmanager
def _by_deepspeed(
    module: nn.Module, names: dict[torch.Tensor, str]
) -> Iterator[dict[torch.Tensor, torch.Tensor]]:
    with import_deepspeed(next(iter(names)).device).zero.GatheredParameters(list(names)):
        yield {parameter: parameter for parameter in names}


def _checksum(whole: torch.Tensor) -> list[int]:
    return [checksum(each) for each in placement.inner_tensors(whole).values() or [whole]]


def _refuse_change(name: str) -> MetaoptError:
    return MetaoptError(
        f"{name} was resized or replaced inside metaopt.gathered, where only its values may "
        "change. Write the model with metaopt.save_pretrained, and change it before a new compose."
    )


def _refuse_gradient(name: str, _: torch.Tensor) -> NoReturn:
    raise MetaoptError(
        f"The loss depends on the copy of {name} that metaopt.gathered made, so its gradient would "
        "be lost. Train outside gathered."
    )
