"""What is particular to a pipeline: its schedules, its stages, and the model's own code."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import metaopt
from metaopt.meta.pipeline.backward import backward_for_inputs
from metaopt.meta.pipeline.schedule import INTERLEAVED
from metaopt.parameters.placement import stored_values
from tests.axes.jobs import (
    STAGES,
    batch,
    check,
    gentle_sgd,
    job,
    llama,
    pipeline,
    plain,
    squared_error,
    train,
)
from tests.support import jobs
from tests.support.jobs import CLIP, accumulate
from tests.support.measure import tensor_bytes
from tests.support.spread import on_sizes, spread
from tests.tensor_parallel import models

MODES = ["1F1B", "GPipe", *INTERLEAVED]


@spread(mode=MODES, micro_batches=[1, 4])
def test_each_schedule(cluster, mode, micro_batches):
    strategy = pipeline(cluster.world_size, schedule_mode=mode, micro_batches=micro_batches)
    check(cluster, job(strategy | CLIP | accumulate(2), lambda: plain(blocks=7)))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("mode", INTERLEAVED)
@pytest.mark.parametrize("stage", STAGES)
def test_interleaved_schedules_at_each_stage(cluster, mode, stage):
    check(cluster, job(pipeline(schedule_mode=mode) | STAGES[stage], llama))


def test_backward_in_halves_gives_each_leaf_its_gradient_once():
    first, second, x = nn.Linear(3, 3), nn.Linear(3, 3), torch.ones(2, 3, requires_grad=True)
    leaves = [x, *first.parameters(), *second.parameters()]

    def forward():
        (hidden := first(x)).register_hook(lambda gradient: gradient / 2)
        return (second(hidden.tanh()) + hidden).sum()

    expected = torch.autograd.grad(forward(), leaves)
    finish = backward_for_inputs([forward()], [torch.ones(())], [x])
    assert [leaf.grad is None for leaf in leaves] == [False, True, True, True, True]
    finish()
    torch.testing.assert_close(tuple(leaf.grad for leaf in leaves), expected)
    assert backward_for_inputs([first(first(x)).sum()], [torch.ones(())], [x]) is None


def t5():
    import transformers

    sizes = {"vocab_size": 12, "d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 3, "num_heads": 2}
    config = transformers.T5Config(dropout_rate=0, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config).double()


def with_lora():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj"], layers_to_transform=[1, 3])
    config.init_lora_weights = False
    return peft.get_peft_model(llama(), config)


def checkpointed():
    (model := llama()).gradient_checkpointing_enable()
    return model


def unpacked(model, step, data_rank):
    inputs, *_ = batch(model, step, data_rank)
    return {key: value for key, value in inputs.items() if key != "position_ids"}, None, None


@on_sizes(
    ["model"],
    [
        (size, model.__name__, model)
        for size, model in [
            *((2, models.gpt2), (2, models.bert), (2, t5), (3, t5)),
            *((3, with_lora), (2, checkpointed)),
        ]
    ],
)
def test_models_of_other_libraries(cluster, model):
    check(cluster, job(pipeline(cluster.world_size), model, batches=unpacked, optimizer=gentle_sgd))


def images(model, step, data_rank):
    generator = torch.Generator().manual_seed(10 * step + data_rank)
    x = torch.randn(6 + step, 2, 6, 6, generator=generator).double()
    return x, x.mean((2, 3)), squared_error


def convolutions():
    stem = [nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(inplace=True)]
    body = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 2)]
    return nn.Sequential(*stem, *body).double()


@pytest.mark.ranks(2, 3)
def test_split_points_with_running_statistics(cluster):
    points = ["2", "5"][: cluster.world_size - 1]
    wanted = job(pipeline(cluster.world_size, split_points=points), convolutions, batches=images)
    model, _ = check(cluster, wanted)
    (replica,) = jobs.Oracle(wanted, 1).run().replicas
    jobs.assert_close(metaopt.full_state_dict(model), dict(replica.model.state_dict()))


class Conditioned(nn.Module):
    """Every block, and the code after them, takes something that the first stage computes."""

    class Block(nn.Linear):
        def forward(self, x, condition):
            return super().forward(x * condition).tanh()

    def __init__(self):
        super().__init__()
        self.condition, self.blocks = nn.Linear(5, 5), nn.ModuleList()
        self.blocks.extend(self.Block(5, 5) for _ in range(6))

    def forward(self, x):
        condition = self.condition(x)
        for block in self.blocks:
            x = x + block(x, condition=condition)
        return (x * condition)[:, :3]


def vectors(model, step, data_rank):
    return *jobs.batch(step, data_rank), squared_error


@spread(mode=["1F1B", "ZeroBubble"])
def test_values_that_go_past_blocks(cluster, mode):
    strategy = pipeline(cluster.world_size, schedule_mode=mode)
    check(cluster, job(strategy, lambda: Conditioned().double(), batches=vectors))


@pytest.mark.ranks(2)
def test_a_loss_that_reads_weights_of_all_stages(cluster):
    def batches(model, step, data_rank):
        def loss_fn(output, targets):
            penalty = sum(p.square().sum() for p in model.parameters())
            return F.mse_loss(output, targets) + penalty / 10, len(targets)

        return *jobs.batch(step, data_rank), loss_fn

    check(cluster, job(pipeline(), jobs.mlp, batches=batches))


@pytest.mark.ranks(2)
def test_a_rank_holds_about_half_of_the_blocks(cluster):
    model, _ = jobs.compose(cluster, job(pipeline(), llama))
    held = sum(stored_values(p).numel() for p in model.model.layers.parameters())
    assert 0 < held <= 0.6 * sum(p.numel() for p in model.model.layers.parameters())


@pytest.mark.ranks(2)
def test_under_1f1b_more_micro_batches_take_no_more_memory(cluster):
    def most_held(mode, count):
        def wide():
            layers = [nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(4)]
            return nn.Sequential(*layers).double()

        model, optimizer = jobs.compose(
            cluster, job(pipeline(schedule_mode=mode, micro_batches=count), wide)
        )
        x, held = torch.ones(512 * count, 64).double(), []
        optimizer.train_batch(x, x, squared_error)
        model[1 + 2 * cluster.rank][1].register_forward_hook(lambda *_: held.append(tensor_bytes()))
        before = tensor_bytes()
        optimizer.train_batch(x, x, squared_error)
        return max(held) - before

    few = most_held("1F1B", 4)
    assert most_held("1F1B", 12) < 1.05 * few < most_held("GPipe", 12) / 2


@pytest.mark.ranks(2)
def test_dropout_differs_between_stages_micro_batches_and_steps(cluster):
    class Noisy(nn.Linear):
        def forward(self, x):
            masks.append(F.dropout(torch.ones(64)))
            return super().forward(x)

    masks, model = [], lambda: nn.Sequential(Noisy(5, 5), Noisy(5, 3)).double()
    wanted = job(pipeline(micro_batches=2), model, batches=vectors)
    train(wanted, *jobs.compose(cluster, wanted), range(2))
    drawn = cluster.everyone.gather_objects(masks[1:])  # The first was the trial's.
    assert len({tuple(mask.tolist()) for mask in itertools.chain(*drawn)}) == 8


@pytest.mark.ranks(2)
def test_what_can_not_work_is_an_error_that_leaves_the_job_running(cluster):
    wanted = job(pipeline(), llama, steps=1)
    model, optimizer = jobs.compose(cluster, wanted)
    ids = batch(model, 0, 0)[0]["input_ids"]
    with pytest.raises(metaopt.MetaoptError, match="train_batch"):
        model(ids)
    with pytest.raises(metaopt.MetaoptError, match=r"pipeline.*train_batch"):
        optimizer.backward(torch.ones((), requires_grad=True))
    with torch.no_grad(), pytest.raises(metaopt.MetaoptError, match="use_cache=False"):
        model(ids, past_key_values=model(ids, use_cache=True).past_key_values)
    remote = model.model.layers[3 - 3 * cluster.rank].mlp.up_proj.weight
    with pytest.raises(metaopt.MetaoptError, match=r"mlp\.up_proj\.weight.*another stage"):
        remote.norm().item()
    train(wanted, model, optimizer, [0])
    jobs.assert_ends_as(optimizer, jobs.oracle_ending(cluster, wanted), 2e-6)
