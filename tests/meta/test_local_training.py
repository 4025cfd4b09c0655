"""localsgd, adaptive_localsgd and diloco. tests/test_pairs.py has them beside the oracle."""

import pytest
import torch
from torch import nn

import metaopt
from tests.checkpoint.test_resume import check_stops, noisy
from tests.support import jobs
from tests.support.jobs import ENGINES, Job, accumulate, toggle


def scalar(fields, lr=1.0):
    return Job(
        fields,
        lambda: nn.ParameterList([torch.zeros(1, dtype=torch.float64)]),
        lambda model: torch.optim.SGD(model.parameters(), lr=lr),
    )


def meetings(cluster, fields, losses):
    """The windows after which the ranks agree. Each has another gradient, and the same loss."""
    model, optimizer = jobs.compose(cluster, scalar(fields))
    for n, value in enumerate(losses, 1):
        optimizer.minimize((model[0] - model[0].detach()).sum() * cluster.rank + value)
        if len(cluster.gather(model[0], grad=False).unique()) == 1:
            yield n


@pytest.mark.ranks(2, 3)
def test_when_localsgd_meets(cluster):
    fields = toggle("localsgd", begin_step=2, k_steps=3)
    assert list(meetings(cluster, fields, [1.0] * 9)) == [1, 2, 5, 8]


@pytest.mark.ranks(2, 3)
def test_adaptive_gaps_follow_the_loss_within_their_bounds(cluster):
    # ⌈√(4·L)⌉ is 2 at L = 1, 3 at 2, held to 16 at 1000, and to 1 at 0. At −1 it has no value.
    losses = [1.0] * 6 + [2.0] * 3 + [1000.0] * 16 + [0.0, -1.0, -1.0]
    found = meetings(cluster, toggle("adaptive_localsgd", init_k_steps=4), losses)
    assert list(found) == [1, 5, 7, 10, 26, 27, 28]


@pytest.mark.ranks(2)
def test_adaptive_localsgd_must_be_told_the_loss(cluster):
    model, optimizer = jobs.compose(cluster, scalar({"adaptive_localsgd": True}))
    (model[0].sum().backward if cluster.is_main else lambda: optimizer.backward(model[0].sum()))()
    with pytest.raises(metaopt.MetaoptError, match=r"optimizer\.backward\(loss\)"):
        optimizer.step()


@pytest.mark.ranks(3)
def test_diloco_is_torchs_nesterov_sgd_on_the_anchor(cluster):
    model, optimizer = jobs.compose(cluster, scalar(toggle("diloco", inner_steps=2)))
    anchor = nn.Parameter(torch.zeros(1, dtype=torch.float64))
    outer = torch.optim.SGD([anchor], lr=0.7, momentum=0.9, nesterov=True)
    for block in range(3):
        for _ in range(2):
            optimizer.minimize(model[0].sum() * (cluster.rank + block))
        anchor.grad = torch.full_like(anchor, 2.0 * (1 + block))
        outer.step()
        jobs.assert_close(model[0], anchor, 1e-12)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "fields",
    [
        toggle("localsgd", k_steps=2),
        toggle("adaptive_localsgd", init_k_steps=2),
        toggle("diloco", inner_steps=2, comm_dtype="bfloat16"),
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_it_resumes_bit_for_bit(cluster, tmp_path, fields):
    job = Job(fields | accumulate(2), noisy, jobs.adamw, scheduler=jobs.halving, steps=12)
    check_stops(cluster, job, tmp_path, [5, 6])


@pytest.mark.ranks(4)
def test_half_precision_blocks_after_a_load_leave_all_ranks_equal(cluster):
    def load(model, optimizer, step):
        if step == 3:
            torch.manual_seed(cluster.rank // 2)
            model.load_state_dict(jobs.mlp().state_dict())

    fields = toggle("diloco", inner_steps=2, comm_dtype="float16", replica_size=2)
    job = Job(fields | ENGINES["data_parallel"], before=load)
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(6))
    jobs.assert_same_on_all_ranks(cluster, model.parameters())
