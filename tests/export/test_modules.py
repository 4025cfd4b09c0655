"""Exports of plain modules: their values, their memory, and what a failure leaves behind."""

import contextlib
import io
import json
import os
import resource
import shutil
import time
import weakref
from unittest import mock

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import metaopt
from metaopt.export.shards import ShardFiles
from metaopt.parameters.placement import stored_values
from metaopt.runtime.state_dict import WholeState
from tests.integrations.plain import MASTER, assert_equal, strategy


def network(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    model[3].weight = model[2].weight
    model[0].bias.requires_grad = False
    model.register_buffer("flags", torch.tensor([True, False, True]))
    return model


def read(folder):
    """As loaders do: from the single file, or else from the files that the index names."""
    if (folder / "model.safetensors").exists():
        return safetensors.torch.load_file(folder / "model.safetensors")
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    return {name: safetensors.torch.load_file(folder / file)[name] for name, file in index.items()}


SPLIT = {
    "tensor_parallel": True,
    "tensor_parallel_configs": {"plan": {"0": "colwise", "1": "rowwise"}},
}


@pytest.mark.parametrize(
    ("size", "fields"),
    [
        (2, {}),
        (3, {"stage": 1, **MASTER}),
        (2, {"stage": 2, **MASTER}),
        (3, {"stage": 3}),
        (3, {"stage": 3, **MASTER}),
        (2, {**SPLIT, **MASTER}),
    ],
    ids=str,
)
def test_it_writes_the_trained_weights(on_ranks, tmp_path, size, fields):
    on_ranks(size, write_trained_weights, folder=tmp_path, fields=fields)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fields", [{"amp": True}, MASTER], ids=str)
def test_masters_do_not_widen_the_export_of_a_model_built_in_bfloat16(cluster, tmp_path, fields):
    model = network().bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    _, optimizer = metaopt.compose(model, optimizer, strategy(**fields))
    optimizer.minimize(model(torch.ones(2, 8, dtype=torch.bfloat16)).sum())
    metaopt.save_pretrained(model, tmp_path)
    torch.testing.assert_close(read(tmp_path), dict(model.state_dict()), rtol=0, atol=0)


def write_trained_weights(cluster, folder, fields):
    """The update is too small for bfloat16, so only the masters have it."""
    model, reference = network(), network()
    optimizers = [torch.optim.SGD(m.parameters(), 1e-3, weight_decay=1) for m in (model, reference)]
    _, optimizer = metaopt.compose(model, optimizers[0], strategy(**fields))
    optimizer.backward(model(torch.ones(2, 8)).sum() * 0)
    (reference(torch.ones(2, 8)).sum() * 0).backward()
    optimizer.step()
    optimizers[1].step()
    expected = reference.state_dict()
    if "amp" in fields:  # A frozen parameter has no master.
        expected["0.bias"] = expected["0.bias"].bfloat16().float()

    metaopt.save_pretrained(model, folder, max_shard_size=300)
    torch.testing.assert_close(read(folder), dict(expected), rtol=1e-6, atol=0)
    assert len(list(folder.glob("*.safetensors"))) == 4
    assert_equal(
        metaopt.full_state_dict(model, main_only=True), read(folder) if cluster.is_main else {}
    )


@pytest.mark.ranks(3)
def test_tensors_that_one_rank_owns_are_written(cluster, tmp_path):
    model, reference = network(), network()
    optimizers = [
        torch.optim.Muon([p for p in m.parameters() if p.ndim == 2], 0.1)
        for m in (model, reference)
    ]
    _, optimizer = metaopt.compose(model, optimizers[0], strategy(3))
    optimizer.minimize(model(torch.eye(8)).square().sum())
    metaopt.save_pretrained(model, tmp_path)
    reference(torch.eye(8)).square().sum().backward()
    optimizers[1].step()
    assert {len(stored_values(p)) for p in model.parameters() if p.ndim == 2} <= {0, 64}
    torch.testing.assert_close(read(tmp_path), dict(reference.state_dict()))
    assert_equal(
        metaopt.full_state_dict(model, main_only=True), read(tmp_path) if cluster.is_main else {}
    )


@pytest.mark.ranks(2)
def test_a_rank_holds_one_whole_tensor_at_a_time(cluster, tmp_path):
    model, alive, held = network(), weakref.WeakSet(), []
    metaopt.compose(model, torch.optim.SGD(model.parameters()), strategy(3, **MASTER))
    gather = WholeState.whole

    def watched(self, value):
        whole = gather(self, value)
        alive.add(whole.untyped_storage())
        held.append(len(alive))
        return whole

    with mock.patch.object(WholeState, "whole", watched):
        metaopt.save_pretrained(model, tmp_path)
        assert held == [1] * 9
        metaopt.full_state_dict(model, main_only=True)
        assert max(held) == (8 if cluster.is_main else 1)


DTYPES = [torch.float64, torch.bfloat16, torch.int32, torch.uint8, torch.bool, torch.float8_e4m3fn]
LAYOUTS = st.tuples(st.lists(st.integers(0, 4), max_size=3), st.sampled_from(DTYPES))


@settings(max_examples=40)
@given(st.dictionaries(st.text('ab.é"', min_size=1), LAYOUTS, max_size=6), st.integers(1, 200))
def test_the_library_reads_any_tensors_back(tmp_path_factory, layouts, limit):
    folder = tmp_path_factory.mktemp("shards")
    tensors = {
        name: (torch.rand(shape) * 9).to(dtype).permute(list(range(len(shape)))[::-1])
        for name, (shape, dtype) in layouts.items()
    }
    files = ShardFiles(folder, tensors, limit, parameters=0)
    for name in reversed(tensors):
        files.write(name, tensors[name])
    assert_equal(read(folder), tensors)
    for path in folder.glob("*.safetensors"):
        sizes = [tensor.nbytes for tensor in safetensors.torch.load_file(path).values()]
        assert sum(sizes) <= limit or len(sizes) == 1


@pytest.mark.ranks(2)
def test_only_an_earlier_export_is_replaced(cluster, tmp_path):
    others = {"notes.txt", "model-best.safetensors", "model.fp16.safetensors", ".metaopt-export-x"}
    if cluster.is_main:
        for name in others:
            (tmp_path / name).write_text(name)
        (tmp_path / f".metaopt-export-{'0' * 16}").mkdir()  # What a killed export leaves.
    for seed, (limit, files) in enumerate([(10**6, 1), (300, 5), (600, 3), (10**6, 1)]):
        metaopt.save_pretrained(network(seed), tmp_path, limit)
        assert_equal(read(tmp_path), dict(network(seed).state_dict()))
        assert len(list(tmp_path.iterdir())) == len(others) + files
    assert all((tmp_path / name).read_text() == name for name in others)


@pytest.mark.ranks(3)
def test_a_failure_to_write_is_raised_on_all_ranks_and_keeps_the_old_export(cluster, tmp_path):
    metaopt.save_pretrained(network(1), tmp_path)
    model, before = network(), resource.getrlimit(resource.RLIMIT_FSIZE)
    metaopt.compose(model, torch.optim.SGD(model.parameters()), strategy(3))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1200, before[1]))  # Room for a few of the tensors.
    try:
        with pytest.raises(metaopt.CheckpointError, match=f"{tmp_path}.*too large"):
            metaopt.save_pretrained(model, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    with pytest.raises(metaopt.CheckpointError, match="Not a directory"):
        metaopt.save_pretrained(model, tmp_path / "model.safetensors" / "below")
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]
    assert_equal(read(tmp_path), dict(network(1).state_dict()))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("failure", [None, OSError("No space left"), ValueError("A bug")], ids=repr)
def test_no_rank_returns_before_a_slow_writer_has_cleaned_up(cluster, tmp_path, failure):
    remove_tree = shutil.rmtree

    def slowly(*args, **kwargs):
        time.sleep(0.1)
        remove_tree(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(shutil, "rmtree", slowly))
        if failure:
            stack.enter_context(mock.patch.object(ShardFiles, "write", side_effect=failure))
            stack.enter_context(pytest.raises(Exception, match=str(failure)))
        metaopt.save_pretrained(network(), tmp_path)
    assert os.listdir(tmp_path) == ([] if failure else ["model.safetensors"])


@pytest.mark.ranks(2)
def test_bad_input_is_refused_on_all_ranks(cluster, tmp_path):
    class WithExtraState(nn.Linear):
        def get_extra_state(self):
            return {"steps": 1}

    for arguments, message in [
        ((network().state_dict(), tmp_path), "torch.nn.Module"),
        ((network(), "memory://models"), "local folder"),
        ((network(), tmp_path if cluster.is_main else None), "local folder"),
        ((network(), tmp_path, "2GB"), "number of bytes"),
        ((network().to("meta"), tmp_path), "meta device"),
        ((WithExtraState(2, 2), tmp_path), "_extra_state is no dense tensor"),
    ]:
        with pytest.raises(metaopt.CheckpointError, match=message):
            metaopt.save_pretrained(*arguments)
    with pytest.raises(metaopt.ClusterError, match="differ in weight"):
        metaopt.save_pretrained(nn.Linear(2 + cluster.rank, 2), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_terminal", [True, False])
def test_one_rank_shows_progress(cluster, tmp_path, is_terminal):
    stderr = io.StringIO()
    stderr.isatty = lambda: is_terminal
    with mock.patch("metaopt.progress.QUIET_SECONDS", 0), contextlib.redirect_stderr(stderr):
        metaopt.save_pretrained(network(), tmp_path)
    if cluster.is_main:
        assert "Exporting: 100%" in stderr.getvalue()
    else:
        assert not stderr.getvalue()
