"""What one rank contributes to a checkpoint. Taking it involves no other rank and no file."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from metaopt.checkpoint.codec import encode
from metaopt.cluster.generators import generator_states
from metaopt.comm.layout import balance, flat_view, memory_order
from metaopt.parameters.placement import is_scattered, stored_part, stored_values, whole_shape
from metaopt.parameters.table import held, plain_name
from metaopt.runtime.optimizer import ComposedOptimizer
from metaopt.runtime.state_dict import place_of


class Contents:
    """A model's and its optimizer's tensors, by name."""

    def __init__(self, model: nn.Module, optimizer: ComposedOptimizer | None) -> None:
        state = {plain_name(k): v for k, v in model.state_dict(keep_vars=True).items()}
        self.held = held(model, optimizer._optimizers) if optimizer else {}
        names = {parameter: name for name, (parameter, *_) in self.held.items()}
        self.keys = {
            key: names.setdefault(value, key)
            for key, value in state.items()
            if isinstance(value, nn.Parameter)
        }
        """The parameter behind each key of the model's state dict. Tied keys share one."""
        self.parameters = {name: parameter for parameter, name in names.items()}
        self.buffers = {key: value for key, value in state.items() if key not in self.keys}

    def groups(self, optimizer: ComposedOptimizer) -> list[list[str]]:
        names = {parameter: name for name, parameter in self.parameters.items()}
        return [sorted(names[p] for p in group["params"]) for group in optimizer.param_groups]


def rule_of(optimizer: ComposedOptimizer) -> str:
    """What gives the optimizer's state its meaning."""
    rules = [member.name for member in optimizer._members if member.tier == "rule"]
    return " + ".join([*rules, *(type(each).__name__ for each in optimizer._optimizers)])


def order_of(parameter: torch.Tensor) -> list[int]:
    """The dimensions in the order in which flat parts of this parameter run through them."""
    ndim = len(whole_shape(parameter))
    return list(range(ndim)) if is_scattered(parameter) else memory_order(parameter)


class Snapshot:
    """`summary` is the same on all ranks. `index` and `tensors` are this rank's own.

    With `copy`, training may go on while it is written.
    """

    def __init__(
        self, model: nn.Module, optimizer: ComposedOptimizer, extra: Any, copy: bool
    ) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._copy = copy
        self._pieces: list[list[Any]] = []
        run, engine = optimizer._run, optimizer._engine
        contents = Contents(model, optimizer)
        self._add_weights(contents, optimizer)
        state = self._add_state(optimizer)
        own_names = {shard.name for shard in engine.answers_for}
        for member in optimizer._members:
            for piece in member.pieces():
                if not piece.of_replica or piece.name in own_names:
                    self._add_piece(
                        f"{member.name}/{piece.key}", piece.name, piece.part, piece.values
                    )

        members = {member.name: member.state_dict() for member in optimizer._members}
        own = {
            "extra": extra,
            "buffers": contents.buffers,
            "state": state,
            "settings": [
                {k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups
            ],
            "schedulers": [(s.state_dict(), s._owed()) for s in optimizer._schedulers],
            "updates": run.updates,
            "window": engine.window_state(),
            "generators": generator_states(engine.device),
            "samplers": run.cluster._samplers.positions(),
        }
        self.index = {
            "place": place_of(run),
            "pieces": self._pieces,
            "values": {key: encode(value, self._put, key) for key, value in own.items()},
            "members": {name: encode(value, self._put, name) for name, value in members.items()},
            "digests": {name: _digest(value) for name, value in members.items()},
        }
        intakes = {slot.name: slot.intake for slot in engine.parameters.slots}
        self.summary = {
            "world_size": run.cluster.world_size,
            "replicas": [list(ranks) for ranks in optimizer._replicas],
            "plan": optimizer.plan.applied,
            "optimizer": rule_of(optimizer),
            "windows": engine.windows,
            "micro_batches": engine.micro_batches,
            "groups": contents.groups(optimizer),
            "keys": contents.keys,
            "parameters": {
                name: {
                    "shape": list(whole_shape(p)),
                    "dtype": str(engine.halving.former_dtypes.get(name, p.dtype)),
                    "order": order_of(p),
                    "intake": intakes.get(name),
                }
                for name, p in contents.parameters.items()
            },
        }

    def _add_weights(self, contents: Contents, optimizer: ComposedOptimizer) -> None:
        """Masters are written in their parameters' place, so any precision can load them."""
        engine = optimizer._engine
        masters = {s.name for s in engine.parameters.slots if engine.halving.has_master(s.name)}
        for shard in engine.shards:
            if shard.name in masters and shard in engine.answers_for:
                self._add_piece("weight", shard.name, shard.elements, shard.weight)
        parameters = {name: p for name, p in contents.parameters.items() if name not in masters}
        whole = [name for name, p in parameters.items() if not is_scattered(p)]
        for name in _share(
            whole, [parameters[n].numel() for n in whole], engine.group.rank, engine.group.size
        ):
            self._add_piece("weight", name, range(parameters[name].numel()), parameters[name])
        if engine.group.rank < engine.shard_count:  # Other ranks hold copies of these.
            for name, p in parameters.items():
                if is_scattered(p) and (part := stored_part(p)):
                    self._add_piece("weight", name, part, stored_values(p))

    def _add_state(self, optimizer: ComposedOptimizer) -> dict[str, dict[str, Any]]:
        """Per-element state becomes pieces. Returns the rest, such as step counts."""
        engine, rest = optimizer._engine, {}
        for shard in filter(engine.answers_for.__contains__, engine.shards):
            weight, part, others = shard.stored, shard.elements, {}
            for key, value in shard.slot.optimizer.state.get(shard.slot.parameter, {}).items():
                if (
                    key != "step"
                    and isinstance(value, torch.Tensor)
                    and value.shape == weight.shape
                ):
                    if value.stride() != weight.stride():
                        value = torch.empty_like(weight, dtype=value.dtype).copy_(value)
                    self._add_piece(f"state/{key}", shard.name, part, value)
                else:
                    others[key] = value
            if others and part.start == 0:
                rest[shard.name] = others
        return rest

    def _add_piece(self, kind: str, name: str, part: range, values: torch.Tensor) -> None:
        self._pieces.append([kind, name, part.start, part.stop, self._put(flat_view(values))])

    def _put(self, tensor: torch.Tensor) -> str:
        # A view would be written with all of its storage.
        copy = self._copy or tensor.untyped_storage().nbytes() != tensor.nbytes
        key = str(len(self.tensors))
        self.tensors[key] = tensor.detach().to("cpu", copy=copy)
        return key


def _share(items: Sequence[Any], sizes: Sequence[int], rank: int, ranks: int) -> list[Any]:
    return [item for item, owner in zip(items, balance(sizes, ranks), strict=True) if owner == rank]


def _digest(value: Any) -> str:
    """Tells whether ranks hold the same value."""

    def bits(tensor: torch.Tensor) -> str:
        flat = tensor.detach().cpu().reshape(-1).contiguous()
        return hashlib.sha256(flat.view(torch.uint8).numpy().data).hexdigest() if len(flat) else ""

    return hashlib.sha256(json.dumps(encode(value, bits, "")).encode()).hexdigest()[:16]
