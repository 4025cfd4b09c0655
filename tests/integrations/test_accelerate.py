"""The Accelerator's calls one by one, against plain loops in one process."""

import copy
import datetime
import functools
import itertools
import os
import shutil
import warnings
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import metaopt
from metaopt.parameters.placement import is_partial
from tests.axes.jobs import llama, mixtral
from tests.integrations import plain
from tests.integrations.plain import assert_close, assert_equal, strategy
from tests.support.commands import output_of, script
from tests.support.jobs import reset_compiler, toggle
from tests.support.spread import spread
from tests.support.warm import warm
from tests.watch.instruments import FIGURES

accelerate = pytest.importorskip("accelerate")

from accelerate import utils  # noqa: E402
from accelerate.tracking import GeneralTracker  # noqa: E402

from tests.integrations.accelerators import accelerator_for, fresh_state  # noqa: E402

TENSOR = toggle("tensor_parallel", degree=2)


def isolated(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        with fresh_state():
            test(*args, **kwargs)

    return run


def net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))


def sgd(*models, more=()):
    parameters = [p for model in models for p in model.parameters()]
    return torch.optim.SGD([*parameters, *more], lr=0.1, momentum=0.9)


def batches(count):
    return torch.randn(count, 6, 4, generator=torch.Generator().manual_seed(1))


def share(accelerator, batch):
    return batch.chunk(accelerator.num_processes)[accelerator.process_index]


def loss_of(model, x):
    return F.mse_loss(model(x), x)


def followed(data, k=1, loss=loss_of, max_norm=None):
    """As under Accelerate, a short last window is divided by `k` too."""
    optimizer = sgd(model := net())
    for window in data.split(k):
        optimizer.zero_grad()
        for x in window:
            (loss(model, x) / k).backward()
        if max_norm:
            assert nn.utils.clip_grad_norm_(model.parameters(), max_norm) > max_norm
        optimizer.step()
    return model.state_dict()


def train(accelerator, model, optimizer, data):
    for x in data:
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, share(accelerator, x)))
            optimizer.step()
            optimizer.zero_grad()


def prepared(ours=None, **arguments):
    accelerator, model = accelerator_for(ours, **arguments), net()
    return accelerator, *accelerator.prepare(model, sgd(model))


# Preparing


@pytest.mark.ranks(2)
@pytest.mark.parametrize("has_temperature", [False, True])
@isolated
def test_two_models_and_their_optimizer_come_in_any_order(cluster, has_temperature):
    """The temperature belongs to no model, so the optimizer never has all that it could."""

    def build():
        temperature = nn.Parameter(torch.tensor(0.7), requires_grad=has_temperature)
        first, second = net(cluster.rank if is_ours else 0), net(5)
        optimizer = sgd(first, second, more=[temperature] * has_temperature)
        return [first, second, optimizer], temperature

    def step(x, backward):
        backward(F.mse_loss(second(first(x)) * temperature, x))
        optimizer.step()
        optimizer.zero_grad()

    is_ours = False
    (first, second, optimizer), temperature = build()
    for x in batches(2):
        step(x, torch.Tensor.backward)
    expected, is_ours = [first.state_dict(), second.state_dict(), temperature], True

    for order in itertools.permutations(range(3)):
        accelerator, (things, temperature) = accelerator_for(strategy(3)), build()
        for index in order:
            things[index] = accelerator.prepare(things[index])
        first, second, optimizer = things
        for x in batches(2):
            step(share(accelerator, x), accelerator.backward)
        assert all(is_partial(p) for model in (first, second) for p in model.parameters())
        assert_close([*map(accelerator.get_state_dict, (first, second)), temperature], expected)


@pytest.mark.ranks(3)
@isolated
def test_a_frozen_model_is_sharded_and_one_without_an_optimizer_stays_whole(cluster):
    accelerator, model, optimizer = prepared(strategy(3), mixed_precision="bf16")
    frozen, loose = accelerator.prepare(net(1).requires_grad_(False), net(2 + cluster.rank))
    assert all(map(is_partial, frozen.parameters()))
    assert_equal(loose.state_dict(), net(2).state_dict())
    with torch.autocast("cpu", torch.bfloat16):
        expected = [net(seed)(batches(1)).float() for seed in (1, 2)]
    assert_equal([frozen(batches(1)), loose(batches(1))], expected)
    with pytest.raises(metaopt.MetaoptError, match="no prepared optimizer holds"):
        accelerator.backward(loose(model(batches(1))).sum())
    optimizer.zero_grad()


@spread(stage=[0, 3])
@isolated
def test_two_optimizers_share_one_model_and_one_loss(cluster, stage):
    def run(model, optimizers, backward, share, accumulate):
        for number, x in enumerate(batches(4), 1):
            with accumulate(model):
                backward(loss_of(model, share(x)))
                for optimizer in optimizers if number % 2 == 0 else ():
                    optimizer.step()
                    optimizer.zero_grad()

    def build():
        model = net()
        return model, sgd(model[0]), torch.optim.Adam(model[2].parameters(), lr=0.01)

    expected, *optimizers = build()
    run(expected, optimizers, lambda loss: (loss / 2).backward(), lambda x: x, mock.MagicMock())
    accelerator = accelerator_for(strategy(stage), gradient_accumulation_steps=2)
    model, *optimizers = accelerator.prepare(*build())
    own = functools.partial(share, accelerator)
    run(model, optimizers, accelerator.backward, own, accelerator.accumulate)
    assert_close(accelerator.get_state_dict(model), expected.state_dict())


# Accumulation and precision


@spread(stage=[0, 2], setting=[1, 3], uses_no_sync=[False, True])
@isolated
def test_a_script_accumulates_by_itself(cluster, stage, setting, uses_no_sync):
    accelerator, model, optimizer = prepared(strategy(stage), gradient_accumulation_steps=setting)
    for window in batches(5).split(3):
        for number, x in enumerate(window, 1):
            waits = uses_no_sync and number < len(window)
            with accelerator.no_sync(model) if waits else mock.MagicMock():
                accelerator.backward(loss_of(model, share(accelerator, x)) * setting / 3)
        accelerator.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        model.zero_grad()
    assert_close(accelerator.get_state_dict(model), followed(batches(5), 3, max_norm=0.1))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("through_model", [False, True])
@isolated
def test_zero_grad_in_the_place_of_step_drops_the_whole_window(cluster, through_model):
    accelerator, model, optimizer = prepared(strategy(2), gradient_accumulation_steps=2)
    for number, x in enumerate(batches(8)):
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, share(accelerator, x)))
            if number != 3:
                optimizer.step()
            if accelerator.sync_gradients:
                (model if through_model else optimizer).zero_grad()
    assert_close(model.state_dict(), followed(batches(8)[[0, 1, 4, 5, 6, 7]], 2))


@spread(stage=[0, 3])
@isolated
def test_a_save_leaves_the_gradient_of_a_script_that_accumulates_by_itself(
    cluster, tmp_path, stage
):
    accelerator, model, optimizer = prepared(strategy(stage))
    for window in batches(4).split(2):
        for x in window:
            accelerator.backward(loss_of(model, share(accelerator, x)) / 2)
            accelerator.save_state(tmp_path)
        optimizer.step()
    assert_close(accelerator.get_state_dict(model), followed(batches(4), 2))


@pytest.mark.ranks(3)
@isolated
def test_an_optimizer_trains_a_tensor_beside_a_frozen_model(cluster):
    def run(model, optimizer, backward, share):
        for x in batches(2):
            backward(F.mse_loss(model(share(x) + prompt), share(x)))
            optimizer.step()
            optimizer.zero_grad()

    expected = prompt = nn.Parameter(torch.ones(4))
    run(net(), sgd(more=[prompt]), torch.Tensor.backward, lambda x: x)
    accelerator, prompt = accelerator_for(strategy(3)), nn.Parameter(torch.ones(4))
    model, optimizer = accelerator.prepare(net().requires_grad_(False), sgd(more=[prompt]))
    run(model, optimizer, accelerator.backward, functools.partial(share, accelerator))
    assert_close(prompt, expected)


@spread(precision=["bf16", "fp16"], stage=[0, 3])
@isolated
def test_mixed_precision_follows_autocast_and_a_grad_scaler(cluster, precision, stage):
    """An epoch is a window of 2 micro-batches and one of 1. Under fp16 the first one overflows."""
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    scaling = {"init_scale": 2.0**23, "backoff_factor": 2.0**-13}
    scaler = torch.amp.GradScaler("cpu", **scaling, enabled=precision == "fp16")
    optimizer, norms = sgd(expected := net()), []
    for window in batches(3).split(2) * 2:
        for x in window.flatten(0, 1).chunk(len(window) * cluster.world_size):
            with torch.autocast("cpu", dtype):
                output = expected(x)
            scaler.scale(F.mse_loss(output.float(), x) / 2).backward()
        for parameter in expected.parameters():
            parameter.grad /= cluster.world_size
        scaler.unscale_(optimizer)
        norms.append(nn.utils.clip_grad_norm_(expected.parameters(), 0.2))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    handlers = [utils.GradScalerKwargs(**scaling)] * (precision == "fp16")
    arguments = {"mixed_precision": precision, "kwargs_handlers": handlers}
    accelerator, model, optimizer = prepared(
        strategy(stage), gradient_accumulation_steps=2, **arguments
    )
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)
    loader = DataLoader(batches(3).flatten(0, 1), 6 // cluster.world_size)
    loader, scheduler = accelerator.prepare(loader, scheduler)
    found, skipped = [], []
    for x in itertools.chain(loader, loader):
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, x))
            if accelerator.sync_gradients:
                found.append(accelerator.clip_grad_norm_(model.parameters(), 0.2))
            optimizer.step()
            scheduler.step()
            skipped += [accelerator.optimizer_step_was_skipped] * accelerator.sync_gradients
    assert skipped == [precision == "fp16", False, False, False]
    assert scheduler.scheduler.last_epoch == skipped.count(False) * cluster.world_size
    assert_close(found[1:], norms[1:])
    assert_close(accelerator.get_state_dict(model), expected.state_dict())
    with accelerator.autocast():
        assert (x @ x.T).dtype is dtype


@pytest.mark.ranks(2)
@isolated
def test_under_float16_each_loss_finds_its_optimizer(cluster):
    ours = strategy(amp=True, amp_configs={"dtype": "float16", "init_loss_scaling": 8.0})
    accelerator, models = accelerator_for(ours), [net(), net()]
    optimizers = accelerator.prepare(*models, *map(sgd, models))[2:]
    x = share(accelerator, batches(1)[0])
    accelerator.backward(loss_of(models[1], x))
    with pytest.raises(metaopt.MetaoptError, match="one call of backward"):
        accelerator.backward(loss_of(models[1], x))
    optimizers[1].step()
    torch.testing.assert_close(models[1].state_dict(), followed(batches(1)), rtol=0, atol=1e-3)
    with pytest.raises(metaopt.MetaoptError, match="reaches the parameters of 2"):
        accelerator.backward(models[0](models[1](x)).sum())


@pytest.mark.ranks(2)
@isolated
def test_the_strategys_settings_become_accelerates(cluster):
    ours = strategy(**toggle("gradient_accumulation", k_steps=2), **toggle("amp", dtype="bfloat16"))
    for arguments in ({}, {"gradient_accumulation_steps": 2, "mixed_precision": "bf16"}):
        accelerator, model, optimizer = prepared(ours, **arguments)
        assert (accelerator.gradient_accumulation_steps, accelerator.mixed_precision) == (2, "bf16")
        train(accelerator, model, optimizer, batches(4))
        assert optimizer.updates == 2
        torch.testing.assert_close(model.state_dict(), followed(batches(4), 2), rtol=0, atol=2e-3)


@pytest.mark.ranks(2)
@isolated
def test_conflicts_and_what_it_cannot_do_are_refused(cluster):
    accumulation, scaler = toggle("gradient_accumulation", k_steps=2), utils.GradScalerKwargs
    for fields, arguments, message in [
        (accumulation, {"gradient_accumulation_steps": 3}, "gradient_accumulation_steps=3"),
        (toggle("gradient_accumulation", k_steps=2, avg=False), {}, "avg"),
        (toggle("amp", dtype="float16"), {"mixed_precision": "bf16"}, "mixed_precision='bf16'"),
        (toggle("amp", incr_ratio=3.0), {"kwargs_handlers": [scaler(growth_factor=4.0)]}, "growth"),
        ({}, {"mixed_precision": "fp8"}, "strategy.float8"),
        ({}, {"fsdp_plugin": object()}, "FSDP.*strategy.sharding"),
        (toggle("pipeline"), {}, "pipeline.*train_batch"),
        (toggle("elastic"), {}, "elastic"),
    ]:
        with pytest.raises(metaopt.StrategyError, match=message):
            accelerator_for(strategy(**fields), **arguments)
    with (
        mock.patch.dict(os.environ, ACCELERATE_USE_DEEPSPEED="true"),
        pytest.raises(metaopt.StrategyError, match="DeepSpeed"),
    ):
        accelerator_for()

    accelerator, model = accelerator_for(), net()
    with pytest.raises(metaopt.MetaoptError, match="backward needs a prepared optimizer"):
        accelerator.backward(loss_of(accelerator.prepare(net()), batches(1)))
    with pytest.raises(metaopt.StrategyError, match="prepare calls compose itself"):
        accelerator.prepare(*metaopt.compose(model, sgd(model), strategy()))


@pytest.mark.ranks(2)
@isolated
def test_clipping_before_the_last_micro_batch_is_an_error(cluster):
    accelerator, model, _ = prepared(gradient_accumulation_steps=2)
    with accelerator.accumulate(model):
        accelerator.backward(loss_of(model, batches(1)))
        with pytest.raises(metaopt.MetaoptError, match="last micro-batch"):
            accelerator.clip_grad_norm_(model.parameters(), 1.0)


@pytest.mark.ranks(2)
@isolated
def test_a_timeout_is_honoured_and_none_changes_nothing(cluster):
    def start(seconds):
        timeout = seconds and datetime.timedelta(seconds=seconds)
        accelerator_for(
            kwargs_handlers=[utils.InitProcessGroupKwargs(timeout=timeout)] * bool(seconds)
        )

    plain.assert_timeout_reaches_init("accelerate.arguments", start)


# Other toggles


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "fields",
    [
        {"stage": 2, "engine": "deepspeed"},
        toggle("localsgd", k_steps=5),
        {"stage": 3, "recompute": True},
    ],
    ids=["deepspeed", "localsgd", "recompute"],
)
@isolated
def test_a_short_window_and_an_export_under_other_toggles(cluster, fields):
    """After one update with SGD, the replicas' mean is one process's."""
    accelerator, model, optimizer = prepared(strategy(**fields), gradient_accumulation_steps=3)
    for x in accelerator.prepare(DataLoader(batches(2).flatten(0, 1), 3)):
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, x))
            optimizer.step()
            optimizer.zero_grad()
    accelerator.wait_for_everyone()
    assert_close(accelerator.get_state_dict(model), followed(batches(2), 3))


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("by_accelerate", [False, True])
@isolated
def test_a_compiled_model_trains_and_is_saved_by_one_rank(cluster, tmp_path, by_accelerate):
    reset_compiler()
    accelerator = accelerator_for(
        strategy(3), dynamo_backend="aot_eager" if by_accelerate else None
    )
    model = (
        nn.Sequential(net())
        if by_accelerate
        else torch.compile(nn.Sequential(net()), backend="aot_eager")
    )
    model, optimizer = accelerator.prepare(model, sgd(model))
    train(accelerator, model, optimizer, batches(2))
    if accelerator.is_main_process:
        state = accelerator.unwrap_model(model, keep_torch_compile=False).state_dict()
        assert_close({name[2:]: value for name, value in state.items()}, followed(batches(2)))
    accelerator.save_state(tmp_path)
    accelerator.load_state(tmp_path)


# Axes


@pytest.mark.ranks(2)
@isolated
def test_a_mixture_of_experts_trains_under_the_expert_axis(cluster):
    def build():
        torch.manual_seed(0)
        model = mixtral(num_hidden_layers=1, output_router_logits=False)
        return model, sgd(model)

    data = torch.randint(8, (4, 6, 5), generator=torch.Generator().manual_seed(0))
    expected, optimizer = build()
    for window in data.split(2):
        sum(expected(ids, labels=ids).loss / 2 for ids in window).backward()
        nn.utils.clip_grad_norm_(expected.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    ours = strategy(**toggle("expert_parallel", degree=2))
    accelerator = accelerator_for(ours, gradient_accumulation_steps=2)
    model, optimizer = accelerator.prepare(*build())
    for ids in (share(accelerator, batch) for batch in data):
        with accelerator.accumulate(model):
            accelerator.backward(model(ids, labels=ids).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
    assert any(map(is_partial, model.parameters()))
    assert_close(accelerator.get_state_dict(model), expected.state_dict())


@pytest.mark.ranks(2)
@isolated
def test_ranks_that_read_one_batch_are_one_process_to_the_script(cluster):
    accelerator, model = accelerator_for(strategy(**TENSOR)), net(cluster.rank)
    model, _, loader = accelerator.prepare(model, sgd(model), DataLoader(range(5), 2, shuffle=True))
    assert (accelerator.num_processes, accelerator.process_index) == (1, 0)
    assert accelerator.is_main_process == cluster.is_main != accelerator.is_last_process
    model(torch.randn(3, 4))  # The ranks were seeded apart, but draw alike now.
    rows, words = [], []
    for batch in loader:
        rows += accelerator.gather_for_metrics(batch).tolist()
        words += accelerator.gather_for_metrics([f"item {n}" for n in batch])
    assert sorted(rows) == [0, 1, 2, 3, 4]
    assert words == [f"item {n}" for n in rows]
    assert [accelerator.reduce(torch.tensor(3.0), how) for how in ("sum", "mean")] == [3, 3]
    with accelerator.split_between_processes([1, 2, 3]) as own:
        assert own == [1, 2, 3]
    if cluster.rank == 1:
        accelerator.set_trigger()
    assert accelerator.check_trigger()


# Calls on one rank


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fields", [{"stage": 3}, toggle("context_parallel")], ids=["3", "context"])
@isolated
def test_one_rank_saves_in_a_loop_that_starts_with_forward(cluster, tmp_path, fields):
    accelerator, model, optimizer = prepared(strategy(**fields))
    for x in batches(2):
        accelerator.backward(loss_of(model, share(accelerator, x)))
        optimizer.step()
        if accelerator.is_main_process:
            accelerator.save_state(tmp_path)
        with torch.no_grad():
            accelerator.gather(model(x))
            if accelerator.is_main_process:
                accelerator.save_model(model, tmp_path / "best")
            model(x)
    cluster.barrier()
    assert_close(safetensors.torch.load_file(tmp_path / "model.safetensors"), followed(batches(2)))


@spread(fields={"stage 3": {"stage": 3}, "masters": {"stage": 1, **plain.MASTER}})
@isolated
def test_one_rank_gets_whole_weights_by_itself(cluster, tmp_path, fields):
    accelerator, model, optimizer = prepared(strategy(**fields))
    train(accelerator, model, optimizer, batches(2))
    expected = metaopt.full_state_dict(model)
    if accelerator.is_last_process:
        assert_equal(
            accelerator.get_state_dict(model[2]),
            {k: expected[f"2.{k}"] for k in ("weight", "bias")},
        )
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        accelerator.save_model(model, tmp_path)
        assert_equal(safetensors.torch.load_file(tmp_path / "model.safetensors"), expected)
    train(accelerator, model, optimizer, batches(1))
    plain.assert_same_on_all_ranks(cluster, accelerator.get_state_dict(model))


@pytest.mark.ranks(2)
@isolated
def test_a_sharded_state_dict_is_saved_whole_by_one_rank_or_by_all(cluster, tmp_path):
    accelerator, model, optimizer = prepared(strategy(3))
    if accelerator.is_main_process:
        torch.save(model.state_dict(), tmp_path / "one.pt")
    accelerator.save(model.state_dict(), tmp_path / "all.pt")
    train(accelerator, model, optimizer, batches(1))
    for name in ("one.pt", "all.pt"):
        assert_equal(torch.load(tmp_path / name), net().state_dict())

    if accelerator.is_main_process:
        torch.save(optimizer.state_dict(), tmp_path / "one.pt")
    accelerator.save(optimizer.state_dict(), tmp_path / "all.pt")
    accelerator.wait_for_everyone()
    expected = sgd(model := net())
    loss_of(model, batches(1)[0]).backward()
    expected.step()
    for name in ("one.pt", "all.pt"):
        assert_close(torch.load(tmp_path / name)["state"], expected.state_dict()["state"])


@pytest.mark.ranks(3)
@isolated
def test_one_ranks_use_of_a_sharded_model_is_an_error_with_the_remedy(cluster, tmp_path):
    accelerator, model, _ = prepared(strategy(3))
    with pytest.raises(metaopt.ClusterError, match=r"runs a sharded.*waits for.*metaopt\.gathered"):
        model.eval()(batches(1)) if cluster.is_main else accelerator.wait_for_everyone()
    with metaopt.gathered(model), torch.no_grad():
        if cluster.is_main:
            assert_equal(model(batches(1)), net()(batches(1)))
    with metaopt.generating(model), torch.no_grad():
        if cluster.is_main:
            assert_equal(model(batches(1)), net()(batches(1)))

    if cluster.is_main:
        model[0].weight.data.copy_(torch.ones(6, 4))
    with pytest.raises(metaopt.ClusterError, match=r"some ranks have changed 0\.weight.*copy_to"):
        accelerator.save_model(
            model, tmp_path
        ) if cluster.is_main else accelerator.wait_for_everyone()
    assert not os.listdir(tmp_path)


@pytest.mark.ranks(3)
@isolated
def test_one_rank_saves_the_adapter_of_a_sharded_peft_model(cluster, tmp_path):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(llama(num_hidden_layers=2), config)
    expected = copy.deepcopy(peft.get_peft_model_state_dict(model))
    accelerator = accelerator_for(strategy(3))
    model, _ = accelerator.prepare(model, sgd(model))
    if accelerator.is_main_process:
        accelerator.unwrap_model(model).save_pretrained(tmp_path)
    accelerator.wait_for_everyone()
    assert_equal(safetensors.torch.load_file(tmp_path / "adapter_model.safetensors"), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fields", [{"stage": 3}, TENSOR], ids=["stage 3", "tensor"])
@isolated
def test_a_moving_average_that_is_made_after_prepare_is_whole(cluster, tmp_path, fields):
    EMAModel = pytest.importorskip("diffusers.training_utils").EMAModel

    def run(model, train):
        ema = EMAModel(model.parameters(), decay=0.5)
        for x in batches(3):
            train(x)
            ema.step(model.parameters())
        return ema

    def step(x):
        loss_of(expected, x).backward()
        own.step()
        own.zero_grad()

    own = sgd(expected := net())
    run(expected, step).copy_to(expected.parameters())
    accelerator, model, optimizer = prepared(strategy(**fields))
    ema = run(model, lambda x: train(accelerator, model, optimizer, [x]))
    accelerator.register_for_checkpointing(ema)
    accelerator.save_state(tmp_path)
    accelerator.load_state(tmp_path)
    ema.store(model.parameters())
    ema.copy_to(model.parameters())
    if accelerator.is_main_process:
        assert_close(model.state_dict(), expected.state_dict())
    accelerator.wait_for_everyone()
    ema.restore(model.parameters())
    assert_close(accelerator.get_state_dict(model), followed(batches(3)))


@pytest.mark.slow
def test_a_scripts_last_line_may_be_one_ranks_save(tmp_path):
    text = """
import sys, torch, metaopt
from metaopt.integrations.accelerate import Accelerator

def main():
    strategy = metaopt.DistributedStrategy(sharding=True, sharding_configs={"stage": 3})
    accelerator = Accelerator(strategy=strategy)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 4))
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    accelerator.end_training()
    if accelerator.is_main_process:
        accelerator.save_state(sys.argv[1])

main()
"""
    output_of("launch/torchrun.sh", 2, *warm(script(tmp_path, text), tmp_path))
    assert_equal(safetensors.torch.load_file(tmp_path / "model.safetensors"), net().state_dict())
    assert (tmp_path / "metaopt" / "state.json").exists()


# State


class Counter:
    def __init__(self):
        self.count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@pytest.mark.ranks(3)
@isolated
def test_an_open_window_and_registered_objects_resume_at_another_stage(cluster, tmp_path):
    for stage, resumes in [(2, False), (3, True)]:
        accelerator, model, optimizer = prepared(strategy(stage), gradient_accumulation_steps=3)
        frozen = accelerator.prepare(net(1 + resumes).requires_grad_(False))
        if resumes:
            with pytest.raises(metaopt.CheckpointError, match=r"1 registered objects, but .* 0"):
                accelerator.load_state(tmp_path)
        accelerator.register_for_checkpointing(counter := Counter())
        if resumes:
            accelerator.load_state(tmp_path)
            optimizer.zero_grad()
        else:
            train(accelerator, model, optimizer, batches(6)[:4])
            counter.count = 4
            accelerator.save_state(tmp_path)
        train(accelerator, model, optimizer, batches(6)[counter.count :])
        assert_close(accelerator.get_state_dict(model), followed(batches(6), 3))
        assert_equal(accelerator.get_state_dict(frozen), net(1).state_dict())


class Stream(IterableDataset):
    def __iter__(self):
        return iter(batches(4).flatten(0, 1))


@spread(kind=["shuffled", "dispatched"], saves_after=[3, 4])
@isolated
def test_a_loader_keeps_its_order_through_one_ranks_save(cluster, tmp_path, kind, saves_after):
    """An epoch has 4 batches."""

    def run(done):
        accelerator, model, optimizer = prepared()
        torch.manual_seed(done)
        data = Stream() if kind == "dispatched" else batches(4).flatten(0, 1)
        loader = DataLoader(data, 6 // cluster.world_size, shuffle=kind == "shuffled" or None)
        loader, seen = accelerator.prepare(loader), []
        if done:
            accelerator.load_state(tmp_path)
        while done < 12:
            for x in accelerator.skip_first_batches(loader, done % 4) if done % 4 else loader:
                accelerator.backward(loss_of(model, x))
                optimizer.step()
                seen.append(x)
                if (done := done + 1) == saves_after and accelerator.is_main_process:
                    accelerator.save_state(tmp_path)
        return seen

    assert_equal(run(0)[saves_after:], run(saves_after))


@pytest.mark.ranks(2)
@isolated
def test_a_stateful_loader_goes_on_from_its_place(cluster, tmp_path):
    def start():
        config = utils.DataLoaderConfiguration(use_stateful_dataloader=True)
        accelerator = prepared(dataloader_config=config)[0]
        return accelerator, accelerator.prepare(DataLoader(range(8), 1))

    pytest.importorskip("torchdata")
    warnings.filterwarnings("ignore", "'set_vital' is deprecated")
    accelerator, loader = start()
    for x in loader:
        if x // 2 == 1:
            accelerator.save_state(tmp_path)
    accelerator, loader = start()
    accelerator.load_state(tmp_path)
    assert [x.item() for x in loader] == [4 + cluster.rank, 6 + cluster.rank]


@pytest.mark.ranks(2)
@isolated
def test_numbered_checkpoints_rotate_and_a_failed_save_loses_none(cluster, tmp_path):
    def start():
        project = utils.ProjectConfiguration(
            tmp_path, automatic_checkpoint_naming=True, total_limit=2
        )
        return prepared(strategy(1), project_config=project)

    def fail(models, weights, folder):
        if cluster.is_main:
            raise OSError("The disk is full.")

    (root := tmp_path / "checkpoints").joinpath("notes").mkdir(parents=True, exist_ok=True)
    accelerator, model, optimizer = start()
    with pytest.raises(metaopt.CheckpointError, match="holds no save_state"):
        accelerator.load_state()
    for x in batches(3):
        train(accelerator, model, optimizer, [x])
        accelerator.save_state()
    accelerator.register_save_state_pre_hook(fail)
    with pytest.raises((OSError, metaopt.ClusterError), match="disk is full"):
        accelerator.save_state()
    assert sorted(os.listdir(root)) == ["checkpoint_1", "checkpoint_2", "checkpoint_3", "notes"]

    accelerator, model, optimizer = start()
    accelerator.load_state()
    assert_close(model.state_dict(), followed(batches(3)))
    assert accelerator.save_state() == root / "checkpoint_3"
    assert sorted(os.listdir(root)) == ["checkpoint_2", "checkpoint_3", "notes"]
    accelerator.project_configuration.iteration = 2
    with pytest.raises(metaopt.CheckpointError, match="holds a checkpoint already"):
        accelerator.save_state()


@pytest.mark.ranks(2)
@isolated
def test_a_save_that_fails_over_an_earlier_one_leaves_that(cluster, tmp_path):
    accelerator, model, optimizer = prepared(strategy(2))
    accelerator.register_for_checkpointing(counter := Counter())
    accelerator.save_state(tmp_path)
    train(accelerator, model, optimizer, batches(1))
    counter.count = lambda: "It can't be pickled."
    with pytest.raises(metaopt.CheckpointError, match="can't be written"):
        accelerator.save_state(tmp_path)
    accelerator.load_state(tmp_path)
    assert_equal(model.state_dict(), net().state_dict())
    accelerator.save_state(tmp_path)
    assert len(os.listdir(tmp_path / "metaopt")) == 2

    cluster.barrier()
    (pointer := tmp_path / "metaopt" / "state.json").write_text('{"version": 2}')
    cluster.barrier()
    with pytest.raises(metaopt.CheckpointError, match=r"version 2.*Upgrade"):
        accelerator.load_state(tmp_path)
    if cluster.is_main:
        shutil.rmtree(pointer.parent)
    with pytest.raises(metaopt.CheckpointError, match="holds no save_state"):
        accelerator.load_state(tmp_path)


@pytest.mark.ranks(2)
@isolated
def test_hooks_see_whole_weights_and_a_frozen_base_that_they_take_is_left_out(cluster, tmp_path):
    def take(models, weights, folder):
        assert_equal(copy.deepcopy(models[0]).state_dict(), expected)
        assert_equal(weights.pop(), expected)

    model = nn.Sequential(nn.Linear(4, 5000), nn.Linear(5000, 4), nn.Linear(4, 4))
    model[:2].requires_grad_(False)
    accelerator = accelerator_for(strategy(3))
    model, optimizer = accelerator.prepare(model, sgd(model[2]))
    train(accelerator, model, optimizer, batches(1))
    expected = metaopt.full_state_dict(model)
    accelerator.register_save_state_pre_hook(take)
    accelerator.save_state(tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.*")) < 4 * 4 * 5000


@pytest.mark.ranks(2)
@isolated
def test_trackers_run_on_the_main_rank(cluster):
    class Notes(GeneralTracker):
        name, requires_logging_directory, tracker = "notes", False, []

        def log(self, values, step):
            self.tracker.append((step, values))

        def finish(self):
            self.tracker.append("finished")

    accelerator = accelerator_for(log_with=Notes())
    accelerator.init_trackers("run")
    accelerator.log({"loss": 0.5}, step=1)
    model = torch.nn.Linear(2, 2)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    accelerator.backward(model(torch.ones(2)).sum())
    optimizer.step()
    accelerator.log({"loss": 0.25}, step=2)
    if cluster.is_main:
        _, values = Notes.tracker.pop()
        assert all(values[key] > 0 for key in ("loss", *FIGURES))
    accelerator.end_training()
    assert Notes.tracker == [(1, {"loss": 0.5}), "finished"] * cluster.is_main
