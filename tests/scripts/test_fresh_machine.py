"""DeepSpeed builds extensions at first use, behind a lock file. Our jobs must need none."""

import pytest

from tests.support.commands import output_of, script
from tests.support.warm import warm

TRAIN = """
import copy, torch, metaopt

cluster = metaopt.init()
for stage, offload in [(0, False), (1, False), (2, True), (3, False)]:
    torch.manual_seed(0)
    model, x = torch.nn.Linear(4, 4), torch.randn(2, 3, 4)
    twin = copy.deepcopy(model)
    strategy = metaopt.DistributedStrategy(engine="deepspeed", strict=True, sharding=stage > 0)
    strategy.sharding_configs = {"stage": max(stage, 1), "offload": offload}
    model, optimizer = metaopt.compose(model, torch.optim.AdamW(model.parameters()), strategy)
    optimizer.minimize(model(x[cluster.rank]).square().mean())
    twin(x).square().mean().backward()
    torch.optim.AdamW(twin.parameters()).step()
    torch.testing.assert_close(metaopt.full_state_dict(model), twin.state_dict())
    cluster.print("trained at stage", stage)
"""


@pytest.mark.parametrize("locked", [[], ["deepspeed_shm_comm", "cpu_adam"]], ids=["empty", "stale"])
def test_a_deepspeed_job_trains_and_compiles_nothing(tmp_path, locked):
    (cache := tmp_path / "extensions").mkdir()
    for name in locked:
        (cache / name).mkdir()
        (cache / name / "lock").touch()
    before = set(cache.rglob("*"))
    variables = {"TORCH_EXTENSIONS_DIR": str(cache), "CXX": str(tmp_path / "no-compiler")}
    out = output_of("launch/torchrun.sh", 2, *warm(script(tmp_path, TRAIN)), **variables)
    assert out.count("trained at stage") == 4
    assert set(cache.rglob("*")) == before
