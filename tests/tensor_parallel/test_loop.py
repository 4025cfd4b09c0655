"""What a script meets under a tensor axis: data, randomness, state, and its own mistakes."""

import copy
import itertools

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import metaopt
from metaopt.plugin import local_of
from metaopt.runtime.planner import forecast
from tests.support import jobs
from tests.support.jobs import LARS, accumulate, toggle
from tests.tensor_parallel import models
from tests.tensor_parallel.models import PLAN, Plain, gpt2, job, llama, plain, split
from tests.tensor_parallel.test_results import STAGES, adamw, each_stage, muon


@pytest.mark.ranks(4)
def test_the_topology_and_the_helpers_follow_the_data_rank(cluster):
    earlier = cluster.sampler(range(7), shuffle=False)
    _, optimizer = jobs.compose(cluster, job(split()))
    topology, later = optimizer.topology, cluster.sampler(range(8), shuffle=False)
    assert (topology.data_rank, topology.rank("tensor")) == divmod(cluster.rank, 2)
    assert topology.mesh.shape == (1, 1, 2, 1, 2)
    assert dist.get_process_group_ranks(topology.group("data")) == [*range(cluster.rank % 2, 4, 2)]
    assert dist.get_process_group_ranks(topology.group("replica")) == [cluster.rank]
    assert list(earlier) == list(range(topology.data_rank, 7, 2))
    assert list(later) == list(range(topology.data_rank, 8, 2))
    assert cluster.gather(torch.tensor(topology.data_rank)).tolist() == [0, 1]
    assert cluster.mean(3.0 * topology.data_rank, weight=1 + topology.data_rank) == 2.0
    with pytest.raises(metaopt.MetaoptError, match="Did you mean 'tensor'"):
        topology.size("tenser")

    jobs.compose(cluster, job({}))
    assert list(later) == [cluster.rank, cluster.rank + 4]


@pytest.mark.ranks(1, 3, 4)
@pytest.mark.parametrize("model", [plain, llama])
def test_train_batch_is_forward_backward_and_step(cluster, model):
    axes = split(2, model, loss_parallel=True) if cluster.world_size == 4 else {}
    whole = job(axes | accumulate(2), model)
    trained, optimizer = jobs.compose(cluster, whole)
    for step in range(whole.steps):
        ids, labels = models.batch(step, optimizer.topology.data_rank)
        with torch.no_grad():
            expected = models.loss(trained, step, optimizer.topology.data_rank)[0]
        if model is plain:
            loss = optimizer.train_batch((ids,) if step % 2 else ids, labels, models.cross_entropy)
        elif step % 2:
            loss = optimizer.train_batch({"input_ids": ids, "labels": labels})
        else:
            loss = optimizer.train_batch(ids, labels)
        assert not loss.requires_grad
        jobs.assert_close(loss, expected, 2e-6)
    jobs.assert_ends_as(optimizer, jobs.oracle_ending(cluster, whole), 2e-6)


@pytest.mark.ranks(1)
def test_train_batch_says_what_it_lacks(cluster):
    _, optimizer = jobs.compose(cluster, job({}))
    ids, labels = models.batch(0, 0)
    with pytest.raises(metaopt.MetaoptError, match="needs a loss_fn"):
        optimizer.train_batch(ids, labels)
    with pytest.raises(metaopt.MetaoptError, match="the number of items"):
        optimizer.train_batch(ids, labels, lambda logits, _: logits.sum())


@pytest.mark.ranks(2)
def test_ranks_that_read_different_batches_get_an_error(cluster):
    model, optimizer = jobs.compose(cluster, job(split()))
    ids, labels = models.batch(1, 0)
    for other in (models.batch(1, cluster.rank)[0], ids.roll(cluster.rank, 0)):
        with pytest.raises(metaopt.ClusterError, match=r"same batch.*data_rank"):
            model(other)
    with pytest.raises(metaopt.ClusterError, match=r"different losses.*data_rank"):
        optimizer.train_batch(ids, labels.roll(cluster.rank, 1), models.cross_entropy)
    assert optimizer.updates == 0


@pytest.mark.ranks(2)
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_dropout_differs_between_parts_and_not_between_copies(cluster, sequence_parallel):
    strategy = split(sequence_parallel=sequence_parallel)
    model, _ = jobs.compose(cluster, job(strategy, lambda: Plain(0.5).double()))
    masks = []
    for block in model.blocks:
        block.inner_dropout.register_forward_hook(lambda *io: masks.append(local_of(io[2]) == 0))
    torch.manual_seed(cluster.rank)
    ids = torch.ones(4, 6, dtype=torch.long)
    outputs = cluster.everyone.gather_objects([model(ids).detach() for _ in range(2)])
    jobs.assert_close(outputs[0], outputs[1], 0)
    every_mask = [mask for own in cluster.everyone.gather_objects(masks) for mask in own]
    assert not any(a.equal(b) for a, b in itertools.combinations(every_mask, 2))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("checkpoints", [["Block"], ["Dropout", "Linear"]])
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_recompute_draws_the_same_dropout_again(cluster, checkpoints, sequence_parallel):
    ends = []
    for more in ({}, toggle("recompute", checkpoints=checkpoints)):
        strategy = split(sequence_parallel=sequence_parallel) | more
        dropping = job(strategy, lambda: Plain(0.3).double())
        model, optimizer = jobs.compose(cluster, dropping)
        jobs.train(cluster, dropping, model, optimizer, range(3))
        ends.append(jobs.weights(optimizer))
    jobs.assert_close(*ends)


@pytest.mark.ranks(4)
@each_stage
def test_an_edit_on_one_rank_is_caught_and_synchronize_repairs_it(cluster, stage):
    model, optimizer = jobs.compose(cluster, run := job(split() | stage))
    with torch.no_grad():
        if cluster.rank == 3:
            model.norm.weight.add_(1.0)
    with pytest.raises(metaopt.ClusterError, match=r"values of norm\.weight"):
        jobs.train(cluster, run, model, optimizer, [0])
    optimizer.synchronize()
    jobs.train(cluster, run, model, optimizer, [0])
    jobs.assert_close(
        jobs.weights(optimizer), jobs.oracle_ending(cluster, job(split(), steps=1))["weights"]
    )


LAYOUTS = {
    "1 rank": (1, {}),
    "3 ranks, stage 3": (3, STAGES["stage3"]),
    "degree 2": (2, split()),
    "degree 4": (4, split(4)),
    "degree 2, stage 1": (4, split() | STAGES["stage1"]),
    "degree 2, stage 3": (4, split() | STAGES["stage3"]),
}


def same_batch(model, step, data_rank):
    """So that the result does not depend on the number of data ranks."""
    return models.loss(model, step, 0)


@pytest.mark.parametrize("optimizer", [adamw, muon])
def test_a_checkpoint_moves_between_layouts(on_ranks, tmp_path, optimizer):
    def run_of(strategy):
        return jobs.Job(strategy | toggle("ema", decay=0.5), plain, optimizer, same_batch, steps=3)

    def save(cluster, name, strategy):
        jobs.train(
            cluster, run_of(strategy), *(run := jobs.compose(cluster, run_of(strategy))), range(2)
        )
        metaopt.save(tmp_path / name, *run)

    def resume(cluster, strategy, sources):
        ending = jobs.oracle_ending(cluster, run_of(strategy))
        run = jobs.compose(cluster, run_of(strategy))
        for name in sources:
            metaopt.load(tmp_path / name, *run)
            jobs.train(cluster, run_of(strategy), *run, [2])
            jobs.assert_ends_as(run[1], ending, 1e-9)

    layouts = {k: v for k, v in LAYOUTS.items() if optimizer is adamw or "stage 3" not in k}
    for name, (size, strategy) in layouts.items():
        on_ranks(size, save, name=name, strategy=strategy)
    names = list(layouts)
    for index, (size, strategy) in enumerate(layouts.values()):
        on_ranks(size, resume, strategy=strategy, sources=[names[index - 1], names[index - 3]])


@pytest.mark.slow
@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "more",
    [
        STAGES["data_parallel"],
        STAGES["stage2"] | toggle("amp", mode="master"),
        STAGES["stage3"] | toggle("amp", mode="master"),
        toggle("bmuf", global_sync_iter=2),
    ],
    ids=["data_parallel", "stage2", "stage3", "bmuf"],
)
def test_a_resume_inside_a_window_is_bit_for_bit(cluster, tmp_path, more):
    run = job(split() | more | accumulate(2) | LARS, lambda: Plain(0.1))
    first, second, third = (jobs.compose(cluster, run) for _ in range(3))
    jobs.train(cluster, run, *first, range(3))
    metaopt.save(tmp_path, *first)
    weights, state = copy.deepcopy((first[0].state_dict(), first[1].state_dict()))
    generator = torch.get_rng_state()
    jobs.train(cluster, run, *first, range(3, 6))

    metaopt.load(tmp_path, *second)
    jobs.train(cluster, run, *second, range(3, 6))
    third[0].load_state_dict(weights)
    third[1].load_state_dict(state)
    torch.set_rng_state(generator)
    jobs.train(cluster, run, *third, range(3, 6))
    for resumed in (second, third):
        jobs.assert_close(jobs.weights(resumed[1]), jobs.weights(first[1]), 0)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("stage", ["stage1", "stage3"])
@pytest.mark.parametrize("from_file", [False, True])
def test_a_model_on_the_meta_device_is_split_before_it_has_values(
    cluster, tmp_path, stage, from_file
):
    torch.manual_seed(0)
    saved = {name: value.clone() for name, value in gpt2().state_dict().items()}
    if cluster.is_main:
        safetensors.torch.save_file(saved, tmp_path / "model.safetensors")
    cluster.barrier()
    with torch.device("meta"):
        model = gpt2()
    strategy = metaopt.DistributedStrategy(**split(2, gpt2) | STAGES[stage])
    weights = tmp_path if from_file else None
    model, optimizer = metaopt.compose(model, jobs.sgd(model), strategy, weights=weights)
    state = metaopt.full_state_dict(model)
    if from_file:
        jobs.assert_close(state, saved, 0)
    assert 0.15 < state["transformer.h.1.mlp.c_fc.weight"].std() < 0.25
    assert optimizer.train_batch(*models.batch(0, optimizer.topology.data_rank)).isfinite()


@pytest.mark.ranks(4)
def test_verify_finds_a_model_that_reads_only_its_ranks_part(cluster):
    class Mixing(nn.Module):
        def __init__(self, activation):
            super().__init__()
            self.up, self.down, self.activation = nn.Linear(4, 6), nn.Linear(6, 4), activation

        def forward(self, x):
            return self.down(self.activation(self.up(x)))

    def report(activation):
        def build():
            model = Mixing(activation)
            return model, jobs.sgd(model)

        strategy = metaopt.DistributedStrategy(**split(plan={"up": "colwise", "down": "rowwise"}))
        batches = torch.randn(3, 5, 4, generator=torch.Generator().manual_seed(cluster.rank // 2))
        return metaopt.verify(build, strategy, batches, lambda model, x: model(x).square().mean())

    assert report(nn.Tanh())
    assert report(nn.Softmax(-1))
    assert not report(lambda x: x * local_of(x).shape[-1])


EMBEDDING = {"model.embed_tokens": "embedding_rowwise"}


def crossed_tie():
    return split(plan={"head": "colwise_gather_output", "embedding": "embedding_colwise"})


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("strategy", "model", "message"),
    [
        (split(3), plain, "over 3 ranks, which does not divide 4 ranks"),
        (split(plan={"blocks.*.qq": "colwise"}), plain, r"'blocks\.\*\.qq' matches no module"),
        (split(plan={"*.q": "colwise"}), plain, "matches no module"),
        (split(plan={}), lambda: nn.Conv1d(2, 2, 1), "no linear layer whose features 2 ranks"),
        (split(plan={"norm": "colwise"}), plain, "norm is a LayerNorm"),
        (crossed_tie(), plain, "shares its weight"),
        (split(plan=EMBEDDING), lambda: llama(vocab_size=13), "embed_tokens has 13 rows"),
        (split(plan={"blocks.*.out": "replicate"}), plain, "the plan splits no layer"),
        (split(plan={}, sequence_parallel=True), lambda: nn.Linear(2, 2), "needs repeated blocks"),
        (split(plan={"blocks.*.down": "rowwise_split_input"}, loss_parallel=True), plain, "output"),
        (split() | {"engine": "deepspeed"}, Plain, "DeepSpeed"),
    ],
)
def test_a_split_that_cannot_work_is_refused_before_any_weight_moves(
    cluster, strategy, model, message
):
    torch.manual_seed(cluster.rank)
    model = model()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(metaopt.StrategyError, match=message):
        metaopt.compose(model, jobs.sgd(model), metaopt.DistributedStrategy(**strategy))
    jobs.assert_close(model.state_dict(), before, 0)


def test_an_unknown_style_is_refused_at_the_assignment():
    with pytest.raises(metaopt.StrategyError, match="Did you mean 'colwise'"):
        metaopt.DistributedStrategy(**split(plan={"up": "columnwise"}))


@pytest.mark.ranks(1)
def test_one_rank_leaves_it_out_with_a_warning(cluster):
    with pytest.warns(metaopt.StrategyWarning, match="tensor_parallel is left out"):
        jobs.compose(cluster, job(split()))


class ReadsWeight(Plain):
    def forward(self, ids):
        return self.embedding(ids) @ self.head.weight.T


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize(
    ("model", "plan"),
    [
        (Plain, {"head": "colwise"}),
        (Plain, {"blocks.*.down": "rowwise"}),
        (Plain, {pattern: style for pattern, style in PLAN.items() if "k_norm" not in pattern}),
        (ReadsWeight, PLAN),
    ],
    ids=["no rowwise", "no colwise", "a norm is left out", "a weight outside its layer"],
)
def test_a_plan_that_does_not_fit_the_forward_pass_still_gives_its_result(cluster, model, plan):
    sharded = STAGES["stage2"] if cluster.world_size == 4 else {}
    jobs.check(cluster, job(split(plan=plan) | sharded, lambda: model().double(), steps=2))


@pytest.mark.ranks(2)
def test_a_gradient_that_depends_on_the_rank_is_an_error(cluster):
    model, optimizer = jobs.compose(cluster, run := job(split()))
    model.norm.weight.register_hook(lambda gradient: gradient * (1 + cluster.rank))
    with pytest.raises(metaopt.MetaoptError, match=r"differ in the gradient of norm\.weight"):
        jobs.train(cluster, run, model, optimizer, [1])
    assert optimizer.updates == 0


@pytest.mark.ranks(2, 4)
def test_a_hook_from_before_compose_sees_the_whole_gradient(cluster):
    def masked():
        model = plain()
        model.blocks[0].q.weight.register_hook(lambda gradient: gradient.triu().clamp(-0.01, 0.01))
        return model

    sharded = jobs.ENGINES["stage3"] if cluster.world_size == 4 else {}
    run = job(split() | sharded, masked, steps=2)
    run.loss = lambda *arguments: (models.loss(*arguments)[0], 1)
    jobs.check(cluster, run)


@pytest.mark.ranks(2)
def test_a_penalty_on_split_weights(cluster):
    def penalised(model, step, data_rank):
        loss, weight = models.loss(model, step, data_rank)
        terms = [p.square().sum() for p in model.blocks.parameters()]
        return loss + 0.01 * sum(terms) + model.head.weight.norm(), weight

    jobs.check(cluster, jobs.Job(split(), plain, loss=penalised, steps=2))

    stale = (model := plain()).head.weight
    strategy = metaopt.DistributedStrategy(**split())
    model, optimizer = metaopt.compose(model, jobs.sgd(model), strategy)
    with pytest.raises(metaopt.MetaoptError, match=r"embedding\.weight from before compose"):
        optimizer.backward(models.loss(model, 0, 0)[0] + stale.norm())


@pytest.mark.ranks(2)
def test_a_split_model_is_not_copied_or_composed_again(cluster):
    model, _ = jobs.compose(cluster, job(split()))
    with pytest.raises(metaopt.MetaoptError, match="full_state_dict"):
        copy.deepcopy(model)
    with pytest.raises(metaopt.MetaoptError, match="Build the model anew"):
        metaopt.compose(model, jobs.sgd(model), metaopt.DistributedStrategy())


def test_the_forecast_counts_a_ranks_part_of_the_split_weights():
    model = Plain()
    strategy = metaopt.DistributedStrategy(**split(4))
    found = forecast(model, [adamw(model)], strategy, hosts="a" * 8, device_type="cpu").cost()
    copied = sum(p.nbytes for name, p in model.named_parameters() if "norm" in name)
    copied += sum(block.out.bias.nbytes + block.down.bias.nbytes for block in model.blocks)
    whole = sum(p.nbytes for p in model.parameters())
    assert found.held["weights"] == copied + (whole - copied) / 4
    steps = 4 * len(list(model.parameters()))  # Adam counts them in a float32 for each tensor.
    assert found.held["state"] == 2 * found.held["weights"] + steps
