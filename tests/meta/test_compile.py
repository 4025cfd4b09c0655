"""How often blocks are compiled, and when their gradients arrive."""

import copy
import gc

import pytest
import torch
from torch import nn

import metaopt
from tests.axes import jobs as axes
from tests.meta.test_recompute import gpt2
from tests.support import jobs
from tests.support.jobs import ENGINES, Job, accumulate, toggle

graphs = []


@torch._dynamo.register_backend
def counting(graph, inputs):
    graphs.append(graph)
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def same_shape(model, step, rank):
    tokens = torch.randint(
        axes.VOCABULARY, (2, 8), generator=torch.Generator().manual_seed(10 * step + rank)
    )
    return model(tokens, use_cache=False).logits.square().mean(), 1 + rank


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "more",
    [
        ENGINES["data_parallel"],
        ENGINES["stage3"] | {"recompute": True},
        ENGINES["stage3"] | toggle("amp", mode="master"),
        ENGINES["stage2"] | toggle("qat", activation_bits=None),
    ],
    ids=["data_parallel", "stage3-recompute", "stage3-amp", "stage2-qat"],
)
def test_all_blocks_share_one_graph_and_hand_over_gradients_in_turn(cluster, more):
    jobs.reset_compiler()
    graphs.clear()
    fields = toggle("compile", backend="counting") | accumulate(2) | more
    job = Job(fields, axes.llama, loss=same_shape)
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(5))
    assert len(graphs) == 1

    sent = []

    def note_traffic(block, arguments):
        arguments[0].register_hook(
            lambda _: sent.append(optimizer.stats()["bytes_sent_per_window"])
        )

    for block in model.model.layers:
        block.register_forward_pre_hook(note_traffic)
    loss, weight = same_shape(model, 5, cluster.rank)
    optimizer.stats()
    optimizer.minimize(loss, weight)
    assert len(sent) == len(model.model.layers)
    assert all(sent[1:])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("axis", ["tensor", "pipeline", "context"])
def test_it_equals_one_process_on_another_axis(cluster, axis):
    jobs.reset_compiler()
    fields = axes.axes(axes.llama, axis) | toggle("compile", backend="eager")
    fields |= {"recompute": True} | (ENGINES["stage3"] if axis == "context" else {})
    axes.check(cluster, axes.job(fields, axes.llama, steps=1))


def test_inductor_and_a_copy_that_runs_its_own_weights():
    jobs.reset_compiler()
    model, x = torch.nn.Linear(3, 3), torch.ones(2, 3)
    metaopt.compose(model, jobs.sgd(model), metaopt.DistributedStrategy(compile=True, strict=True))
    with torch.no_grad():
        torch.testing.assert_close(model(x), x @ model.weight.T + model.bias)
        twin = copy.deepcopy(model)
        twin.bias += 1
        torch.testing.assert_close(twin(x), model(x) + 1)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_attention_of_a_plain_model_is_exchanged_under_context_parallel(cluster):
    jobs.reset_compiler()
    fields = axes.context() | toggle("compile", backend="eager")
    axes.check(cluster, axes.job(fields, lambda: axes.plain(blocks=2), steps=1))


@pytest.mark.slow
@pytest.mark.ranks(1)
def test_recompute_runs_the_graph_of_the_first_run_though_a_later_one_fits_too(cluster):
    def two_lengths(model, step, rank):
        batches = (torch.arange(2 * length).view(2, -1) % 9 for length in (6, 9))
        return sum(model(tokens, use_cache=False).logits.square().mean() for tokens in batches), 1

    jobs.reset_compiler()
    torch._C._dynamo.eval_frame._set_lru_cache(True)  # As before any test in this process.
    fields = toggle("compile", backend="aot_eager_decomp_partition") | {"recompute": True}
    job = Job(fields, lambda: gpt2().double().eval(), loss=two_lengths, steps=1)
    jobs.check(cluster, job)


class FakeGraphs:
    """In the place of `torch.compile`. Like a CUDA graph's, its outputs are lost at the next step.

    A step starts at each mark or, before the first mark, at each call.
    """

    def __init__(self):
        self.marks, self.modes, self.memory = 0, set(), []

    def mark(self):
        self.marks += 1
        self._overwrite()

    def _overwrite(self):
        while self.memory:
            self.memory.pop().data.fill_(torch.nan)

    def compile(self, function, mode, **_):
        def call(*args, **kwargs):
            self.modes.add((mode, torch.is_grad_enabled()))
            if mode not in ("reduce-overhead", "max-autotune"):
                return function(*args, **kwargs)
            if not self.marks:
                self._overwrite()
            self.memory.append((output := function(*args, **kwargs)).detach())
            return output

        return call


@pytest.fixture
def fake_graphs(monkeypatch):
    gc.collect()  # An earlier test may have left a window open.
    monkeypatch.setattr(torch, "compile", (fake := FakeGraphs()).compile)
    monkeypatch.setattr(torch.compiler, "cudagraph_mark_step_begin", fake.mark)
    return fake


def tower(**fields):
    """`Tanh` saves its output for backward."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(3)))
    model[0].requires_grad_(False)
    return metaopt.compose(model, jobs.sgd(model), metaopt.DistributedStrategy(**fields))


@pytest.mark.parametrize(
    ("mode", "plain"),
    [("reduce-overhead", "default"), ("max-autotune", "max-autotune-no-cudagraphs")],
)
def test_cuda_graphs_overwrite_no_output_and_a_step_is_a_window(fake_graphs, mode, plain):
    def outputs(**fields):
        (model, optimizer), found = tower(**accumulate(2), **fields), []
        for x in torch.linspace(-1, 1, 15).view(5, 3):
            found.append(model(x))
            optimizer.minimize(found[-1].sum())
            with torch.no_grad():
                found += [model(x), model(-x)]
        optimizer.flush()
        return found

    jobs.assert_close(outputs(**toggle("compile", mode=mode)), outputs(), 0)
    assert fake_graphs.modes == {(mode, True), (plain, False)}
    assert fake_graphs.marks == 1 + 3


def test_no_step_of_cuda_graphs_starts_while_a_forward_awaits_its_backward(fake_graphs):
    def weights(**fields):
        (generator, outer), (critic, inner) = tower(**fields), tower(**fields)
        for _ in range(2):
            generator(torch.ones(3))  # Its backward never comes.
            sample = generator(torch.ones(3))
            inner.minimize(critic(sample.detach()).sum())
            outer.minimize(critic(sample).sum())
        return jobs.weights(outer) + jobs.weights(inner)

    jobs.assert_close(weights(**toggle("compile", mode="reduce-overhead")), weights(), 0)
    assert fake_graphs.marks == 2 + 2


@pytest.mark.ranks(1)
def test_blocks_of_one_class_may_have_more_graphs_than_torchs_limit(cluster):
    jobs.reset_compiler()
    graphs.clear()
    model = nn.Sequential(*(Scaled(letter) for letter in "abcdefghijkl"))
    strategy = metaopt.DistributedStrategy(**toggle("compile", backend="counting"))
    metaopt.compose(model, jobs.sgd(model), strategy)
    model(torch.ones(2))
    assert len(graphs) == len(model) > torch._dynamo.config.recompile_limit


class Scaled(nn.Linear):
    """Dynamo makes a graph for each value of a string."""

    def __init__(self, letter):
        super().__init__(2, 2)
        self.letter = letter

    def forward(self, x):
        return super().forward(x) * ord(self.letter)
