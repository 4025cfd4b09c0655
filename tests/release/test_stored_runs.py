"""The release's checkpoints and state dicts load bit for bit, and training goes on as it did."""

import tarfile

import pytest
import safetensors.torch
import torch

import metaopt
from tests.release import FIXTURES, record
from tests.release.record import RUNS, STEPS
from tests.support.jobs import assert_close


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    with tarfile.open(FIXTURES / "runs.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("way", ["checkpoint", "state dicts"])
def test_a_run_goes_on(cluster, runs, name, way):
    released = torch.load(runs / name / f"rank-{cluster.rank}.pt")
    run = record.start(name, seed=1)
    if way == "checkpoint":
        assert metaopt.load(runs / name / "checkpoint", *run[:2]) == {"name": name}
    else:
        for each, state in zip(run, released["state dicts"], strict=True):
            each.load_state_dict(state)
    assert_close(record.observe(*run), released["saved"], 0)

    record.train(*run, range(RUNS[name][1], STEPS))
    ending, expected = record.observe(*run), released["ending"]
    if "master" not in name:
        assert_close(ending, expected)
        return
    assert (ending["counts"], ending["rate"]) == (expected["counts"], expected["rate"])
    for key, value in expected["weights"].items():  # bfloat16 rounds at 0.4%.
        moved = (value - released["saved"]["weights"][key]).norm()
        assert (ending["weights"][key] - value).norm() < 0.01 * moved, key


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("saved", "loaded"), [(0, 3), (1, 2), (2, 0), (3, 1)])
def test_a_checkpoint_loads_on_more_ranks_at_another_stage(cluster, runs, saved, loaded):
    released = torch.load(runs / f"stage{saved}/rank-0.pt")
    model, optimizer, scheduler = record.start(f"stage{loaded}", seed=1)
    metaopt.load(runs / f"stage{saved}/checkpoint", model, optimizer)
    assert_close(metaopt.full_state_dict(model), released["saved"]["weights"], 0)
    for step in range(optimizer.windows, STEPS):
        loss, weight = record.loss_of(model, step, cluster.rank)
        optimizer.minimize(loss, weight if cluster.rank < 2 else 0)
        scheduler.step()
    assert_close(metaopt.full_state_dict(model), released["ending"]["weights"])


@pytest.mark.parametrize("name", ["stage1", "stage3-master"])
def test_inspect_and_export_read_a_checkpoint(runs, name, tmp_path):
    folder, exported = runs / name / "checkpoint", tmp_path / "model.safetensors"
    assert "60 in 3 tensors" in record.output_of("inspect", folder)
    record.output_of("export", folder, exported)
    weights = torch.load(runs / name / "rank-0.pt")["saved"]["weights"]
    assert_close(safetensors.torch.load_file(exported), weights, 0)
