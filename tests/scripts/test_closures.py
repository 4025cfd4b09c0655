"""A closure is called as often as the user's optimizer asks."""

import pytest
import torch

import metaopt
from tests.scripts import plain
from tests.scripts.test_plain_backward import SPLIT, check, even_mlp
from tests.support import jobs
from tests.support.jobs import ENGINES, Job, accumulate, toggle


class Sharpness(torch.optim.Optimizer):
    """SAM: it climbs along the gradient, and descends along the gradient that it finds there."""

    def __init__(self, parameters, calls_first=False):
        super().__init__(parameters, {"lr": 0.1})
        self.calls_first = calls_first

    def direction(self, gradients):
        return torch.nn.utils.get_total_norm(gradients) ** -1

    @torch.no_grad()
    def step(self, closure):
        closure = torch.enable_grad()(closure)
        if self.calls_first:
            closure()
        parameters = [p for p in self.param_groups[0]["params"] if p.grad is not None]
        gradients = [p.grad for p in parameters]
        size = 0.05 * self.direction(gradients)
        for p in parameters:
            p.add_(p.grad * size)
        self.zero_grad()
        closure()
        for p, first in zip(self.param_groups[0]["params"], gradients, strict=False):
            p.sub_(first * size).sub_(p.grad, alpha=self.param_groups[0]["lr"])


class Extragradient(Sharpness):
    def direction(self, gradients):
        return 1.0

    @torch.no_grad()
    def step(self, closure):
        def moved(factor):
            for p in self.param_groups[0]["params"]:
                if p.grad is not None:
                    p.sub_(p.grad, alpha=factor)

        moved(0.05)
        self.zero_grad()
        with torch.enable_grad():
            closure()
        moved(0.1)


def stepping(backward_first, backward=lambda optimizer, loss: loss.backward()):
    def script(model, optimizer, loss):
        calls = []
        for step in range(3):

            def closure(step=step):
                calls.append(step)
                optimizer.zero_grad()
                backward(optimizer, value := loss(step))
                return value

            if backward_first:
                closure()
            optimizer.step(closure)
            optimizer.zero_grad()
        return calls

    return script


def ours(optimizer, loss):
    getattr(optimizer, "backward", torch.Tensor.backward)(loss)


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("calls_first", [False, True])
@pytest.mark.parametrize("backward", [lambda _, loss: loss.backward(), ours], ids=["plain", "ours"])
def test_sam_gives_one_processs_result(cluster, calls_first, backward):
    job = Job(optimizer=lambda model: Sharpness(model.parameters(), calls_first))
    optimizer = check(cluster, job, stepping(not calls_first, backward))
    assert (optimizer.updates, optimizer.windows) == (3, 3)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_lbfgs_searches_on_the_mean_loss(cluster, search):
    def lbfgs(model):
        return torch.optim.LBFGS(model.parameters(), lr=0.5, max_iter=3, line_search_fn=search)

    check(cluster, Job(optimizer=lbfgs), stepping(False))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fields", [*ENGINES.values(), SPLIT], ids=[*ENGINES, "tensor"])
def test_an_optimizer_that_works_on_shards_sees_each_new_gradient(cluster, fields):
    metaopt.declare(Extragradient, "elementwise")
    job = Job(fields, even_mlp, lambda model: Extragradient(model.parameters()))
    check(cluster, job, stepping(True))


@pytest.mark.ranks(2)
def test_the_strategy_clips_every_gradient(cluster):
    def clipping(optimizer, loss):
        loss.backward()
        if not isinstance(optimizer, metaopt.ComposedOptimizer):
            torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.2)

    job = Job(jobs.CLIP, optimizer=lambda model: Sharpness(model.parameters()))
    check(cluster, job, stepping(True, clipping))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fields", [{}, toggle("amp", dtype="bfloat16", mode="master")], ids=str)
def test_an_overflow_in_the_second_evaluation_skips_the_whole_update(cluster, fields):
    job = Job(fields, lambda: jobs.mlp().float(), lambda model: Sharpness(model.parameters()))
    model, optimizer = jobs.compose(cluster, job)

    def evaluate(factor):
        (jobs.regression(model, 0, cluster.rank)[0] * factor).backward()

    evaluate(1)
    optimizer.step(lambda: evaluate(1 if cluster.is_main else torch.inf))
    assert (optimizer.last_step.reason, optimizer.updates) == ("nonfinite", 0)
    plain.assert_same_weights(model, plain.build(job)[0], 0)
    evaluate(1)
    optimizer.step(lambda: evaluate(1))
    assert optimizer.last_step.applied


@pytest.mark.ranks(2)
def test_a_closure_that_would_cover_a_part_of_the_window_is_an_error(cluster):
    job = Job(accumulate(2), optimizer=lambda model: Sharpness(model.parameters(), True))
    with pytest.raises(metaopt.MetaoptError, match="only the last of the window's 2"):
        check(cluster, job, stepping(False))


class Descent(torch.optim.SGD):
    """Like most optimizers from outside torch, it calls its closure first."""

    def step(self, closure):
        return super().step(closure)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("passes", [0, 1], ids=["does nothing", "adds"])
def test_a_closure_that_clears_nothing_leaves_the_earlier_gradient(cluster, passes):
    def script(model, optimizer, loss):
        for step in range(2):
            loss(step).backward()
            optimizer.step(lambda: [loss(5).backward() for _ in range(passes)])
            optimizer.zero_grad()

    check(cluster, Job(optimizer=lambda model: Descent(model.parameters(), lr=0.1)), script)


class InTwoCalls(torch.optim.Optimizer):
    """SAM as it is often written, with methods that the script calls in the place of `step`."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base = torch.optim.SGD(self.param_groups, lr=0.1, momentum=0.9, foreach=True)

    @torch.no_grad()
    def first_step(self):
        for p in self.param_groups[0]["params"]:
            self.state[p]["before"] = p.clone()
            p.add_(p.grad, alpha=0.05)
        self.zero_grad()

    def second_step(self):
        for p in self.param_groups[0]["params"]:
            p.data = self.state[p]["before"]
        self.base.step()
        self.zero_grad()


@pytest.mark.ranks(2)
def test_sam_in_two_calls_reads_the_mean_gradient(cluster):
    def script(model, optimizer, loss):
        for step in range(3):
            for call in (optimizer.first_step, optimizer.second_step):
                loss(step).backward()
                call()

    check(cluster, Job(optimizer=lambda model: InTwoCalls(model.parameters())), script)
