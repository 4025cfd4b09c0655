"""Whatever happens to the files, the answer is an error on every rank and nothing is lost."""

import contextlib
import functools
import gzip
import io
import json
import os
import pickle
import resource
import shutil
import signal
import warnings
import zlib
from concurrent import futures
from unittest import mock

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import metaopt
from metaopt.checkpoint import files
from metaopt.checkpoint.earlier_versions import RecordReader
from metaopt.checkpoint.load_model import SavedWeights
from metaopt.checkpoint.location import Local
from metaopt.checkpoint.snapshot import Snapshot
from metaopt.cli import main
from metaopt.comm import codec
from tests.reduce.test_awkward_parameters import Tied
from tests.support import jobs
from tests.support.commands import ROOT
from tests.support.jobs import ENGINES, Job
from tests.support.spread import spread

JOB = Job(ENGINES["stage1"], optimizer=jobs.adamw)


def trained(cluster, steps=2, job=JOB):
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(steps))
    return model, optimizer


def on_rank_0(cluster, action, *arguments):
    cluster.barrier()
    if cluster.is_main:
        action(*arguments)
    cluster.barrier()


def flip(path, where=0.5):
    data = bytearray(path.read_bytes())
    data[int(where * (len(data) - 1))] ^= 1
    path.write_bytes(data)


HARMS = {
    "flipped": flip,
    "short": lambda p: os.truncate(p, p.stat().st_size - 9),
    "missing": os.remove,
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("harm", HARMS.values(), ids=HARMS)
@pytest.mark.parametrize(
    "pattern", ["manifest.json", "*/summary*", "*/rank-1/index*", "*/rank-2/*.bin"]
)
def test_a_damaged_file_is_named_on_all_ranks_and_changes_nothing(cluster, tmp_path, pattern, harm):
    metaopt.save(tmp_path, *trained(cluster, 4))
    (path,) = tmp_path.glob(pattern)
    on_rank_0(cluster, harm, path)
    model, optimizer = trained(cluster, 2)
    with pytest.raises(metaopt.CheckpointError, match=str(path)):
        metaopt.load(tmp_path, model, optimizer)
    jobs.train(cluster, JOB, model, optimizer, range(2, JOB.steps))
    jobs.assert_equals_oracle(cluster, optimizer, jobs.Oracle(JOB, 3).run())


@pytest.mark.ranks(1)
def test_no_flipped_byte_goes_unnoticed(cluster, tmp_path):
    run = trained(cluster)
    metaopt.save(tmp_path, *run)
    for path in filter(os.path.isfile, tmp_path.rglob("*")):
        for where in range(31):
            flip(path, where / 30)
            with pytest.raises(metaopt.CheckpointError, match=path.name):
                metaopt.load(tmp_path, *run)
            flip(path, where / 30)


@pytest.mark.ranks(2)
def test_newer_and_foreign_checkpoints_are_neither_read_nor_replaced(cluster, tmp_path):
    def make_newer():
        content = files.read_manifest(folder := Local(tmp_path / "new"))
        files.commit_manifest(folder, content | {"version": files.FORMAT_VERSION + 1})
        (tmp_path / "foreign").mkdir()
        (tmp_path / "foreign/manifest.json").write_text(json.dumps({"name": "a web page"}))

    run = trained(cluster)
    metaopt.save(tmp_path / "new", *run)
    on_rank_0(cluster, make_newer)
    for name, message in [("new", "Upgrade metaopt"), ("foreign", "not the manifest of a metaopt")]:
        for call in (metaopt.load, metaopt.save):
            with pytest.raises(metaopt.CheckpointError, match=message):
                call(tmp_path / name, *run)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("dump", [torch.save, pickle.dump])
def test_a_file_runs_no_code_even_with_the_right_checksum(tmp_path, dump):
    dump(Trap(tmp_path / "sprung"), record := io.BytesIO())
    (tmp_path / "__0_0.distcp").write_bytes(data := record.getvalue())
    with pytest.raises(metaopt.CheckpointError, match="other than a tensor"):
        RecordReader(Local(tmp_path), {"0": [0, len(data), zlib.crc32(data)]}).tensor("0")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.ranks(2)
def test_another_optimizer_is_offered_the_weights(cluster, tmp_path):
    saved = trained(cluster)
    metaopt.save(tmp_path, *saved, extra=7)
    model, optimizer = jobs.compose(cluster, Job(ENGINES["stage3"]))
    with pytest.raises(metaopt.CheckpointError, match=r"with AdamW, not SGD\. .*weights_only=True"):
        metaopt.load(tmp_path, model, optimizer)
    assert metaopt.load(tmp_path, model, optimizer, weights_only=True) == 7
    jobs.assert_close(jobs.weights(optimizer), jobs.weights(saved[1]), 0)
    assert (optimizer.updates, len(optimizer.state)) == (0, 0)
    with pytest.raises(metaopt.CheckpointError, match=r"only it has 0\.bias"):
        metaopt.load(tmp_path, *jobs.compose(cluster, Job(model=Tied)), weights_only=True)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("blocking", [True, False])
def test_a_write_that_fails_on_one_rank_leaves_the_old_checkpoint(cluster, tmp_path, blocking):
    def save_and_wait():
        if metaopt.save(tmp_path, *run, "new", blocking=blocking):
            metaopt.load(tmp_path, *run)

    run = trained(cluster)
    metaopt.save(tmp_path, *run, "old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if cluster.rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    warnings.filterwarnings("ignore", "A background save")
    with pytest.raises(metaopt.CheckpointError, match="rank-1 can't be written: File too large"):
        save_and_wait()
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert metaopt.load(tmp_path, *run) == "old"
    metaopt.save(tmp_path, *run, "newer")
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("told", ["all ranks", "rank 0", "no rank"])
@pytest.mark.parametrize("rotating", [True, False])
def test_a_background_save_that_failed_does_not_cost_the_next(cluster, tmp_path, told, rotating):
    run, checkpoints = trained(cluster), metaopt.Checkpoints(tmp_path)
    save = checkpoints.save if rotating else functools.partial(metaopt.save, tmp_path)
    warnings.filterwarnings("ignore", "A background save")
    with mock.patch.object(Snapshot, "write", side_effect=OSError("The disk is full")):
        futures.wait([pending := save(*run, "lost", blocking=False)])
    if told == "all ranks" or (told == "rank 0" and cluster.is_main):
        with pytest.raises(metaopt.CheckpointError, match="The disk is full"):
            pending.result()
    is_news = told == "no rank"
    with (
        pytest.raises(metaopt.CheckpointError, match="full")
        if is_news
        else contextlib.nullcontext()
    ):
        save(*run, "at pre-emption")
    load = checkpoints.resume if rotating else functools.partial(metaopt.load, tmp_path)
    assert load(*run) == "at pre-emption"


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("error", [metaopt.CheckpointError("It is gone."), MemoryError()], ids=repr)
def test_a_run_that_is_partly_loaded_does_nothing_until_a_load_succeeds(cluster, tmp_path, error):
    saved, (model, optimizer) = trained(cluster), jobs.compose(cluster, JOB)
    metaopt.save(tmp_path, *saved)
    failure = mock.patch.object(SavedWeights, "apply", side_effect=error)
    with (
        failure if cluster.rank else contextlib.nullcontext(),
        pytest.raises((metaopt.MetaoptError, MemoryError)),
    ):
        metaopt.load(tmp_path, model, optimizer)
    for call in [
        optimizer.step,
        optimizer.flush,
        optimizer.state_dict,
        lambda: optimizer.backward(*jobs.regression(model, 0, 0)),
        lambda: metaopt.save(tmp_path, model, optimizer),
        lambda: metaopt.Checkpoints(tmp_path / "root").save(model, optimizer),
        lambda: metaopt.save_pretrained(model, tmp_path / "export"),
        lambda: metaopt.full_state_dict(model),
        lambda: metaopt.load(tmp_path, model, optimizer, weights_only=True),
    ]:
        with pytest.raises(metaopt.CheckpointError, match="partly loaded"):
            call()
    metaopt.load(tmp_path, model, optimizer)
    for run in (saved, (model, optimizer)):
        jobs.train(cluster, JOB, *run, [9])
    jobs.assert_close(jobs.weights(optimizer), jobs.weights(saved[1]), 0)


@pytest.mark.ranks(2)
def test_what_one_rank_cannot_save_is_an_error_on_all(cluster, tmp_path):
    run = trained(cluster)
    with pytest.raises(metaopt.CheckpointError, match=r"extra\['f'\] is a function"):
        metaopt.save(tmp_path, *run, {"f": flip if cluster.rank else 0})
    with pytest.raises(metaopt.ClusterError, match="differ in the checkpoint's folder"):
        metaopt.save(tmp_path / str(cluster.rank), *run)
    assert not list(tmp_path.iterdir())


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("blocking", [True, False])
def test_checkpoints_keep_the_newest_and_pass_over_bad_ones(cluster, tmp_path, blocking):
    run, checkpoints = trained(cluster), metaopt.Checkpoints(tmp_path / "run", keep=3)
    assert checkpoints.resume(*run) is None
    for number in range(1, 6):
        checkpoints.save(*run, {"number": number}, blocking=blocking)
    assert checkpoints.resume(*run) == {"number": 5}
    folders = sorted(checkpoints.root.iterdir())
    assert [folder.name for folder in folders] == [f"checkpoint-00000{n}" for n in (3, 4, 5)]

    on_rank_0(cluster, os.remove, folders[2] / "manifest.json")  # As if killed before the end.
    on_rank_0(cluster, flip, max(folders[1].rglob("*.bin")))
    with pytest.warns(metaopt.StrategyWarning, match="Passing over .*000004"):
        assert checkpoints.resume(*run) == {"number": 3}
    on_rank_0(cluster, shutil.rmtree, folders[1])
    with pytest.raises(metaopt.CheckpointError, match="does not fit"):
        checkpoints.resume(*jobs.compose(cluster, Job()))


@spread(engine=ENGINES)
def test_ranks_write_shares_that_export_joins(cluster, tmp_path, engine):
    model, optimizer = trained(cluster, job=Job(engine, Tied, jobs.adamw))
    metaopt.Checkpoints(tmp_path).save(model, optimizer)
    indices = [json.loads(gzip.decompress(p.read_bytes())) for p in tmp_path.rglob("index*")]
    written = [
        sum(stop - start for kind, *_, start, stop, _ in index["pieces"] if kind != "other state")
        for index in indices
    ]
    assert sum(written) == 3 * (55 + 30) > max(written)

    output = tmp_path / f"{cluster.rank}.safetensors"
    assert main(["export", str(tmp_path), str(output)]) == 0
    jobs.assert_close(safetensors.torch.load_file(output), metaopt.full_state_dict(model), 0)


def test_inspect(tmp_path, capsys):
    folder = shutil.copytree(ROOT / "tests/fixtures/checkpoint-v1", tmp_path / "copy")
    assert main(["inspect", str(folder)]) == 0
    out = capsys.readouterr().out
    assert "122 in 6 tensors" in out
    assert "updates     3\n" in out
    flip(damaged := max(folder.rglob("*.distcp")))
    assert main(["inspect", str(folder)]) == 1
    assert capsys.readouterr().err.startswith(f"error: {damaged} is damaged")


leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
values = st.recursive(leaves, lambda v: st.lists(v) | st.tuples(v, v) | st.dictionaries(leaves, v))


@given(values)
def test_values_come_back_as_they_were(value):
    text = json.dumps(codec.encode(value, None, "extra"), allow_nan=False)
    assert repr(codec.decode(json.loads(text), None)) == repr(value)


def test_a_value_that_holds_itself_meets_the_limit():
    loop = []
    loop.append(loop)
    with pytest.raises(metaopt.CheckpointError, match="limit of 64 levels"):
        codec.encode(loop, None, "extra")
