"""`train_batch` with no `loss_fn` weights a model's own loss by what that is a mean over."""

import types

import pytest
import torch
import torch.nn.functional as F

import metaopt
from tests.scripts import plain
from tests.support import jobs
from tests.support.jobs import Job

transformers = pytest.importorskip("transformers")


def speech(reduction="mean"):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 6}
    convolutions = {"conv_dim": [4], "conv_stride": [2], "conv_kernel": [2]}
    convolutions |= {"num_conv_pos_embeddings": 2, "num_conv_pos_embedding_groups": 1}
    config = transformers.Wav2Vec2Config(
        **sizes | convolutions, intermediate_size=8, ctc_loss_reduction=reduction
    )
    return transformers.Wav2Vec2ForCTC(config).eval()


def recordings(generator, rows):
    labels = torch.randint(1, 6, (rows, 5), generator=generator)
    labels[:2, 1:] = -100
    return {"input_values": torch.randn(rows, 24, generator=generator), "labels": labels}, rows


def segmenter():
    sizes = {"depths": [1], "sr_ratios": [1], "hidden_sizes": [8], "num_attention_heads": [1]}
    sizes |= {"patch_sizes": [3], "strides": [2], "mlp_ratios": [1], "num_encoder_blocks": 1}
    config = transformers.SegformerConfig(**sizes, decoder_hidden_size=8, num_labels=3)
    return transformers.SegformerForSemanticSegmentation(config).eval()


def pictures(generator, rows):
    labels = torch.randint(3, (rows, 8, 8), generator=generator)
    labels[:2, 1:] = 255
    inputs = {"pixel_values": torch.randn(rows, 3, 8, 8, generator=generator), "labels": labels}
    return inputs, int(labels.ne(255).sum())


class Tagger(torch.nn.Linear):
    """A model of the user's own, with the same form of call."""

    config, CLASSES = types.SimpleNamespace(), torch.tensor([0.0, 1.0, 5.0])

    def __init__(self, **options):
        super().__init__(4, 3)
        self.options = options

    def forward(self, x, labels):
        logits = super().forward(x).flatten(0, 1)
        return (0.5 * F.cross_entropy(logits, labels.flatten(), **self.options),)


def tags(count):
    def batch(generator, rows):
        labels = torch.randint(3, (rows, 6), generator=generator)
        return {"x": torch.randn(rows, 6, 4, generator=generator), "labels": labels}, count(labels)

    return batch


CASES = {
    "a mean over rows": (speech, recordings),
    "255 is ignored": (segmenter, pictures),
    "0 is ignored": (lambda: Tagger(ignore_index=0), tags(lambda y: int(y.ne(0).sum()))),
    "classes have weights": (
        lambda: Tagger(weight=Tagger.CLASSES),
        tags(lambda y: float(Tagger.CLASSES[y].sum())),
    ),
}


def batch_of(case, step, rank):
    return CASES[case][1](torch.Generator().manual_seed(10 * step + rank), 2 + 2 * rank)


def in_one_process(cluster, case):
    def loss(model, step, rank):
        inputs, items = batch_of(case, step, rank)
        return model(**inputs)[0], items

    model, optimizer = plain.build(job := Job(model=CASES[case][0], loss=loss))
    plain.train(cluster, job, model, optimizer, range(2))
    return model


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("case", CASES)
def test_it_equals_one_process(cluster, case):
    model, optimizer = jobs.compose(cluster, Job(model=CASES[case][0]))
    for step in range(2):
        optimizer.train_batch(batch_of(case, step, cluster.rank)[0])
    plain.assert_same_weights(model, in_one_process(cluster, case), 1e-5)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("case", "model"),
    [
        ("a mean over rows", lambda: speech("sum")),
        ("0 is ignored", lambda: Tagger(reduction="sum")),
    ],
)
def test_a_loss_that_is_no_mean_asks_for_a_loss_fn(cluster, case, model):
    _, optimizer = jobs.compose(cluster, Job(model=model))
    with pytest.raises(metaopt.MetaoptError, match="Give train_batch a loss_fn"):
        optimizer.train_batch(batch_of(case, 0, cluster.rank)[0])


@pytest.mark.ranks(2)
def test_the_trainer_weights_it_in_the_same_way(cluster, tmp_path):
    from metaopt.integrations.huggingface import Trainer

    case = "255 is ignored"
    torch.manual_seed(0)
    (model := segmenter()).train = lambda mode=True: model  # No dropout, and no statistics.
    args = transformers.TrainingArguments(
        str(tmp_path), use_cpu=True, max_steps=2, max_grad_norm=0, lr_scheduler_type="constant"
    )
    trainer = Trainer(model, args, train_dataset=range(32), optimizers=(jobs.sgd(model), None))
    trainer.get_train_dataloader = lambda: [batch_of(case, n, cluster.rank)[0] for n in range(2)]
    trainer.train()
    plain.assert_same_weights(model, in_one_process(cluster, case), 1e-5)
