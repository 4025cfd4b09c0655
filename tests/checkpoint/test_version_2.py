"""Files of version 2, with a tensor axis, an open window and a tracked scheduler in them."""

import pytest
import torch

import metaopt
from tests.support import jobs
from tests.support.commands import ROOT
from tests.support.jobs import accumulate, toggle
from tests.tensor_parallel.test_results import Mlp, mlp_loss

FIXTURES = ROOT / "tests/fixtures"
SPLIT = toggle("tensor_parallel", degree=2, plan={"up": "colwise", "down": "rowwise"})
JOB = jobs.Job(
    SPLIT | accumulate(2) | toggle("ema", decay=0.5), lambda: Mlp().double(), loss=mlp_loss, steps=6
)


def composed(cluster):
    model, optimizer = jobs.compose(cluster, JOB)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    return model, optimizer, optimizer.track("plateau", plateau)


def write_fixtures(cluster):
    """This made the files, on 2 ranks."""
    model, optimizer, plateau = composed(cluster)
    jobs.train(cluster, JOB, model, optimizer, range(3))
    plateau.step(0.25)
    metaopt.save(FIXTURES / "checkpoint-v2", model, optimizer, {"note": b"bytes"})
    state = {"model": metaopt.full_state_dict(model), "optimizer": optimizer.state_dict()}
    torch.save(state, FIXTURES / f"state-dict-v2/rank-{cluster.rank}.pt")


@pytest.mark.ranks(2)
def test_a_checkpoint_goes_on(cluster):
    model, optimizer, plateau = composed(cluster)
    assert metaopt.load(FIXTURES / "checkpoint-v2", model, optimizer) == {"note": b"bytes"}
    assert plateau.best == 0.25
    jobs.train(cluster, JOB, model, optimizer, range(3, JOB.steps))
    jobs.assert_ends_as(optimizer, jobs.oracle_ending(cluster, JOB), 1e-9)


@pytest.mark.ranks(2)
def test_a_state_dict_goes_on(cluster):
    model, optimizer, _ = composed(cluster)
    saved = torch.load(FIXTURES / f"state-dict-v2/rank-{cluster.rank}.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    jobs.train(cluster, JOB, model, optimizer, range(3, JOB.steps))
    jobs.assert_ends_as(optimizer, jobs.oracle_ending(cluster, JOB), 1e-9)
