"""One rank's state of a stack, and the whole weights of a model."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from metaopt.comm.layout import flat_view
from metaopt.errors import CheckpointError
from metaopt.parameters.master_weights import precise_weights
from metaopt.parameters.placement import gathered
from metaopt.parameters.table import plain_name
from metaopt.plugin.base import MetaOptimizer
from metaopt.plugin.job import Run

FORMAT_VERSION = 1


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Collective. A copy of the whole weights and buffers, which the plain model loads."""
    # By identity, so that tied weights stay one tensor.
    copies: dict[int, Any] = {id(p): values for p, values in precise_weights(model).items()}
    state = {}
    for name, value in model.state_dict(keep_vars=True).items():
        if id(value) not in copies:
            is_tensor = isinstance(value, torch.Tensor)
            copies[id(value)] = gathered(value) if is_tensor else copy.deepcopy(value)
        state[plain_name(name)] = copies[id(value)]
    return state


def pack_state(run: Run, members: Sequence[MetaOptimizer]) -> dict[str, Any]:
    """torch's own `state` and `param_groups`, and everything else under `metaopt`."""
    engine = run.engine
    window = engine.window_state()
    state: dict[int, Any] = {}
    groups: list[dict[str, Any]] = []
    for optimizer in engine.parameters.optimizers:
        packed, offset = optimizer.state_dict(), sum(len(group["params"]) for group in groups)
        state |= {
            _shift(key, offset): value for key, value in packed["state"].items() if value != {}
        }
        groups += [_renumber(group, offset) for group in packed["param_groups"]]

    private = engine.shard_count > 1 or engine.group.size < run.cluster.world_size
    private = private or bool(window) or any(member.keeps_own_gradient for member in members)
    masters = [shard for shard in engine.shards if engine.halving.has_master(shard.name)]
    ours = {
        "version": FORMAT_VERSION,
        "place": place_of(run) if private else None,
        "updates": run.updates,
        "windows": engine.windows,
        "window": window,
        "masters": {shard.name: flat_view(shard.weight) for shard in masters},
        "pieces": {member.name: [p.values for p in member.pieces()] for member in members},
        "members": {member.name: member.state_dict() for member in members},
    }
    return {"state": state, "param_groups": groups, "metaopt": ours}


def unpack_state(packed: Mapping[str, Any], run: Run, members: Sequence[MetaOptimizer]) -> None:
    """Load what `pack_state` made, or a plain torch optimizer's state dict."""
    engine = run.engine
    _check(packed, run)
    groups, offset = list(packed["param_groups"]), 0
    for optimizer in engine.parameters.optimizers:
        own = [_renumber(groups.pop(0), -offset) for _ in optimizer.param_groups]
        count = sum(len(group["params"]) for group in own)
        state = {
            _shift(key, -offset): value
            for key, value in packed["state"].items()
            if not isinstance(key, int) or offset <= key < offset + count
        }
        # torch would keep the very tensors, and so change the caller's copy as training goes on.
        optimizer.load_state_dict(copy.deepcopy({"state": state, "param_groups": own}))
        _keep_precision(optimizer, state, run)
        offset += count
    engine.fit_state()

    if (ours := packed.get("metaopt")) is not None:
        run.updates, engine.windows = ours["updates"], ours["windows"]
        engine.load_window_state(ours["window"], (ours["place"] or {}).get("layout", []))
        for shard in engine.shards:
            if shard.name in ours.get("masters", ()):
                shard.load_master(ours["masters"][shard.name])
        for member in members:
            if member.name in ours["members"]:
                for piece, values in zip(member.pieces(), ours["pieces"][member.name], strict=True):
                    piece.values.copy_(values)
                member.load_state_dict(ours["members"][member.name])


def _keep_precision(optimizer: torch.optim.Optimizer, saved: Mapping[Any, Any], run: Run) -> None:
    """torch casts state to its parameter's dtype, but a halved one's belongs to its master."""
    halved = {shard.slot.parameter for shard in run.engine.halving.shards}
    for index, parameter in enumerate(p for g in optimizer.param_groups for p in g["params"]):
        for key, value in saved.get(index, {}).items() if parameter in halved else ():
            if key != "step" and isinstance(value, torch.Tensor):
                optimizer.state[parameter][key] = value.to(parameter.device, copy=True)


def _check(packed: Mapping[str, Any], run: Run) -> None:
    if not (isinstance(packed, Mapping) and {"state", "param_groups"} <= packed.keys()):
        raise CheckpointError(
            "This is no optimizer's state dict: it lacks 'state' or 'param_groups'."
        )
    saved = [len(group["params"]) for group in packed["param_groups"]]
    optimizers = run.engine.parameters.optimizers
    sizes = [len(group["params"]) for optimizer in optimizers for group in optimizer.param_groups]
    if saved != sizes:
        raise CheckpointError(f"The saved groups have {saved} parameters, but these have {sizes}.")
    if (ours := packed.get("metaopt")) is None:
        return
    if ours["version"] > FORMAT_VERSION:
        raise CheckpointError(
            f"The state's version is {ours['version']}, but this metaopt reads up to "
            f"{FORMAT_VERSION}. Upgrade metaopt."
        )
    if key := misfit_of(there := ours["place"] or {}, run):
        raise CheckpointError(
            f"This state is one rank's own, and was saved with another {key}: {there[key]!r:.100} "
            f"there, {place_of(run)[key]!r:.100} here. Each rank must load what it saved itself, "
            "into the same model and strategy."
        )


def place_of(run: Run) -> dict[str, Any]:
    """All that decides how a rank's own state is laid out."""
    return {
        "world size": run.cluster.world_size,
        "rank": run.cluster.rank,
        "replica": list(run.engine.group.ranks),
        "engine": run.engine.kind,
        "number of shards": run.engine.shard_count,
        "layout": run.engine.layout(),
    }


def misfit_of(place: Mapping[str, Any], run: Run) -> str | None:
    """The first entry of a saved `place_of` that keeps its state from being loaded here."""
    here = place_of(run)
    for key, value in place.items():
        if not (run.engine.accepts(value) if key == "layout" else value == here[key]):
            return key
    return None


def _shift(key: Any, offset: int) -> Any:
    return key + offset if isinstance(key, int) else key


def _renumber(group: Mapping[str, Any], offset: int) -> dict[str, Any]:
    return {**group, "params": [index + offset for index in group["params"]]}
