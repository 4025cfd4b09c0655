"""Initial values for a model on the meta device, or from files, a unit at a time."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn

from metaopt.comm.agreement import agree, together
from metaopt.comm.group import Group
from metaopt.comm.tensors import broadcast_tensors
from metaopt.errors import MetaoptError, StrategyWarning
from metaopt.model.families.peft_adapters import Adapters, Derived
from metaopt.model.names import plain_name
from metaopt.parameters.loading.files import WeightFiles
from metaopt.parameters.loading.initialisers import bytes_of, initialise
from metaopt.parameters.loading.stored import StoredTensor
from metaopt.parameters.placement import (
    Placement,
    attributes_of,
    home_of,
    is_dtensor,
    is_remote,
    local_tensor,
    placement_of,
    replace_local,
)
from metaopt.parameters.table import ParameterTable
from metaopt.progress import progress_bar
from metaopt.topology import AXES, Topology

Whole = TypeVar("Whole", torch.Tensor, StoredTensor)
Tensors = dict[torch.Tensor, torch.Tensor]


class InitialValues:
    """Of a tensor that is split or sharded, each rank reads its own part from the files.

    Under a pipeline, only a tensor's holders read it. Every other tensor gets the values that
    rank 0 has, makes or reads.
    """

    def __init__(
        self, table: ParameterTable, files: WeightFiles | None, topology: Topology
    ) -> None:
        """Collective."""
        self._model, self._files = table.model, files
        self._everyone = topology.collectives(*AXES)
        self._holders = topology.collectives(*AXES[:-1])
        self._made_elsewhere: set[torch.Tensor] = set()
        """Remote tensors stay on the meta device when they have been filled."""
        self._adapters = Adapters(table.model)
        self._look_up_names()
        self._all_read = files is not None and self._files_agree(files)
        self._unread = {name: t.nbytes for t, name in self._names.items() if self._is_stored(t)}
        shown = bool(self._unread) and self._everyone.rank == 0 and self._everyone.has_real_peers
        self._progress = progress_bar("Loading weights", sum(self._unread.values()), "B", shown)

    def fill_meta(self, tensors: Iterable[torch.Tensor]) -> None:
        """Collective. `fill` those that are on the meta device."""
        if blank := [
            tensor for tensor in tensors if tensor.is_meta and tensor not in self._made_elsewhere
        ]:
            self.fill(blank)

    def fill(self, tensors: Sequence[torch.Tensor]) -> None:
        """Collective. Make these tensors real, in place. The rest of the model may stay on meta."""
        self._require_names(tensors)
        blank = {tensor for tensor in tensors if tensor.is_meta}
        # A model that came split has its values already, in parts that no one rank could send.
        kept = {t for t in tensors if is_dtensor(t) and t not in blank and not self._is_stored(t)}
        broadcast_tensors(self._holders, [local_tensor(t) for t in tensors if t in kept])

        device = self._everyone.device
        outs = {}
        for tensor in (tensor for tensor in tensors if tensor not in kept):
            if is_remote(tensor):
                outs[tensor] = torch.empty(0, dtype=tensor.dtype, device=device)
                continue
            if tensor in blank:
                replace_local(tensor, torch.empty_like(local_tensor(tensor), device=device))
            outs[tensor] = local_tensor(tensor)
        self._produce(
            outs, {t: placement_of(t) for t in outs if is_dtensor(t) or home_of(t)}, blank
        )

    def parts(self, wanted: Mapping[torch.Tensor, Placement], into: Tensors) -> Tensors:
        """Collective. For tensors on the meta device, the flat values that this rank stores.

        Args:
            into: Where the values of some are to go, which spares a copy.
        """
        self._require_names(wanted)
        flats, outs, device = dict(into), {}, self._everyone.device
        for tensor, placement in wanted.items():
            if placement.is_remote:
                outs[tensor] = torch.empty(0, dtype=tensor.dtype, device=device)
                continue
            shape = _part_of(torch.empty(tensor.shape, device="meta"), placement).shape
            if tensor not in flats:
                flats[tensor] = torch.empty(shape.numel(), dtype=tensor.dtype, device=device)
            in_memory = flats[tensor].view([shape[dim] for dim in placement.order])
            outs[tensor] = in_memory.permute([placement.order.index(d) for d in range(len(shape))])
        self._produce(outs, wanted, set(wanted))
        return flats

    @torch.no_grad()
    def _produce(
        self, outs: Tensors, placements: Mapping[torch.Tensor, Placement], blank: set[torch.Tensor]
    ) -> None:
        """Collective. Write values to `outs`: the whole for a tensor that has no placement."""
        group = self._everyone
        self._made_elsewhere.update(filter(is_remote, outs))
        if self._adapters.copies or self._adapters.magnitudes:  # They start from other tensors.
            self._look_up_names()
        own = {t: p for t, p in placements.items() if self._all_read and self._is_stored(t)}
        derived = {t: rule for t in outs if (rule := self._rule_for(t, t in blank))}
        wholes = {
            tensor: _like(tensor, out) if tensor in placements else out
            for tensor, out in outs.items()
            if tensor not in own
        }
        with self._together():
            for tensor, placement in own.items():
                self._read(tensor, outs[tensor], placement)
            if group.rank == 0:
                self._make(wholes, blank, derived)
        # LoRA's base may be a copy, so copies come first.
        for tensor in sorted(derived, key=lambda tensor: len(derived[tensor].inputs)):
            inputs = [self._tensors[name] for name in derived[tensor].inputs]
            known = wholes | {t: _assembled(group, t, outs[t], own[t]) for t in inputs if t in own}
            with self._together():
                if group.rank == 0:
                    values = (known[t] if t in known else self._fetch(t, tensor) for t in inputs)
                    wholes[tensor].copy_(derived[tensor].compute(*values))
            del known

        broadcast_tensors(group, [whole for t, whole in wholes.items() if t not in placements])
        for tensor in [tensor for tensor in wholes if tensor in placements]:
            whole = wholes.pop(tensor)  # Until now, no other rank has touched its memory.
            if whole.numel():
                group.broadcast(bytes_of(whole))
            if not placements[tensor].is_remote:
                outs[tensor].copy_(_part_of(whole, placements[tensor]))

    def _make(
        self, wholes: Tensors, blank: set[torch.Tensor], derived: Mapping[torch.Tensor, Derived]
    ) -> None:
        unset = {t: w for t, w in wholes.items() if t in blank and not self._is_stored(t)}
        self._adapters.require_supported(self._names.get(tensor, "") for tensor in unset)
        for tensor in derived:
            unset.pop(tensor, None)
            # A parent's initialiser reaches the copy where it means the original.
            original = self._tensors.get(self._adapters.copies.get(self._names[tensor], ""))
            if original in unset:
                unset[tensor] = unset[original]
        initialise(self._model, unset, self._names, self._adapters)
        for tensor in filter(self._is_stored, wholes):
            self._read(tensor, wholes[tensor])

    def _rule_for(self, tensor: torch.Tensor, is_blank: bool) -> Derived | None:
        name = self._names.get(tensor, "")
        if self._is_stored(tensor):
            return None
        if is_blank and name in self._adapters.copies:
            return Derived([self._adapters.copies[name]], lambda original: original)
        return self._adapters.magnitudes.get(name) if is_blank or self._files else None

    def _fetch(self, tensor: torch.Tensor, needed_by: torch.Tensor) -> torch.Tensor:
        """The whole of a tensor that another call fills."""
        if self._is_stored(tensor):
            whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._everyone.device)
            self._read(tensor, whole)
            return whole
        if tensor.is_meta or is_dtensor(tensor):
            raise MetaoptError(
                f"{self._names[needed_by]} starts from {self._names[tensor]}, which is on the meta "
                "device in another block. Put both in one block with sharding_configs['wrap'], or "
                "pass compose a file with weights=."
            )
        return tensor

    def _read(self, tensor: torch.Tensor, out: torch.Tensor, part: Placement | None = None) -> None:
        assert self._files is not None
        name = self._names[tensor]
        if not (part and part.is_remote):
            stored = self._files.stored(name)
            self._files.read(name, [_part_of(each, part) if part else each for each in stored], out)
        self._progress.update(self._unread.pop(name, 0))
        if not self._unread:
            self._progress.close()

    def _is_stored(self, tensor: torch.Tensor) -> bool:
        return self._files is not None and self._names.get(tensor) in self._files

    def _require_names(self, tensors: Iterable[torch.Tensor]) -> None:
        """A walk over the model for each of its units would take quadratic time."""
        if any(tensor not in self._names for tensor in tensors):
            self._look_up_names()

    def _look_up_names(self) -> None:
        """Splitting and sharding put new tensors under the old names."""
        model = self._model
        parameters = model.named_parameters(remove_duplicate=False)
        named = [*parameters, *model.named_buffers(remove_duplicate=False)]
        self._tensors: dict[str, torch.Tensor] = {plain_name(name): t for name, t in named}
        self._names = {tensor: name for name, tensor in reversed(self._tensors.items())}

    def _files_agree(self, files: WeightFiles) -> bool:
        """Collective. Parts of different files would make a model that none of them holds."""
        agree(self._everyone, {"the tensors that weights= lacks": f"{files.new}"})
        largest, negated_smallest = self._everyone.largest([files.fingerprint, -files.fingerprint])
        if largest != -negated_smallest:
            warnings.warn(
                "The ranks find different values in the files of weights=, so rank 0 reads its "
                "own for all of them. Give every host the same files.",
                StrategyWarning,
                stacklevel=6,
            )
        return largest == -negated_smallest

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        try:
            with together(self._everyone):
                yield
        except BaseException:
            self._progress.close()
            raise


def _part_of(whole: Whole, placement: Placement) -> Whole:
    """What a rank stores, in the tensor's own dimensions."""
    if split := placement.split:
        whole = whole.chunk(split.parts, split.dim)[split.part]
    if (shard := placement.shard) is None:
        return whole
    row = max(whole.shape[1:].numel(), 1)
    return whole.narrow(0, shard.start // row if shard else 0, len(shard) // row)


def _like(tensor: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """A plain tensor of the whole shape. Initialisers may look for a parameter's attributes."""
    whole = out.new_empty(tensor.shape)
    if isinstance(tensor, nn.Parameter):
        whole = nn.Parameter(whole, tensor.requires_grad)
        vars(whole).update({} if is_dtensor(tensor) else attributes_of(tensor))
    return whole


def _assembled(
    group: Group, tensor: torch.Tensor, part: torch.Tensor, placement: Placement
) -> torch.Tensor:
    """Collective. The whole from the parts, however many ranks hold each."""
    whole = part.new_zeros(tensor.shape)
    if not placement.is_remote:
        _part_of(whole, placement).copy_(part)
    group.all_reduce(bytes_of(whole), dist.ReduceOp.MAX)
    return whole
