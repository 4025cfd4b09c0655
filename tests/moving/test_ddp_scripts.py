"""Scripts for DDP move over with three lines, and give one process's weights through a resume."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from tests.support import jobs
from tests.support.jobs import each_engine

IMPORT = {"from torch.nn.parallel import DistributedDataParallel as DDP": "import metaopt"}
STRATEGY = "metaopt.DistributedStrategy.from_env()"
COMPOSE = {
    "model = DDP(model)": f"model, optimizer = metaopt.compose(model, optimizer, {STRATEGY})"
}
STATE = "state = metaopt.full_state_dict(model), optimizer.full_state_dict()"
CHANGES = {
    "gpt": IMPORT | COMPOSE | {"state = raw_model.state_dict(), optimizer.state_dict()": STATE},
    "images": IMPORT
    | COMPOSE
    | {"state = plain_model.state_dict(), optimizer.state_dict()": STATE},
    "gan": IMPORT
    | {
        "G, D = DDP(G), DDP(D)": (
            f"opt_g, opt_d = (metaopt.compose(*p, {STRATEGY})[1] for p in [(G, opt_g), (D, opt_d)])"
        ),
        "states = [each.state_dict() for each in (generator, critic, opt_g, opt_d)]": (
            "states = *map(metaopt.full_state_dict, (G, D)), opt_g.full_state_dict(), "
            "opt_d.full_state_dict()"
        ),
    },
}


def source_of(name, changes=()):
    lines = Path(__file__).with_name(f"{name}.py").read_text().splitlines()
    for old in changes:
        (index,) = [i for i, line in enumerate(lines) if line.strip() == old]
        lines[index] = lines[index].replace(old, changes[old])
    return "\n".join(lines)


def run(cluster, source, path, length):
    with mock.patch.object(sys, "argv", ["script", str(path), str(length), "12"]):
        exec(compile(source, "script", "exec"), {"__name__": "__main__"})
    cluster.barrier()


def trained(path):
    """The weights and the optimizers' state. Running statistics are each rank's own."""
    tables = [each.get("state", each) for each in torch.load(path) if isinstance(each, dict)]
    return [
        {key: value for key, value in table.items() if not str(key).endswith(STATISTICS)}
        for table in tables
    ]


STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def run_in_one_process(cluster, name, path):
    """It takes the ranks' rows as one batch, and normalises each rank's by themselves."""
    size, forward = cluster.world_size, nn.BatchNorm2d.forward

    def by_rank(layer, x):
        return torch.stack([forward(layer, x[r::size]) for r in range(size)], 1).flatten(0, 1)

    with mock.patch.dict(os.environ), mock.patch.object(nn.BatchNorm2d, "forward", by_rank):
        del os.environ["RANK"]
        run(cluster, source_of(name), path, 4)
    return trained(path)


@pytest.mark.ranks(2, 3)
@each_engine
@pytest.mark.parametrize("name", CHANGES)
def test_three_lines_change(cluster, engine, name, tmp_path):
    assert len(CHANGES[name]) == 3
    with mock.patch.dict(os.environ, METAOPT_STRATEGY=json.dumps(engine)):
        for length in (2, 4):
            run(cluster, source_of(name, CHANGES[name]), tmp_path / "ours.pt", length)
    expected = run_in_one_process(cluster, name, tmp_path / f"{cluster.rank}.pt")
    jobs.assert_close(trained(tmp_path / "ours.pt"), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", CHANGES)
def test_unchanged_they_run_under_ddp(cluster, name, tmp_path):
    for length in (2, 4):
        run(cluster, source_of(name), tmp_path / "ddp.pt", length)
    expected = run_in_one_process(cluster, name, tmp_path / f"{cluster.rank}.pt")
    jobs.assert_close(trained(tmp_path / "ddp.pt"), expected)
