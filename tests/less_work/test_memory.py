"""The options of `recompute`, `keep_gathered`, and `auto` under `memory_gb`."""

import functools

import pytest
import torch
from torch import nn

import metaopt
from tests.axes import jobs as axes
from tests.axes.jobs import STAGES, llama, mixtral
from tests.less_work.jobs import Decoder, chat, job, own_loss
from tests.less_work.test_results import with_lora
from tests.less_work.test_trials import AcrossTheBatch, Counting
from tests.support import jobs
from tests.support.jobs import accumulate, toggle
from tests.support.measure import (
    bytes_written,
    linear_operations,
    needs_proc,
    over_sockets,
    tensor_bytes,
    tensor_peak,
)


def stage_3(**configs):
    return toggle("sharding", stage=3, **configs)


class Injecting(nn.Module):
    """As for a side loss that is a mean over the batch."""

    def forward(self, x):
        x = x.clone()
        x.register_hook(lambda gradient: gradient + 1 / x.numel())
        return x


def in_place():
    return nn.Sequential(nn.Linear(12, 12), nn.ReLU(inplace=True))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("stage", ["stage0", "stage3"])
@pytest.mark.parametrize(
    "configs",
    [{"share": 0.5}, {"policy": "selective"}, {"slices": 3, "offload": True}, {"slices": 99}],
    ids=str,
)
def test_each_option_of_recompute_keeps_the_result(cluster, stage, configs):
    fields = STAGES[stage] | toggle("recompute", **configs)
    model = functools.partial(Decoder, in_place)
    assert not jobs.check(cluster, jobs.Job(fields, model, loss=own_loss, steps=3))[
        1
    ].plan.fallbacks


def cost_of(cluster, **configs):
    own = job(toggle("recompute", **configs), functools.partial(llama, intermediate_size=256))
    _, optimizer = jobs.compose(cluster, own)
    optimizer.train_batch(batch := chat(0, 0, rows=32))
    with linear_operations() as done:
        optimizer.train_batch(batch)
    return done.total, tensor_peak(lambda: optimizer.train_batch(batch))


@pytest.mark.ranks(1)
def test_the_options_trade_operations_for_memory(cluster):
    choices = [{"share": 0}, {"share": 0.5}, {}, {"policy": "selective"}, {"slices": 8}]
    none, half, full, selective, sliced = (cost_of(cluster, **each) for each in choices)
    assert half[0] - none[0] == full[0] - half[0] > 0
    assert selective[0] == none[0]
    assert sliced[0] == full[0]
    assert sliced[1] < 0.5 * full[1] < full[1] < half[1] < none[1]
    assert full[1] < selective[1] < 0.8 * none[1]


@pytest.mark.ranks(1)
@pytest.mark.parametrize("configs", [{"policy": "selective"}, {"share": None}], ids=str)
def test_dropout_has_its_first_mask_in_the_second_run(cluster, configs):
    def weights(fields):
        own = job(fields, functools.partial(llama, attention_dropout=0.3))
        model, optimizer = jobs.compose(cluster, own)
        axes.train(own, model, optimizer, range(2))
        return jobs.weights(optimizer)

    tight = {"memory_gb": 0.003} if "share" in configs else {}
    jobs.assert_close(weights(toggle("recompute", **configs) | tight), weights({}), 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        (AcrossTheBatch, "its rows depend on each other"),
        (Counting, "it keeps something of the batch"),
        (Injecting, "it adds a gradient of its own"),
    ],
)
def test_a_block_that_couples_rows_is_not_sliced(cluster, extra, reason):
    fields, model = toggle("recompute", slices=2), functools.partial(Decoder, extra)
    _, optimizer = jobs.check(cluster, jobs.Job(fields, model, loss=own_loss, steps=2))
    assert reason in " ".join(str(optimizer.plan).split())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("model", [mixtral, functools.partial(llama, use_cache=True)])
def test_nor_is_one_with_a_router_or_a_cache(cluster, model):
    assert axes.check(cluster, job(toggle("recompute", slices=2), model))[1].plan.fallbacks


# Stage 3


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("share", [0.5, 1.0])
@pytest.mark.parametrize("model", [llama, with_lora])
def test_blocks_that_stay_gathered_keep_the_result(cluster, share, model):
    axes.check(cluster, job(stage_3(keep_gathered=share) | accumulate(2), model, steps=8))


@pytest.mark.ranks(2)
def test_a_frozen_block_that_stays_gathered_follows_a_load(cluster, tmp_path):
    own = job(stage_3(keep_gathered=1.0), with_lora)
    model, optimizer = jobs.compose(cluster, own)
    axes.train(own, model, optimizer, range(2))
    evaluate = torch.no_grad()(lambda: model(**chat(9, 0)).loss)
    expected, state = evaluate(), metaopt.full_state_dict(model)
    metaopt.save(tmp_path, model, optimizer)
    for load in (
        lambda: metaopt.load(tmp_path, model, optimizer),
        lambda: metaopt.load(tmp_path, model, optimizer, weights_only=True),
        lambda: model.load_state_dict(state),
    ):
        with metaopt.gathered(model), torch.no_grad():
            for parameter in model.parameters():
                parameter.mul_(0.5)
        assert evaluate() != expected
        load()
        assert evaluate() == expected


def sent_in_a_window(cluster, fields, rows=4, micro_batches=4, adapters=False):
    def model():
        wide = llama(hidden_size=96, intermediate_size=512)
        peft = pytest.importorskip("peft")
        return peft.get_peft_model(wide, peft.LoraConfig(r=2)) if adapters else wide

    with over_sockets():
        model, optimizer = jobs.compose(cluster, job(fields | accumulate(micro_batches), model))
    for _ in range(4):
        before = bytes_written()
        for step in range(micro_batches):
            optimizer.train_batch(chat(step, cluster.rank, rows))
    return (bytes_written() - before) / sum(p.nbytes for p in model.parameters()) * 2


@needs_proc
@pytest.mark.ranks(2)
def test_what_a_window_sends_in_copies_of_the_model(cluster):
    sent = functools.partial(sent_in_a_window, cluster)
    assert sent(stage_3()) > 10
    assert sent(stage_3(keep_gathered=1.0)) == pytest.approx(1 + 4, abs=0.2)
    assert sent(stage_3(keep_gathered=1.0), adapters=True) < 0.1
    assert sent(stage_3() | toggle("recompute", slices=4), 16, 1) < 3.1


# auto


def wide():
    sizes = {"hidden_size": 96, "intermediate_size": 384, "num_hidden_layers": 6}
    return llama(**sizes, vocab_size=4096).float()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fields", [{}, stage_3(), {"amp": False}], ids=["auto", "3", "float32"])
def test_the_peak_stays_under_memory_gb_while_batches_grow_tenfold(cluster, fields):
    limit, before = 0.06, tensor_bytes()
    own = jobs.Job({"auto": True, "memory_gb": limit} | fields, wide, axes.adamw)
    with over_sockets():
        _, optimizer = jobs.compose(cluster, own)
    recomputed = []
    for rows in (2, 20, 2, 6, 12, 20):
        ids = torch.randint(4096, (rows, 128))
        held = tensor_bytes() - before
        peak = held + tensor_peak(functools.partial(optimizer.train_batch, {"input_ids": ids}, ids))
        assert peak <= limit * 1e9, rows
        recomputed.append(optimizer.stats()["recomputed_blocks"])
    assert recomputed[0] == recomputed[2] < recomputed[4] <= recomputed[5] == recomputed[1]


@pytest.mark.parametrize("axis", ["data", "tensor", "context", "expert", "pipeline"])
def test_ranks_agree_on_what_to_recompute(on_ranks, axis):
    def batches(model, step, data_rank):
        return chat(step, data_rank, rows=4 + 30 * ((step + data_rank) % 2)), None, None

    def run(cluster):
        model = mixtral if axis == "expert" else llama
        fields = {"auto": True, "amp": False, "memory_gb": 0.002} | axes.axes(model, axis)
        assert axes.check(cluster, job(fields, model, batches))[1].stats()["recomputed_blocks"]

    on_ranks(2, run)


@pytest.mark.ranks(2)
def test_with_room_auto_recomputes_and_regathers_nothing(cluster):
    _, optimizer = axes.check(cluster, job({"auto": True, "amp": False} | stage_3()))
    assert {"recompute", "remove_padding", "shared_prefix"} <= set(optimizer.plan.chosen)
    assert optimizer.stats()["recomputed_blocks"] == 0
    assert optimizer.plan.reducer_settings().keep_gathered == 1


@pytest.mark.parametrize("value", [0, -1, "much", float("nan"), True])
def test_memory_gb_must_be_a_size(value):
    with pytest.raises(metaopt.StrategyError, match="memory_gb"):
        metaopt.DistributedStrategy(memory_gb=value)
