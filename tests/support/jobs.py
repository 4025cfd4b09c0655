"""A training job, described once, then run by metaopt on the ranks and by the oracle."""

import pickle
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import metaopt
from metaopt.parameters.link import precise_weights
from metaopt.parameters.placement import gathered
from tests.support.oracle import Oracle, as_list, ranks_per_batch

# A few dozen elements, so that even these models fill several buckets and are cut across tensors.
TINY_BUCKETS = {"bucket_mb": 400 / 2**20}

ENGINES = {
    "data_parallel": {"data_parallel_configs": TINY_BUCKETS},
    "stage1": {"sharding": True, "sharding_configs": {"stage": 1, **TINY_BUCKETS}},
    "stage2": {"sharding": True, "sharding_configs": {"stage": 2, **TINY_BUCKETS}},
    "stage3": {"sharding": True, "sharding_configs": {"stage": 3, **TINY_BUCKETS}},
}
each_engine = pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
WHOLE_WEIGHTS = {name: engine for name, engine in ENGINES.items() if name != "stage3"}
below_stage_3 = pytest.mark.parametrize("engine", WHOLE_WEIGHTS.values(), ids=WHOLE_WEIGHTS)
each_stage = pytest.mark.parametrize(
    "engine", [ENGINES["stage1"], ENGINES["stage2"]], ids=["stage1", "stage2"]
)


def toggle(name, **configs):
    return {name: True, f"{name}_configs": configs}


def accumulate(k_steps, **more):
    return toggle("gradient_accumulation", k_steps=k_steps, **more)


LARS = toggle("lars", lars_coeff=0.05, lars_weight_decay=0.01)
CLIP = toggle("gradient_clip", max_norm=0.2)
FLOAT16 = toggle("amp", dtype="float16", init_loss_scaling=1024.0)
BMUF = toggle("bmuf", global_sync_iter=3)


def mlp(linear=nn.Linear):
    return nn.Sequential(linear(5, 7), nn.Tanh(), linear(7, 7), nn.Tanh(), linear(7, 3)).double()


class CastingLinear(nn.Linear):
    """Autocast leaves float64 alone, so this computes from a float32 copy of float64 weights.

    Forward and backward then round as they do in mixed precision, while the sums and the update
    can still be compared to 1e-9.
    """

    def forward(self, x):
        return F.linear(x.float(), self.weight.float(), self.bias.float())


def casting_mlp():
    return mlp(CastingLinear)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)


def batch(step, rank, size=None):
    """Its size differs between ranks and steps, so that a wrong weight shows."""
    generator = torch.Generator().manual_seed(1000 * step + rank)
    size = 2 + (3 * step + 2 * rank) % 5 if size is None else size
    return torch.randn(size, 8, dtype=torch.float64, generator=generator).split([5, 3], dim=1)


def regression(model, step, rank, *arguments):
    like = next(model.parameters())
    x, y = (t.to(like.device, like.dtype) for t in batch(step, rank))
    return (model(x, *arguments) - y).square().mean(), len(y)


def halving(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5**0.25)


@dataclass
class Job:
    strategy: dict = field(default_factory=dict)
    model: Callable = mlp
    optimizer: Callable = sgd
    loss: Callable = regression
    """(model, step, rank) → (loss, weight)"""
    before: Callable = lambda model, optimizer, step: None
    scheduler: Callable | None = None
    steps: int = 8
    device: str = "cpu"
    released_steps: int = 0
    """The first steps ran under a release that applied the weight after backward."""


def reset_compiler():
    """torch hides a warning of its own from the user, but can't where warnings are errors."""
    torch.compiler.reset()
    warnings.filterwarnings("ignore", "The .grad attribute of a Tensor that is not a leaf")


def compose(cluster, job):
    """Each rank starts from other weights. The oracle has rank 0's."""
    torch.manual_seed(cluster.rank)
    model = job.model()
    strategy = metaopt.DistributedStrategy(**job.strategy)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*nothing to shard")
        return metaopt.compose(model, job.optimizer(model), strategy)


def micro_batch(model, optimizer, loss, weight):
    optimizer.backward(loss, weight)
    optimizer.step()
    optimizer.zero_grad()


def train(cluster, job, model, optimizer, steps, loop=micro_batch, scheduler=None):
    for step in steps:
        job.before(model, optimizer, step)
        loop(model, optimizer, *job.loss(model, step, optimizer.topology.data_rank))
        if scheduler:
            scheduler.step()


def check(cluster, job, loop=micro_batch, tolerance=1e-9):
    """Run the job on the ranks, and require the oracle's result."""
    model, optimizer = compose(cluster, job)
    scheduler = job.scheduler and optimizer.wrap_scheduler(job.scheduler(optimizer))
    train(cluster, job, model, optimizer, range(job.steps), loop, scheduler)
    optimizer.flush()
    assert_ends_as(optimizer, oracle_ending(cluster, job), tolerance)
    return model, optimizer


def oracle_ending(cluster, job):
    """Collective. Rank 0 alone runs the oracle, since it takes as long as the job."""
    endings, degree = None, ranks_per_batch(job.strategy)
    if cluster.is_main:
        oracle = Oracle(job, cluster.world_size // degree).run()
        # As bytes, since it is slow to unpickle the other ranks' tensors too.
        ranks = range(0, cluster.world_size, degree)
        endings = [pickle.dumps(ending_of(oracle, rank // degree)) for rank in ranks]
    return pickle.loads(cluster.everyone.gather_objects(endings)[0][cluster.rank // degree])


def ending_of(oracle, rank):
    replica = oracle.replica_of(rank)
    averages = zip(*(map(r.averages.get, r.parameters()) for r in oracle.replicas), strict=True)
    return {
        "weights": on_cpu(weights(replica.optimizer)),
        "counts": (replica.updates, oracle.windows, replica.scale),
        "rates": [group["lr"] for group in replica.groups()],
        "norms": replica.norms,
        "averages": on_cpu(sum(each) / len(each) for each in averages if each[0] is not None),
    }


def on_cpu(tensors):
    """The oracle may have run on another rank's GPU."""
    return [tensor.cpu() for tensor in tensors]


def assert_equals_oracle(cluster, optimizer, oracle, tolerance=1e-9):
    assert_ends_as(optimizer, ending_of(oracle, cluster.rank), tolerance)


def assert_ends_as(optimizer, ending, tolerance):
    assert_close(on_cpu(weights(optimizer)), ending["weights"], tolerance)
    outcome = optimizer.last_step
    assert (optimizer.updates, optimizer.windows, outcome.loss_scale) == ending["counts"]
    assert [group["lr"] for group in optimizer.param_groups] == ending["rates"]
    if outcome.applied:
        assert outcome.grad_norm == pytest.approx(ending["norms"][-1], rel=100 * tolerance)
    # With no masters, the model can hold only a rounding of the average.
    rounds = optimizer.plan.strategy.amp_configs["mode"] == "memory_efficient"
    if "ema" in optimizer.plan.applied:
        with optimizer.averaged_weights():
            found = on_cpu(weights(optimizer))
        assert_close(found, ending["averages"], 2**-7 if rounds else tolerance)


def weights(optimizer):
    groups = [group for each in as_list(optimizer) for group in each.param_groups]
    precise = precise_weights(optimizer._job.table.model) if hasattr(optimizer, "plan") else {}
    tensors = [p for group in groups for p in group["params"]]
    return [precise[p].gather() if p in precise else gathered(p) for p in tensors]


def assert_close(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def assert_same_on_all_ranks(cluster, tensors):
    for tensor in tensors:
        copies = cluster.gather(gathered(tensor)[None])
        assert_close(copies, copies[:1].expand_as(copies), 0)


def state_size(optimizer):
    """Elements of per-element optimizer state on this rank."""
    values = [v for state in optimizer.state.values() for k, v in state.items() if k != "step"]
    return sum(value.numel() for value in values)
