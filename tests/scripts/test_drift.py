"""Ranks whose settings or weights should agree, and don't, all get an error."""

import math

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

import metaopt
from metaopt import ClusterError, MetaoptError
from tests.scripts import plain
from tests.support import jobs
from tests.support.jobs import ENGINES, Job, accumulate, below_stage_3, each_engine, toggle


def started(cluster, job):
    """Returns the model and optimizer after two micro-batches, and a function that runs more."""
    model, optimizer = jobs.compose(cluster, job)

    def train(count):
        jobs.train(cluster, job, model, optimizer, range(count))

    train(2)
    return model, optimizer, train


def is_last(cluster):
    return cluster.rank == cluster.world_size - 1


def with_a_frozen_layer():
    model = jobs.mlp()
    model[2].requires_grad_(False)
    return model


@pytest.mark.ranks(2, 3)
@each_engine
def test_a_plateau_scheduler_on_each_ranks_own_loss(cluster, engine):
    _, optimizer, train = started(cluster, Job(engine))
    scheduler = ReduceLROnPlateau(optimizer, patience=0)
    scheduler.step(1.0)
    scheduler.step(2.0 if is_last(cluster) else 0.5)
    with pytest.raises(ClusterError, match=r"(?s)\blr\b.*cluster\.mean"):
        train(1)


@pytest.mark.ranks(2)
@plain.at_stages(0, 3)
def test_a_plateau_scheduler_on_the_mean_loss(cluster, engine):
    job, ranks = Job(engine), range(cluster.world_size)
    model, optimizer = jobs.compose(cluster, job)
    plain_model, plain_optimizer = plain.build(job)
    ours, theirs = (ReduceLROnPlateau(o, patience=0) for o in (optimizer, plain_optimizer))
    for step in range(8):
        loss, weight = job.loss(model, step, cluster.rank)
        optimizer.minimize(loss, weight)
        ours.step(cluster.mean(loss.item(), weight))
        terms = [job.loss(plain_model, step, rank) for rank in ranks]
        plain.update(plain_optimizer, terms)
        theirs.step(sum(loss.item() * n for loss, n in terms) / sum(n for _, n in terms))
    assert optimizer.param_groups[0]["lr"] == plain_optimizer.param_groups[0]["lr"] < 0.1
    plain.assert_same_weights(model, plain_model)


SETTINGS = {
    "weight_decay": lambda group: group.update(weight_decay=0.2),
    "betas": lambda group: group.update(betas=(0.9, 0.99)),
    "maximize": lambda group: group.update(maximize=True),
    "lr": lambda group: group["lr"].mul_(1 + 1e-6),
}


@pytest.mark.ranks(3)
@plain.at_stages(2)
@pytest.mark.parametrize("name", SETTINGS)
def test_any_setting_of_any_group_on_one_rank(cluster, engine, name):
    def two_groups(model):
        last = {"params": model[4].parameters(), "lr": torch.tensor(0.01)}
        return torch.optim.AdamW([{"params": model[:4].parameters()}, last])

    _, optimizer, train = started(cluster, Job(engine, optimizer=two_groups))
    if is_last(cluster):
        SETTINGS[name](optimizer.param_groups[1])
    with pytest.raises(ClusterError, match=rf"\b{name}\b"):
        train(1)


EDITS = {
    "scaled": lambda weight: weight.mul_(0.5),
    "last bit": lambda weight: weight[6, 6].nextafter_(weight.new_tensor(math.inf)),
    "rows exchanged": lambda weight: weight.copy_(weight.flip(0)),
}


@pytest.mark.ranks(3)
@below_stage_3
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_on_one_rank_is_caught_in_its_window(cluster, engine, edit):
    model, _, train = started(cluster, Job(engine | accumulate(2)))
    if is_last(cluster):
        with torch.no_grad():
            EDITS[edit](model[2].weight)
    with pytest.raises(ClusterError, match=r"2\.weight"):
        train(2)


@pytest.mark.ranks(2)
@below_stage_3
def test_noise_from_each_ranks_own_generator(cluster, engine):
    model, _, train = started(cluster, Job(engine))
    nn.init.normal_(model[4].weight)
    with pytest.raises(ClusterError, match=r"4\.weight"):
        train(1)


class CentredOnFirstBatch(nn.Linear):
    is_set = False

    def forward(self, x):
        if not self.is_set:
            self.is_set = True
            with torch.no_grad():
                self.bias.sub_(super().forward(x).mean(0))
        return super().forward(x)


@pytest.mark.ranks(2)
@below_stage_3
def test_a_module_that_sets_its_weight_from_its_input(cluster, engine):
    job = Job(engine, lambda: jobs.mlp(CentredOnFirstBatch))
    model, optimizer = jobs.compose(cluster, job)
    with pytest.raises(ClusterError, match="bias"):
        jobs.train(cluster, job, model, optimizer, range(1))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("engine", "model"),
    [("data_parallel", jobs.mlp), ("stage2", with_a_frozen_layer)],
    ids=["trained", "frozen and sharded"],
)
def test_an_edit_through_data_is_caught_within_100_windows(cluster, engine, model):
    model, _, train = started(cluster, Job(ENGINES[engine], model))
    if is_last(cluster):
        model[2].weight.data[6, 6] += 1
    with pytest.raises(ClusterError, match=r"2\.weight"):
        train(100)


@pytest.mark.ranks(3)
@below_stage_3
def test_an_edit_through_data_is_neither_saved_nor_exported(cluster, engine, tmp_path):
    model, optimizer, train = started(cluster, Job(engine))
    metaopt.save(tmp_path, model, optimizer)
    saved = metaopt.full_state_dict(model)
    train(1)
    if is_last(cluster):
        model[2].weight.data[0, 0] += 1
    with pytest.raises(ClusterError, match=r"2\.weight"):
        metaopt.full_state_dict(model)
    with pytest.raises(ClusterError, match=r"2\.weight"):
        metaopt.save(tmp_path, model, optimizer)
    metaopt.load(tmp_path, model, optimizer)
    jobs.assert_close(metaopt.full_state_dict(model), saved, 0)


@pytest.mark.ranks(3)
@plain.at_stages(0, 2)
@pytest.mark.parametrize("way", ["in place", "through data", "after the error"])
def test_synchronize_repairs(cluster, engine, way):
    model, optimizer, train = started(cluster, Job(engine))
    with torch.no_grad():
        (model[2].weight.data if way == "through data" else model[2].weight).add_(cluster.rank)
    if way == "after the error":
        with pytest.raises(ClusterError):
            train(1)
    optimizer.synchronize()
    jobs.assert_same_on_all_ranks(cluster, model.parameters())
    updates = optimizer.updates
    train(2)
    assert optimizer.updates == updates + 2
    jobs.assert_same_on_all_ranks(cluster, metaopt.full_state_dict(model).values())


@pytest.mark.ranks(2)
@plain.at_stages(0, 3)
@pytest.mark.parametrize("table", [nn.Embedding, nn.EmbeddingBag])
def test_a_table_that_renormalises_the_rows_it_reads_is_refused(cluster, engine, table):
    job = Job(engine, lambda: nn.Sequential(table(9, 4, max_norm=1.0), nn.Linear(4, 1)))
    with pytest.raises(MetaoptError, match="max_norm"):
        jobs.compose(cluster, job)


@pytest.mark.ranks(1)
def test_such_a_table_trains_on_one_rank(cluster):
    def loss(model, step, rank):
        return model(torch.arange(step, step + 3)).square().mean(), 3

    plain.check(cluster, Job(model=lambda: nn.Embedding(10, 4, max_norm=1.0).double(), loss=loss))


@pytest.mark.ranks(2)
@each_engine
def test_the_inner_optimizers_step_is_an_error_and_moves_nothing(cluster, engine):
    torch.manual_seed(0)
    inner = jobs.sgd(model := jobs.mlp())
    before = {name: value.clone() for name, value in model.state_dict().items()}
    model, _composed = metaopt.compose(model, inner, metaopt.DistributedStrategy(**engine))
    jobs.regression(model, 0, cluster.rank)[0].backward()
    with pytest.raises(MetaoptError, match="compose"):
        inner.step()
    jobs.assert_close(metaopt.full_state_dict(model), before, 0)


@pytest.mark.ranks(3)
@each_engine
def test_equal_edits_on_all_ranks_are_fine(cluster, engine):
    def edit(model, optimizer, step):
        with torch.no_grad():
            model[0].weight.clamp_(-0.3, 0.3)
        model[2].weight.data.mul_(0.9)
        optimizer.param_groups[0].update(lr=0.1 / (1 + step), momentum=0.9 - 0.01 * step)

    plain.check(cluster, Job(engine, before=edit))


def with_what_may_differ_or_is_not_finite():
    model = jobs.mlp().insert(1, nn.BatchNorm1d(7).double())
    model.unused = nn.Parameter(torch.tensor([math.nan, math.inf]).double(), requires_grad=False)
    return model


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "fields", [ENGINES["stage1"], toggle("localsgd", k_steps=7)], ids=["stage1", "localsgd"]
)
def test_buffers_replicas_and_nan_raise_no_false_alarm(cluster, fields, tmp_path):
    model, optimizer, train = started(cluster, Job(fields, with_what_may_differ_or_is_not_finite))
    train(101)
    metaopt.save(tmp_path, model, optimizer)
    means = cluster.gather(metaopt.full_state_dict(model)["1.running_mean"][None])
    assert optimizer.updates == 103
    assert not means[0].equal(means[1])
