"""sentence-transformers' trainer under `with_metaopt`, against the stock class in one process.

A row's negatives are the other rows of its micro-batch, so that process has the same micro-batches.
"""

import functools
import warnings

import pytest
import torch

import metaopt
from tests.integrations import plain
from tests.integrations import test_with_metaopt as trainers
from tests.integrations.plain import assert_close, strategy

st = pytest.importorskip("sentence_transformers", "6.3")

from sentence_transformers.sentence_transformer import evaluation, losses, modules  # noqa: E402

from metaopt.integrations.huggingface import with_metaopt  # noqa: E402

ROWS, MICRO_BATCHES = 2, 6

LOSSES = {
    "ranking": losses.MultipleNegativesRankingLoss,
    "cached": functools.partial(losses.CachedMultipleNegativesRankingLoss, mini_batch_size=1),
    "gathered": functools.partial(losses.MultipleNegativesRankingLoss, gather_across_devices=True),
    "classifier": lambda model: losses.SoftmaxLoss(model, 4, num_labels=3),
}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2}
    config = trainers.transformers.BertConfig(
        vocab_size=len(trainers.WORDS),
        num_attention_heads=2,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        initializer_range=0.3,
        **sizes,
    )
    torch.manual_seed(0)
    trainers.transformers.BertModel(config).save_pretrained(folder / "bert")
    trainers.tokenizer().save_pretrained(folder / "bert")
    parts = [modules.Transformer(str(folder / "bert")), modules.Pooling(8), modules.Dense(8, 4)]
    st.SentenceTransformer(modules=parts).save(str(folder / "model"), create_model_card=False)
    return folder / "model"


def loaded(folder):
    return st.SentenceTransformer(str(folder), device="cpu", local_files_only=True)


class MeanSize(evaluation.SentenceEvaluator):
    """If the texts were shared out, the ranks would have different numbers of batches."""

    def __call__(self, model, **_):
        return {"size": abs(model.encode(trainers.texts(2)[:7], batch_size=1)).mean().item()}


def trainer_of(start, folder, loss, ranks=1, rows=ROWS, **ours):
    data = {"anchor": trainers.texts(0), "positive": trainers.texts(1)}
    if loss == "classifier":
        data["label"] = [row % 3 for row in range(trainers.ROWS)]
    args = st.SentenceTransformerTrainingArguments(
        str(folder),
        use_cpu=True,
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=MICRO_BATCHES * ROWS // (rows * ranks),
        learning_rate=plain.RATE,
        adam_epsilon=plain.EPSILON,
        num_train_epochs=2,
        logging_steps=1,
        save_steps=3,
        disable_tqdm=True,
        report_to="none",
        max_grad_norm=0.0 if loss == "classifier" else 1.0,
    )
    warnings.filterwarnings("ignore", "mtime may not be reliable")  # Saves come within a second.
    cls, model = st.SentenceTransformerTrainer, loaded(start)
    torch.manual_seed(0)
    trainer = (with_metaopt(cls) if ours else cls)(
        model,
        args,
        trainers.datasets.Dataset.from_dict(data),
        loss=LOSSES[loss](model),
        evaluator=MeanSize(),
        **ours,
    )
    trainer.remove_callback(trainers.transformers.PrinterCallback)
    return trainer


def run(trainer, folder, checkpoint=None):
    """The weights are those that the library loads from what the trainer has saved."""
    trainer.train(checkpoint)
    trainer.save_model(str(folder))
    assert "# Get the similarity scores" in (folder / "README.md").read_text()
    # The stock class leaves a loss's own parameters out of the norm.
    keys = ["loss", "grad_norm"] if trainer.args.max_grad_norm else ["loss"]
    logs = [[log[key] for key in keys] for log in trainer.state.log_history if "loss" in log]
    size = trainer.evaluate()["eval_size"]
    return {"logs": logs, "weights": loaded(folder).state_dict(), "size": size}


def follow(cluster, start, folder, loss, stage, axes, expected):
    for checkpoint in None, str(folder / "run/checkpoint-3"):
        ours = strategy(stage, **dict.fromkeys(axes, True))
        ranks = cluster.world_size // 2 ** len(axes)
        trainer = trainer_of(start, folder / "run", loss, ranks, strategy=ours)
        assert_close(run(trainer, folder / "tuned", checkpoint), expected)
        assert_close(metaopt.full_state_dict(trainer.model), expected["weights"])


@pytest.mark.parametrize(
    ("loss", "size", "stage", "axes"),
    [
        ("ranking", 2, 0, ()),
        ("ranking", 3, 1, ()),
        ("ranking", 2, 2, ()),
        ("ranking", 3, 3, ()),
        ("cached", 3, 0, ()),
        ("cached", 2, 1, ()),
        ("cached", 3, 2, ()),
        ("cached", 2, 3, ()),
        ("gathered", 2, 3, ()),
        ("classifier", 2, 3, ()),
        ("classifier", 3, 1, ()),
        ("cached", 2, 0, ("tensor_parallel",)),
        ("ranking", 2, 3, ("context_parallel",)),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, tuple) else None,
)
def test_it_follows_the_stock_class_through_a_save_and_a_resume(
    on_ranks, start, tmp_path, loss, size, stage, axes
):
    rows = ROWS * size if loss == "gathered" else ROWS
    expected = run(trainer_of(start, tmp_path / "stock", loss, rows=rows), tmp_path / "expected")
    before = loaded(start).state_dict()
    assert max((expected["weights"][name] - before[name]).abs().max() for name in before) > 1e-2
    case = {"loss": loss, "stage": stage, "axes": axes}
    on_ranks(size, follow, start=start, folder=tmp_path, expected=expected, **case)


def resume(cluster, start, folder, expected):
    trainer = trainer_of(start, folder / "run", "ranking", 2, strategy=strategy(3))
    assert_close(run(trainer, folder / "tuned", str(folder / "stock/checkpoint-3")), expected)


def test_the_stock_class_s_checkpoint_resumes_at_stage_3(on_ranks, start, tmp_path):
    expected = run(trainer_of(start, tmp_path / "stock", "ranking"), tmp_path / "expected")
    on_ranks(2, resume, start=start, folder=tmp_path, expected=expected)


@pytest.mark.ranks(2)
def test_it_saves_the_masters_of_weights_in_half_precision(cluster, start, tmp_path):
    trainer = trainer_of(start, tmp_path, "ranking", 2, strategy=strategy(1, **plain.MASTER))
    trainer.train()
    trainer.save_model(str(tmp_path / "tuned"))
    assert next(trainer.model.parameters()).dtype == torch.bfloat16
    plain.assert_equal(
        loaded(tmp_path / "tuned").state_dict(), metaopt.full_state_dict(trainer.model)
    )


@pytest.mark.ranks(2)
def test_negatives_from_all_ranks_are_refused_where_ranks_share_a_batch(cluster, start, tmp_path):
    with pytest.raises(metaopt.StrategyError, match="gather_across_devices"):
        trainer_of(start, tmp_path, "gathered", strategy=strategy(tensor_parallel=True))
