"""`generating` gives one process's tokens under every layout, and gathers nothing again."""

import pytest

import metaopt
from metaopt.comm.meter import meter
from tests.generation.layouts import Pair, llama, lora, stage


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("make", [llama, lora])
def test_stage_3(cluster, make):
    pair = Pair(cluster, make, stage(3))
    for _ in range(2):
        pair.train()
        with metaopt.generating(pair.model):
            before = meter.collectives
            if cluster.rank:
                pair.assert_generates_alike()
            assert meter.collectives == before
            pair.train()
            pair.assert_generates_alike()
        found = dict(metaopt.named_weights(pair.model))
    expected = pair.plain.merge_and_unload() if make is lora else pair.plain
    import torch

    torch.testing.assert_close(found, dict(expected.state_dict()), atol=1e-6, rtol=0)
