import os
import warnings
import weakref
from unittest import mock

import pytest
import torch

import metaopt
from metaopt.runtime.state_dict import WholeState
from tests.integrations import plain
from tests.integrations.plain import RATE, assert_close, assert_equal, strategy
from tests.support.jobs import reset_compiler
from tests.support.spread import spread
from tests.watch.instruments import FIGURES

transformers = pytest.importorskip("transformers")

from transformers import GPT2Config, GPT2LMHeadModel, TrainerCallback  # noqa: E402

from metaopt.integrations.huggingface import Trainer  # noqa: E402


def gpt2(dropout=0.0, kind=GPT2LMHeadModel, **config):
    torch.manual_seed(0)
    sizes = {"n_positions": plain.LENGTH, "n_embd": 8, "n_layer": 2, "n_head": 2}
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    tokens = {"vocab_size": plain.VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}
    return kind(GPT2Config(initializer_range=0.3, **sizes, **dropouts, **tokens, **config))


def loss_of(model, batch, **options):
    return plain.token_loss(model(batch["input_ids"]).logits, batch["labels"], **options)


class InOrder(Trainer):
    def _get_train_sampler(self, *_):
        return None


def trainer_of(folder, strategy, data, model=None, kind=InOrder, parts=None, **arguments):
    arguments = {
        "use_cpu": True,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "learning_rate": RATE,
        "adam_epsilon": plain.EPSILON,
        "num_train_epochs": 2,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        **arguments,
    }
    warnings.filterwarnings("ignore", "mtime may not be reliable")  # Saves come within a second.
    args = transformers.TrainingArguments(str(folder), **arguments)
    trainer = kind(model or gpt2(), args, None, data, data[:5], strategy=strategy, **(parts or {}))
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def history(trainer):
    logs = [log for log in trainer.state.log_history if "loss" in log]
    return [(log["loss"], log["grad_norm"], log["learning_rate"]) for log in logs]


def weights(trainer):
    return metaopt.full_state_dict(trainer.model)


def most_whole_tensors_held_by(call):
    gather, alive, held = WholeState.whole, weakref.WeakSet(), []

    def watched(self, value):
        whole = gather(self, value)
        alive.add(whole.untyped_storage())
        held.append(len(alive))
        return whole

    with mock.patch.object(WholeState, "whole", watched):
        call()
    return max(held)


@spread(stage=[3, 1])
def test_it_follows_the_plain_loop(cluster, tmp_path, stage):
    """An epoch is a window of 3 micro-batches and one of 2. Some have no token."""
    data, model = plain.rows(10 * cluster.world_size), gpt2()
    batches = plain.windows(data, 6 * cluster.world_size, epochs=2)
    expected = plain.follow(model, loss_of, batches, lambda n: RATE * (1 - n / 4), max_norm=1.0)
    assert max(norm for _, norm, _ in expected) > 1.0

    trainer = trainer_of(
        tmp_path,
        strategy(stage, lamb=True),
        data,
        gradient_accumulation_steps=3,
        gradient_checkpointing=True,
        eval_strategy="epoch",
    )
    trainer.train()
    assert trainer.optimizer.updates == 4
    logs, stats = (
        [log for log in trainer.state.log_history if "loss" in log],
        trainer.optimizer.stats(),
    )
    assert all(log[key] > 0 for log in logs for key in FIGURES)
    assert sum(log["seconds_in_forward"] for log in logs) == pytest.approx(
        stats["seconds_in_forward"]
    )
    assert_close(history(trainer), expected)
    assert_close(weights(trainer), model.state_dict())
    with torch.no_grad():
        logits = model(plain.stacked(data[:7])["input_ids"]).logits
    predicted = torch.from_numpy(trainer.predict(data[:7]).predictions)
    torch.testing.assert_close(predicted, logits, rtol=0, atol=1e-4)

    assert most_whole_tensors_held_by(trainer.save_model) == 1
    cluster.barrier()
    loaded = GPT2LMHeadModel.from_pretrained(tmp_path)
    assert loaded.config.architectures == ["GPT2LMHeadModel"]
    assert_equal(loaded.state_dict(), weights(trainer))


@spread(stage=[0, 1, 2, 3])
def test_a_callback_reads_and_edits_the_gradient_of_every_window(cluster, tmp_path, stage):
    """The last window of an epoch is short."""
    data, model, expected, seen = plain.rows(10 * cluster.world_size), gpt2(), [], []
    for batch in plain.windows(data, 6 * cluster.world_size, epochs=2):
        model.zero_grad()
        loss_of(model, batch).backward()
        expected.append(torch.stack([p.grad.norm() for p in model.parameters()]))
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= RATE * parameter.grad.clamp(-0.1, 0.1)

    class Clamp(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            seen.append(torch.tensor([p.grad.norm().item() for p in model.parameters()]))
            torch.nn.utils.clip_grad_value_(model.parameters(), 0.1)

    options = {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0}
    options |= {"gradient_accumulation_steps": 3, "parts": {"callbacks": [Clamp]}}
    (trainer := trainer_of(tmp_path, strategy(stage), data, **options)).train()
    assert_close(seen, expected)
    assert_close(weights(trainer), model.state_dict())


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_with_torch_compile_it_follows_the_plain_loop_through_a_resume(cluster, tmp_path):
    def build():
        options = {"torch_compile_backend": "aot_eager", "save_strategy": "epoch"}
        return trainer_of(tmp_path, strategy(3, lamb=True), data, **options)

    data, model = plain.rows(2 * cluster.world_size), gpt2()
    batches = plain.windows(data, len(data), epochs=2)
    plain.follow(model, loss_of, batches, lambda n: RATE * (1 - n / 2), max_norm=1.0)
    reset_compiler()
    with mock.patch.dict(os.environ):  # The arguments leave their backend there.
        build().train()
        (trainer := build()).train(str(tmp_path / "checkpoint-1"))
        trainer.evaluate()
    assert torch._dynamo.convert_frame.output_codes.seen
    assert_close(weights(trainer), model.state_dict())


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "source", ["label smoothing", "compute_loss_func", "compute_loss", "scaled"]
)
def test_other_losses_are_weighted_by_tokens_too(cluster, tmp_path, source):
    def summed(outputs, labels, num_items_in_batch):
        total = plain.token_loss(outputs.logits, labels, label_smoothing=0.1, reduction="sum")
        return total / num_items_in_batch

    def smoothed(model, batch):
        return loss_of(model, batch, label_smoothing=0.1)

    class OwnMean(InOrder):
        def compute_loss(self, model, inputs, num_items_in_batch):
            return smoothed(model, inputs)

    class Scaled(InOrder):
        loss_is_scaled_for_ga = True

        def compute_loss(self, model, inputs, num_items_in_batch):
            tokens = (plain.stacked(data)["labels"][:, 1:] != -100).sum()
            outputs = model(inputs["input_ids"])
            return summed(outputs, inputs["labels"], tokens / cluster.world_size)

    data, model = plain.rows(8), gpt2()
    expected = plain.follow(model, smoothed, plain.windows(data, 8, 2), lambda _: RATE, lamb=False)
    options = {
        "label smoothing": {"label_smoothing_factor": 0.1},
        "compute_loss_func": {"parts": {"compute_loss_func": summed}},
        "compute_loss": {"kind": OwnMean},
        "scaled": {"kind": Scaled},
    }[source]
    ours = strategy(3, gradient_accumulation=True, gradient_accumulation_configs={"k_steps": 2})
    trainer = trainer_of(
        tmp_path, ours, data, optim="sgd", max_grad_norm=0, lr_scheduler_type="constant", **options
    )
    trainer.train()
    assert_close(history(trainer), expected)
    assert_close(weights(trainer), model.state_dict())


@pytest.mark.ranks(2)
def test_items_are_counted_by_the_kind_of_labels(cluster, tmp_path):
    labels = torch.tensor([[1, 2, -100], [-100, 3, 4]])
    causal = trainer_of(tmp_path, None, [])
    assert causal.count_items({"labels": labels}) == 3
    assert causal.count_items({"labels": labels, "shift_labels": labels}) == 4
    tagger = trainer_of(tmp_path, None, [], gpt2(kind=transformers.GPT2ForTokenClassification))
    assert tagger.count_items({"labels": labels}) == 4
    assert tagger.count_items({"labels": labels.float()}) == 2
    assert tagger.count_items({"input_ids": labels}) == 2


@pytest.mark.ranks(2)
def test_the_schedule_waits_out_a_skipped_update(cluster, tmp_path):
    class Overflows(InOrder):
        def compute_loss(self, *args, **kwargs):
            poisoned = self.state.global_step == 1 and cluster.rank == 1
            return super().compute_loss(*args, **kwargs) * (torch.inf if poisoned else 1)

    data, model = plain.rows(24), gpt2()
    first, _, last = plain.windows(data, 8)
    plain.follow(model, loss_of, [first, last], lambda n: RATE * (1 - n / 3), max_norm=0.5)
    ours = strategy(2, lamb=True, gradient_clip=True, gradient_clip_configs={"max_norm": 0.5})
    trainer = trainer_of(
        tmp_path, ours, data, kind=Overflows, gradient_accumulation_steps=2, num_train_epochs=1
    )
    trainer.train()
    assert_close(weights(trainer), model.state_dict())


BMUF = {"bmuf": True, "bmuf_configs": {"global_sync_iter": 3}}


@pytest.mark.parametrize(
    ("size", "fields", "arguments"),
    [
        (2, {"stage": 2, **plain.MASTER}, {"bf16": True}),
        (3, {"stage": 3, "recompute": True}, {}),
        (2, BMUF, {}),
    ],
    ids=["stage 2 master", "stage 3", "bmuf"],
)
def test_it_resumes_bit_for_bit(on_ranks, tmp_path, size, fields, arguments):
    on_ranks(size, resume, folder=tmp_path, fields=fields, arguments=arguments)


def resume(cluster, folder, fields, arguments):
    def run(checkpoint=None, **saving):
        ours, data = strategy(lamb=True, **fields), plain.rows(6 * cluster.world_size)
        trainer = trainer_of(
            folder,
            ours,
            data,
            gpt2(0.1),
            Trainer,
            gradient_accumulation_steps=2,
            **arguments,
            **saving,
        )
        trainer.train(checkpoint)
        return history(trainer) if cluster.is_main else [], weights(trainer)

    unbroken = run(save_strategy="steps", save_steps=1, save_total_limit=3)
    cluster.barrier()
    assert sorted(path.name for path in folder.iterdir()) == [f"checkpoint-{n}" for n in (2, 3, 4)]
    plain.assert_same_on_all_ranks(cluster, unbroken[1])
    for step in (2, 3):  # At the end of an epoch, and inside one.
        assert_equal(run(str(folder / f"checkpoint-{step}")), unbroken)


@pytest.mark.ranks(2)
def test_masters_and_averages_are_saved_in_full_precision(cluster, tmp_path):
    trainer = trainer_of(tmp_path, strategy(3, ema=True, **plain.MASTER), plain.rows(8))
    trainer.train()
    assert trainer.model.dtype is torch.bfloat16
    last = trainer.evaluate()["eval_loss"]
    with trainer.optimizer.averaged_weights():
        assert trainer.evaluate()["eval_loss"] > last
        trainer.save_model()
        averages = weights(trainer)
    cluster.barrier()
    loaded = GPT2LMHeadModel.from_pretrained(tmp_path)
    assert loaded.dtype is torch.float32
    assert_equal(loaded.state_dict(), averages)


@pytest.mark.ranks(2)
def test_a_subclass_that_writes_by_itself_gets_the_whole_weights(cluster, tmp_path):
    class Writes(Trainer):
        def _save(self, output_dir, state_dict):
            torch.save(state_dict, f"{output_dir}/own.pt")

    trainer = trainer_of(tmp_path, strategy(3), plain.rows(4), kind=Writes, max_steps=1)
    trainer.train()
    trainer.save_model()
    assert_equal(torch.load(tmp_path / "own.pt"), weights(trainer))


@pytest.mark.ranks(2)
def test_the_stock_trainers_checkpoint_resumes(cluster, tmp_path):
    class Stock(transformers.Trainer):
        def __init__(self, *args, strategy):
            super().__init__(*args)

    data = [row for row in plain.rows(10) if (row["labels"] != -100).any()]
    for row in data:  # The stock Trainer may count a first label, which is never predicted.
        row["labels"][0] = -100
    stock = trainer_of(tmp_path, None, data, kind=Stock, save_strategy="epoch")
    stock.train()
    cluster.barrier()
    for stage in (1, 3):
        ours = trainer_of(tmp_path, strategy(stage), data, kind=Trainer)
        ours.train(str(tmp_path / "checkpoint-2"))
        assert_close(weights(ours), weights(stock))


def test_it_resumes_on_another_number_of_ranks(on_ranks, tmp_path):
    on_ranks(3, start_on_three, folder=tmp_path)
    on_ranks(2, end_on_two, folder=tmp_path)


def start_on_three(cluster, folder):
    saving = {"save_strategy": "steps", "save_steps": 3, "gradient_accumulation_steps": 2}
    trainer_of(folder, strategy(1, lamb=True), plain.rows(24), **saving).train()


def end_on_two(cluster, folder):
    data, model, checkpoint = plain.rows(24), gpt2(), str(folder / "checkpoint-3")
    plain.follow(model, loss_of, plain.windows(data, 12, 2), lambda n: RATE * (1 - n / 4), 1.0)
    trainer = trainer_of(folder, strategy(3, lamb=True), data, gradient_accumulation_steps=3)
    trainer.train(checkpoint)
    assert_close(weights(trainer), model.state_dict())
    with pytest.raises(metaopt.CheckpointError, match="12 rows in a window, but this run has 4"):
        trainer_of(folder, strategy(lamb=True), data).train(checkpoint)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("fields", "save_only_model"),
    [({"stage": 3}, False), ({"stage": 3}, True), (BMUF, False)],
    ids=["stage 3", "only the model", "bmuf"],
)
def test_evaluation_sees_one_model_and_the_best_comes_back(
    cluster, tmp_path, fields, save_only_model
):
    seen = []

    class Watch(TrainerCallback):
        def on_evaluate(self, *_, model, **__):
            seen.append(metaopt.full_state_dict(model))
            plain.assert_same_on_all_ranks(cluster, seen[-1])

    trainer = trainer_of(
        tmp_path,
        strategy(**fields),
        plain.rows(8),
        parts={"callbacks": [Watch], "compute_metrics": lambda _: {"age": len(seen)}},
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=1,
        save_only_model=save_only_model,
        load_best_model_at_end=True,
        metric_for_best_model="age",
        greater_is_better=False,
    )
    trainer.train()
    cluster.barrier()
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-2"]
    assert not torch.equal(*(state["lm_head.weight"] for state in seen))
    assert_equal(weights(trainer), seen[0])


@pytest.mark.ranks(2)
def test_a_signal_to_one_rank_saves_and_stops_all(cluster, tmp_path):
    trainer = trainer_of(tmp_path, strategy(1), plain.rows(8))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cluster, "handles_signals", True)
        patch.setattr(cluster, "signalled", cluster.rank == 1)
        assert trainer.train().global_step == 1
    assert (tmp_path / "checkpoint-1/metaopt/manifest.json").exists()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("sized", [True, False])
def test_unequal_numbers_of_batches_are_an_error_on_all_ranks(cluster, tmp_path, sized):
    class OwnLoader(Trainer):
        def get_train_dataloader(self):
            batches = plain.windows(plain.rows(4 + 2 * cluster.rank), 2)
            return batches if sized else iter(batches)

    message = "number of batches" if sized else "Rank 0 has run out"
    with pytest.raises(metaopt.ClusterError, match=message):
        trainer_of(tmp_path, strategy(), [], kind=OwnLoader, max_steps=4).train()


@pytest.mark.ranks(2)
def test_conflicts_and_what_it_cannot_do_are_refused(cluster, tmp_path):
    ours = strategy(
        gradient_accumulation=True,
        gradient_accumulation_configs={"k_steps": 4},
        gradient_clip=True,
        amp=True,
        amp_configs={"dtype": "float16"},
    )
    for name, value in {
        "gradient_accumulation_steps": 2,
        "max_grad_norm": 0.5,
        "bf16": True,
        "auto_find_batch_size": True,
        "bf16_full_eval": True,
    }.items():
        with pytest.raises(metaopt.StrategyError, match=name):
            trainer_of(tmp_path, ours, [], **{name: value})
    with pytest.raises(metaopt.StrategyError, match="even_batches"):
        trainer_of(tmp_path, ours, [], accelerator_config={"even_batches": False})
    with pytest.raises(metaopt.StrategyError, match="outside its step"):
        trainer_of(tmp_path, ours, [], optim="adalomo" if cluster.rank else "sgd")
    with pytest.raises(metaopt.StrategyError, match=r"DistributedStrategy\.load"):
        trainer_of(tmp_path, "lars", [])
    if not torch.accelerator.is_available():
        with pytest.raises(metaopt.ClusterError, match="use_cpu=True"):
            trainer_of(tmp_path, ours, [], use_cpu=False)


@pytest.mark.ranks(2)
def test_ddp_timeout_is_honoured_and_its_default_changes_nothing(cluster, tmp_path):
    def start(seconds):
        arguments = {"ddp_timeout": seconds} if seconds else {}
        trainer_of(tmp_path, strategy(), plain.rows(4), **arguments)

    plain.assert_timeout_reaches_init("huggingface.trainer", start)
