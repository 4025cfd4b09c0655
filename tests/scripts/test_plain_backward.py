"""After a window's last backward pass, `.grad` is the mean gradient, to read and to edit."""

import contextlib
import copy
import functools
import pickle
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, get_total_norm
from torch.utils.checkpoint import checkpoint

import metaopt
from metaopt.comm.meter import meter
from tests.scripts import plain
from tests.support import jobs
from tests.support.jobs import ENGINES, Job, accumulate, each_engine, toggle


def mean_loss(model, number, ranks):
    return sum(jobs.regression(model, number, rank)[0] for rank in ranks) / len(ranks)


def check(cluster, job, script, tolerance=1e-9):
    """`script(model, optimizer, loss)` must see and leave what it does in one process.

    `loss(number)` is that of a rank's own batch. In one process it is the mean of all of those.
    """
    model, optimizer = jobs.compose(cluster, job)
    rank, size = optimizer.topology.data_rank, optimizer.topology.data_size
    seen = script(model, optimizer, lambda number: mean_loss(model, number, [rank]))
    one, its_optimizer = plain.build(job)
    one.no_sync = contextlib.nullcontext
    expected = script(one, its_optimizer, lambda number: mean_loss(one, number, range(size)))
    plain.assert_same_weights(model, one, tolerance)
    torch.testing.assert_close(seen, expected, rtol=0, atol=tolerance, check_dtype=False)
    return optimizer


def looping(between, steps=3):
    def script(model, optimizer, loss):
        seen = []
        for step in range(steps):
            loss(step).backward()
            seen.append(between(model))
            optimizer.step()
            optimizer.zero_grad()
        return seen

    return script


def on_each(edit):
    def between(model):
        for p in model.parameters():
            edit(p)

    return between


def assign_to_data(p):
    p.grad.data = p.grad.sign()


def divide(p):
    p.grad /= 3


def centre(p):
    p.grad -= p.grad.mean(dim=-1, keepdim=True)


@torch.no_grad()
def clip_by_rows(p):
    limit = 0.05 * p.norm(dim=-1, keepdim=True)
    p.grad.mul_((limit / p.grad.norm(dim=-1, keepdim=True)).clamp(max=1))


def clear_one(model):
    model[2].weight.grad = None
    model[0].bias.grad.zero_()


def add_shared_noise(p):
    noise = torch.randn(p.shape, generator=torch.Generator().manual_seed(1), dtype=p.dtype)
    p.grad.add_(noise, alpha=0.01)


def clip_each_layer(model):
    return [clip_grad_norm_(layer.parameters(), 0.1) for layer in model[::2]]


ELEMENTWISE = {
    "clip the norm": lambda model: clip_grad_norm_(model.parameters(), 0.2),
    "clip the norm, one by one": lambda m: clip_grad_norm_(m.parameters(), 0.2, foreach=False),
    "clip the largest": lambda model: clip_grad_norm_(model.parameters(), 0.05, float("inf")),
    "clip each layer": clip_each_layer,
    "clip the values": lambda model: clip_grad_value_(model.parameters(), 0.01),
    "clamp through data": on_each(lambda p: p.grad.data.clamp_(-0.01, 0.01)),
    "replace": on_each(lambda p: setattr(p, "grad", p.grad.sign())),
    "assign to data": on_each(assign_to_data),
    "divide": on_each(divide),
    "decay": on_each(lambda p: p.grad.add_(p.data, alpha=0.1)),
    "add noise": on_each(add_shared_noise),
    "mask": on_each(lambda p: p.grad.masked_fill_(p.grad.abs() < 0.02, 0)),
    "clear some": clear_one,
    "out=": on_each(lambda p: torch.nan_to_num(p.grad, posinf=1e5, out=p.grad)),
    "where": on_each(lambda p: p.grad.copy_(torch.where(p.grad > 0, p.grad, 0.5 * p.grad))),
    "lists": lambda m: len(torch._foreach_div_([p.grad for p in m.parameters()], 3.0)),
    "torch.norm": lambda m: torch.stack([torch.norm(p.grad.detach(), 2) for p in m.parameters()]),
    "compare": on_each(lambda p: torch.testing.assert_close(p.grad, 2 * p.grad / 2)),
    "norms": lambda model: [p.grad.detach().float().norm(1) for p in model.parameters()],
    "total norm": lambda model: get_total_norm([p.grad for p in model.parameters()]),
    "squares": lambda model: sum((p.grad**2).sum().item() for p in model.parameters()),
    "extremes": lambda m: [(p.grad.abs().max(), p.grad.min()) for p in m.parameters()],
    "finite": lambda model: all(torch.isfinite(p.grad).all() for p in model.parameters()),
}
OTHERS = {
    "a view of data": on_each(lambda p: p.grad.data[0].sign_()),
    "centre": on_each(centre),
    "descend by hand": on_each(lambda p: p.data.add_(p.grad, alpha=-0.1)),
    "clip by rows": on_each(clip_by_rows),
    "zero rows": lambda model: model[0].weight.grad.__setitem__(slice(2, 4), 0),
    "a new tensor": on_each(lambda p: setattr(p, "grad", torch.ones_like(p.grad) * p.grad.std())),
    "flatten": lambda model: torch.cat([p.grad.view(-1) for p in model.parameters()]),
    "copies": lambda model: [
        model[0].weight.grad.clone(),
        model[0].bias.grad.tolist(),
        torch.tensor(model[2].weight.grad.cpu().numpy()),
        copy.deepcopy(model[2].bias.grad),
        pickle.loads(pickle.dumps(model[4].bias.grad)),
    ],
}
USES = ELEMENTWISE | OTHERS


@pytest.mark.ranks(2, 3)
@each_engine
def test_reads_and_edits_give_one_processs_result(cluster, engine):
    for name, use in USES.items():
        tolerance = 1e-6 if name == "norms" else 1e-9  # It takes them in float32.
        check(cluster, Job(engine), looping(use, steps=2), tolerance)


SPLIT = toggle("tensor_parallel", degree=2, plan={"0": "colwise", "2": "rowwise"})


def even_mlp():
    return nn.Sequential(
        nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 3)
    ).double()


@pytest.mark.parametrize(
    ("size", "fields"),
    [
        (2, SPLIT),
        (4, SPLIT | ENGINES["stage3"]),
        (4, toggle("sharding", stage=2, sharding_degree=2)),
        (2, toggle("sharding", stage=1, overlap_gather=True)),
    ],
    ids=["tensor", "tensor and stage 3", "two copies", "overlap"],
)
def test_they_do_under_other_layouts(on_ranks, size, fields):
    def script(cluster):
        for name, use in USES.items():
            tolerance = 1e-6 if name == "norms" else 1e-9
            check(cluster, Job(fields, even_mlp), looping(use, steps=2), tolerance)

    on_ranks(size, script)


@pytest.mark.ranks(2)
@plain.at_stages(1, 3)
def test_norms_and_elementwise_edits_gather_nothing(cluster, engine):
    def wide():
        layers = nn.Linear(5, 300), nn.Tanh(), nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 3)
        return nn.Sequential(*layers).double()

    model, optimizer = jobs.compose(cluster, Job(engine, wide))
    for name, use in USES.items():
        jobs.regression(model, 0, cluster.rank)[0].backward()
        before = meter.bytes_sent
        use(model)
        has_gathered = meter.bytes_sent - before > model[0].weight.numel() * 8 / 2
        assert has_gathered == (name in OTHERS), name
        optimizer.step()


@pytest.mark.ranks(1, 2, 3)
@each_engine
@pytest.mark.parametrize("ours", [False, True], ids=["plain", "optimizer.backward"])
@pytest.mark.parametrize("avg", [True, False])
def test_the_last_micro_batch_shows_the_windows_gradient(cluster, engine, ours, avg):
    job = Job(engine | accumulate(2, avg=avg))
    (model, optimizer), (one, its_optimizer) = jobs.compose(cluster, job), plain.build(job)
    for window in range(3):
        for number in (2 * window, 2 * window + 1):
            loss, weight = jobs.regression(model, number, cluster.rank)
            optimizer.backward(loss, weight) if ours else loss.backward()
            if number % 2:
                norm = clip_grad_norm_(model.parameters(), 0.2)
            else:
                with pytest.raises(metaopt.MetaoptError, match="last micro-batch"):
                    clip_grad_norm_(model.parameters(), 0.2)
            optimizer.step()
        places = [(n, r) for n in (2 * window, 2 * window + 1) for r in range(cluster.world_size)]
        terms = [jobs.regression(one, *place) for place in places]
        terms = [(loss, weight if ours else 1) for loss, weight in terms]
        mean = sum(loss * weight for loss, weight in terms) / sum(weight for _, weight in terms)
        (mean * (1 if avg else 2)).backward()
        jobs.assert_close(norm, clip_grad_norm_(one.parameters(), 0.2))
        its_optimizer.step()
        its_optimizer.zero_grad()
    plain.assert_same_weights(model, one)


@pytest.mark.ranks(2, 3)
@each_engine
@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_passes_reads_edits_and_clearing(cluster, engine, seed):
    def script(model, optimizer, loss):
        draw, seen = random.Random(seed), []
        clears = [model.zero_grad, optimizer.zero_grad, lambda: model.zero_grad(set_to_none=False)]
        for number in range(0, 60, 2):
            if draw.random() < 0.3:
                with model.no_sync():
                    loss(number + 1).backward()
            loss(number).backward()
            if draw.random() < 0.5:
                seen.append(USES[draw.choice(sorted(USES.keys() - {"norms"}))](model))
            if (choice := draw.random()) < 0.4:
                optimizer.step()
                optimizer.zero_grad()
            elif choice < 0.6:
                draw.choice(clears)()
        return seen

    check(cluster, Job(engine), script)


@pytest.mark.ranks(2)
@each_engine
def test_a_gradient_that_the_script_keeps_outlives_zero_grad(cluster, engine):
    def script(model, optimizer, loss):
        for step in range(2):
            loss(step).backward()
            kept = [p.grad for p in model.parameters()]
            model.zero_grad()
            loss(step + 5).backward()
            for p, first in zip(model.parameters(), kept, strict=True):
                p.grad -= 0.5 * first
            optimizer.step()
            optimizer.zero_grad()

    check(cluster, Job(engine), script)


@pytest.mark.ranks(2)
@each_engine
def test_gradients_that_the_script_works_out_itself_are_averaged(cluster, engine):
    def script(model, optimizer, loss):
        for step in range(2):
            loss(9).backward()
            parameters = list(model.parameters())
            for p, own in zip(parameters, torch.autograd.grad(loss(step), parameters), strict=True):
                p.grad = own
            optimizer.step()
            optimizer.zero_grad()

    check(cluster, Job(engine), script)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        x = self[1](self[0](x))
        return checkpoint(self[4], checkpoint(self[2], x, use_reentrant=True), use_reentrant=True)


@pytest.mark.ranks(2)
@each_engine
@pytest.mark.parametrize("kind", [nn.Sequential, Checkpointed])
def test_buckets_leave_once_and_while_backward_runs(cluster, engine, kind):
    job = Job(engine, lambda: kind(*jobs.mlp()))
    check(cluster, job, looping(ELEMENTWISE["clip the norm"]))
    model, optimizer = jobs.compose(cluster, job)
    sent = {}
    for way in ("ours", "ours", "ours", "plain"):
        loss, before = jobs.regression(model, 0, cluster.rank)[0], []
        with model[0].bias.register_hook(lambda _, to=before: to.append(sends(optimizer))):
            start = sends(optimizer)
            optimizer.backward(loss) if way == "ours" else loss.backward()
        optimizer.step()
        sent[way] = before[0] - start, sends(optimizer) - start
    assert sent["plain"] == sent["ours"]
    assert sent["plain"][0] > 0


def sends(optimizer):
    """How many buckets have left so far."""
    reducer = optimizer._job.reducer
    if "count" not in vars(reducer):
        reducer.count, send = [], reducer._send
        reducer._send = lambda *arguments: (reducer.count.append(1), send(*arguments))
    return len(reducer.count)


@pytest.mark.ranks(2)
@jobs.below_stage_3
def test_under_no_sync_nothing_is_sent_and_grad_is_the_ranks_own(cluster, engine):
    (model, optimizer), (one, _) = jobs.compose(cluster, Job(engine)), plain.build(Job())
    before = meter.collectives
    with model.no_sync():
        assert not model.require_backward_grad_sync
        jobs.regression(model, 0, cluster.rank)[0].backward()
    assert model.require_backward_grad_sync
    assert meter.collectives == before
    jobs.regression(one, 0, cluster.rank)[0].backward()
    jobs.assert_close(model[0].weight.grad, one[0].weight.grad)
    clip_grad_norm_(model.parameters(), 0.2)
    with pytest.raises(metaopt.MetaoptError, match="only this rank's own"):
        optimizer.step()


@pytest.mark.ranks(2, 3)
def test_without_sharding_one_rank_may_read_alone(cluster):
    def between(model):
        if cluster.is_main:
            assert model[0].weight.grad.view(-1)[3].item()
        cluster.barrier()
        clip_grad_norm_(model.parameters(), 0.2)

    check(cluster, Job(), looping(between))


@pytest.mark.ranks(2)
def test_a_script_may_still_average_the_gradients_itself(cluster):
    def between(model):
        for p in model.parameters() if type(model[0].weight.grad) is not torch.Tensor else ():
            dist.all_reduce(p.grad)
            p.grad /= cluster.world_size

    check(cluster, Job(), looping(between))
    with pytest.raises(metaopt.MetaoptError, match="Leave out this collective"):
        check(cluster, Job(ENGINES["stage1"]), looping(between))


@pytest.mark.ranks(2)
@jobs.below_stage_3
def test_in_eval_mode_one_rank_may_run_backward_alone(cluster, engine):
    def script(model, optimizer, loss):
        for _ in range(2):
            if cluster.is_main:
                model.eval()
                loss(7).backward()
                model.zero_grad()
            cluster.barrier()
            model.train()
            looping(ELEMENTWISE["clip the norm"], steps=1)(model, optimizer, loss)
        return looping(ELEMENTWISE["clip the norm"])(model.eval(), optimizer, loss)

    check(cluster, Job(engine), script)


# Ranks that differ


class Branching(nn.Sequential):
    def forward(self, x, skips=False):
        x = self[1](self[0](x))
        return self[4](x if skips else self[3](self[2](x)))


@pytest.mark.ranks(2, 3)
@each_engine
@pytest.mark.parametrize("ours", [False, True], ids=["plain", "optimizer.backward"])
def test_a_layer_that_some_or_all_ranks_skip(cluster, engine, ours):
    job = Job(engine, lambda: Branching(*jobs.mlp()))
    (model, optimizer), (one, its_optimizer) = jobs.compose(cluster, job), plain.build(job)
    for step, first_to_skip in enumerate([1, 0, 1]):
        loss = jobs.regression(model, step, cluster.rank, cluster.rank >= first_to_skip)[0]
        optimizer.backward(loss) if ours else loss.backward()
        ranks = range(cluster.world_size)
        losses = [jobs.regression(one, step, rank, rank >= first_to_skip)[0] for rank in ranks]
        torch.stack(losses).mean().backward()
        for each, its in ((model, optimizer), (one, its_optimizer)):
            clip_grad_norm_(each.parameters(), 0.2)
            assert (each[2].weight.grad is None) == (first_to_skip == 0)
            its.step()
            its.zero_grad()
    plain.assert_same_weights(model, one)


@pytest.mark.ranks(2, 3)
@each_engine
def test_step_joins_the_rounds_that_a_rank_has_missed(cluster, engine):
    job = Job(engine)
    (model, optimizer), (one, its_optimizer) = jobs.compose(cluster, job), plain.build(job)
    for step in range(4):
        passes = [(step + 2 * rank) % 4 for rank in range(cluster.world_size)]
        for number in range(passes[cluster.rank]):
            jobs.regression(model, number, cluster.rank)[0].backward()
        optimizer.step()
        losses = [
            jobs.regression(one, n, r)[0] for r, count in enumerate(passes) for n in range(count)
        ]
        plain.update(its_optimizer, [(sum(losses) / sum(map(bool, passes)), 1)])
    plain.assert_same_weights(model, one)


@pytest.mark.ranks(2, 3)
@each_engine
def test_a_rank_that_repeats_a_batch_clips_the_others_mean(cluster, engine):
    job = Job(engine)
    (model, optimizer), (one, its_optimizer) = jobs.compose(cluster, job), plain.build(job)
    for step, own in enumerate(cluster.iterate(range(cluster.rank + 1))):
        jobs.regression(model, own, cluster.rank)[0].backward()
        mean_loss(one, step, range(step, cluster.world_size)).backward()
        for each, its in ((model, optimizer), (one, its_optimizer)):
            clip_grad_norm_(each.parameters(), 0.2)
            its.step()
            its.zero_grad()
    plain.assert_same_weights(model, one)


def one_has_no_batch(model, optimizer, loss, is_main):
    if not is_main:
        loss(0).backward()
    clip_grad_norm_(model.parameters(), 0.2)


def one_reads_too_early(model, optimizer, loss, is_main):
    for number in range(1 if is_main else 2):
        loss(number).backward()
    model[0].weight.grad.norm()


def one_clears(model, optimizer, loss, is_main):
    loss(0).backward()
    if is_main:
        optimizer.zero_grad()


def one_edits_otherwise(model, optimizer, loss, is_main):
    loss(0).backward()
    model[0].weight.grad.mul_(2 if is_main else 3)


def one_gives_another_weight(model, optimizer, loss, is_main):
    loss(0).backward()
    optimizer.backward(loss(1), weight=2 if is_main else 3)


@pytest.mark.ranks(2, 3)
@each_engine
@pytest.mark.parametrize(
    "mistake",
    [
        one_has_no_batch,
        one_reads_too_early,
        one_clears,
        one_edits_otherwise,
        one_gives_another_weight,
    ],
)
def test_ranks_that_disagree_on_grad_all_raise_and_can_go_on(cluster, engine, mistake):
    def script(model, optimizer, loss):
        if isinstance(optimizer, metaopt.ComposedOptimizer):
            with pytest.raises(metaopt.MetaoptError, match="window is dropped"):  # noqa: PT012
                mistake(model, optimizer, loss, cluster.is_main)
                optimizer.step()
            assert (optimizer.windows, optimizer.updates) == (1, 0)
        return looping(ELEMENTWISE["clip the norm"])(model, optimizer, loss)

    check(cluster, Job(engine), script)


@pytest.mark.ranks(2)
@each_engine
def test_a_pass_that_fails_half_way_on_all_ranks_can_be_cleared(cluster, engine):
    def fail(_):
        raise MemoryError

    def script(model, optimizer, loss):
        with model[0].weight.register_hook(fail), pytest.raises(MemoryError):
            loss(7).backward()
        model.zero_grad()
        return looping(ELEMENTWISE["clip the norm"])(model, optimizer, loss)

    check(cluster, Job(engine), script)


@pytest.mark.ranks(1, 2)
@each_engine
def test_clearing_leaves_the_windows_earlier_micro_batches(cluster, engine):
    def loop(model, optimizer, loss, _):
        jobs.regression(model, 99, cluster.rank)[0].backward()
        saved = optimizer.state_dict()
        model.zero_grad()
        loss.backward()
        optimizer.step()
        jobs.regression(model, 98, cluster.rank)[0].backward()
        optimizer.zero_grad()
        assert saved["metaopt"]["window"] is None or saved["metaopt"]["window"]["weight"] < 3

    job = Job(engine | accumulate(3), loss=lambda *where: (jobs.regression(*where)[0], 1))
    jobs.check(cluster, job, loop)


# GradScaler


def train_with_scaler(model, optimizer, loss, device="cpu"):
    scaler, scales = torch.amp.GradScaler(device), []
    for step in range(4):
        overflows = step == 1 and (dist.get_rank() == 0 or not hasattr(optimizer, "plan"))
        scaler.scale(loss(step) * (torch.inf if overflows else 1)).backward()
        if step % 2:
            scaler.unscale_(optimizer)
            clip_grad_norm_(model.parameters(), 0.2)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scales.append(scaler.get_scale())
    return scales


@pytest.mark.ranks(1, 2, 3)
@each_engine
def test_a_grad_scaler_skips_on_all_ranks_when_one_overflows(cluster, engine):
    optimizer = check(cluster, Job(engine, lambda: jobs.mlp().float()), train_with_scaler, 1e-6)
    assert optimizer.updates == 3


@pytest.mark.ranks(2)
def test_a_grad_scaler_that_could_skip_one_replica_alone_is_an_error(cluster):
    with pytest.raises(metaopt.MetaoptError, match="GradScaler"):
        check(cluster, Job(toggle("localsgd"), lambda: jobs.mlp().float()), train_with_scaler)


@pytest.mark.ranks(2)
@plain.at_stages(0, 2)
def test_an_edit_does_not_hide_an_overflow_from_the_loss_scale(cluster, engine):
    model, optimizer = jobs.compose(cluster, Job(engine | jobs.FLOAT16, jobs.casting_mlp))
    with model[0].bias.register_hook(lambda gradient: gradient + torch.inf):
        optimizer.backward(jobs.regression(model, 0, cluster.rank)[0])
    clip_grad_value_(model.parameters(), 0.01)
    optimizer.step()
    assert (optimizer.last_step.reason, optimizer.last_step.loss_scale) == ("nonfinite", 512)


# What DDP's wrapper had


@pytest.mark.ranks(2)
def test_there_is_no_wrapper_and_the_errors_say_so(cluster):
    model, _ = jobs.compose(cluster, Job())
    assert not hasattr(model, "module")
    with pytest.raises(AttributeError, match="no wrapper"):
        model.module.state_dict()
    with pytest.raises(AttributeError, match=r"object has no attribute 'module'$"):
        copy.deepcopy(model).module.state_dict()
    assert len(list(model.children())) == 5
    with pytest.raises(metaopt.MetaoptError, match=r"integrations\.accelerate"):
        nn.parallel.DistributedDataParallel(model)


@pytest.mark.ranks(2)
@each_engine
def test_a_hook_that_comes_after_compose_finds_the_ranks_own_gradient(cluster, engine):
    (model, optimizer), (one, _) = jobs.compose(cluster, Job(engine)), plain.build(Job())
    seen = []
    for p in model.parameters():
        p.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.abs().sum()))
    jobs.regression(one, 0, cluster.rank)[0].backward()
    for _ in range(2):
        jobs.regression(model, 0, cluster.rank)[0].backward()
        optimizer.zero_grad()
        jobs.assert_close(sum(seen), sum(p.grad.abs().sum() for p in one.parameters()))
        seen.clear()


@pytest.mark.ranks(2)
def test_accelerates_own_class_refuses_a_composed_optimizer(cluster):
    from accelerate import Accelerator

    _, optimizer = jobs.compose(cluster, Job(ENGINES["stage1"]))
    try:
        with pytest.raises(metaopt.MetaoptError, match=r"integrations\.accelerate"):
            Accelerator(cpu=True).prepare(optimizer)
    finally:
        Accelerator(cpu=True).state._reset_state(reset_partial_state=True)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fields", [ENGINES["stage3"], SPLIT], ids=["stage 3", "tensor"])
def test_a_list_of_parameters_from_before_compose_has_the_gradients(cluster, fields):
    def remembering():
        model = even_mlp()
        model.listed = list(model.parameters())
        return model

    check(cluster, Job(fields, remembering), looping(lambda m: clip_grad_norm_(m.listed, 0.2)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("compiles_first", [True, False])
def test_the_switches_work_through_torch_compile(cluster, compiles_first):
    jobs.reset_compiler()
    compiled = functools.partial(torch.compile, backend="eager")
    job = Job(model=lambda: compiled(jobs.mlp())) if compiles_first else Job()
    model, _ = jobs.compose(cluster, job)
    model = model if compiles_first else compiled(model)
    for syncs in (False, True):
        model.require_backward_grad_sync, before = syncs, meter.collectives
        jobs.regression(model, 0, cluster.rank)[0].backward()
        assert (meter.collectives > before) == syncs
    with pytest.raises(AttributeError, match="no wrapper"):
        model.module.state_dict()


class Awkward(nn.Sequential):
    def __init__(self):
        super().__init__(*jobs.mlp())
        self.gain = nn.Parameter(torch.tensor(1.5, dtype=torch.float64))
        self.empty = nn.Parameter(torch.zeros(0, 3, dtype=torch.float64))
        self.turned = nn.Parameter(torch.randn(3, 3, dtype=torch.float64).T)
        self.wave = nn.Parameter(torch.randn(3, dtype=torch.complex128))

    def forward(self, x):
        y = super().forward(x) @ self.turned * self.gain + self.empty.sum()
        return (y * self.wave).abs()


@pytest.mark.ranks(3)
@each_engine
def test_parameters_of_awkward_forms(cluster, engine):
    for name in ("clip the norm", "divide", "torch.norm", "decay", "descend by hand"):
        check(cluster, Job(engine, Awkward), looping(USES[name], steps=2))
