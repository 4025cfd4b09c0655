"""An export that is killed, or fails, at any one of its file operations leaves a model to load."""

import errno
import itertools
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import metaopt
from tests.export.test_modules import network, read
from tests.loading import models

EVENTS = {"open", "os.rename", "os.remove", "os.link", "os.symlink", "os.mkdir", "os.rmdir"}


def llama(seed):
    """The two differ in their configs too, so old and new files don't load together."""
    return models.random_model("llama", intermediate_size=20 + 4 * seed, rms_norm_eps=0.1**seed)


def adapter(seed):
    torch.manual_seed(0)
    return models.adapted(llama(1), lora_alpha=8 * seed, init_lora_weights=False)


def logits(model):
    return model.eval()(models.IDS).logits.tolist()


def loaded_adapter(folder):
    import peft

    return logits(peft.PeftModel.from_pretrained(llama(1), folder))


def values(state):
    return {name: tensor.tolist() for name, tensor in state.items()}


KINDS = {  # How to make a model, what tells it from another, and the same from its folder.
    "module": (network, lambda model: values(model.state_dict()), lambda f: values(read(f))),
    "llama": (
        llama,
        logits,
        lambda folder: logits(models.class_named("LlamaForCausalLM").from_pretrained(folder)),
    ),
    "adapter": (adapter, logits, loaded_adapter),
}


def export_until(count, fault, model, folder, limit):
    """In a child, whose file operation number `count` is the fault. Returns whether it came."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, 7, -signal.SIGKILL)
        return bool(status)
    numbers, came = itertools.count(), []

    def audit(event, arguments):
        is_in_folder = str(folder) in str(arguments) or event in ("os.remove", "os.rmdir")
        if event in EVENTS and is_in_folder and next(numbers) == count:
            came.append(event)
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.EIO, "Input/output error")

    status = 1
    try:
        sys.addaudithook(audit)
        try:
            metaopt.save_pretrained(model, folder, limit)
        except metaopt.CheckpointError:
            assert came
        status = 7 if came else 0
    finally:
        os._exit(status)


ONE = 10**9


@pytest.mark.ranks(1)
@pytest.mark.parametrize("fault", ["kill", "error"])
@pytest.mark.parametrize(
    ("kind", "limits"),
    [
        *(("module", limits) for limits in [(ONE, ONE), (600, 600), (ONE, 600), (600, ONE)]),
        ("module", (300, 600)),
        ("llama", (ONE, ONE)),
        ("llama", (12_000, 12_000)),
        ("adapter", (ONE, ONE)),
    ],
    ids=str,
)
def test_the_folder_holds_the_old_model_or_the_new(cluster, tmp_path, kind, limits, fault):
    make, identify, load = KINDS[kind]
    old, new, first = make(1), make(2), tmp_path / "first"
    both, found = [identify(old), identify(new)], []
    assert both[0] != both[1]
    metaopt.save_pretrained(old, first, limits[0])
    (first / "notes.txt").write_text("mine")
    metaopt.save_pretrained(new, clean := shutil.copytree(first, tmp_path / "clean"), limits[1])

    for count in itertools.count():
        folder = shutil.copytree(first, tmp_path / str(count))
        if not export_until(count, fault, new, folder, limits[1]):
            break
        found.append(both.index(load(folder)))
        # The next export may be killed too, and the one after that leaves no trace of either.
        export_until(count // 3, "kill", new, folder, limits[1])
        assert both.index(load(folder)) >= found[-1]
        metaopt.save_pretrained(new, folder, limits[1])
        assert sorted(os.listdir(folder)) == sorted(os.listdir(clean))
        assert not any(map(Path.is_symlink, folder.iterdir()))
    assert len(found) > 20
    assert set(found) == {0, 1}
    assert fault == "error" or found == sorted(found)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("lacking", ["symlink_to", "hardlink_to"])
def test_a_file_system_with_no_links_takes_exports_too(cluster, tmp_path, lacking):
    with mock.patch.object(Path, lacking, side_effect=OSError(errno.EPERM, "Not permitted")):
        for seed, (limit, files) in enumerate([(300, 5), (600, 3), (ONE, 1), (ONE, 1), (600, 3)]):
            metaopt.save_pretrained(network(seed), tmp_path, limit)
            assert values(read(tmp_path)) == values(network(seed).state_dict())
            assert len(os.listdir(tmp_path)) == files


@pytest.mark.ranks(1)
def test_a_file_that_is_a_link_is_replaced_and_its_target_stays(cluster, tmp_path):
    metaopt.save_pretrained(network(1), tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/model.safetensors").symlink_to("../blobs/model.safetensors")
    metaopt.save_pretrained(network(2), tmp_path / "snapshot")
    for name, seed in {"blobs": 1, "snapshot": 2}.items():
        assert values(read(tmp_path / name)) == values(network(seed).state_dict())


@pytest.mark.ranks(1)
def test_separate_jobs_that_export_to_one_folder_all_succeed(cluster, tmp_path):
    pids, candidates = [], [network(seed) for seed in range(3)]
    for seed, model in enumerate(candidates):
        if not (pid := os.fork()):
            status = 1
            try:
                for _ in range(15):
                    metaopt.save_pretrained(model, tmp_path, [300, 600, ONE][seed])
                status = 0
            finally:
                os._exit(status)
        pids.append(pid)
    assert [os.waitpid(pid, 0)[1] for pid in pids] == [0, 0, 0]
    assert values(read(tmp_path)) in [values(model.state_dict()) for model in candidates]
    assert not list(tmp_path.glob(".*"))


@pytest.mark.ranks(1)
def test_an_export_holds_its_lock_until_its_files_are_gone(cluster, tmp_path):
    def unlink(path, **options):
        if path == ".metaopt-export.lock":
            left.append([p.name for p in tmp_path.glob(".metaopt-export-*/*") if p.is_dir()])
        original(path, **options)

    left, original = [], os.unlink
    with mock.patch("os.unlink", unlink):
        for seed in range(5):
            metaopt.save_pretrained(network(seed), tmp_path)
    assert left == [[]] * 5
