"""A model that is composed without an optimizer, as a teacher or a reference is."""

import pytest
import torch
import torch.nn.functional as F

import metaopt
from metaopt.parameters.placement import stored_values
from tests.reduce.test_stage3 import Tower, stage3
from tests.scripts import plain
from tests.support import jobs
from tests.support.jobs import CLIP, LARS, Job, accumulate, toggle
from tests.tensor_parallel import models


def frozen(make, fields):
    """The composed model, and the same in one process."""
    pair = []
    for _ in range(2):
        torch.manual_seed(7)
        pair.append(make())
    assert metaopt.compose(pair[0], None, metaopt.DistributedStrategy(**fields)) == (pair[0], None)
    return pair[0], pair[1].requires_grad_(False)


def stored_share(model):
    parameters = list(model.parameters())
    return sum(len(stored_values(p)) for p in parameters) / sum(p.numel() for p in parameters)


@pytest.mark.ranks(2, 3)
def test_a_student_learns_from_a_sharded_teacher_and_through_it(cluster):
    strategy = stage3() | LARS | CLIP | accumulate(2)
    sharded, whole = frozen(Tower, strategy)

    def loss(model, step, rank):
        teacher = sharded if hasattr(next(model.parameters()), "to_local") else whole
        x = torch.randn(2 + rank, 5, generator=torch.Generator().manual_seed(step)).double()
        output = model(x)
        judged = teacher(F.pad(output, (0, 2)))
        return F.mse_loss(output, teacher(x)) + judged.square().mean(), len(x)

    jobs.check(cluster, Job(strategy, Tower, loss=loss))
    assert stored_share(sharded) < 1.25 / cluster.world_size
    assert not any(p.requires_grad or p.grad is not None for p in sharded.parameters())
    plain.assert_same_weights(sharded, whole, 0)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("mode", ["autocast", "master"])
def test_it_gets_the_strategys_precision(cluster, mode):
    strategy = stage3() | toggle("amp", mode=mode, dtype="bfloat16")
    model, whole = frozen(lambda: Tower().float(), strategy)
    x = torch.randn(4, 5)
    with torch.autocast("cpu", torch.bfloat16):
        expected = whole(x)
    assert torch.equal(model(x), expected.float())
    assert model.head.weight.dtype == (torch.bfloat16 if mode == "master" else torch.float32)


@pytest.mark.ranks(4)
def test_it_is_sharded_inside_each_replica(cluster):
    model, whole = frozen(Tower, stage3() | toggle("localsgd", replica_size=2))
    assert 0.35 < stored_share(model) < 0.65
    for _ in range(1 + cluster.rank // 2):  # A replica waits for no other.
        x = torch.randn(4, 5).double()
        assert torch.equal(model(x), whole(x))


@pytest.mark.ranks(4)
def test_it_is_split_and_sharded_and_an_edit_inside_gathered_holds(cluster):
    model, whole = frozen(models.plain, stage3() | models.split())
    assert stored_share(model) < 0.35
    for each in (model, whole):
        with metaopt.gathered(each.blocks[1]):
            assert each.blocks[1].gate_up.weight.shape == (24, models.WIDTH)
            each.blocks[1].gate_up.weight[5:15] = 0.1
            each.blocks[1].down.weight[:, 3:8] *= 2
    ids, _ = models.batch(0, cluster.rank // 2)
    jobs.assert_close(model(ids), whole(ids))
    plain.assert_same_weights(model, whole, 0)
