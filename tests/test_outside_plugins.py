"""The plugins in `examples/plugins` use public names alone, and equal plain PyTorch."""

import copy

import pytest
import torch
from torch import nn

import metaopt
from examples.plugins.elastic_averaging import ElasticAveraging
from examples.plugins.float8_gradients import Float8Gradients
from examples.plugins.weight_norm import WeightNorm
from tests.support.jobs import ENGINES, accumulate, assert_close, mlp, regression, sgd, toggle
from tests.support.plugins import registered

K_STEPS, PERIOD, PULL, SCALE = 2, 2, 0.6, 64.0
STEPS = 10  # Five windows, so that the run ends between two meetings.

FLOAT8 = toggle("float8_gradients", scale=SCALE)
WEIGHT_NORM = {"weight_norm": True}
each_stage = pytest.mark.parametrize("stage", range(4), ids="stage{}".format)


def easgd(replica_size):
    return toggle("easgd", period=PERIOD, pull=PULL, replica_size=replica_size)


ALL_THREE = easgd(2) | FLOAT8 | WEIGHT_NORM


class NormalizedLinear(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.gain = nn.Parameter(torch.empty(self.out_features, 1))

    def lengths(self):
        return self.weight.square().sum(1, keepdim=True).sqrt()

    def forward(self, x):
        return x @ (self.weight * self.gain / self.lengths()).T + self.bias


def rounded(values):
    """To three significant bits, and to no finer a step than float8's smallest."""
    values = (values * SCALE).float().double()
    step = 2.0 ** (values.frexp().exponent - 3).clamp(min=-16).double()
    return (values / step).round() * step / SCALE


class OneProcess:
    """All replicas of a job, in plain PyTorch."""

    def __init__(self, world_size, toggles):
        torch.manual_seed(0)
        model = mlp(NormalizedLinear if "weight_norm" in toggles else nn.Linear)
        for layer in model:
            if isinstance(layer, NormalizedLinear):
                layer.gain.data = layer.lengths().detach()
        size = toggles["easgd_configs"]["replica_size"] if "easgd" in toggles else world_size
        self.ranks = [range(first, first + size) for first in range(0, world_size, size)]
        self.models = [copy.deepcopy(model) for _ in self.ranks]
        self.optimizers = [sgd(each) for each in self.models]
        self.centre = model
        self.toggles = toggles

    def train(self, stage, steps):
        """Run the windows that close in these steps."""
        for first in range(steps.start - steps.start % K_STEPS, steps.stop - K_STEPS + 1, K_STEPS):
            window = range(first, first + K_STEPS)
            # From stage 2 on, each micro-batch is sent by itself.
            sends = [[step] for step in window] if stage >= 2 else [window]
            for replica in zip(self.models, self.optimizers, self.ranks, strict=True):
                self.update(*replica, sends)
            if "easgd" in self.toggles and window.stop % (K_STEPS * PERIOD) == 0:
                self.meet()
        return self

    def update(self, model, optimizer, ranks, sends):
        compress = rounded if "float8_gradients" in self.toggles else torch.clone
        parameters, total = list(model.parameters()), 0
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)
        for steps in sends:
            losses = [[regression(model, step, rank) for step in steps] for rank in ranks]
            weight = sum(items for own in losses for _, items in own)
            total += weight
            for own in losses:
                term = sum(loss * items for loss, items in own) / weight
                gradients = torch.autograd.grad(term, parameters)
                for parameter, gradient in zip(parameters, gradients, strict=True):
                    parameter.grad += weight * compress(gradient)
        for parameter in parameters:
            parameter.grad /= total
        optimizer.step()

    @torch.no_grad()
    def meet(self):
        for name, centre in self.centre.named_parameters():
            weights = [model.get_parameter(name) for model in self.models]
            mean = torch.stack(weights).mean(0)
            for weight in weights:
                weight.lerp_(centre, PULL / len(weights))
            centre.lerp_(mean, PULL)

    def weights_on(self, rank):
        return self.models[rank // len(self.ranks[0])].state_dict()


def plugins():
    return registered(ElasticAveraging, Float8Gradients, WeightNorm)


def compose(stage, toggles, seed):
    torch.manual_seed(seed)
    model = mlp()
    engine = list(ENGINES.values())[stage]
    strategy = metaopt.DistributedStrategy(strict=True, **engine, **accumulate(K_STEPS), **toggles)
    return metaopt.compose(model, sgd(model), strategy)


def train(cluster, model, optimizer, steps):
    for step in steps:
        optimizer.minimize(*regression(model, step, cluster.rank))


def check(cluster, stage, toggles):
    with plugins():
        model, optimizer = compose(stage, toggles, seed=cluster.rank)
        train(cluster, model, optimizer, range(STEPS))
        expected = OneProcess(cluster.world_size, toggles).train(stage, range(STEPS))
        assert_close(metaopt.full_state_dict(model), expected.weights_on(cluster.rank))
        if "easgd" in toggles:
            optimizer.synchronize()
            expected.meet()
            assert_close(metaopt.full_state_dict(model), expected.centre.state_dict())


def check_resumed(cluster, folder, toggles, saved_stage, loaded_stage, saved_step):
    before, after = range(saved_step), range(saved_step, STEPS)
    with plugins():
        model, optimizer = compose(saved_stage, toggles, seed=cluster.rank)
        train(cluster, model, optimizer, before)
        metaopt.save(folder, model, optimizer)
        model, optimizer = compose(loaded_stage, toggles, seed=100)
        metaopt.load(folder, model, optimizer)
        train(cluster, model, optimizer, after)
        expected = OneProcess(cluster.world_size, toggles)
        expected.train(saved_stage, before).train(loaded_stage, after)
        assert_close(metaopt.full_state_dict(model), expected.weights_on(cluster.rank))


def test_importing_the_examples_registers_nothing():
    fields = metaopt.DistributedStrategy().to_dict()
    assert not {"easgd", "float8_gradients", "weight_norm"} & set(fields)


@pytest.mark.ranks(4)
@each_stage
def test_elastic_averaging_of_replicas_of_two(cluster, stage):
    check(cluster, stage, easgd(2))


@pytest.mark.ranks(2, 3)
def test_elastic_averaging_of_single_ranks(cluster):
    check(cluster, 0, easgd(1))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("saved_step", [4, 6], ids=["at_a_meeting", "between_meetings"])
def test_the_centre_and_each_replica_resume_at_another_stage(cluster, tmp_path, saved_step):
    check_resumed(cluster, tmp_path, easgd(2), 1, 3, saved_step)


@pytest.mark.ranks(4)
def test_the_centre_resumes_with_fewer_replicas(cluster, tmp_path):
    with plugins():
        model, optimizer = compose(0, easgd(1), seed=0)
        train(cluster, model, optimizer, range(6))
        metaopt.save(tmp_path, model, optimizer)
        model, optimizer = compose(2, easgd(2), seed=100)
        with pytest.warns(metaopt.StrategyWarning, match="go on from their mean"):
            metaopt.load(tmp_path, model, optimizer)
        optimizer.synchronize()
        # A meeting moves the centre towards the replicas' mean, however many they are.
        expected = OneProcess(cluster.world_size, easgd(1)).train(0, range(6))
        expected.meet()
        assert_close(metaopt.full_state_dict(model), expected.centre.state_dict())


@pytest.mark.ranks(3)
def test_the_centre_is_in_the_optimizers_state_dict(cluster):
    with plugins():
        model, optimizer = compose(0, easgd(1), seed=0)
        train(cluster, model, optimizer, range(6))
        weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        model, optimizer = compose(0, easgd(1), seed=100)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        train(cluster, model, optimizer, range(6, STEPS))
        expected = OneProcess(cluster.world_size, easgd(1)).train(0, range(STEPS))
        assert_close(metaopt.full_state_dict(model), expected.weights_on(cluster.rank))


@pytest.mark.ranks(3)
def test_loaded_weights_become_the_centre(cluster):
    with plugins():
        model, optimizer = compose(0, easgd(1), seed=0)
        start = metaopt.full_state_dict(model)
        train(cluster, model, optimizer, range(6))
        model.load_state_dict(start)
        optimizer.synchronize()
        assert_close(metaopt.full_state_dict(model), start)


@pytest.mark.ranks(2, 3)
@each_stage
def test_float8_gradients(cluster, stage):
    check(cluster, stage, FLOAT8)


@pytest.mark.ranks(3)
@each_stage
def test_float8_saves_seven_bytes_of_each_float64_that_leaves_a_rank(cluster, stage):
    sent = []
    for toggles in {}, FLOAT8:
        with plugins():
            model, optimizer = compose(stage, toggles, seed=0)
            train(cluster, model, optimizer, range(K_STEPS))
            optimizer.stats()
            train(cluster, model, optimizer, range(K_STEPS))
            sent.append(cluster.mean(optimizer.stats()["bytes_sent_per_window"]))
    leaving = sum(p.numel() for p in mlp().parameters()) * (1 - 1 / cluster.world_size)
    assert sent[0] - sent[1] >= 7 * leaving * (K_STEPS if stage >= 2 else 1)


@pytest.mark.ranks(2)
def test_a_gradient_too_large_for_float8_on_one_rank_skips_the_update(cluster):
    with plugins():
        model, optimizer = compose(2, FLOAT8, seed=0)
        start = metaopt.full_state_dict(model)
        for step in range(K_STEPS):
            loss, weight = regression(model, step, cluster.rank)
            outcome = optimizer.minimize(loss * (1e6 if cluster.is_main else 1), weight)
        assert outcome.reason == "nonfinite"
        assert_close(metaopt.full_state_dict(model), start, 0)


@pytest.mark.ranks(3)
def test_float8_gradients_resume_at_another_stage(cluster, tmp_path):
    check_resumed(cluster, tmp_path, FLOAT8, 2, 0, saved_step=6)


@pytest.mark.ranks(2, 3)
@each_stage
def test_weight_norm(cluster, stage):
    check(cluster, stage, WEIGHT_NORM)


@pytest.mark.ranks(3)
def test_added_parameters_resume_at_another_stage(cluster, tmp_path):
    check_resumed(cluster, tmp_path, WEIGHT_NORM, 3, 1, saved_step=6)


@pytest.mark.ranks(4)
@each_stage
def test_all_three_together(cluster, stage):
    check(cluster, stage, ALL_THREE)


@pytest.mark.ranks(4)
def test_all_three_resume_inside_a_window(cluster, tmp_path):
    check_resumed(cluster, tmp_path, ALL_THREE, 3, 3, saved_step=7)
