"""A loop that would be silently wrong gets an error instead."""

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import metaopt
from tests.support import jobs
from tests.support.jobs import CLIP, FLOAT16, Job, accumulate, each_engine, regression
from tests.support.oracle import Oracle

each_clip = pytest.mark.parametrize("clip", [clip_grad_norm_, clip_grad_value_])


@pytest.mark.ranks(1)
def test_clipping_by_hand_is_right_where_grad_is_the_final_gradient(cluster):
    model, optimizer = jobs.compose(cluster, Job())
    for step in range(8):
        regression(model, step, 0)[0].backward()
        assert clip_grad_norm_(model.parameters(), 0.2) > 0.2
        optimizer.step()
    expected = Oracle(Job(CLIP), 1).run().replicas[0].optimizer
    jobs.assert_close(jobs.weights(optimizer), jobs.weights(expected))


@pytest.mark.ranks(1, 2, 3)
@each_engine
@each_clip
def test_clipping_before_the_last_micro_batch_is_an_error_that_loses_nothing(cluster, engine, clip):
    def loop(model, optimizer, loss, weight):
        optimizer.backward(loss, weight)
        with pytest.raises(metaopt.MetaoptError, match="gradient_clip"):
            clip(model.parameters(), 0.2)
        optimizer.step()

    jobs.check(cluster, Job(engine | accumulate(3), steps=2), loop)


@pytest.mark.ranks(2)
@each_engine
def test_a_flush_between_a_plain_pass_and_step_does_not_lose_it_in_silence(cluster, engine):
    model, optimizer = jobs.compose(cluster, Job(engine | accumulate(2)))
    for flushes in (False, True):
        regression(model, 0, cluster.rank)[0].backward()
        optimizer.flush() if flushes else optimizer.step()
    assert optimizer.updates == 1
    with pytest.raises(metaopt.MetaoptError, match="came between a backward pass and step"):
        optimizer.step()


@pytest.mark.ranks(2)
@each_engine
def test_a_flush_leaves_out_what_is_still_in_grad(cluster, engine):
    def loop(model, optimizer, loss, weight):
        optimizer.zero_grad()
        optimizer.backward(loss, weight)
        optimizer.step()
        regression(model, 99, cluster.rank)[0].backward()

    jobs.check(cluster, Job(engine | accumulate(3), steps=4), loop)


@pytest.mark.ranks(1, 2)
def test_a_further_gradient_before_step_is_an_error(cluster):
    model, optimizer = jobs.compose(cluster, Job())
    optimizer.backward(regression(model, 0, 0)[0])
    with pytest.raises(metaopt.MetaoptError, match="Add the losses"):
        optimizer.backward(regression(model, 1, 0)[0])
    for _ in range(2):  # Onto the stand-in, and then into an empty `.grad`.
        regression(model, 1, 0)[0].backward()
        with pytest.raises(metaopt.MetaoptError, match="Add the losses"):
            optimizer.step()
        optimizer.zero_grad()
    optimizer.step()
    assert optimizer.last_step.applied


@pytest.mark.ranks(1, 2)
def test_plain_backward_under_a_loss_scale_is_an_error(cluster):
    model, optimizer = jobs.compose(cluster, Job(FLOAT16, jobs.casting_mlp))
    regression(model, 0, 0)[0].backward()
    with pytest.raises(metaopt.MetaoptError, match=r"optimizer\.backward"):
        optimizer.step()


@pytest.mark.ranks(1)
@pytest.mark.parametrize("call", ["flush", "synchronize", "state_dict"])
def test_calls_between_backward_and_step_are_errors(cluster, call):
    model, optimizer = jobs.compose(cluster, Job())
    optimizer.backward(regression(model, 0, 0)[0])
    with pytest.raises(metaopt.MetaoptError, match=rf"{call}\(\) came between"):
        getattr(optimizer, call)()


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("loss", "weight", "message"),
    [
        (torch.ones(3), 1, r"one element, but got shape \(3,\)"),
        (0.5, 1, "one element, but got 0.5"),
        (torch.ones(()), "4", "single number, but got '4'"),
        (torch.ones(()), torch.ones(2), "single number"),
        (torch.ones(()), -1, "finite number >= 0, but got -1"),
    ],
)
def test_bad_arguments_to_backward(cluster, loss, weight, message):
    _, optimizer = jobs.compose(cluster, Job())
    with pytest.raises(metaopt.MetaoptError, match=message):
        optimizer.backward(loss, weight)
