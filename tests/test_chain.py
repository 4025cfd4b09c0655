"""The wrappers of forward run in one declared order, which the plan prints."""

import re
import traceback

import pytest
import torch
from torch import nn

from metaopt import plugin
from tests.axes.jobs import STAGES, axes, job, llama, train
from tests.support import jobs


class Noting(plugin.WrappedForward):
    def __init__(self, module, slot, calls):
        self.slot, self.toggle, self.calls = slot, slot, calls
        super().__init__(module)

    def __call__(self, *args):
        self.calls.append(self.slot)
        return self.__wrapped__(*args)


@pytest.mark.parametrize("seed", range(3))
def test_they_run_by_their_slots_in_whatever_order_they_were_made(seed):
    module, slots, calls = nn.Tanh(), list(plugin.SLOTS), []
    for index in torch.randperm(len(slots), generator=torch.Generator().manual_seed(seed)):
        Noting(module, slots[index], calls)
    module(torch.ones(1))
    assert calls == slots == [wrapper.slot for wrapper in plugin.wrappers_of(module)]


def test_an_unknown_slot_is_an_error():
    with pytest.raises(ValueError, match="'outside' is no slot"):
        Noting(nn.Tanh(), "outside", [])


@pytest.mark.ranks(4)
@pytest.mark.parametrize("names", [("pipeline", "context"), ("context", "tensor")], ids="-".join)
def test_the_plan_prints_the_order_in_which_they_run(cluster, names):
    wanted = job(axes(llama, *names) | STAGES["stage3"] | {"recompute": True}, llama)
    model, optimizer = jobs.compose(cluster, wanted)

    def note(*_):
        frames = [frame for frame, _ in traceback.walk_stack(None)]
        callers = [f.f_locals.get("self") for f in frames if f.f_code.co_name == "__call__"]
        wrappers = [each for each in callers if isinstance(each, plugin.WrappedForward)]
        own = [each for each in reversed(wrappers) if each.module in model.model.layers]
        orders.append(" > ".join(wrapper.toggle for wrapper in own))

    orders = []
    for block in model.model.layers:
        block.mlp.register_forward_hook(note)
    train(wanted, model, optimizer, [0])
    (printed,) = re.findall(r"4 × LlamaDecoderLayer: (.*)", str(optimizer.plan))
    assert printed == orders[0]
    assert printed.split(" > ")[-2:] == ["recompute", "sharding"]
