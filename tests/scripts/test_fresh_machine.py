"""DeepSpeed builds extensions at first use, behind a lock file. Our jobs must need none."""

import pytest

from tests.support.commands import output_of, script
from tests.support.warm import warm

TRAIN = """
import copy, itertools, os, sys, torch, metaopt

cluster = metaopt.init()
for cache, stage in itertools.product(sys.argv[1:], range(4)):
    os.environ["TORCH_EXTENSIONS_DIR"] = cache
    torch.manual_seed(0)
    model, x = torch.nn.Linear(4, 4), torch.randn(2, 3, 4)
    twin = copy.deepcopy(model)
    strategy = metaopt.DistributedStrategy(engine="deepspeed", strict=True, sharding=stage > 0)
    strategy.sharding_configs = {"stage": max(stage, 1), "offload": stage == 2}
    model, optimizer = metaopt.compose(model, torch.optim.AdamW(model.parameters()), strategy)
    optimizer.minimize(model(x[cluster.rank]).square().mean())
    twin(x).square().mean().backward()
    torch.optim.AdamW(twin.parameters()).step()
    torch.testing.assert_close(metaopt.full_state_dict(model), twin.state_dict())
    cluster.print("trained at stage", stage)
"""


@pytest.mark.slow
def test_a_deepspeed_job_compiles_nothing_and_waits_for_no_lock(tmp_path):
    empty, stale = tmp_path / "extensions/empty", tmp_path / "extensions/stale"
    empty.mkdir(parents=True)
    for name in ("deepspeed_shm_comm", "cpu_adam"):
        (stale / name).mkdir(parents=True)
        (stale / name / "lock").touch()
    before = set(empty.parent.rglob("*"))
    variables = {"TORCH_EXTENSIONS_DIR": str(empty), "CXX": str(tmp_path / "no-compiler")}
    words = warm(script(tmp_path, TRAIN), empty, stale)
    assert output_of("launch/torchrun.sh", 2, *words, **variables).count("trained at stage") == 8
    assert set(empty.parent.rglob("*")) == before
