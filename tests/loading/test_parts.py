"""A rank reads its own part of a tensor, and no more."""

import io
import itertools
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import metaopt
from metaopt.parameters.initial_values import InitialValues
from metaopt.parameters.loading.files import WeightFiles
from metaopt.parameters.loading.formats import tensors_in
from metaopt.parameters.placement import Placement, Split, row_range
from metaopt.parameters.table import ParameterTable
from metaopt.topology import Grid, Topology
from tests.loading.models import adapted, blank, compose, save
from tests.support.measure import needs_proc


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("parts") / "tensors.safetensors"
    values = torch.arange(120).view(2, 3, 4, 5)
    safetensors.torch.save_file({"a": values[0].float(), "b": values[1].half()}, path)
    return path


def draw_change(data, shape):
    """A function of two tensors of this shape."""
    dim, other = (data.draw(st.integers(-len(shape), len(shape) - 1)) for _ in range(2))
    start = data.draw(st.integers(0, shape[dim]))
    length = data.draw(st.integers(0, shape[dim] - start))
    changes = [
        lambda x, y: torch.cat([x, y], dim=dim),
        lambda x, y: torch.stack([x, y], dim=dim),
        lambda x, _: torch.transpose(x, dim0=dim, dim1=other),
        lambda x, _: torch.chunk(x, 2, dim)[-1],
        lambda x, _: x.narrow(dim, start, length),
    ]
    return data.draw(st.sampled_from(changes))


@given(data=st.data(), dtype=st.sampled_from([torch.float32, torch.bfloat16]))
@settings(max_examples=150)
def test_slices_and_joins_of_stored_tensors_read_as_those_of_real_ones(file, data, dtype):
    stored, real = tensors_in([file]), safetensors.torch.load_file(file)
    pairs = [(stored[key], real[key].float()) for key in "ab"]
    for _ in range(data.draw(st.integers(0, 5))):
        change = draw_change(data, pairs[0][1].shape)
        pairs = [tuple(map(change, one, two)) for one, two in (pairs, pairs[::-1])]
    part, expected = pairs[0]
    assert torch.equal(part.read_into(torch.empty(part.shape, dtype=dtype)), expected.to(dtype))


def test_a_file_that_is_cut_after_it_was_opened_is_named(file, tmp_path):
    (path := tmp_path / "cut.safetensors").write_bytes(file.read_bytes())
    stored = tensors_in([path])
    path.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(metaopt.CheckpointError, match=r"cut\.safetensors is cut short"):
        [tensor.read() for tensor in stored.values()]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("has_files", [True, False])
def test_parts_are_what_each_placement_cuts_from_the_whole(cluster, tmp_path, has_files):
    torch.manual_seed(0)
    real = torch.nn.Conv2d(6, 4, 2, bias=False)
    safetensors.torch.save_file(real.state_dict(), path := tmp_path / f"{cluster.rank}.safetensors")
    topology = Topology(Grid.flat(3), cluster.process_groups, cluster.device)
    splits = [None, Split(0, cluster.rank % 2, 2), Split(1, cluster.rank, 3)]
    for split, order in itertools.product(splits, [(0, 1, 2, 3), (0, 2, 3, 1)]):
        model = torch.nn.Conv2d(6, 4, 2, bias=False, device="meta")
        files = WeightFiles(path, model) if has_files else None
        initial = InitialValues(ParameterTable(model, []), files, topology)
        local_shape = Placement(real.weight.shape, order, split).local_shape
        shard = row_range(local_shape, cluster.rank, 3)  # The last rank's is empty.
        placement = Placement(real.weight.shape, order, split, 3, shard)
        torch.manual_seed(0)
        part = initial.parts({model.weight: placement}, into={})[model.weight]
        assert torch.equal(part, placement.cut(real.weight, shard))
        assert part.untyped_storage().nbytes() == part.nbytes
        assert model.weight.is_meta


def reads_its_share(cluster, folder, name, strategy, is_adapted):
    sizes = {"hidden_size": 96, "intermediate_size": 384, "num_local_experts": 6, "vocab_size": 48}
    kind = save(cluster, name, folder, **sizes)
    for _ in range(2):  # Imports read files too.
        model = blank(kind, folder)
        if is_adapted:
            model = adapted(model, use_dora=True, target_modules="all-linear")
        before = bytes_read()
        compose(model, folder, strategy)
    share = (folder / "model.safetensors").stat().st_size / cluster.world_size
    assert 0.9 * share < bytes_read() - before < 1.1 * share


@needs_proc
@pytest.mark.parametrize(
    ("name", "ranks", "strategy", "is_adapted"),
    [("llama", 2, "tensor", False), ("llama", 3, "stage3", True), ("mixtral", 3, "stage3", False)],
)
def test_a_rank_reads_its_share_of_the_file(on_ranks, tmp_path, name, ranks, strategy, is_adapted):
    arguments = {"name": name, "strategy": strategy, "is_adapted": is_adapted}
    on_ranks(ranks, reads_its_share, folder=tmp_path, **arguments)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_terminal", [True, False])
def test_rank_0_shows_its_progress(cluster, tmp_path, is_terminal):
    model = blank(save(cluster, "llama", tmp_path), tmp_path)
    at_once = mock.patch("metaopt.progress.QUIET_SECONDS", 0)
    with at_once, mock.patch.object(sys, "stderr", io.StringIO()) as stderr:
        stderr.isatty = lambda: is_terminal
        compose(model, tmp_path)
    if cluster.is_main:
        assert re.search(r"Loading weights: 100%.*\n$", stderr.getvalue())
    else:
        assert not stderr.getvalue()
