"""Whole weights for the script's own ways of saving a model, on the ranks that ask for them."""

from __future__ import annotations

import collections
import contextlib
import inspect
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from metaopt import torch_private
from metaopt.cluster import init
from metaopt.errors import ClusterError
from metaopt.integrations.accelerate.meetings import TRAINING, Meetings
from metaopt.model.chain import wrappers_of
from metaopt.model.forward import WrappedForward, entry_points, map_tensors, substituted, tensors_in
from metaopt.model.names import names_in, plain_name
from metaopt.parameters.link import links_of, precise_weights
from metaopt.parameters.placement import gathered, is_partial, share_of
from metaopt.runtime.state_dict import WholeState
from metaopt.stage3.forward import gatherers_in
from metaopt.topology import MODEL_AXES

State = dict[str, Any]


def is_spread(model: nn.Module) -> bool:
    """Whether this rank now holds less than all of its weights."""
    return any(map(is_partial, model.parameters()))


def lacks_values(model: nn.Module) -> bool:
    """Whether its whole weights in full precision have to be gathered."""
    precise = precise_weights(model)
    return any(is_partial(p) or p in precise for p in model.parameters())


def whole_state(model: nn.Module, keeps: bool) -> State:
    """Collective. The model as an export has it, on the CPU. It is empty unless `keeps`."""
    _require_same_edits(model)
    copies: dict[int, Any] = {}  # By identity, so that tied weights stay one tensor.
    with init().replay.paused():
        state = WholeState(model, mean=True)
        for name, value in state.entries.items():
            if id(value) not in copies:
                whole = state.gather(name)
                copies[id(value)] = map_tensors(torch.Tensor.cpu, whole) if keeps else None
    names = state.entries if keeps else ()
    return collections.OrderedDict((name, copies[id(state.entries[name])]) for name in names)


def has_parts(tree: Any) -> bool:
    """Whether any of its tensors is sharded or split, as copies of a split parameter are too."""
    return any(map(is_partial, tensors_in(tree)))


def made_whole(tree: Any) -> Any:
    """Collective if it `has_parts`. Those are then replaced by whole tensors on the CPU."""
    if not has_parts(tree):
        return tree
    return map_tensors(lambda each: gathered(each).cpu() if is_partial(each) else each, tree)


@contextlib.contextmanager
def holding(model: nn.Module, state: Mapping[str, Any]) -> Iterator[None]:
    """Inside, the model's parameters are the tensors of its `whole_state`, on this rank alone."""
    wholes = {
        parameter: nn.Parameter(state[name], parameter.requires_grad)
        for parameter, name in names_in(model).items()
        if name in state
    }
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            table = torch_private.tensor_tables(module)[0]
            own = {
                key: wholes[parameter] for key, parameter in table.items() if parameter in wholes
            }
            stack.enter_context(substituted(module, own))
        yield


def serve_lone_calls(model: nn.Module, number: int, meetings: Meetings) -> None:
    """For the Accelerator's model of that `number`. One that a rank has whole is left alone."""
    if not _needs_all_ranks(model):
        return
    for name, module in model.named_modules():
        if not plain_name(name):  # The model, and the one inside if it is compiled.
            for kind in (_StateDict, _SavePretrained):
                kind.put_on(module, number, meetings)
    for entry in entry_points(model):
        _Forward.put_on(entry, number, meetings)


class _Served(WrappedForward):
    slot, toggle = "check", "accelerate"
    number: int
    meetings: Meetings

    @classmethod
    def put_on(cls, module: nn.Module, number: int, meetings: Meetings) -> None:
        chain = wrappers_of(module, cls.method)
        if hasattr(type(module), cls.method) and not any(isinstance(each, cls) for each in chain):
            wrapper = cls(module, cls.method)
            wrapper.number, wrapper.meetings = number, meetings

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.without("meetings")


class _SavePretrained(_Served):
    method = "save_pretrained"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("state_dict") is not None or not is_spread(self.module):
            return self.__wrapped__(*args, **kwargs)
        with holding(self.module, self.meetings.request("save_pretrained", self.number)):
            return self.__wrapped__(*args, **kwargs)


class _StateDict(_Served):
    """If all ranks call it, each gets its share as ever, through which edits reach the model."""

    method = "state_dict"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_part_of_another = args or "destination" in kwargs or kwargs.get("keep_vars")
        if is_part_of_another or not is_spread(self.module):
            return self.__wrapped__(*args, **kwargs)
        # One rank's call must not pass for the next one, which all ranks make in another line.
        lines = tuple(line for _, line in traceback.walk_stack(inspect.currentframe()))
        with holding(self.module, self.meetings.request("state_dict", self.number, lines)):
            return self.__wrapped__(*args, **kwargs)


class _Forward(_Served):
    """Its collectives come before any that the Accelerator would see, so the ranks meet first."""

    @torch_private.pausing_compiler
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trains = torch.is_grad_enabled() and self.module.training
        place = TRAINING if trains else "runs a sharded or split model"
        if not self.meetings.have_met(place) and _needs_all_ranks(self.module):
            self.meetings.meet_once(place)
        return torch_private.resuming_compiler(self.__wrapped__, args, kwargs)


def _needs_all_ranks(model: nn.Module) -> bool:
    """Whether its forward is collective. Inside `generating`, some ranks may leave it alone."""
    wrappers = (each for module in model.modules() for each in wrappers_of(module, "generate"))
    holds_weights = any(each.ready is not None for each in gatherers_in(model.parameters()))
    if holds_weights or any(wrapper.toggle == "generating" for wrapper in wrappers):
        return False
    shares_batches = (link.topology.grid.size(*MODEL_AXES) > 1 for link in links_of(model))
    return any(shares_batches) or is_spread(model)


def _require_same_edits(model: nn.Module) -> None:
    """Collective. An edit on one rank has reached only that rank's share."""
    shares = filter(None, map(share_of, model.parameters()))
    edits = {share.name: share.edits for share in shares}
    everyones = init().everyone.gather_objects(edits)
    for name in edits:
        if len({each.get(name) for each in everyones}) > 1:
            raise ClusterError(
                f"Only some ranks have changed {name}, of which each holds a share. Make the "
                "change on all ranks, outside `if accelerator.is_main_process:`. That goes for an "
                "EMAModel's store, copy_to and restore too."
            )
