"""Lightning's manual optimization, against the same steps in a plain loop in one process."""

import contextlib
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import metaopt
from tests.integrations.plain import assert_close, assert_equal, strategy
from tests.support.jobs import toggle
from tests.support.spread import on_sizes, spread

pl = pytest.importorskip("lightning.pytorch")

from lightning.pytorch.callbacks import ModelCheckpoint  # noqa: E402

from tests.integrations.test_lightning import Batches, trainer_of, weights  # noqa: E402

SCALE = 1024.0
DATA = torch.randn(3, 6, 8, generator=torch.Generator().manual_seed(1))
"""Three batches, whose rows are a real sample and the noise for a false one."""


class Gan(pl.LightningModule):
    """One parameter of the generator is the module's own, and the critic takes two passes."""

    automatic_optimization = False

    def __init__(self, toggles=True):
        super().__init__()
        torch.manual_seed(0)
        self.generator = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
        self.critic = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
        self.shift, self.toggles = nn.Parameter(torch.randn(4)), toggles

    def forward(self, noise):
        return self.generator(noise) + self.shift

    def cost(self, samples, sign):
        return F.softplus(sign * self.critic(samples).float()).mean()

    def configure_optimizers(self):
        optimizers = [
            torch.optim.Adam([*self.generator.parameters(), self.shift], lr=0.02, eps=1e-3),
            torch.optim.SGD(self.critic.parameters(), lr=0.2, momentum=0.5),
        ]
        return optimizers, [torch.optim.lr_scheduler.StepLR(optimizers[1], 1, 0.8)]

    def training_step(self, batch):
        (real, noise), (for_generator, for_critic) = batch.chunk(2, 1), self.optimizers()

        def judge():
            for_critic.zero_grad()
            self.judge(real, self(noise).detach())
            self.clip_gradients(for_critic, 0.1, "norm")

        with for_critic.toggle_model() if self.toggles else contextlib.nullcontext():
            for_critic.step(closure=judge)
        self.lr_schedulers().step()

        if self.toggles:
            self.toggle_optimizer(for_generator)
        for_generator.zero_grad()
        self.manual_backward(self.cost(self(noise), -1))
        self.clip_gradients(for_generator, 0.02, "value")
        for_generator.step()
        if self.toggles:
            self.untoggle_optimizer(for_generator)

    def judge(self, real, fake):
        with self.trainer.strategy.block_backward_sync():
            self.manual_backward(self.cost(real, -1))
        self.manual_backward(self.cost(fake, 1))

    def validation_step(self, batch):
        self.log("cost", self.cost(self(batch[:, 4:]), -1), batch_size=1)


class OnePass(Gan):
    def judge(self, real, fake):
        self.manual_backward(self.cost(real, -1) + self.cost(fake, 1))


def followed(dtype=None, parts=1):
    """Two epochs. In half precision, each rank's part of a batch is rounded by itself."""
    gan = Gan()
    (for_generator, for_critic), (scheduler,) = gan.configure_optimizers()

    def differentiate(optimizer, loss_of, batch):
        gan.zero_grad()
        for part in batch.chunk(parts):
            with torch.autocast("cpu", dtype, enabled=dtype is not None, cache_enabled=False):
                loss = loss_of(*part.chunk(2, 1))
            (loss * SCALE).backward()
        parameters = optimizer.param_groups[0]["params"]
        for parameter in parameters:
            parameter.grad /= SCALE * parts
        return parameters

    def fakes(noise):
        return gan.generator(noise).float() + gan.shift

    def of_critic(real, noise):
        return gan.cost(real, -1) + gan.cost(fakes(noise).detach(), 1)

    for batch in [*DATA, *DATA]:
        assert nn.utils.clip_grad_norm_(differentiate(for_critic, of_critic, batch), 0.1) > 0.1
        for_critic.step()
        scheduler.step()
        parameters = differentiate(for_generator, lambda _, z: gan.cost(fakes(z), -1), batch)
        nn.utils.clip_grad_value_(parameters, 0.02)
        for_generator.step()
    return gan.state_dict()


def shares(size, rank):
    return Batches([batch.chunk(size)[rank] for batch in DATA])


@spread(stage=[0, 1, 2, 3], toggles=[True, False])
def test_a_gan_follows_the_plain_loop_through_a_resume(cluster, tmp_path, stage, toggles):
    """Without toggling, the critic has a gradient left over at each save and validation."""

    def run(*callbacks, checkpoint=None):
        with trainer_of(cluster, strategy(stage), *callbacks) as trainer:
            data = [shares(cluster.world_size, cluster.rank) for _ in range(2)]
            trainer.fit(Gan(toggles), *data, ckpt_path=checkpoint)
        assert trainer.global_step == 12
        return weights(trainer)

    unbroken = run(ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1))
    assert_close(unbroken, followed())
    assert len(os.listdir(tmp_path / "epoch=0.ckpt.metaopt")) == 2
    assert_equal(run(checkpoint=tmp_path / "epoch=0.ckpt"), unbroken)
    assert_equal(Gan.load_from_checkpoint(tmp_path / "epoch=1.ckpt").state_dict(), unbroken)


@on_sizes(
    ["fields", "arguments", "dtype"],
    [
        (3, "the trainer's", {"stage": 3}, {"precision": "bf16-mixed"}, torch.bfloat16),
        (2, "float16", toggle("amp", dtype="float16", init_loss_scaling=SCALE), {}, torch.float16),
    ],
)
def test_a_gan_follows_autocast(cluster, fields, arguments, dtype):
    with trainer_of(cluster, strategy(**fields), **arguments) as trainer:
        trainer.fit(OnePass(), shares(cluster.world_size, cluster.rank))
    assert_close(weights(trainer), followed(dtype, cluster.world_size))


class Accumulates(Gan):
    """An epoch has three batches, so every other one ends between two steps."""

    def configure_optimizers(self):
        return torch.optim.SGD(self.critic.parameters(), lr=0.2)

    def training_step(self, batch, index):
        self.manual_backward(self.cost(batch[:, :4], -1))
        if (3 * self.current_epoch + index) % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


@spread(stage=[0, 3])
def test_a_gradient_outlasts_a_save(cluster, tmp_path, stage):
    optimizer = (expected := Accumulates()).configure_optimizers()
    for window in torch.cat([DATA, DATA]).split(2):
        sum(expected.cost(batch[:, :4], -1) for batch in window).backward()
        optimizer.step()
        optimizer.zero_grad()
    with trainer_of(cluster, strategy(stage), ModelCheckpoint(tmp_path)) as trainer:
        trainer.fit(Accumulates(), shares(cluster.world_size, cluster.rank))
    assert_close(weights(trainer), expected.state_dict())


@pytest.mark.ranks(2)
def test_a_gan_runs_under_the_tensor_axis(cluster):
    with trainer_of(cluster, strategy(**toggle("tensor_parallel"))) as trainer:
        trainer.fit(Gan(), shares(1, 0))
    assert_close(weights(trainer), followed())


@pytest.mark.ranks(2)
def test_the_checkpoint_of_ddp_resumes_with_both_optimizers(cluster, tmp_path):
    saving = ModelCheckpoint(tmp_path, "{epoch}")
    with trainer_of(cluster, "ddp_find_unused_parameters_true", saving, max_epochs=1) as stock:
        stock.fit(OnePass(), shares(2, cluster.rank))
    with trainer_of(cluster, strategy(2)) as ours:
        ours.fit(Gan(), shares(2, cluster.rank), ckpt_path=tmp_path / "epoch=0.ckpt")
    assert_close(weights(ours), followed())


@pytest.mark.ranks(2)
def test_what_manual_optimization_cannot_do_is_refused(cluster):
    for fields, module, message in [
        (toggle("gradient_accumulation", k_steps=2), Gan(), "manual_backward several times"),
        (toggle("amp", dtype="float16"), OnePass(toggles=False), "reaches the parameters of 2"),
    ]:
        with (
            trainer_of(cluster, strategy(**fields)) as trainer,
            pytest.raises(metaopt.MetaoptError, match=message),
        ):
            trainer.fit(module, shares(2, cluster.rank))
