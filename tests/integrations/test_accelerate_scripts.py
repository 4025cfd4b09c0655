"""Scripts for Accelerate, each against itself under the stock class in one process."""

import difflib
import functools
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch

from tests.integrations.plain import assert_close, assert_equal, strategy
from tests.support.jobs import toggle

pytest.importorskip("accelerate")
pytest.importorskip("diffusers")

from tests.integrations.accelerators import fresh_state

SCRIPTS = Path(__file__).parent / "accelerate_scripts"
RESUMES_AT = {"classifier": 1, "language_model": 2, "denoiser": 2, "adapter": 2, "gan": 3}


def stock(name):
    return (SCRIPTS / f"{name}.py").read_text()


def moved(name):
    ours = "from metaopt.integrations.accelerate import Accelerator"
    text = stock(name).replace("from accelerate import Accelerator", ours)
    return text.replace("= Accelerator(", "= Accelerator(strategy=strategy, ")


def run(text, folder, start, **names):
    """Returns the script's variables."""
    names["__name__"] = "__main__"
    with fresh_state(), mock.patch.object(sys, "argv", ["train.py", str(folder), str(start)]):
        exec(compile(text, "train.py", "exec"), names)
        names["accelerator"].wait_for_everyone()  # In the place of the process's exit.
    return names


def result_in(folder):
    files = sorted((folder / "result").rglob("*.safetensors"))
    assert files
    return {str(file.relative_to(folder)): safetensors.torch.load_file(file) for file in files}


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    """The folder of a stock script's run."""

    @functools.cache
    def folder_of(name):
        run(stock(name), folder := tmp_path_factory.mktemp(name), 0)
        return folder

    return folder_of


def train_and_resume(cluster, name, folder, fields, expected):
    run(moved(name), folder, 0, strategy=strategy(**fields))
    assert_close(unbroken := result_in(folder), result_in(expected))
    for file in (expected / "result").glob("predictions.json"):
        assert (folder / "result" / file.name).read_text() == file.read_text()
    cluster.barrier()
    if cluster.is_main:
        shutil.rmtree(folder / "result")
    run(moved(name), folder, RESUMES_AT[name], strategy=strategy(**fields))
    assert_equal(result_in(folder), unbroken)


@pytest.mark.parametrize("name", RESUMES_AT)
def test_a_script_moves_over_by_two_lines(name):
    diff = list(difflib.ndiff(stock(name).splitlines(), moved(name).splitlines()))
    assert [line[0] for line in diff if line[0] in "+-"] == ["-", "+", "-", "+"]
    assert "metaopt" not in stock(name)


def cases():
    """Every script at every stage, on 2 and 3 ranks in turn. With `FULL=1`, on both."""
    for row, name in enumerate(RESUMES_AT):
        for stage in range(4):
            for size in (2, 3):
                if os.environ.get("FULL") or (row + stage + size) % 2:
                    yield pytest.param(name, stage, size, id=f"{name}-stage{stage}-{size}ranks")


@pytest.mark.parametrize(("name", "stage", "size"), list(cases()))
def test_a_script_gives_one_processs_weights(on_ranks, one_process, tmp_path, name, stage, size):
    arguments = {"folder": tmp_path, "fields": {"stage": stage}, "expected": one_process(name)}
    on_ranks(size, train_and_resume, name=name, **arguments)


@pytest.mark.parametrize(
    ("name", "size", "fields"),
    [
        ("language_model", 3, toggle("tensor_parallel", degree=3)),
        ("language_model", 4, {"stage": 3, **toggle("tensor_parallel")}),
        ("language_model", 2, toggle("context_parallel")),
        ("denoiser", 2, toggle("tensor_parallel")),
        ("adapter", 2, toggle("tensor_parallel")),
    ],
    ids=["tensor", "tensor at stage 3", "context", "denoiser tensor", "adapter tensor"],
)
def test_a_script_runs_under_the_models_axes(on_ranks, one_process, tmp_path, name, size, fields):
    arguments = {"folder": tmp_path, "fields": fields, "expected": one_process(name)}
    on_ranks(size, train_and_resume, name=name, keep=size < 4, **arguments)


def resume(cluster, name, folder, stage, expected):
    run(moved(name), folder, RESUMES_AT[name], strategy=strategy(stage))
    assert_close(result_in(folder), result_in(expected))


@pytest.mark.parametrize("name", ["classifier", "adapter", "gan"])
def test_the_stock_classs_checkpoint_resumes(on_ranks, one_process, tmp_path, name):
    shutil.copytree(one_process(name), tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "result")
    on_ranks(2, resume, name=name, folder=tmp_path, stage=3, expected=one_process(name))


def test_a_checkpoint_of_version_1_resumes_on_other_ranks(on_ranks, one_process, tmp_path):
    """Two ranks saved it, at stage 1."""
    shutil.copytree(Path(__file__).parents[1] / "fixtures/accelerate-v1", tmp_path / "epoch-1")
    expected = one_process("classifier")
    on_ranks(3, resume, name="classifier", folder=tmp_path, stage=3, expected=expected)
