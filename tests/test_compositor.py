import gc
import os

import pytest
import torch
from torch import nn

import metaopt
from metaopt import DistributedStrategy, compose
from tests.support import jobs
from tests.support.jobs import Job, regression


@pytest.mark.ranks(2, 3)
def test_all_ranks_start_from_rank_0(cluster):
    def model():
        net = nn.Sequential(
            nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3).requires_grad_(False)
        )
        net.register_buffer("flags", torch.rand(9) > 0.5)
        net.register_buffer("positions", torch.randperm(9).expand(4, 9), persistent=False)
        return net

    net, _ = jobs.compose(cluster, Job(model=model))
    torch.manual_seed(0)
    expected = model()
    jobs.assert_close(
        [*net.parameters(), *net.buffers()], [*expected.parameters(), *expected.buffers()], 0
    )


@pytest.mark.ranks(1)
def test_what_comes_back(cluster):
    model, strategy = jobs.mlp(), DistributedStrategy(amp=True, sharding=True)
    inner, keys = jobs.sgd(model), list(model.state_dict())
    with pytest.warns(metaopt.StrategyWarning, match="sharding is left out") as caught:
        returned, optimizer = compose(model, inner, strategy)
    assert caught[0].filename == __file__
    assert returned is model
    assert list(model.state_dict()) == keys
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert strategy == DistributedStrategy(amp=True, sharding=True)
    assert not optimizer.plan.strategy.sharding


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    ("other", "field"),
    [
        (Job({"lars": True}), r"strategy\.lars: rank 0 has False, but rank 1 has True"),
        (Job({"amp_configs": {"incr_ratio": 3}}), r"amp_configs\['incr_ratio'\]"),
        (Job({"strict": True, "bmuf": True, "sharding": True}), r"strategy\.strict"),
        (
            Job(optimizer=lambda m: torch.optim.SGD(m.parameters(), 0.2)),
            r"\['lr'\]: .* 0\.1, .* 0\.2",
        ),
        (Job(optimizer=jobs.adamw), "optimizer's class"),
        (Job(model=lambda: nn.Sequential(nn.Linear(5, 8)).double()), r"shape of 0\.weight"),
        (Job(model=lambda: jobs.mlp().append(nn.Linear(3, 3))), r"5\.weight: rank 0 has none"),
        (Job(model=lambda: jobs.mlp().float()), r"dtype of 0\.weight"),
    ],
)
def test_ranks_that_differ_all_get_an_error_that_names_the_field(cluster, other, field):
    with pytest.raises(metaopt.ClusterError, match=field):
        jobs.compose(cluster, other if cluster.rank == 1 else Job())


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (
            Job(model=lambda: nn.Sequential(nn.Embedding(3, 3, sparse=True))),
            "0 has sparse gradients",
        ),
        (Job(optimizer=lambda model: "sgd"), "needs a torch optimizer"),
        (Job(optimizer=lambda model: [jobs.sgd(model), jobs.adamw(model)]), r"0\.weight twice"),
        (Job(optimizer=lambda model: jobs.sgd(jobs.mlp())), "none of this model's parameters"),
        (Job(model=lambda: jobs.mlp().requires_grad_(False)), "nothing to train"),
        (Job(model=lambda: nn.LazyLinear(3)), "weight is lazy"),
        (Job(model=lambda: nn.ParameterList([torch.ones(4, 4)[:, :2]])), "strided view"),
    ],
)
def test_bad_input_on_the_last_rank_is_an_error_on_all(cluster, bad, message):
    with pytest.raises(metaopt.MetaoptError, match=message):
        jobs.compose(cluster, bad if cluster.rank == cluster.world_size - 1 else Job())


@pytest.mark.ranks(2)
def test_an_optimizer_is_composed_once(cluster):
    model, strategy = jobs.mlp(), DistributedStrategy(sharding=True)
    inner = jobs.sgd(model)
    _, optimizer = compose(model, inner, strategy)
    optimizer.minimize(*regression(model, 0, 0))
    with pytest.raises(metaopt.MetaoptError, match="came from compose"):
        compose(model, optimizer, strategy)
    with pytest.raises(metaopt.MetaoptError, match="Build a new optimizer"):
        compose(model, inner, strategy)


@pytest.mark.ranks(2, 3)
def test_a_second_phase_on_the_same_model(cluster):
    model, first = jobs.compose(cluster, Job(jobs.ENGINES["stage2"]))
    job = Job(jobs.ENGINES["stage1"], optimizer=jobs.adamw)
    _, second = compose(model, job.optimizer(model), DistributedStrategy(**job.strategy))
    jobs.train(cluster, job, model, second, range(job.steps))
    jobs.assert_equals_oracle(cluster, second, jobs.Oracle(job, cluster.world_size).run())
    assert first.updates == 0


@pytest.mark.ranks(2)
@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts open files through /proc")
def test_composing_often_does_not_run_out_of_sockets(cluster):
    def open_files():
        gc.collect()
        jobs.compose(cluster, Job(jobs.BMUF))
        return len(os.listdir("/proc/self/fd"))

    first = open_files()
    assert max(open_files() for _ in range(5)) <= first


def test_declare_checks_its_arguments():
    with pytest.raises(metaopt.StrategyError, match="Did you mean 'per_tensor'"):
        metaopt.declare(torch.optim.SGD, "per-tensor")
    with pytest.raises(metaopt.StrategyError, match="takes a subclass"):
        metaopt.declare(jobs.sgd(jobs.mlp()), "elementwise")
