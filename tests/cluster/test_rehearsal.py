"""One process as one rank of a large job, on torch's fake process group."""

import collections
import os
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import metaopt
from tests.support.fresh import elsewhere, fake_group
from tests.support.jobs import CLIP, ENGINES, FLOAT16, LARS, accumulate, adamw, sgd, toggle
from tests.tensor_parallel.models import PLAN, Plain

TENSOR = toggle("tensor_parallel", degree=2, plan=PLAN)
MASTER = toggle("amp", dtype="bfloat16", mode="master")


def muon(model):
    return torch.optim.Muon([p for p in model.parameters() if p.ndim == 2])


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = collections.Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "c10d":
            self.calls[function.__name__.strip("_").split("_")[0]] += 1
        return function(*args, **kwargs or {})


def rehearse(size, rank, strategy, make_optimizer, poison=False):
    """The number of updates in four windows, and the collectives that they called."""
    with fake_group(size, rank):
        cluster, model = metaopt.init(), Plain()
        strategy = metaopt.DistributedStrategy(**strategy)
        model, optimizer = metaopt.compose(model, make_optimizer(model), strategy)
        steps = 4 * strategy.gradient_accumulation_configs["k_steps"]
        with Collectives() as seen:
            for ids in cluster.iterate(list(torch.randint(12, (steps, 2, 4)))):
                loss = model(ids).float().square().mean()
                optimizer.backward(loss * torch.inf if poison else loss, len(ids))
                optimizer.step()
        optimizer.synchronize()
        assert metaopt.full_state_dict(model).keys() == model.state_dict().keys()
        return optimizer.updates, seen.calls


@pytest.mark.parametrize(
    ("size", "rank", "strategy", "optimizer"),
    [
        (1024, 0, ENGINES["data_parallel"], adamw),
        (8, 3, {**ENGINES["stage1"], **CLIP, **MASTER}, adamw),
        (64, 63, {**ENGINES["stage2"], **LARS, **accumulate(2)}, sgd),
        (3, 0, ENGINES["stage1"], muon),
        (16, 0, {**ENGINES["stage3"], **FLOAT16}, adamw),
        (1024, 1023, toggle("sharding", stage=3, sharding_degree=8), adamw),
        (16, 1, {**ENGINES["stage3"], **TENSOR}, adamw),
        (16, 0, TENSOR, sgd),
        (16, 9, {**ENGINES["stage1"], **toggle("diloco", inner_steps=2, replica_size="node")}, sgd),
        (8, 0, toggle("bmuf", global_sync_iter=2, average_sync=True), adamw),
        (8, 0, toggle("powersgd", start_step=1), sgd),
        (8, 2, toggle("dgc", min_numel=16), sgd),
    ],
)
def test_every_window_is_an_update(size, rank, strategy, optimizer):
    updates, calls = elsewhere(rehearse, size, rank, strategy, optimizer)
    assert updates == 4
    assert calls["allreduce"]


def test_sharding_calls_the_accelerators_collectives_and_overflow_skips_nothing():
    updates, calls = elsewhere(rehearse, 8, 0, ENGINES["stage2"], adamw, poison=True)
    assert updates == 4
    assert calls.keys() == {"allreduce", "reduce", "allgather"}


def place(size, rank, **variables):
    with fake_group(size, rank), mock.patch.dict(os.environ, variables):
        cluster, model = metaopt.init(), nn.Linear(2, 2)
        assert metaopt.init(timeout=5) is cluster
        strategy = metaopt.DistributedStrategy(**toggle("localsgd", replica_size="node"))
        topology = metaopt.compose(model, sgd(model), strategy)[1].topology
        assert cluster.mean(2.5) == 2.5
        return cluster.world_size, cluster.local_rank, topology.size("replica")


def test_hosts_have_eight_ranks_or_local_world_size():
    assert elsewhere(place, 32, 13) == (32, 5, 4)
    assert elsewhere(place, 32, 13, LOCAL_WORLD_SIZE="4") == (32, 1, 8)
    with pytest.raises(metaopt.ClusterError, match="LOCAL_WORLD_SIZE must be"):
        elsewhere(place, 32, 13, LOCAL_WORLD_SIZE="0")
