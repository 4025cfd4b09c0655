import re

import pytest

import metaopt
from tests.support.commands import output_of
from tests.support.warm import warm

diffusers = pytest.importorskip("diffusers")


@pytest.mark.slow
def test_the_loss_falls_at_stage_3_and_the_pipeline_opens(tmp_path):
    strategy = metaopt.DistributedStrategy(sharding=True, sharding_configs={"stage": 3})
    strategy.save(tmp_path / "strategy.yaml")
    words = ["--strategy", tmp_path / "strategy.yaml", "--epochs", 2, "--output", tmp_path / "ddpm"]
    out = output_of("launch/torchrun.sh", 2, *warm("examples/diffusion.py", *words))
    first, second = map(float, re.findall(r"epoch \d: loss (\S+)", out))
    assert second < 0.7 * first < 0.7  # A guess of no noise has a loss of 1.
    assert diffusers.DDPMPipeline.from_pretrained(tmp_path / "ddpm").unet.config.sample_size == 8
