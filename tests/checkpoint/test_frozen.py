"""Frozen and quantised weights: saved like any other, or left out and checked by a checksum."""

import dataclasses
import itertools
import warnings

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import metaopt
from metaopt.checkpoint.frozen import term_of
from metaopt.checkpoint.tools import _open
from metaopt.cli import main
from metaopt.parameters.placement import Placement, Split
from tests.checkpoint.test_damage import trained
from tests.checkpoint.test_resize import job_of, resume_and_check
from tests.checkpoint.test_version_2 import SPLIT
from tests.stage3.test_pretrained import (
    llama,
    token_loss,
    tokens,
    with_bitsandbytes,
    with_lora,
    with_torchao,
)
from tests.support import jobs
from tests.support.jobs import ENGINES, Job, toggle
from tests.tensor_parallel.test_results import Mlp


def partly_frozen():
    model = jobs.mlp()
    model[:3].requires_grad_(False)
    return model


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def adapted(strategy, quantised=lambda model: model, base=0):
    """A LoRA job. `base` seeds the frozen weights, and each compose has another adapter."""
    seeds = itertools.count(100)

    def make():
        torch.manual_seed(base)
        model = quantised(llama())
        torch.manual_seed(next(seeds))
        with warnings.catch_warnings(action="ignore"):  # PEFT could not merge this adapter.
            return with_lora(model)

    return Job(strategy, make, jobs.adamw, lambda model, step, _: token_loss(model, step, 0))


def logits_after(cluster, job, run, steps):
    jobs.train(cluster, job, *run, steps)
    with torch.no_grad():
        return run[0](tokens(9, 0)).logits


@pytest.mark.ranks(3)
def test_a_lora_checkpoint_is_little_more_than_the_adapter_and_its_state(cluster, tmp_path):
    job = adapted(toggle("sharding", stage=3))
    whole, resumed = trained(cluster, job=job), jobs.compose(cluster, job)
    metaopt.save(tmp_path / "all", *whole)
    metaopt.Checkpoints(tmp_path / "lean", frozen=False).save(*whole, "extra")
    adapter = sum(4 * p.numel() for p in whole[0].parameters() if p.requires_grad)
    limit = 1.2 * 3 * adapter + 100_000 * cluster.world_size
    assert bytes_in(tmp_path / "lean") <= limit < bytes_in(tmp_path / "all")

    assert metaopt.Checkpoints(tmp_path / "lean").resume(*resumed) == "extra"
    jobs.assert_close(*(logits_after(cluster, job, run, [2]) for run in (resumed, whole)), 0)


@pytest.mark.parametrize("quantised", [with_bitsandbytes, with_torchao])
def test_quantised_weights_go_on_at_another_size_and_stage(on_ranks, tmp_path, quantised):
    def save(cluster):
        run = trained(cluster, job=(job := adapted(toggle("sharding", stage=3), quantised)))
        metaopt.save(tmp_path / "all", *run)
        metaopt.save(tmp_path / "lean", *run, frozen=False)
        torch.save(logits_after(cluster, job, run, [2]), tmp_path / f"{cluster.rank}.pt")

    def resume(cluster):
        for stage, base, folder in [(3, 1, "all"), (1, 0, "lean")]:
            job = adapted(toggle("sharding", stage=stage), quantised, base)
            run = jobs.compose(cluster, job)
            if base:
                with pytest.raises(metaopt.CheckpointError, match="the same base weights"):
                    metaopt.load(tmp_path / "lean", *run)
            metaopt.load(tmp_path / folder, *run)
            expected = torch.load(tmp_path / "0.pt")
            jobs.assert_close(logits_after(cluster, job, run, [2]), expected, 1e-5)

    on_ranks(3, save)
    on_ranks(2, resume)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("engine", ["stage1", "stage3"])
def test_8_bit_layers_compute_with_the_weights_that_were_loaded(cluster, tmp_path, engine):
    def run(seed, steps):
        def model():
            from bitsandbytes.nn import Linear8bitLt

            torch.manual_seed(seed)
            layer = Linear8bitLt(16, 16, bias=False, has_fp16_weights=False).to("cpu")
            return nn.Sequential(nn.Linear(5, 16), layer, nn.Linear(16, 3))

        return trained(cluster, steps, Job(ENGINES[engine], model))

    warnings.filterwarnings("ignore", "MatMul8bitLt")
    saved, x = run(seed=0, steps=1), jobs.batch(0, 0)[0].float()
    metaopt.save(tmp_path, *saved)
    for steps in (0, 1):  # The first forward moves the scales elsewhere.
        metaopt.load(tmp_path, *(other := run(1, steps)))
        jobs.assert_close(other[0](x), saved[0](x), 0)


def test_checksums_hold_at_another_size_and_stage(on_ranks, tmp_path, capsys):
    def save(cluster):
        run = trained(cluster, 4, job_of(ENGINES["stage3"], partly_frozen))
        metaopt.save(tmp_path / "run", *run, {"step": 4}, frozen=False, blocking=False).result()

    on_ranks(3, save)
    for size, engine in [(2, "stage3"), (1, "data_parallel")]:
        job = job_of(ENGINES[engine], partly_frozen)
        on_ranks(size, resume_and_check, job=job, folder=tmp_path / "run")
    assert main(["export", str(tmp_path / "run"), str(output := tmp_path / "w.safetensors")]) == 0
    assert "left out the frozen parameters, 98 in 4 tensors" in capsys.readouterr().out
    assert safetensors.torch.load_file(output).keys() == {"4.weight", "4.bias"}


def test_checksums_hold_under_tensor_parallel(on_ranks, tmp_path):
    def run(cluster, strategy):
        def model():
            net = Mlp().double()
            net.up.requires_grad_(False), net.down.weight.requires_grad_(False)
            return net

        return jobs.compose(cluster, Job(strategy, model))

    on_ranks(4, lambda cluster: metaopt.save(tmp_path, *run(cluster, SPLIT), 1, frozen=False))

    def load(cluster):
        assert metaopt.load(tmp_path, *run(cluster, ENGINES["stage3"])) == 1

    on_ranks(3, load)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("engine", ["data_parallel", "stage3"])
def test_one_other_frozen_value_is_an_error_on_all_ranks(cluster, tmp_path, engine):
    job = Job(ENGINES[engine], partly_frozen)
    saved, run = trained(cluster, job=job), jobs.compose(cluster, job)
    metaopt.save(tmp_path, *saved, frozen=False)
    with torch.no_grad():
        run[0][2].weight[6, 6] *= 1 + 2**-50
    before = metaopt.full_state_dict(run[0])
    for weights_only in (False, True):
        with pytest.raises(metaopt.CheckpointError, match=r"2\.weight has other values .*1 of 4"):
            metaopt.load(tmp_path, *run, weights_only=weights_only)
    jobs.assert_close(metaopt.full_state_dict(run[0]), before, 0)


CHANGES = {
    "in place": lambda model: model[0].weight.detach()[6, 4].zero_(),
    "through data": lambda model: model[0].weight.data.mul_(0.9),
    "by a load": lambda model: model[0].load_state_dict({"weight": torch.ones(7, 5)}, strict=False),
}


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("engine", ["data_parallel", "stage3"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_frozen_weight_that_has_changed_is_saved(cluster, tmp_path, engine, change):
    """So it is after a resume, where it does not change again."""
    job = Job(ENGINES[engine], partly_frozen)
    run = trained(cluster, job=job)
    CHANGES[change](run[0])
    expected = metaopt.full_state_dict(run[0])
    for _ in range(2):
        metaopt.save(tmp_path, *run, frozen=False)
        assert left_out_of(tmp_path) == ["0.bias", "2.bias", "2.weight"]
        metaopt.load(tmp_path, *(run := jobs.compose(cluster, job)))
        jobs.assert_close(metaopt.full_state_dict(run[0]), expected, 0)


@pytest.mark.ranks(2)
def test_base_weights_that_are_loaded_before_training_are_left_out(cluster, tmp_path):
    run = jobs.compose(cluster, job := Job(model=partly_frozen))
    CHANGES["by a load"](run[0])
    jobs.train(cluster, job, *run, [0])
    metaopt.save(tmp_path, *run, frozen=False)
    assert left_out_of(tmp_path) == ["0.bias", "0.weight", "2.bias", "2.weight"]


def left_out_of(folder):
    parameters = _open(str(folder)).summary["parameters"]
    return sorted(name for name, saved in parameters.items() if "checksum" in saved)


@pytest.mark.ranks(2)
def test_a_layer_that_was_trained_and_then_frozen_is_kept(cluster, tmp_path):
    def schedule(model, optimizer, step):
        model[2].requires_grad_(step == 1)

    job = Job(ENGINES["stage3"], partly_frozen, before=schedule)
    run = trained(cluster, 3, job)
    expected = metaopt.full_state_dict(run[0])
    for _ in range(2):  # The second job has never trained it itself.
        metaopt.save(tmp_path, *run, frozen=False)
        metaopt.load(tmp_path, *(run := jobs.compose(cluster, job)))
        jobs.assert_close(metaopt.full_state_dict(run[0]), expected, 0)


@pytest.mark.ranks(2)
def test_frozen_weights_can_be_rounded_for_the_check_but_not_restored(cluster, tmp_path):
    full = Job(ENGINES["stage1"], lambda: partly_frozen().float())
    half = dataclasses.replace(full, strategy=toggle("amp", dtype="bfloat16", mode="master"))
    for name, job in [("full", full), ("half", half)]:
        metaopt.save(tmp_path / name, *trained(cluster, job=job), name, frozen=False)
    assert metaopt.load(tmp_path / "half", *jobs.compose(cluster, full)) == "half"
    with pytest.raises(metaopt.CheckpointError, match=r"float32, which can't be checked against"):
        metaopt.load(tmp_path / "full", *jobs.compose(cluster, half))


@given(st.lists(st.sampled_from([2, 4, 6]), min_size=1, max_size=3), st.data())
def test_a_checksum_follows_the_values_and_not_the_layout(shape, data):
    def checksum(whole, order=None, splits=(None,), cut=0):
        terms = []
        for split in splits:
            placement = Placement(whole.shape, tuple(order or range(whole.ndim)), split)
            for part in (placement.stored[:cut], placement.stored[cut:]):
                shard = dataclasses.replace(placement, shard=part)
                terms.append(term_of(torch.cat([placement.cut(whole, part)]), shard, whole.dtype))
        return sum(terms) % 2**64

    dtype = data.draw(st.sampled_from([torch.uint8, torch.bfloat16, torch.float32, torch.float64]))
    whole = torch.arange(torch.Size(shape).numel()).view(shape).to(dtype)
    order, dim = (data.draw(f(range(len(shape)))) for f in (st.permutations, st.sampled_from))
    splits, cut = [Split(dim, part, 2) for part in (0, 1)], data.draw(st.integers(0, 20))
    assert checksum(whole, order, splits, cut) == checksum(whole)

    two = data.draw(st.permutations(range(whole.numel())))[:2]
    swapped, negated = whole.clone(), whole.clone()
    swapped.view(-1)[two] = whole.view(-1)[two[::-1]]
    negated.view(-1)[two] = -whole.view(-1)[two]
    assert checksum(swapped) != checksum(whole)
    assert checksum(negated) != checksum(whole) or dtype == torch.uint8
