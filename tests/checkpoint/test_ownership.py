"""metaopt deletes and overwrites only what it wrote, and saves to the place that was meant."""

import contextlib
import errno
import fcntl
import os
import shutil
import signal
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch

import metaopt
from metaopt.checkpoint import claim, files
from metaopt.checkpoint.save import writer_of
from metaopt.cli import main
from tests.checkpoint.test_damage import flip, on_rank_0, trained
from tests.checkpoint.test_resize import FIXTURE_JOB
from tests.support import commands, jobs
from tests.support.warm import warm

RELEASED = commands.ROOT / "tests/fixtures/checkpoint-v1"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def numbers(root):
    return sorted(int(path.name.split("-")[1]) for path in root.glob("checkpoint-*"))


def save_each(checkpoints, run, extras):
    for extra in extras:
        checkpoints.save(*run, extra)


@pytest.mark.ranks(1, 3)
def test_rotation_leaves_what_the_user_put_in_the_root(cluster, tmp_path):
    def furnish():
        write(root / "checkpoint-500/model.safetensors")
        write(root / "checkpoint-000001/model.safetensors")
        write(root / "checkpoint-000002")
        write(root / "checkpoint-000003/manifest.json", '{"name": "a web page"}')
        write(root / "checkpoint-000004/manifest.json", "name: not JSON")
        (root / "checkpoint-000005").symlink_to(tmp_path / "best")
        (root / "checkpoint-000006").symlink_to(tmp_path / "gone")
        shutil.copytree(tmp_path / "best", root / "checkpoint-0")

    run, root = trained(cluster), tmp_path / "root"
    metaopt.save(tmp_path / "best", *run, "best")
    on_rank_0(cluster, furnish)
    before, checkpoints = contents(tmp_path), metaopt.Checkpoints(root, keep=2)
    assert checkpoints.resume(*run) == "best"
    save_each(checkpoints, run, range(3))
    assert contents(tmp_path).items() >= before.items()
    assert numbers(root) == [*range(7), 500, 502, 503]
    assert checkpoints.resume(*run) == 2


@pytest.mark.ranks(2)
def test_the_users_files_in_a_checkpoints_folder_outlive_it(cluster, tmp_path):
    run, checkpoints = trained(cluster), metaopt.Checkpoints(tmp_path, keep=1)
    first = tmp_path / "checkpoint-000001"
    own = {first / "tokenizer.json", first / "data-0123456789abcdef/train.arrow"}
    checkpoints.save(*run)
    for path in own:
        on_rank_0(cluster, write, path)
    metaopt.save(first, *run)
    checkpoints.save(*run)
    assert contents(first).keys() == own


@pytest.mark.ranks(2)
@pytest.mark.parametrize("text", ["", "a: b", "[1]", '{"format": "csv", "data": "train.csv"}'])
def test_someone_elses_manifest_is_not_overwritten(cluster, tmp_path, text):
    on_rank_0(cluster, write, tmp_path / "manifest.json", text)
    with pytest.raises(metaopt.CheckpointError, match="not the manifest of a metaopt"):
        metaopt.save(tmp_path, *trained(cluster))
    assert contents(tmp_path) == {tmp_path / "manifest.json": text.encode()}


@pytest.mark.ranks(2)
def test_our_own_damaged_manifest_is_replaced(cluster, tmp_path):
    run = trained(cluster)
    metaopt.save(tmp_path, *run, "old")
    on_rank_0(cluster, os.truncate, tmp_path / "manifest.json", 0)
    metaopt.save(tmp_path, *run, "new")
    assert metaopt.load(tmp_path, *run) == "new"


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("missing", ["*/manifest.json", "*/*/rank-0/*.bin", "*/data-*"])
def test_an_unfinished_copy_is_reported_and_never_pruned(cluster, tmp_path, missing):
    def copy():
        shutil.copytree(tmp_path / "source", root)
        for number, path in enumerate(list(root.glob(missing))):
            path.rename(tmp_path / str(number))

    run, root = trained(cluster), tmp_path / "copy"
    save_each(metaopt.Checkpoints(tmp_path / "source"), run, ["first", "second"])
    on_rank_0(cluster, copy)
    with (
        contextlib.nullcontext() if "manifest" in missing else pytest.warns(match="Passing over"),
        pytest.raises(metaopt.CheckpointError, match=r"No checkpoint in .* can be read"),
    ):
        metaopt.Checkpoints(root).resume(*run)
    save_each(metaopt.Checkpoints(root, keep=1), run, range(2))

    # The copy ends, and a later job knows only what is in the root.
    later = tmp_path / "later"
    on_rank_0(cluster, shutil.copytree, root, later)
    on_rank_0(cluster, lambda: shutil.copytree(tmp_path / "source", later, dirs_exist_ok=True))
    save_each(metaopt.Checkpoints(later, keep=1), run, range(2))
    assert numbers(later) == [1, 2, 6]
    assert metaopt.load(later / "checkpoint-000002", *run) == "second"


@pytest.mark.ranks(2)
def test_an_interrupted_first_save_is_not_reported_and_is_pruned(cluster, tmp_path):
    run, checkpoints = trained(cluster), metaopt.Checkpoints(tmp_path)
    with (
        mock.patch.object(files, "commit_manifest", side_effect=OSError),
        pytest.raises(metaopt.CheckpointError),
    ):
        checkpoints.save(*run)
    assert list(tmp_path.rglob("*.bin"))
    assert checkpoints.resume(*run) is None
    checkpoints.save(*run)
    assert numbers(tmp_path) == [2]


@pytest.mark.ranks(2)
def test_a_damaged_checkpoint_does_not_push_out_a_good_one(cluster, tmp_path):
    run, checkpoints = trained(cluster), metaopt.Checkpoints(tmp_path, keep=2)
    save_each(checkpoints, run, [1, 2])
    on_rank_0(cluster, flip, max(tmp_path.rglob("*.bin")))
    with pytest.warns(metaopt.StrategyWarning, match="Passing over"):
        assert checkpoints.resume(*run) == 1
    checkpoints.save(*run)
    assert numbers(tmp_path) == [1, 2, 3]
    cluster.barrier()  # Or rank 0 may have made the next folder before another has looked.
    checkpoints.save(*run)
    assert numbers(tmp_path) == [3, 4]


@pytest.mark.ranks(4)
def test_a_root_of_version_1_resumes_and_rotates(cluster, tmp_path):
    for name in ("checkpoint-000007", "checkpoint-000008", "checkpoint-000009"):
        on_rank_0(cluster, shutil.copytree, RELEASED, tmp_path / name)
    on_rank_0(cluster, os.remove, tmp_path / "checkpoint-000009/manifest.json")
    run, checkpoints = jobs.compose(cluster, FIXTURE_JOB), metaopt.Checkpoints(tmp_path, keep=2)
    assert checkpoints.resume(*run) == {"step": 7}
    checkpoints.save(*run)
    assert numbers(tmp_path) == [8, 10]


SCRIPT = """
import atexit, os, resource, signal, sys, time, torch, metaopt
model = torch.nn.Linear(5, 3)
run = metaopt.compose(model, torch.optim.SGD(model.parameters()), metaopt.DistributedStrategy())
"""


def like_the_script(**strategy):
    model = torch.nn.Linear(5, 3)
    strategy = metaopt.DistributedStrategy(**strategy)
    return metaopt.compose(model, torch.optim.SGD(model.parameters()), strategy)


def test_a_second_job_is_refused_until_the_first_is_dead(on_ranks, tmp_path):
    def refused(cluster):
        run, checkpoints = like_the_script(), metaopt.Checkpoints(root, keep=1)
        with mock.patch.object(claim, "GRACE_SECONDS", 0):
            with pytest.raises(metaopt.CheckpointError, match="Another running job"):
                checkpoints.resume(*like_the_script(strict=True))
            with pytest.warns(metaopt.StrategyWarning, match="Another running job"):
                assert checkpoints.resume(*run) == "first"
            with pytest.raises(metaopt.CheckpointError, match="Another job saves to"):
                checkpoints.save(*run)
        assert numbers(root) == [1]

    def restarted(cluster):
        run, checkpoints = like_the_script(), metaopt.Checkpoints(root, keep=1)
        assert checkpoints.resume(*run) == "first"
        checkpoints.save(*run)
        assert numbers(root) == [2]

    root = tmp_path / "root"
    text = """
metaopt.Checkpoints(sys.argv[1]).save(*run, "first")
if worker := os.fork():
    print(os.getpid(), worker, flush=True)
time.sleep(200)
"""
    first = commands.start(sys.executable, *warm(commands.script(tmp_path, SCRIPT + text), root))
    job, worker = map(int, first.stdout.readline().split())
    try:
        on_ranks(3, refused)
        os.kill(job, signal.SIGKILL)
        on_ranks(2, restarted)  # While the dead job's worker lives on.
    finally:
        os.kill(worker, signal.SIGKILL)
        first.kill()
        commands.finish(first)


@pytest.mark.ranks(2)
def test_without_locks_a_job_that_another_has_overtaken_is_refused(cluster, tmp_path):
    run, checkpoints = trained(cluster), metaopt.Checkpoints(tmp_path, keep=1)
    with mock.patch.object(fcntl, "flock", side_effect=OSError(errno.ENOSYS, "no locks")):
        checkpoints.save(*run)
        metaopt.save(tmp_path / "checkpoint-000002", *run)  # This job's own is no reason.
        checkpoints.save(*run)
        on_rank_0(cluster, shutil.copytree, RELEASED, tmp_path / "checkpoint-000004")
        with pytest.raises(metaopt.CheckpointError, match="Another job saves to"):
            checkpoints.save(*run)
    assert numbers(tmp_path) == [3, 4]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("url", [Path("memory://bucket/run"), "simplecache::memory://run"])
def test_a_mangled_or_chained_url_is_an_error(cluster, tmp_path, url):
    run = trained(cluster)
    with contextlib.chdir(tmp_path):
        for call in (metaopt.save, metaopt.load, lambda url, *_: metaopt.Checkpoints(url)):
            with pytest.raises(metaopt.CheckpointError, match=r"lost a slash|chained URL"):
                call(url, *run)
    assert not os.listdir(tmp_path)


@pytest.mark.ranks(2)
def test_a_tilde_is_the_home_folder(cluster, tmp_path):
    run, home = trained(cluster), tmp_path / "home"
    with contextlib.chdir(tmp_path), mock.patch.dict(os.environ, HOME=str(home)):
        metaopt.save("~/one", *run, 1)
        metaopt.Checkpoints("~/many").save(*run, 2)
        assert (metaopt.load("~/one", *run), metaopt.Checkpoints("~/many").resume(*run)) == (1, 2)
        assert os.listdir(tmp_path) == ["home"]
        assert sorted(os.listdir(home)) == ["many", "one"]

        on_rank_0(cluster, os.rename, home, tmp_path / "~")  # Where version 0.1 put them.
        with pytest.warns(metaopt.StrategyWarning, match="did not expand ~"):
            assert metaopt.Checkpoints("~/many").resume(*run) == 2


def test_the_commands_expand_a_tilde(tmp_path, monkeypatch):
    shutil.copytree(RELEASED, tmp_path / "run")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert main(["inspect", "~/run"]) == main(["export", "~/run", "~/model.safetensors"]) == 0
    assert sorted(os.listdir(tmp_path)) == ["model.safetensors", "run"]


def test_export_replaces_only_weights_and_never_through_a_link(tmp_path, capsys):
    run = shutil.copytree(RELEASED, tmp_path / "run")
    safetensors.torch.save_file({"base": torch.ones(1)}, tmp_path / "cached")
    before = contents(tmp_path)
    (link := tmp_path / "model.safetensors").symlink_to(tmp_path / "cached")
    assert main(["export", str(run), str(run / "manifest.json")]) == 1
    assert "is not a safetensors file" in capsys.readouterr().err
    assert main(["export", str(run), str(link)]) == 0
    assert len(safetensors.torch.load_file(link)) == 6
    assert contents(tmp_path).items() >= before.items()


@pytest.mark.ranks(2)
def test_chdir_moves_neither_a_background_save_nor_a_root(cluster, tmp_path):
    run, other = trained(cluster), tmp_path / "other"
    other.mkdir(exist_ok=True)
    moved = threading.Event()
    writer_of(cluster)._executor.submit(moved.wait, 60)  # The save starts only after the chdir.
    with contextlib.chdir(tmp_path):
        checkpoints = metaopt.Checkpoints("many")
        metaopt.save("one", *run, 1, blocking=False)
        os.chdir(other)
        moved.set()
        checkpoints.save(*run, 2)
    assert not os.listdir(other)
    assert metaopt.load(tmp_path / "one", *run) == 1
    assert metaopt.Checkpoints(tmp_path / "many").resume(*run) == 2


@pytest.mark.parametrize(("ending", "status"), [("", 1), ("pending.exception()", 0)])
def test_a_failed_last_background_save_shows_in_the_exit_status(tmp_path, ending, status):
    text = """
log = open("log", "w")
atexit.register(print, "cleaned up", file=log, flush=sys.argv[1] == "0")
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
pending = metaopt.save("run", *run, blocking=False)
"""
    path = commands.script(tmp_path, SCRIPT + text + ending)
    result = commands.run(sys.executable, *warm(path, status), cwd=tmp_path)
    assert result.returncode == status
    assert "can't be written: File too large" in result.stderr
    assert (tmp_path / "log").read_text() == "cleaned up\n"
