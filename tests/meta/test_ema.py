import pytest
import torch

import metaopt
from tests.checkpoint.test_resume import go_on, start
from tests.support import jobs
from tests.support.jobs import ENGINES, Job, accumulate, toggle

EMA = toggle("ema", decay=0.7)


@pytest.mark.ranks(1)
def test_it_is_torchs_averaged_model(cluster):
    model, optimizer = jobs.compose(cluster, Job(EMA))
    swa = torch.optim.swa_utils
    expected = swa.AveragedModel(model, multi_avg_fn=swa.get_ema_multi_avg_fn(0.7))
    for step in range(4):
        expected.update_parameters(model)
        optimizer.minimize(*jobs.regression(model, step, 0))
    expected.update_parameters(model)
    with optimizer.averaged_weights():
        jobs.assert_close(list(model.parameters()), list(expected.parameters()), 1e-12)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "fields",
    [ENGINES["stage3"], ENGINES["stage1"] | toggle("amp", mode="master"), jobs.BMUF],
    ids=["stage3", "master", "bmuf"],
)
def test_evaluating_the_average_leaves_no_trace(cluster, fields):
    def evaluate(model, optimizer, step):
        if hasattr(optimizer, "plan") and step in (3, 4):
            with optimizer.averaged_weights(), torch.no_grad():
                jobs.assert_same_on_all_ranks(cluster, [jobs.regression(model, 0, 0)[0]])

    jobs.check(cluster, Job(EMA | fields | accumulate(2), before=evaluate))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("before", "after"),
    [(ENGINES["stage1"],) * 2, (ENGINES["stage3"], {}), ({}, ENGINES["stage2"]), (jobs.BMUF,) * 2],
    ids=["same", "3 to 0", "0 to 2", "bmuf"],
)
def test_the_average_is_in_the_checkpoint(cluster, tmp_path, before, after):
    job = Job(EMA | before)
    whole, resumed = start(cluster, job), start(cluster, Job(EMA | after))
    go_on(cluster, job, whole, range(4))
    metaopt.save(tmp_path, *whole[:2])
    metaopt.load(tmp_path, *resumed[:2])
    ends = []
    for run in (whole, resumed):
        go_on(cluster, job, run, range(4, 7))
        with run[1].averaged_weights():
            ends.append(metaopt.full_state_dict(run[0]))
    jobs.assert_close(*ends, 0 if before is after else 1e-12)


@pytest.mark.ranks(1)
def test_misuse_is_named_and_costs_no_weights(cluster, tmp_path):
    model, optimizer = jobs.compose(cluster, Job(EMA))
    optimizer.minimize(*jobs.regression(model, 0, 0))
    before = metaopt.full_state_dict(model)
    for misuse in (optimizer.step, lambda: metaopt.save(tmp_path, model, optimizer)):
        with (
            pytest.raises(metaopt.MetaoptError, match="Leave averaged"),
            optimizer.averaged_weights(),
        ):
            misuse()
    jobs.assert_close(metaopt.full_state_dict(model), before, 0)
    with pytest.raises(metaopt.MetaoptError, match=r"strategy\.ema"):
        jobs.compose(cluster, Job())[1].averaged_weights().__enter__()
