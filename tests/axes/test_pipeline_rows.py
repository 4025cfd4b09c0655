"""A pipeline cuts a batch only where that keeps its result."""

import pytest
import torch
import torch.nn.functional as F

import metaopt
from tests.axes.jobs import check, chosen_and_then_rejected, job, pipeline, plain, scores_of
from tests.support import jobs
from tests.zoo import images, oracle


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("counts", [[2, 2, 2, 2], [3, 0, 0, 1], [0, 0, 0, 2]], ids=str)
@pytest.mark.parametrize("kind", ["llava", "qwen2_vl"])
def test_images_stay_with_their_rows(cluster, kind, counts):
    name = f"vision-language/{kind}"
    whole, model = oracle.build(name), oracle.build(name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(images, "COUNTS", [counts])
        inputs, *_ = oracle.batch(name, model, 0, 0)
    strategy = metaopt.DistributedStrategy(**pipeline(cluster.world_size, micro_batches=4))
    model, optimizer = metaopt.compose(model, torch.optim.SGD(model.parameters(), 0.1), strategy)
    optimizer.train_batch(inputs)
    whole(**inputs).loss.backward()
    torch.optim.SGD(whole.parameters(), 0.1).step()
    jobs.assert_close(metaopt.full_state_dict(model), dict(whole.state_dict()), 1e-6)
    assert not optimizer.plan.fallbacks


def neighbours(logits, labels):
    scores = scores_of(logits, labels)
    return -F.logsigmoid(scores[::2] - scores[1::2]).mean(), len(scores) // 2


def contrastive(logits, labels):
    first, last = logits[:, 0], logits[:, -1]
    return F.cross_entropy(first @ last.T, torch.arange(len(first))), len(first)


def against_the_mean(logits, labels):
    rewards = labels.sum(1).double()
    return -(scores_of(logits, labels) * (rewards - rewards.mean())).mean() / 20, len(labels)


def by_itself(logits, labels):
    return -scores_of(logits, labels).mean(), len(labels)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("micro_batches", [2, 3, 8])
@pytest.mark.parametrize(
    "loss_fn", [chosen_and_then_rejected, neighbours, contrastive, against_the_mean, by_itself]
)
def test_a_loss_that_pairs_rows_gets_all_of_them(cluster, loss_fn, micro_batches):
    def batches(model, step, data_rank):
        return *torch.randint(12, (2, 8, 3), generator=torch.Generator().manual_seed(step)), loss_fn

    def in_one_piece(model, step, data_rank):
        ids, labels, _ = batches(model, step, data_rank)
        return loss_fn(model(ids), labels)

    wanted = job(pipeline(cluster.world_size, micro_batches=micro_batches), plain, 2, batches)
    wanted.loss = in_one_piece
    _, optimizer = check(cluster, wanted)
    is_cut = loss_fn is by_itself or (loss_fn, micro_batches) == (neighbours, 2)
    assert is_cut != ("runs a batch in one piece" in " ".join(str(optimizer.plan).split()))
