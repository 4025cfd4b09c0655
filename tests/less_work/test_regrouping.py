"""Under `auto`, the Hugging Face trainer moves rows between ranks to even out their tokens."""

import pytest
import torch

import metaopt
from tests.integrations import test_with_metaopt as trainers
from tests.integrations.plain import assert_close, assert_equal

transformers = trainers.transformers

from metaopt.integrations.huggingface.regrouping import regrouped  # noqa: E402


def padded(lengths, generator, side="right"):
    rows = [torch.randint(2, 10, (n,), generator=generator) for n in lengths]
    ids = torch.nn.utils.rnn.pad_sequence(rows, True, 0, side)
    return {
        "input_ids": ids,
        "attention_mask": ids.ne(0).long(),
        "labels": ids.where(ids > 3, -100),
    }


def rows_in(cluster, batch):
    """Those of all ranks, each without the padding at its end."""
    ends = [int(mask.nonzero().max()) + 1 for mask in batch["attention_mask"]]
    assert all((row[end:] == -100).all() for row, end in zip(batch["labels"], ends, strict=True))
    own = [[batch[k][row, :end].tolist() for k in sorted(batch)] for row, end in enumerate(ends)]
    return sorted(row for each in cluster.everyone.gather_objects(own) for row in each)


def tokens_of_ranks(cluster, batch):
    return cluster.everyone.gather_objects(int(batch["attention_mask"].sum()))


@pytest.mark.ranks(2, 3)
def test_each_step_keeps_its_rows_and_no_rank_gets_more_than_the_fullest_had(cluster):
    gains = []
    for seed in range(20):
        generator = torch.Generator().manual_seed(seed * 7 + cluster.rank)
        sizes = torch.randint(1, 30, (2, 1 + seed % 6), generator=generator).tolist()
        window = [padded(each, generator, ("left", "right")[seed % 2]) for each in sizes]
        for old, new in zip(window, regrouped(window, cluster.everyone), strict=True):
            assert rows_in(cluster, new) == rows_in(cluster, old)
            assert len(new["labels"]) == len(old["labels"])
            gains.append(max(tokens_of_ranks(cluster, new)) / max(tokens_of_ranks(cluster, old)))
    assert max(gains) == 1
    assert sum(gains) / len(gains) < 0.95


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("oddity", ["another input", "another number of rows", "no mapping"])
def test_a_step_stays_as_it_is_if_one_ranks_batch_is_of_another_kind(cluster, oddity):
    batch = padded([1 + 20 * cluster.rank] * 4, torch.Generator().manual_seed(0))
    if cluster.rank == 1:
        batch = {
            "another input": batch | {"position_ids": batch["input_ids"]},
            "another number of rows": {name: value[:3] for name, value in batch.items()},
            "no mapping": list(batch.values()),
        }[oddity]
    assert regrouped([batch], cluster.everyone)[0] is batch


def plain_text(load, make=trainers.llama, **parts):
    *rest, given, arguments = trainers.sparse(lambda _: load(make))
    return *rest, given | parts, arguments


def trained(cluster, folder, job, resume=None, **fields):
    """The weights, and the tokens that the fullest rank had, over all micro-batches."""
    strategy = metaopt.DistributedStrategy(auto=True, amp=False, **fields)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainers, "strategy", lambda _: strategy)
        trainer = trainers.trainer_of(job, folder, cluster.world_size, 0)
    fullest = []
    trainer.model.register_forward_pre_hook(
        lambda _, __, batch: fullest.append(max(tokens_of_ranks(cluster, batch))), with_kwargs=True
    )
    trainer.train(resume)
    return metaopt.full_state_dict(trainer.model), sum(fullest)


def evens_out(cluster, folder, job, expected):
    weights, fullest = trained(cluster, folder, job)
    assert_close(weights, expected)
    assert fullest < trained(cluster, folder / "uneven", job, remove_padding=False)[1]
    assert_equal(trained(cluster, folder, job, str(folder / "run/checkpoint-3"))[0], weights)


@pytest.mark.parametrize(("job", "size"), [(trainers.sft, 2), (plain_text, 3)])
def test_the_ranks_are_more_even_and_the_weights_are_one_processs(on_ranks, tmp_path, job, size):
    (stock := trainers.trainer_of(job, tmp_path / "stock")).train()
    on_ranks(size, evens_out, folder=tmp_path, job=job, expected=stock.model.state_dict())


def with_own_loss(load):
    def loss(output, labels, num_items_in_batch):
        return output.logits[:, 0].var(0).mean()

    return plain_text(load, compute_loss_func=loss)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("job", "fields"),
    [
        (trainers.sparse, {}),
        (with_own_loss, {}),
        (plain_text, {"localsgd": True}),
        (plain_text, {"powersgd": True}),
    ],
    ids=["router", "own loss", "replicas", "compression"],
)
def test_rows_stay_on_their_ranks_where_that_matters(cluster, tmp_path, job, fields):
    _, fullest = trained(cluster, tmp_path, job, **fields)
    assert fullest == trained(cluster, tmp_path, job, remove_padding=False, **fields)[1]
