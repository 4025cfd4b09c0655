import contextlib
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import metaopt
from tests.integrations import plain
from tests.integrations.plain import RATE, assert_close, assert_equal, strategy
from tests.support.commands import ROOT
from tests.support.jobs import reset_compiler, toggle
from tests.support.spread import on_sizes, spread
from tests.watch.instruments import FIGURES

pl = pytest.importorskip("lightning.pytorch")

import torchmetrics  # noqa: E402
from lightning.pytorch.callbacks import (  # noqa: E402
    GradientAccumulationScheduler,
    LambdaCallback,
    ModelCheckpoint,
)
from lightning.pytorch.utilities.warnings import PossibleUserWarning  # noqa: E402

from metaopt.integrations.lightning import MetaoptStrategy  # noqa: E402


class Net(pl.LightningModule):
    """It has a parameter of its own, and its steps use members outside `forward`."""

    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(plain.VOCABULARY, 8)
        self.blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        self.bias = nn.Parameter(torch.randn(plain.VOCABULARY))
        self.dropout, self.history = dropout, []

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = x + F.dropout(block(x).tanh(), self.dropout, self.training)
        return x

    def predict_step(self, batch):
        return F.linear(self(batch["input_ids"]), self.embedding.weight, self.bias)

    def loss(self, batch):
        return plain.token_loss(self.predict_step(batch), batch["labels"])

    def training_step(self, batch):
        return {"loss": self.loss(batch), "weight": (batch["labels"][:, 1:] != -100).sum()}

    def validation_step(self, batch):
        self.predict_step(batch)
        self.log("age", float(self.current_epoch), batch_size=1)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), RATE, eps=plain.EPSILON)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.5**n)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Recorder(pl.Callback):
    """Each window's loss, gradient norm and learning rate."""

    def __init__(self, cluster):
        self.cluster, self.history, self.total, self.tokens = cluster, [], 0.0, 0

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.rate = optimizer.param_groups[0]["lr"]

    def on_train_batch_end(self, trainer, module, outputs, *_):
        if tokens := int(outputs["weight"]):
            self.total += outputs["loss"].item() * trainer.accumulate_grad_batches * tokens
            self.tokens += tokens
        if (step := module.optimizers().last_step).applied:
            loss = self.cluster.mean(self.total / max(self.tokens, 1), self.tokens)
            self.history.append((loss, step.grad_norm, self.rate))
            self.total, self.tokens = 0.0, 0


@contextlib.contextmanager
def trainer_of(cluster, strategy, *callbacks, timeout=None, **arguments):
    arguments = {
        "accelerator": "cpu",
        "devices": cluster.world_size,
        "max_epochs": 2,
        "logger": False,
        "enable_checkpointing": any(isinstance(each, ModelCheckpoint) for each in callbacks),
        "enable_progress_bar": False,
        "enable_model_summary": False,
        **arguments,
    }
    with mock.patch.dict(os.environ), warnings.catch_warnings():  # Lightning unsets WORLD_SIZE.
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", "Checkpoint directory .* exists|.* following callbacks")
        if not isinstance(strategy, str):
            strategy = MetaoptStrategy(strategy, timeout=timeout)
        yield pl.Trainer(strategy=strategy, callbacks=list(callbacks), **arguments)


class Batches:
    """A loader that Lightning leaves as it is, and can resume."""

    def __init__(self, batches):
        self.batches, self.at = batches, 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.at %= len(self)
        for batch in self.batches[self.at :]:
            self.at += 1
            yield batch

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def loader(data, **options):
    return DataLoader(data, batch_size=2, **options)


def in_order(cluster, data):
    """Rank 1's first micro-batch has no token."""
    return Batches(plain.windows(data, 2)[cluster.rank :: cluster.world_size])


def rate_at(n):
    return RATE * 0.5**n


def weights(trainer):
    return {k: v.clone() for k, v in trainer.strategy.lightning_module_state_dict().items()}


@spread(stage=[1, 3])
def test_it_follows_the_plain_loop(cluster, tmp_path, stage):
    """An epoch is a window of 3 micro-batches and one of 2."""
    data, model, recorder = plain.rows(10 * cluster.world_size), Net(), Recorder(cluster)
    batches = plain.windows(data, 6 * cluster.world_size, epochs=2)
    expected = plain.follow(model, Net.loss, batches, rate_at, max_norm=1.0)
    assert max(norm for _, norm, _ in expected) > 1.0

    settings = {"accumulate_grad_batches": 3, "gradient_clip_val": 1.0, "val_check_interval": 2}
    with trainer_of(cluster, strategy(stage, lamb=True), recorder, **settings) as trainer:
        trainer.fit(net := Net(), in_order(cluster, data), loader(data[:5]))
        assert trainer.global_step == 4
        assert_close(recorder.history, expected)
        assert_close(weights(trainer), model.state_dict())
        predicted = torch.cat(trainer.predict(net, loader(data)))
        logits = model.predict_step(plain.stacked(data[cluster.rank :: cluster.world_size]))
        torch.testing.assert_close(predicted, logits, rtol=0, atol=1e-4)
        outside_a_step = net.predict_step(plain.stacked(data[cluster.rank :: cluster.world_size]))
        assert_close(outside_a_step, predicted)

        trainer.save_checkpoint(tmp_path / "net.ckpt", weights_only=True)
        assert os.listdir(tmp_path) == ["net.ckpt"]
        assert_equal(Net.load_from_checkpoint(tmp_path / "net.ckpt").state_dict(), weights(trainer))


@spread(stage=[0, 3])
def test_a_hook_of_the_module_clips_the_windows_gradient(cluster, stage):
    class OwnClipping(Net):
        def configure_gradient_clipping(self, optimizer, gradient_clip_val, **_):
            self.history.append(
                float(nn.utils.clip_grad_norm_(self.parameters(), gradient_clip_val / 2))
            )

    data, model = plain.rows(10 * cluster.world_size), Net()
    batches = plain.windows(data, 6 * cluster.world_size, epochs=2)
    expected = plain.follow(model, Net.loss, batches, rate_at, max_norm=0.5)
    settings = {"accumulate_grad_batches": 3, "gradient_clip_val": 1.0}
    with trainer_of(cluster, strategy(stage, lamb=True), **settings) as trainer:
        trainer.fit(net := OwnClipping(), in_order(cluster, data))
    assert_close(net.history, [norm for _, norm, _ in expected])
    assert_close(weights(trainer), model.state_dict())


class Measured(Net):
    """Its validation counts and gathers rows in each of the ways that Lightning has."""

    def __init__(self):
        super().__init__()
        self.rows, self.error = torchmetrics.SumMetric(), torchmetrics.MeanMetric()

    def validation_step(self, batch):
        logits, count = self.predict_step(batch), float(len(batch["labels"]))
        self.rows.update(count)
        self.error.update(logits.square().mean((1, 2)))
        self.log_dict({"metric": self.rows, "error": self.error})
        self.log("logged", count, reduce_fx="sum", sync_dist=True)
        self.history += self.all_gather(batch["input_ids"]).flatten(0, 1).tolist()


@on_sizes(
    ["fields"],
    [
        (2, "tensor", toggle("tensor_parallel")),
        (4, "tensor at stage 3", {"stage": 3, **toggle("tensor_parallel")}),
        (3, "context", toggle("context_parallel", degree=3)),
    ],
)
def test_it_follows_the_plain_loop_where_ranks_read_one_batch(cluster, tmp_path, fields):
    data = [row for row in plain.rows(14) if (row["labels"] != -100).any()]
    readers, model = 2 if cluster.world_size == 4 else 1, Net()
    plain.follow(model, Net.loss, plain.windows(data, 4 * readers, 2), rate_at, max_norm=1.0)
    error = model.predict_step(plain.stacked(data)).square().mean().detach()

    settings = {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0, "num_sanity_val_steps": 0}
    for checkpoint in (None, tmp_path / "epoch=0.ckpt"):
        saving = [] if checkpoint else [ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)]
        with (
            trainer_of(cluster, strategy(lamb=True, **fields), *saving, **settings) as trainer,
            # Lightning's sampler shuffles for training, and the plain loop does not.
            mock.patch("torch.randperm", lambda count, **_: torch.arange(count)),
        ):
            trainer.fit(net := Measured(), loader(data), loader(data), ckpt_path=checkpoint)
        assert_close(weights(trainer), model.state_dict())
        assert_close(
            dict(trainer.callback_metrics),
            {"metric": torch.tensor(12.0), "logged": torch.tensor(12.0), "error": error},
        )
        assert sorted(net.history[-12:]) == sorted(row["input_ids"].tolist() for row in data)
        assert len(net.history) == (12 if checkpoint else 24)


@pytest.mark.ranks(2)
def test_the_schedule_waits_out_a_skipped_update(cluster):
    class Overflows(Net):
        def loss(self, batch):
            poisoned = self.global_step == 1 and cluster.rank == 1
            return super().loss(batch) * (torch.inf if poisoned else 1)

    data, model = plain.rows(24), Net()
    first, _, last = plain.windows(data, 8)
    plain.follow(model, Net.loss, [first, last], rate_at)
    ours = strategy(2, lamb=True, gradient_accumulation=True)
    ours.gradient_accumulation_configs["k_steps"] = 2
    with trainer_of(cluster, ours, max_epochs=1) as trainer:
        trainer.fit(Overflows(), in_order(cluster, data))
    assert trainer.global_step == 3
    assert_close(weights(trainer), model.state_dict())


@pytest.mark.ranks(2)
def test_the_trainers_precision_and_clipping_become_the_strategys(cluster):
    settings = {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"}
    with trainer_of(cluster, strategy(), precision="bf16-mixed", **settings) as trainer:
        trainer.fit(Net(), in_order(cluster, plain.rows(4)))
    plan = trainer.optimizers[0].plan
    assert {"amp", "gradient_clip"} <= set(plan.applied)
    assert plan.strategy.amp_configs["dtype"] == "bfloat16"
    assert plan.strategy.gradient_clip_configs["max_value"] == 0.1


BMUF = {"bmuf": True, "bmuf_configs": {"global_sync_iter": 4}}
FLOAT16 = {"amp": True, "amp_configs": {"dtype": "float16", "incr_every_n_steps": 2}}


@pytest.mark.parametrize(
    ("size", "fields"),
    [(2, {"stage": 2, **FLOAT16}), (3, {"stage": 3, **plain.MASTER}), (2, BMUF)],
    ids=["stage 2 float16", "stage 3 master", "bmuf"],
)
def test_it_resumes_bit_for_bit(on_ranks, tmp_path, size, fields):
    on_ranks(size, resume, folder=tmp_path, fields=fields)


def resume(cluster, folder, fields):
    def run(*callbacks, checkpoint=None):
        ours, data = strategy(lamb=True, **fields), plain.rows(6 * cluster.world_size)
        with trainer_of(
            cluster, ours, *callbacks, accumulate_grad_batches=2, max_epochs=3
        ) as trainer:
            trainer.fit(Net(0.1), loader(data, shuffle=True), ckpt_path=checkpoint)
        assert trainer.optimizers[0].updates > 2
        return weights(trainer)

    unbroken = run(ModelCheckpoint(folder, "{epoch}", "step", mode="max", save_top_k=2))
    cluster.barrier()
    kept = [f"epoch={n}.ckpt{suffix}" for n in (1, 2) for suffix in ("", ".metaopt")]
    assert sorted(os.listdir(folder)) == kept
    plain.assert_same_on_all_ranks(cluster, unbroken)
    assert_equal(run(checkpoint=folder / "epoch=1.ckpt"), unbroken)


@pytest.mark.ranks(2)
def test_it_resumes_inside_a_window(cluster, tmp_path):
    def save(trainer, module, outputs, batch, index):
        if index == 2:
            trainer.save_checkpoint(tmp_path / "open.ckpt")

    data, model = plain.rows(24), Net()
    plain.follow(model, Net.loss, plain.windows(data, 8), rate_at)
    for checkpoint in (None, tmp_path / "open.ckpt"):
        ours, saving = strategy(1, lamb=True), LambdaCallback(on_train_batch_end=save)
        with trainer_of(cluster, ours, saving, accumulate_grad_batches=2, max_epochs=1) as trainer:
            trainer.fit(Net(), in_order(cluster, data), ckpt_path=checkpoint)
        assert_close(weights(trainer), model.state_dict())


def test_it_resumes_on_another_number_of_ranks(on_ranks, tmp_path):
    on_ranks(3, start_on_three, folder=tmp_path)
    on_ranks(2, end_on_two, folder=tmp_path)


def start_on_three(cluster, folder):
    ours = strategy(1, lamb=True)
    with trainer_of(cluster, ours, accumulate_grad_batches=2, max_epochs=1) as trainer:
        trainer.fit(Net(), in_order(cluster, plain.rows(24)))
        for _ in range(2):
            trainer.save_checkpoint(folder / "three.ckpt")
    assert len(os.listdir(folder / "three.ckpt.metaopt")) == 1
    if cluster.is_main:
        (folder / "link.ckpt").symlink_to("three.ckpt")
        (folder / "alone.ckpt").write_bytes((folder / "three.ckpt").read_bytes())


def end_on_two(cluster, folder):
    data, model = plain.rows(24), Net()
    plain.follow(model, Net.loss, plain.windows(data, 12, 2), rate_at)
    for checkpoint in (folder / "link.ckpt", ROOT / "tests/fixtures/lightning-v1/three.ckpt"):
        with trainer_of(cluster, strategy(3, lamb=True), accumulate_grad_batches=3) as trainer:
            trainer.fit(Net(), in_order(cluster, data), ckpt_path=checkpoint)
        assert_close(weights(trainer), model.state_dict())
    with (
        trainer_of(cluster, strategy(lamb=True)) as trainer,
        pytest.raises(metaopt.CheckpointError, match=r"alone\.ckpt\.metaopt.* is missing"),
    ):
        trainer.fit(Net(), in_order(cluster, data), ckpt_path=folder / "alone.ckpt")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fields", [{"stage": 3}, BMUF], ids=["stage 3", "bmuf"])
def test_validation_sees_one_model_and_the_best_comes_back(cluster, tmp_path, fields):
    def watch(trainer, _):
        seen.append(weights(trainer))
        plain.assert_same_on_all_ranks(cluster, seen[-1])

    seen, data = [], plain.rows(8)
    callbacks = ModelCheckpoint(tmp_path, monitor="age"), LambdaCallback(on_validation_end=watch)
    with trainer_of(cluster, strategy(**fields), *callbacks, num_sanity_val_steps=0) as trainer:
        trainer.fit(Net(), loader(data), loader(data))
        trainer.validate(dataloaders=loader(data), ckpt_path="best", verbose=False)
    first, second, best = seen
    assert not torch.equal(first["bias"], second["bias"])
    assert_equal(best, first)


@pytest.mark.ranks(2)
def test_validating_the_averages_leaves_training_as_it_was(cluster):
    class Averaged(Net):
        def on_validation_start(self):
            scope.enter_context(self.optimizers().averaged_weights())

        def on_validation_epoch_end(self):
            scope.close()

    scope, data, results = contextlib.ExitStack(), plain.rows(12), []
    for validation in (loader(data), None):
        with trainer_of(cluster, strategy(ema=True, **BMUF)) as trainer:
            trainer.fit(Averaged(), in_order(cluster, data), validation)
        results.append(weights(trainer))
    assert_equal(*results)


@pytest.mark.ranks(2)
def test_the_checkpoint_of_ddp_resumes(cluster, tmp_path):
    data = [row for row in plain.rows(10) if (row["labels"] != -100).any()]

    class Unweighted(Net):
        def training_step(self, batch):
            return self.loss(batch)

    def save(trainer, _):
        trainer.save_checkpoint(tmp_path / f"{trainer.current_epoch}.ckpt")

    with trainer_of(cluster, "ddp", LambdaCallback(on_train_epoch_end=save)) as stock:
        stock.fit(Unweighted(), loader(data))
    with trainer_of(cluster, strategy(1)) as ours:
        ours.fit(Unweighted(), loader(data), ckpt_path=tmp_path / "0.ckpt")
    assert_close(weights(ours), weights(stock))


@pytest.mark.ranks(2)
def test_ranks_that_would_part_ways_are_an_error_on_all(cluster):
    def change_rate(trainer, _):
        trainer.optimizers[0].param_groups[0]["lr"] = 0.1 + cluster.rank

    even, uneven = (Batches(plain.windows(plain.rows(n), 2)) for n in (4, 4 + 2 * cluster.rank))
    for batches, callbacks, message in [
        (uneven, [], "number of batches"),
        (iter(uneven), [], "data ends with this batch"),
        (even, [LambdaCallback(on_train_epoch_end=change_rate)], "learning rates"),
    ]:
        with (
            trainer_of(cluster, strategy(), *callbacks) as trainer,
            pytest.raises(metaopt.ClusterError, match=message),
        ):
            trainer.fit(Net(), batches)
    with trainer_of(cluster, strategy(3), max_epochs=1) as trainer:
        trainer.fit(net := Net(), even)
        with pytest.raises(metaopt.ClusterError, match="stage 3"):
            trainer.predict(net, loader(plain.rows(5)))


@pytest.mark.ranks(2)
def test_conflicts_and_what_it_cannot_do_are_refused(cluster):
    class OwnBackward(Net):
        def backward(self, loss):
            loss.backward()

    ours = strategy(gradient_accumulation=True, gradient_clip=True, **FLOAT16)
    for kind, callbacks, arguments, message in [
        (Net, [], {"accumulate_grad_batches": 2}, "accumulate_grad_batches=2"),
        (Net, [], {"gradient_clip_val": 0.5}, "gradient_clip_val"),
        (Net, [], {"precision": "bf16-mixed"}, "precision"),
        (Net, [GradientAccumulationScheduler({1: 2})], {}, "can't change"),
        (OwnBackward, [], {}, "backward"),
    ]:
        with (
            trainer_of(cluster, ours, *callbacks, **arguments) as trainer,
            pytest.raises(metaopt.StrategyError, match=message),
        ):
            trainer.fit(kind(), loader(plain.rows(4)))


@pytest.mark.ranks(2)
def test_a_timeout_is_honoured_and_none_changes_nothing(cluster):
    def start(seconds):
        with trainer_of(cluster, strategy(), timeout=seconds, max_steps=1) as trainer:
            trainer.fit(Net(), in_order(cluster, plain.rows(8)))

    plain.assert_timeout_reaches_init("lightning.strategy", start)


@pytest.mark.ranks(2)
def test_saving_and_removing_a_checkpoint_delete_only_our_own_folders(cluster, tmp_path):
    path, beside = tmp_path / "a.ckpt", tmp_path / "a.ckpt.metaopt"
    (beside / "notes").mkdir(parents=True, exist_ok=True)
    with trainer_of(cluster, strategy(), max_steps=1) as trainer:
        trainer.fit(Net(), in_order(cluster, plain.rows(8)))
        for _ in range(2):
            trainer.save_checkpoint(path)
            assert len(list(beside.iterdir())) == 2
            cluster.barrier()
        trainer.strategy.remove_checkpoint(path)
    cluster.barrier()
    assert list(tmp_path.rglob("*")) == [beside, beside / "notes"]


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_compiled_module_follows_the_plain_loop(cluster):
    data, model = plain.rows(4 * cluster.world_size), Net()
    plain.follow(model, Net.loss, plain.windows(data, 2 * cluster.world_size, epochs=2), rate_at)
    reset_compiler()
    with trainer_of(cluster, strategy(3, lamb=True)) as trainer:
        module = torch.compile(Net(), backend="aot_eager")
        trainer.fit(module, in_order(cluster, data), loader(data))
    assert torch._dynamo.convert_frame.output_codes.seen
    assert_close(weights(trainer), model.state_dict())


@pytest.mark.ranks(2)
def test_the_loggers_get_the_figures_of_the_stack(cluster):
    class Notes(pl.loggers.Logger):
        name, version, rows = "notes", 0, {}

        def log_hyperparams(self, params):
            pass

        def log_metrics(self, metrics, step):
            self.rows[step] = metrics

    options = {"logger": Notes(), "log_every_n_steps": 2, "max_epochs": 1}
    with trainer_of(cluster, metaopt.DistributedStrategy(), **options) as trainer:
        trainer.fit(Net(), in_order(cluster, plain.rows(16)))
    assert list(Notes.rows) == [1, 3]
    assert all(row[key] > 0 for row in Notes.rows.values() for key in FIGURES)
