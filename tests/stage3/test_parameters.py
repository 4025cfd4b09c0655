"""The parameter that the user holds behaves as it does in one process."""

import copy
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import metaopt
from metaopt.parameters.placement import stored_values
from tests.reduce.test_stage3 import Block, Tower, stage3
from tests.scripts import plain
from tests.support import jobs
from tests.support.jobs import Job, regression

pytestmark = pytest.mark.ranks(2, 3)


def tower_of(block):
    def make():
        model = Tower()
        model.blocks = nn.ModuleList(block() for _ in range(3)).double()
        return model

    return make


def both(cluster, job):
    return jobs.compose(cluster, job)[0], plain.build(job)[0]


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_hook_masks_rows_of_a_gradient(cluster, when):
    def mask(model):
        for expert in model.blocks[1].experts:  # Two of them never run.
            expert.weight.register_hook(lambda gradient: gradient * (torch.arange(5) % 2)[:, None])
        return model

    if when == "before":
        plain.check(cluster, Job(stage3(), lambda: mask(Tower())))
    else:
        plain.check(cluster, Job(stage3(), Tower, before=lambda m, _, step: step or mask(m)))


@pytest.mark.parametrize("way", ["in place", "through data", "assigned"])
def test_a_layer_renormalises_its_weight_as_its_forward_starts(cluster, way):
    class Renormalising(Block):
        def forward(self, x, expert):
            weight = self.experts[0].weight
            with torch.no_grad():
                rows = F.normalize(weight, dim=1)
                if way == "assigned":
                    weight.data = rows
                elif not torch.allclose(rows, weight, atol=1e-12, rtol=0):
                    (weight if way == "in place" else weight.data).copy_(rows)
            return super().forward(x, expert)

    plain.check(cluster, Job(stage3(), tower_of(Renormalising)))


def test_a_module_that_changes_its_weight_from_its_input_is_an_error(cluster):
    class Adapting(Block):
        def forward(self, x, expert):
            with torch.no_grad():
                self.experts[0].weight.add_(x.mean())
            return super().forward(x, expert)

    model, _ = jobs.compose(cluster, Job(stage3(), tower_of(Adapting)))
    with pytest.raises(metaopt.ClusterError, match="change its weight from its input"):
        regression(model, 0, cluster.rank)


def test_tensors_leave_a_block_by_side_doors(cluster):
    collected = []

    class Leaky(Block):
        def forward(self, x, expert):
            y = super().forward(x, expert)
            self.side_loss = self.experts[1](y).square().mean()
            collected.append(self.experts[2](x) @ self.experts[2].weight.T)
            self.rows = self.experts[1].weight[:2]
            return y

    def loss(model, step, rank):
        collected.clear()
        value, weight = regression(model, step, rank)
        sides = [block.side_loss + block.rows.sum() for block in model.blocks]
        return value + 0.1 * (sum(sides) + sum(each.mean() for each in collected)), weight

    plain.check(cluster, Job(stage3(), tower_of(Leaky), loss=loss, steps=4))


def test_a_loss_calls_submodules_and_reads_a_weight_that_was_taken_before_compose(cluster):
    def model():
        net = Tower()
        net.taken = [net.head.weight]
        return net

    def loss(model, step, rank):
        x, y = jobs.batch(step, rank)
        hidden = model.blocks[0].experts[1](model.blocks[2](x, 0))
        rows = [F.linear(row, model.taken[0], model.head.bias) for row in hidden]
        return (torch.stack(rows) - y).square().mean() + model.head.weight.T[1].sum(), len(y)

    plain.check(cluster, Job(stage3(), model, loss=loss, steps=4))


@pytest.mark.parametrize("reentrant", [False, True])
def test_torchs_checkpoint_around_blocks(cluster, reentrant):
    def loss(model, step, rank):
        x, y = jobs.batch(step, rank)
        x = x.clone().requires_grad_()
        for block in model.blocks:
            x = checkpoint(block, x, 0, use_reentrant=reentrant)
        return (model.head(x) - y).square().mean(), len(y)

    plain.check(cluster, Job(stage3(), Tower, loss=loss, steps=4))


def test_no_gathered_weight_waits_for_backward(cluster):
    storages = []

    class Watched(Block):
        def forward(self, x, expert):
            storages.append(weakref.ref(self.experts[0].weight.untyped_storage()))
            return super().forward(x, expert)

    model, optimizer = jobs.compose(cluster, Job(stage3(), tower_of(Watched)))
    loss, weight = regression(model, 0, 0)
    assert [storage() is not None for storage in storages] == [False, False, True]
    optimizer.minimize(loss, weight)
    assert not any(storage() for storage in storages)


class Casting(Block):
    """It casts a weight by itself, and edits the copy in one of two ways that autograd ignores."""

    def forward(self, x, expert):
        for index, layer in enumerate(self.experts):
            weight = layer.weight.float()
            with torch.no_grad():
                [torch.zeros(1), weight, weight.data][index].round_(decimals=1)
            x = x + (x.float() @ weight.T).tanh()
        return x


def test_a_cast_of_a_weight_is_made_again_only_if_it_was_not_edited(cluster):
    job = Job(stage3(), tower_of(Casting))
    model, whole = both(cluster, job)
    for _ in range(2):
        inputs = [torch.ones(2, 5, dtype=torch.float64, requires_grad=True) for _ in range(2)]
        gradients = [
            torch.autograd.grad(each(x).sum(), x)[0]
            for each, x in zip((model, whole), inputs, strict=True)
        ]
        assert torch.equal(*gradients)


def test_autocasts_copies_of_weights_do_not_wait_for_backward(cluster):
    def saved_shapes(model):
        shapes = []
        x = torch.ones(2, 5, requires_grad=True)
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: shapes.append(tensor.shape) or tensor.detach(), lambda tensor: tensor
        )
        with hooks, torch.autocast("cpu", torch.bfloat16):
            loss = model(x).float().square().sum()
        return shapes.count((5, 5)), torch.autograd.grad(loss, x)[0]

    (ours, gradient), (theirs, expected) = map(
        saved_shapes, both(cluster, Job(stage3(), lambda: Tower().float()))
    )
    assert (ours, theirs) == (0, 4)
    assert torch.equal(gradient, expected)


def test_autograd_still_notices_an_edit_before_backward(cluster):
    class Careless(Block):
        def forward(self, x, expert):
            return self.experts[0](x).tanh().mul_(2)

    model, _ = jobs.compose(cluster, Job(stage3(), tower_of(Careless)))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        regression(model, 0, 0)[0].backward()
    model, optimizer = jobs.compose(cluster, Job(stage3(), Tower))
    stale, _ = regression(model, 0, 0)
    optimizer.minimize(*regression(model, 1, 0))
    with pytest.raises(RuntimeError, match=r"head\.weight, which has been modified"):
        stale.backward()


READS = {
    "norm": lambda p: p.norm().item(),
    "norms": lambda p: nn.utils.get_total_norm([p, p.data], foreach=None).item(),
    "list": lambda p: p.tolist(),
    "array": lambda p: p.detach().cpu().numpy().tolist(),
    "text": lambda p: f"{p[1, 2]:.6f} {p.std():.6f}",
    "views": lambda p: torch.cat([*p.T.split(2), p.view(5, 3)[1:].float()]),
    "like": lambda p: torch.zeros_like(p) + p.new_ones(5),
    "copy": lambda p: copy.deepcopy(p.detach().clone()),
    "gradient": lambda p: torch.autograd.grad(p.sin().sum(), p)[0],
}
EDITS = {
    "scale": lambda p: p.mul_(0.5),
    "add a row": lambda p: p.data.add_(torch.arange(5)),
    "set a row": lambda p: p.__setitem__(2, 1.0),
    "through views": lambda p: p.data.T[1:3].zero_(),
    "mask": lambda p: p.masked_fill_(p > 0.2, 0.2),
    "renorm": lambda p: p.renorm_(2, 1, 0.3),
    "out": lambda p: torch.mul(p, p, out=p),
    "foreach": lambda p: torch._foreach_lerp_([p, p], [p.flip(0), p * 0], 0.25),
    "random": lambda p: nn.init.normal_(p, generator=torch.Generator().manual_seed(1)),
}


def test_reads_and_edits_see_the_whole_parameter(cluster):
    sharded, whole = (model.head.weight for model in both(cluster, Job(stage3(), Tower)))
    views = sharded[1], whole[1]
    for name, read in READS.items():
        actual, expected = read(sharded), read(whole)
        assert torch.equal(actual, expected) if torch.is_tensor(actual) else actual == expected, (
            name
        )
    for name, edit in EDITS.items():
        with torch.no_grad():
            edit(sharded), edit(whole)
        with torch.inference_mode():
            assert torch.allclose(sharded.reshape(-1), whole.reshape(-1), atol=1e-15), name
            assert torch.allclose(*views, atol=1e-15), name


@pytest.mark.parametrize("teacher_is", ["plain", "sharded"])
def test_a_teacher_follows_the_student(cluster, teacher_is):
    def follow(teacher, student):
        pairs = zip(teacher.parameters(), student.parameters(), strict=True)
        for index, (t, s) in enumerate(pairs):
            if index % 2:
                t.data = 0.9 * t.data + 0.1 * s.data
            else:
                t.data.mul_(0.9).add_(s.detach(), alpha=0.1)

    def loss(model, step, rank):
        x, _ = jobs.batch(step, rank)
        return (model(x) - model.teacher[0](x)).square().mean(), len(x)

    def before(model, optimizer, step):
        if not step:
            torch.manual_seed(7)
            model.teacher = [Tower().requires_grad_(False)]
            if teacher_is == "sharded" and hasattr(optimizer, "plan"):
                assert metaopt.compose(*model.teacher, None, optimizer.plan.strategy)[1] is None
                assert len(stored_values(model.teacher[0].head.weight)) < 15
        follow(model.teacher[0], model)

    plain.check(cluster, Job(stage3() | jobs.toggle("ema"), Tower, loss=loss, before=before))


def test_a_plain_tensor_takes_a_clone_of_a_parameter_but_not_its_memory(cluster):
    model, whole = both(cluster, Job(stage3(), Tower))
    plain_one = nn.Parameter(torch.zeros(3, 5).double())
    for source in (model.head.weight, model.head.weight.data, model.head.weight.T.T):
        with pytest.raises(metaopt.MetaoptError, match=r"head\.weight is sharded.*clone"):
            plain_one.data = source
    assert not plain_one.any()
    plain_one.data = model.head.weight.data.clone()
    assert torch.equal(plain_one, whole.head.weight)


def test_what_has_no_sharded_form_is_an_error_that_names_a_remedy(cluster):
    model, whole = both(cluster, Job(stage3(), Tower))
    for attempt in (
        lambda: torch.save(model, io.BytesIO()),
        lambda: copy.deepcopy(model),
        lambda: model.float(),
        lambda: setattr(model.head.weight, "data", torch.zeros(4, 5).double()),
        lambda: model.head.weight.data.t_(),
    ):
        with pytest.raises(metaopt.MetaoptError, match=r"save_pretrained.*metaopt\.gathered"):
            attempt()
    plain.assert_same_weights(model.to("cpu").double(), whole, 0)


@pytest.mark.parametrize(
    "strategy",
    [
        {},
        jobs.ENGINES["stage1"],
        stage3(),
        stage3() | {"engine": "deepspeed"},
        stage3() | jobs.toggle("amp", mode="master"),
    ],
    ids=["plain", "stage1", "stage3", "deepspeed", "master"],
)
def test_gathered_gives_whole_tensors_whose_edits_hold(cluster, strategy):
    model, whole = both(cluster, Job(strategy, lambda: Tower().float()))
    for each in (model, whole):
        with metaopt.gathered(each.blocks[1]), torch.no_grad():
            weight = each.blocks[1].experts[0].weight
            assert (type(weight), weight.shape) == (nn.Parameter, (5, 5))
            weight.copy_(torch.eye(5))
    plain.assert_same_weights(model, whole, 0)


def test_a_gathered_model_runs_and_is_copied_by_one_rank_but_not_trained(cluster):
    model, whole = both(cluster, Job(stage3(), Tower))
    with metaopt.gathered(model):
        if cluster.is_main:
            for each in (model, copy.deepcopy(model)):
                assert regression(each, 0, 0) == regression(whole, 0, 0)
        with pytest.raises(metaopt.MetaoptError, match="Train outside gathered"):
            regression(model, 0, 0)[0].backward()
    differs = pytest.raises(metaopt.ClusterError, match="differ in the values of bias")
    with differs, metaopt.gathered(model.head):
        model.head.bias.data.fill_(cluster.rank)
    with (
        pytest.raises(metaopt.MetaoptError, match="bias was resized"),
        metaopt.gathered(model.head),
    ):
        model.head.bias.data = torch.zeros(4).double()
    plain.assert_same_weights(model, whole, 0)


@pytest.mark.parametrize("kind", [torch.optim.Muon, torch.optim.Adafactor])
def test_whole_tensors_are_updated_once_by_ranks_with_even_work(cluster, kind, tmp_path):
    def model():
        return jobs.mlp(lambda *sizes: nn.Linear(*sizes, bias=False)).extend(
            nn.Linear(3, 3, bias=False).double() for _ in range(9)
        )

    job = Job(stage3() | {"strict": True}, model, lambda m: kind(m.parameters(), lr=0.05), steps=4)
    net, optimizer = jobs.check(cluster, job)
    stored = plain.from_all_ranks([len(stored_values(p)) for p in net.parameters()])
    assert [sorted(sizes)[-2:] for sizes in zip(*stored, strict=True)] == [
        [0, p.numel()] for p in net.parameters()
    ]
    assert max(map(sum, stored)) - min(map(sum, stored)) <= 9
    assert len(optimizer.state) == sum(map(bool, stored[cluster.rank]))

    metaopt.save(tmp_path, net, optimizer)
    resumed = jobs.compose(cluster, job)
    metaopt.load(tmp_path, *resumed)
    for run in (resumed, (net, optimizer)):
        jobs.train(cluster, job, *run, [4])
    jobs.assert_close(jobs.weights(resumed[1]), jobs.weights(optimizer), 0)
