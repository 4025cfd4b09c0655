"""What `metaopt.compat` evens out, and the versions that the project declares."""

import itertools
import re
import tomllib
import warnings
from copy import deepcopy

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from metaopt import compat, torch_private
from tests.reduce.test_stage3 import Tower, stage3
from tests.scripts import plain
from tests.support import jobs
from tests.support.commands import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


@pytest.mark.ranks(2, 3)
def test_the_flat_collectives_work_and_are_not_deprecated(cluster):
    size = cluster.world_size
    own, whole = torch.empty(1), torch.empty(size)
    with warnings.catch_warnings(action="error"):
        compat.reduce_scatter_single(own, torch.arange(float(size)))
        compat.all_gather_single(whole, own)
    assert whole.tolist() == [size * rank for rank in range(size)]


@pytest.mark.ranks(2)
def test_the_base_is_dtensor_just_where_torch_calls_the_dispatch_of_its_subclasses(cluster):
    def norm_of(base):
        class Whole(base):
            __torch_function__ = torch._C._disabled_torch_function_impl

            @classmethod
            def __torch_dispatch__(cls, *_, **__):
                return torch.tensor(-1.0)

        return torch_private.dtensor_maker(Whole, rows)(torch.ones(1)).norm()

    mesh = DeviceMesh.from_group(cluster.everyone.handle, "cpu")
    rows = DTensor.from_local(torch.ones(1), mesh, [Shard(0)])
    assert norm_of(compat.dtensor_base()).item() == -1
    assert (norm_of(DTensor).item() == -1) == (compat.dtensor_base() is DTensor)


@pytest.mark.ranks(2, 3)
def test_a_sharded_parameter_serves_as_a_dtensor_and_in_torchs_checkpoints(cluster, tmp_path):
    job = jobs.Job(stage3(), Tower)
    (model, _), (whole, _) = jobs.compose(cluster, job), plain.build(job)
    weight = model.head.weight
    assert (weight.placements, weight.device_mesh.size()) == ((Shard(0),), cluster.world_size)
    assert torch.equal(weight.to_local(), whole.head.weight.chunk(cluster.world_size)[cluster.rank])

    dcp.save(model.state_dict(), checkpoint_id=tmp_path)
    copy = {name: value.clone().zero_() for name, value in whole.state_dict().items()}
    dcp.load(copy, checkpoint_id=tmp_path)
    jobs.assert_close(copy, dict(whole.state_dict()), 0)
    shares = deepcopy(model.state_dict())
    for restore in (
        lambda: dcp.load(model.state_dict(), checkpoint_id=tmp_path),
        lambda: model.load_state_dict(shares),
    ):
        for parameter in model.parameters():
            parameter.data.zero_()
        restore()
        plain.assert_same_weights(model, whole, 0)


def pins(name):
    text = (ROOT / name).read_text(encoding="utf-8")
    return {package: Version(version) for package, version in re.findall(r"(.+)==(.+)", text)}


def declared(package):
    extras = PROJECT["optional-dependencies"].values()
    requirements = map(Requirement, [*PROJECT["dependencies"], *itertools.chain(*extras)])
    (specifier,) = {each.specifier for each in requirements if each.name == package}
    return {each.operator: Version(each.version) for each in specifier}


def test_the_declared_versions_are_those_that_test_versions_runs():
    oldest, newest = pins(".ci/oldest.txt"), pins(".ci/newest.txt")["torch"]
    assert {package: declared(package)[">="] for package in oldest} == oldest
    assert declared("torch")["<"].release == (newest.major, newest.minor + 1)


def test_the_workflow_runs_both_ends_and_every_declared_python():
    jobs = yaml.safe_load((ROOT / ".github/workflows/ci.yml").read_text(encoding="utf-8"))["jobs"]
    matrix = jobs["versions"]["strategy"]["matrix"]
    accepted = SpecifierSet(PROJECT["requires-python"]).filter(f"3.{n}" for n in range(30))
    assert matrix == {"python": list(accepted), "torch": ["oldest", "newest"]}
