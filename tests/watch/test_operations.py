"""`flops_per_second`, against torch's own counter on a plain model in one process."""

import copy
import gc
import io
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from metaopt.runtime.watch.products import Count
from tests.axes import jobs as axes
from tests.support import jobs
from tests.support.jobs import Job, accumulate, toggle
from tests.support.spread import on_sizes
from tests.watch.instruments import counted_by_torch, operations, tokens


class Encoder(nn.Module):
    def __init__(self, reentrant=False):
        super().__init__()
        self.embedding, self.head = nn.Embedding(12, 16), nn.Linear(16, 12)
        self.blocks, self.reentrant = nn.ModuleList(Block() for _ in range(2)), reentrant

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=True) if self.reentrant else block(x)
        return self.head(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out, self.mix = nn.Linear(16, 48), nn.Linear(16, 16), nn.Conv1d(16, 16, 1)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (6, 8)).transpose(1, 2).chunk(3, 1)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return self.mix(x.tanh().mT).mT.tanh()


def loss_of(model, ids):
    return model(ids).float().square().mean()


def expected(batches, model=None):
    model = model or Encoder()
    return counted_by_torch(lambda: [loss_of(model, ids).backward() for ids in batches])


def train(model, optimizer, batches):
    for ids in batches:
        loss_of(model, ids).backward()
        optimizer.step()
        optimizer.zero_grad()


def muon(model):
    """Its update has matrix products of its own."""
    return torch.optim.Muon([p for p in model.parameters() if p.ndim == 2])


TOGGLES = {
    "plain": {},
    "recompute": {"recompute": True},
    "selective": toggle("recompute", policy="selective"),
    "slices": toggle("recompute", slices=2),
    "amp": toggle("amp", dtype="bfloat16") | accumulate(2),
    "compile": toggle("compile", backend="aot_eager") | {"recompute": True},
    **jobs.ENGINES,
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", TOGGLES)
def test_a_toggle_adds_no_operation(cluster, name):
    jobs.reset_compiler()
    model, optimizer = jobs.compose(cluster, Job(TOGGLES[name], Encoder, muon))
    train(model, optimizer, batches := [tokens(2 + cluster.rank, 7)] * 4)
    assert operations(optimizer) == pytest.approx(expected(batches))


@pytest.mark.ranks(1)
def test_a_reentrant_checkpoint_an_evaluation_and_a_teacher_add_none(cluster):
    model, optimizer = jobs.compose(cluster, Job(model=lambda: Encoder(reentrant=True)))
    for ids in (batches := [tokens(3, 7)] * 3):
        loss = loss_of(model, ids)
        with torch.no_grad():
            Encoder()(ids)
            with warnings.catch_warnings(action="ignore"):  # The checkpoint gets no gradient.
                model.eval()(ids)
        optimizer.minimize(loss)
    assert operations(optimizer) == pytest.approx(expected(batches))


@pytest.mark.ranks(1)
def test_sizes_that_were_never_counted_follow_from_the_others(cluster):
    model, optimizer = jobs.compose(cluster, Job(model=Encoder))
    train(model, optimizer, batches := [tokens(1 + n % 3, 3 + n) for n in range(40)])
    assert operations(optimizer) == pytest.approx(expected(batches))
    assert len(optimizer._driver.watch.work._counted) < len(batches)


@pytest.mark.ranks(1)
def test_frozen_weights_need_fewer_operations(cluster):
    model, optimizer = jobs.compose(cluster, Job(model=Encoder))
    batches, plain = [tokens(3, 7)] * 3, Encoder()
    train(model, optimizer, batches)
    for each in (model, plain):
        each.requires_grad_(False).blocks[1].out.requires_grad_(True)
    train(model, optimizer, batches[:1])
    operations(optimizer)
    train(model, optimizer, batches)
    assert operations(optimizer) == pytest.approx(expected(batches, plain))


COMPILERS = {
    "module": lambda model, backend: torch.compile(model, backend=backend, fullgraph=True),
    "in place": lambda model, backend: model.compile(backend=backend) or model,
    "caller": lambda model, backend: torch.compile(lambda x: model(x), backend=backend),
}


@pytest.mark.ranks(1)
@pytest.mark.parametrize("how", COMPILERS)
def test_a_compiled_model_is_counted_and_compiled_once(cluster, how):
    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    jobs.reset_compiler()
    graphs, batches = [], [tokens(3, 7)] * 5
    model, optimizer = jobs.compose(cluster, Job({"recompute": True}, Encoder))
    train(COMPILERS[how](model, backend), optimizer, batches)
    assert operations(optimizer) == pytest.approx(expected(batches))
    assert len(graphs) == 1


def llama():
    return axes.llama(num_hidden_layers=2, attn_implementation="sdpa")


def mixtral():
    return axes.mixtral(num_hidden_layers=2, num_key_value_heads=6)


@on_sizes(
    ["fields", "build"],
    [
        (2, "pipeline", axes.pipeline(), llama),
        (2, "zero_bubble", axes.pipeline(schedule_mode="ZeroBubble"), axes.llama),
        (2, "tensor", axes.tensor(llama), llama),
        (3, "context", axes.context(3), llama),
        (3, "expert", axes.expert(mixtral, 3), mixtral),
        (2, "fused_loss", {"fused_loss": True}, llama),
        (4, "mix", axes.axes(llama, "pipeline", "tensor") | {"recompute": True}, llama),
    ],
)
def test_the_ranks_operations_add_up_to_the_models(cluster, fields, build):
    _, optimizer = jobs.compose(cluster, Job(fields, build))
    for _ in range(3):
        ids = tokens(6, 12, optimizer.topology.data_rank)
        optimizer.train_batch({"input_ids": ids, "labels": ids})
    found, batches = operations(optimizer), 3 * optimizer.topology.data_size
    ids, model = tokens(6, 12), build()
    # torch's counter takes no account of the causal mask, which keeps 78 of 144 scores.
    masked = model.config.num_hidden_layers * 3 * 4 * 6 * 24 * (144 - 78)
    whole = counted_by_torch(lambda: model(ids, labels=ids).loss.backward()) - masked
    whole -= ("fused_loss" in fields) * 3 * 2 * 6 * 24 * 12  # A row's last position has no label.
    assert sum(cluster.everyone.gather_objects(found)) == pytest.approx(whole * batches, rel=0.001)


@pytest.mark.ranks(1)
def test_counting_changes_no_bit_and_no_draw(cluster):
    def gradients():
        torch.manual_seed(0)
        model = nn.Sequential(Encoder(), nn.Dropout(0.5))
        loss_of(model, tokens(3, 7)).backward()
        return [*(p.grad for p in model.parameters()), torch.get_rng_state()]

    plain, count = gradients(), Count()
    counted = gradients()
    count.stop()
    assert count.by_dtype
    assert all(map(torch.equal, plain, counted))


@pytest.mark.ranks(1)
def test_a_watched_model_can_be_copied_saved_and_freed(cluster):
    gc.collect()
    listening, x = len(Count._listening), jobs.batch(0, 0)[0]
    model, optimizer = jobs.compose(cluster, Job())
    torch.save(model, file := io.BytesIO())
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    output, reference = model(x)[0].detach(), weakref.ref(model)
    del model, optimizer
    gc.collect()
    assert reference() is None
    assert len(Count._listening) == listening
    assert all(torch.equal(each(x)[0], output) for each in copies)


@pytest.mark.ranks(1)
def test_an_adapter_needs_no_gradients_for_the_weights(cluster):
    def adapted():
        return peft.get_peft_model(Encoder(), peft.LoraConfig(r=2, target_modules=["out"]))

    peft = pytest.importorskip("peft")
    model, optimizer = jobs.compose(cluster, Job({"recompute": True}, adapted))
    train(model, optimizer, batches := [tokens(3, 7)] * 3)
    assert operations(optimizer) == pytest.approx(expected(batches, adapted()))
