"""One rank's state as a dict, and the whole weights of a model."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from metaopt.cluster import init
from metaopt.comm.agreement import together
from metaopt.comm.group import Group
from metaopt.errors import CheckpointError
from metaopt.model.checks import require_module
from metaopt.model.names import names_in, plain_name
from metaopt.parameters.drift import require_agreement, weight_facts
from metaopt.parameters.link import links_of, precise_weights
from metaopt.parameters.placement import gathered, inner_tensors, placement_of
from metaopt.reduce.packing import Packing
from metaopt.runtime.mean_of_ranks import average_over_replicas, mean_buffers
from metaopt.runtime.optimizer_state import load_into
from metaopt.runtime.state import Owner, RunState
from metaopt.topology import AXES

FORMAT_VERSION = 2

_TORCHS_KEYS = ("state", "param_groups")


class WholeState:
    """Collective. A model's state dict, whose entries are made whole one at a time.

    With `mean`, buffers and replicas' weights are their mean over the ranks. Weights that should be
    the same on several ranks, and are not, are a `ClusterError`.
    """

    def __init__(self, model: nn.Module, mean: bool) -> None:
        names, links = names_in(model), links_of(model)
        self._replicas: dict[torch.Tensor, Group] = {}
        for link, modules in links.items():
            link.require_whole()
            own = {names[p]: p for module in modules for p in module.parameters(recurse=False)}
            if mean:
                self._replicas |= dict.fromkeys(own.values(), link.topology.collectives("replica"))
            with together(link.topology.collectives(*AXES)):
                require_agreement(
                    link.topology.collectives(*AXES[1:]), weight_facts(own, link.topology)
                )
        self.entries = {plain_name(k): v for k, v in model.state_dict(keep_vars=True).items()}
        """As the model holds them: sharded, split or in half precision."""
        self._precise = precise_weights(model)
        everyone = [link.topology.collectives(*AXES) for link in links]
        self._means = mean_buffers(model, everyone[0]) if mean and everyone else {}

    def dtype_of(self, tensor: torch.Tensor) -> torch.dtype:
        """The one in which the model was built, and in which `gather` gives it."""
        return self._precise[tensor].dtype if tensor in self._precise else tensor.dtype

    def stand_in(self, name: str) -> Any:
        """A tensor on the meta device, like the one that `gather` gives."""
        return self._on_meta(self.entries[name])

    def _on_meta(self, tensor: Any) -> Any:
        if inner := {key: self._on_meta(each) for key, each in inner_tensors(tensor).items()}:
            _, context = tensor.__tensor_flatten__()
            return tensor.__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())
        return torch.empty(placement_of(tensor).shape, dtype=self.dtype_of(tensor), device="meta")

    def gather(self, name: str) -> Any:
        """Collective. A whole copy of an entry, for an export."""
        whole = self.whole(value := self.entries[name])
        return whole.to(self.dtype_of(value)) if torch.is_tensor(value) else whole

    def whole(self, value: Any) -> Any:
        """Collective. A whole copy of a parameter or a buffer, as precise as is known."""
        if not isinstance(value, torch.Tensor):
            return copy.deepcopy(value)
        if value in self._means:
            return self._means[value].clone()
        whole = self._precise[value].gather() if value in self._precise else gathered(value)
        if value in self._replicas:
            average_over_replicas(whole, self._replicas[value])
        return whole


def full_state_dict(model: nn.Module, main_only: bool = False) -> dict[str, Any]:
    """Collective. A copy of the whole weights and buffers, which the plain model loads.

    Each rank gets its own statistics and its replica's weights, from which its run can go on.
    Weights that should be the same on several ranks, and are not, are a `ClusterError`.

    Args:
        main_only: Make one copy, to export: the mean of the ranks' statistics and of the replicas'
            weights. Rank 0 gets it, on the CPU, and the other ranks an empty dict. Those then hold
            one whole tensor at a time.
    """
    require_module(model, "full_state_dict")
    return copy_of_state(model, mean=main_only, main_only=main_only)


def copy_of_state(model: nn.Module, *, mean: bool, main_only: bool) -> dict[str, Any]:
    """Collective."""
    keeps = not main_only or init().is_main
    copies: dict[int, Any] = {}  # By identity, so that tied weights stay one tensor.
    with init().replay.paused() if mean else contextlib.nullcontext():
        state = WholeState(model, mean)
        for value in state.entries.values():
            if id(value) not in copies:
                whole = state.whole(value)
                if main_only and isinstance(whole, torch.Tensor):
                    whole = whole.cpu() if keeps else None
                copies[id(value)] = whole
    return {name: copies[id(value)] for name, value in state.entries.items()} if keeps else {}


def pack(run: RunState) -> dict[str, Any]:
    """The user's optimizer's own state dict, with everything else under `metaopt`."""
    job = run.job
    own = [optimizer.state_dict() for optimizer in job.table.optimizers]
    is_alike = job.shards.are_everything and job.reducer.group.size == run.cluster.world_size
    is_alike = is_alike and not job.window.micro_batches
    is_alike = is_alike and not any(member.keeps_own_gradient for member in run.members)
    ours: dict[str, Any] = {"version": FORMAT_VERSION, "place": None if is_alike else run.place()}
    for item in run.items(Owner.OPTIMIZER):
        table, _, key = item.key.rpartition("/")
        (ours.setdefault(table, {}) if table else ours)[key] = item.save()
    ours["optimizers"] = [
        {k: v for k, v in each.items() if k not in _TORCHS_KEYS} for each in own[1:]
    ]
    return joined(own) | {"metaopt": ours}


def joined(own: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The state dicts of a list of optimizers, as that of one with all their groups."""
    state: dict[Any, Any] = {}
    groups: list[dict[str, Any]] = []
    for each in own if len(own) > 1 else ():
        offset = sum(len(group["params"]) for group in groups)
        state |= {_shift(key, offset): value for key, value in each["state"].items()}
        groups += [_renumber(group, offset) for group in each["param_groups"]]
    packed: dict[str, Any] = own[0] | (
        {"state": state, "param_groups": groups} if len(own) > 1 else {}
    )
    if isinstance(packed.get("state"), dict):
        packed["state"] = {key: value for key, value in packed["state"].items() if value != {}}
    return packed


def unpack(packed: Mapping[str, Any], run: RunState) -> None:
    """Load what `pack` made, or a plain optimizer's state dict."""
    job = run.job
    _check(packed, run)
    place = packed.get("metaopt", {}).get("place") or {}
    if (packing := run.packing_for(place)) != job.reducer.packing:
        _repack(run, packing)
    for optimizer, own in zip(job.table.optimizers, _separate(packed, run), strict=True):
        # torch would keep the very tensors, and so change the caller's copy as training goes on.
        load_into(optimizer, copy.deepcopy(own), job, is_ours="metaopt" in packed)
    if (ours := packed.get("metaopt")) is None:
        return
    for item in run.items(Owner.OPTIMIZER, layout=place.get("layout")):
        table, _, key = item.key.rpartition("/")
        if key in (saved := ours[table] if table else ours):
            item.load(saved[key])


def _repack(run: RunState, packing: Packing | None) -> None:
    job, params = run.job, run.job.table.params
    job.clear(packing)
    for _, generation in itertools.groupby(params, lambda param: param.generation):
        job.admit([param.tensor for param in generation])
    job.window.accept_parameters()
    for member in run.members:
        member.weights_loaded({param.name for param in params})


def _separate(packed: Mapping[str, Any], run: RunState) -> list[dict[str, Any]]:
    """A state dict for each of the user's optimizers."""
    first, optimizers = (
        {k: v for k, v in packed.items() if k != "metaopt"},
        run.job.table.optimizers,
    )
    if len(optimizers) == 1:
        return [first]
    others = packed.get("metaopt", {}).get("optimizers", [{}] * (len(optimizers) - 1))
    separated, groups, offset = [], list(packed["param_groups"]), 0
    for optimizer, rest in zip(optimizers, [first, *others], strict=True):
        own = [_renumber(groups.pop(0), -offset) for _ in optimizer.param_groups]
        count = sum(len(group["params"]) for group in own)
        state = {
            _shift(key, -offset): value
            for key, value in packed["state"].items()
            if not isinstance(key, int) or offset <= key < offset + count
        }
        separated.append(rest | {"state": state, "param_groups": own})
        offset += count
    return separated


def _check(packed: Mapping[str, Any], run: RunState) -> None:
    expected = [key for key in _TORCHS_KEYS if key in run.job.table.optimizers[0].state_dict()]
    if not (isinstance(packed, Mapping) and all(key in packed for key in expected)):
        raise CheckpointError(
            "This is no optimizer's state dict: it lacks 'state' or 'param_groups'."
        )
    sizes = [len(group["params"]) for group in run.job.table.groups]
    saved = [len(group["params"]) for group in packed.get("param_groups", ())]
    if "param_groups" in expected and saved != sizes:
        raise CheckpointError(f"The saved groups have {saved} parameters, but these have {sizes}.")
    if (ours := packed.get("metaopt")) is None:
        return
    if ours["version"] > FORMAT_VERSION:
        raise CheckpointError(
            f"The state's version is {ours['version']}, but this metaopt reads up to "
            f"{FORMAT_VERSION}. Upgrade metaopt."
        )
    if key := run.misfit(there := ours["place"] or {}):
        saved, here = _first_difference(there.get(key, []), run.place()[key])
        raise CheckpointError(
            f"This state is one rank's own, and was saved with another {key}: {saved!r:.100} "
            f"there, {here!r:.100} here. Each rank must load what it saved itself, into the same "
            "model and strategy."
            + (" tensor_parallel_configs['plan'] chooses what is split." if key == "split" else "")
        )


def _first_difference(one: Any, other: Any) -> tuple[Any, Any]:
    """Of two lists that are too long to show."""
    if isinstance(one, list) and isinstance(other, list) and len(repr(one)) > 100:
        for pair in itertools.zip_longest(one, other):
            if pair[0] != pair[1]:
                return _first_difference(*pair)
    return one, other


def _shift(key: Any, offset: int) -> Any:
    return key + offset if isinstance(key, int) else key


def _renumber(group: Mapping[str, Any], offset: int) -> dict[str, Any]:
    return {**group, "params": [index + offset for index in group["params"]]}
