"""Checkpoints at URLs, on a real S3 server. The fault run kills jobs that save there."""

import contextlib
import itertools
import os
import secrets
import socket
import sys
import time
from dataclasses import dataclass
from unittest import mock

import fsspec
import pytest
import safetensors.torch
import torch
from fsspec.implementations.memory import MemoryFileSystem
from torch import nn

import metaopt
from benchmarks import s3_server
from metaopt.checkpoint import claim, paths, remote, storage
from metaopt.cli import main
from tests.checkpoint.test_damage import on_rank_0, trained
from tests.checkpoint.test_ownership import RELEASED, SCRIPT, like_the_script
from tests.checkpoint.test_resize import job_of, resume_and_check
from tests.support import commands
from tests.support.jobs import ENGINES
from tests.support.warm import warm


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not s3_server.WEED:
        pytest.skip(s3_server.MISSING)
    with s3_server.S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def store(server):
    return Store(f"s3://{s3_server.BUCKET}/{secrets.token_hex(4)}", server.environment)


@dataclass
class Store:
    url: str
    environment: dict

    @contextlib.contextmanager
    def reached(self):
        """Gives the client that metaopt uses too."""
        with mock.patch.dict(os.environ, self.environment):
            system, _ = remote.Store(self.url, 60).opened
            system.connect(refresh=False)
            event = "before-parameter-build.s3.ListObjectsV2"
            system.s3.meta.events.register(event, in_pages_of_two, unique_id="pages")
            yield system

    def objects(self, system):
        return [name.split("/", 2)[2] for name in system.find(self.url)]


def in_pages_of_two(params, **_):
    """Not recursive listings, which SeaweedFS cuts short after a page's worth of empty folders."""
    if params.get("Delimiter"):
        params.setdefault("MaxKeys", 2)


@contextlib.contextmanager
def other_client(environment):
    """fsspec would hand out the client that it made earlier."""
    driver = fsspec.get_filesystem_class("s3")
    with (
        mock.patch.dict(os.environ, environment, AWS_MAX_ATTEMPTS="1"),
        mock.patch.object(driver, "cachable", False),
    ):
        yield


def numbers(names):
    return sorted({int(name[11:17]) for name in names if name.startswith("checkpoint-")})


def test_the_server_listens_on_loopback_only(server):
    listening = [each for each in server.process.net_connections() if each.status == "LISTEN"]
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}


def test_a_run_goes_on_at_another_size_from_tensors_in_many_objects(on_ranks, store):
    def model():
        return nn.Sequential(nn.Linear(5, 6000), nn.Tanh(), nn.Linear(6000, 3)).double()

    def save(cluster):
        run = trained(cluster, 4, job_of(ENGINES["stage3"], model))
        with store.reached() as system:
            with mock.patch.object(remote.Remote, "file_bytes", storage.BLOCK_BYTES):
                metaopt.save(store.url, *run, {"step": 0})
                metaopt.save(store.url + "/", *run, {"step": 4}, blocking=False).result()
            assert sum(name.endswith("rank-2/tensors-1.bin") for name in store.objects(system)) == 1

    def resume(cluster):
        with store.reached():
            resume_and_check(cluster, job_of(ENGINES["stage1"], model), store.url)

    on_ranks(3, save)
    on_ranks(2, resume)


@pytest.mark.ranks(2)
def test_rotation_keeps_the_newest_and_what_the_user_put_there(cluster, store):
    own = ["a", "b/c", "checkpoint-000001/manifest.json", "checkpoint-000003/tokenizer.json"]
    run, checkpoints = trained(cluster), metaopt.Checkpoints(store.url, keep=2)
    with store.reached() as system:
        assert checkpoints.resume(*run) is None
        on_rank_0(cluster, system.pipe, {f"{store.url}/{name}": b"mine" for name in own[:3]})
        with pytest.raises(metaopt.CheckpointError, match="not the manifest of a metaopt"):
            metaopt.save(f"{store.url}/checkpoint-000001", *run)
        for number in range(2, 6):
            checkpoints.save(*run, number, blocking=number % 2 == 0)
            if number == 4:
                on_rank_0(cluster, system.pipe, f"{store.url}/{own[3]}", b"mine")
        assert checkpoints.resume(*run) == 5
        names = store.objects(system)
        assert numbers(set(names) - set(own)) == [4, 5]
        assert [system.cat_file(f"{store.url}/{name}") for name in own] == [b"mine"] * 4


@pytest.mark.ranks(3)
def test_a_damaged_object_is_named_on_all_ranks_and_passed_over(cluster, store):
    run, checkpoints = trained(cluster), metaopt.Checkpoints(store.url)
    with store.reached() as system:
        for extra in ("old", "new"):
            checkpoints.save(*run, extra)
        path = max(name for name in system.find(store.url) if name.endswith(".bin"))
        data = system.cat_file(path)
        for harmed in (data[:-1] + bytes([data[-1] ^ 1]), data[:-9], b"", None):
            harm = (system.rm_file, path) if harmed is None else (system.pipe, path, harmed)
            on_rank_0(cluster, *harm)
            with pytest.raises(metaopt.CheckpointError, match=f"s3://{path} is (damaged|missing)"):
                metaopt.load(f"{store.url}/checkpoint-000002", *run)
        with pytest.warns(metaopt.StrategyWarning, match="Passing over s3://.*000002"):
            assert checkpoints.resume(*run) == "old"


@pytest.mark.slow
@pytest.mark.ranks(1)
def test_a_save_that_is_cut_off_at_any_change_leaves_the_old_or_the_new(cluster, store):
    call, run, found = remote.Store.call, like_the_script(), []

    def fail_late(self, method, *args, **options):
        left[0] -= method in ("pipe_file", "rm_file", "rm")
        if left[0] < 0:
            raise remote.Unreachable("It has gone.")
        return call(self, method, *args, **options)

    with store.reached() as system:
        for changes in itertools.count():
            metaopt.save(url := f"{store.url}/{changes}", *run, "old")
            left = [changes]
            with (
                mock.patch.object(remote.Store, "call", fail_late),
                contextlib.suppress(metaopt.CheckpointError),
            ):
                metaopt.save(url, *run, "new")
            found.append(metaopt.load(url, *run))
            metaopt.save(url, *run)
            assert len(system.find(url)) == 4  # Nothing is left of either.
            if left[0] >= 0:
                break
    assert found == ["old"] * 5 + ["new"] * 3


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_second_job_is_refused_until_the_first_stops_renewing_its_lease(cluster, store):
    run, checkpoints = like_the_script(), metaopt.Checkpoints(store.url)
    with store.reached() as system, mock.patch.object(claim, "RENEWAL_SECONDS", 0.5):
        if cluster.is_main:
            first = claim.Lease(paths.locate(store.url))
            assert first.take("")
        with pytest.warns(metaopt.StrategyWarning, match="Another running job"):
            checkpoints.resume(*run)
        with pytest.raises(metaopt.CheckpointError, match="Another job saves to s3://"):
            checkpoints.save(*run)
        if cluster.is_main:  # As if it were killed, or paused for long.
            (lease,) = system.find(store.url)
            first.release()
            system.pipe(lease, b"7")
        checkpoints.save(*run)
        if cluster.is_main:
            assert not system.exists(lease)
            first._number = 1
            assert not first.take("")


@pytest.mark.slow
@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("fault", "rank", "message"),
    [
        ("down", 0, "can't be reached: .*Could not connect"),
        ("silent", 2, "can't be reached: no answer in 1 s"),
        ("wrong key", 1, "can't be (read|written): .*(signature|Forbidden)"),
    ],
)
def test_a_store_that_one_rank_cannot_use_is_an_error_on_all(cluster, store, fault, rank, message):
    run, checkpoints = trained(cluster), metaopt.Checkpoints(store.url)
    folder = f"{store.url}/checkpoint-000001"
    with store.reached(), socket.socket() as port:
        metaopt.save(folder, *run, "kept")
        port.bind(("127.0.0.1", 0))
        environment = s3_server.environment(port.getsockname()[1])
        with contextlib.ExitStack() as stack:
            if fault == "wrong key":
                environment = {"AWS_SECRET_ACCESS_KEY": "another"}
            if fault == "silent" and cluster.rank == rank:
                port.listen()
                stack.enter_context(mock.patch.object(paths, "REQUEST_SECONDS", 1))
            if cluster.rank == rank:
                stack.enter_context(other_client(environment))
            for call in (checkpoints.resume, lambda *run: metaopt.save(folder, *run)):
                with pytest.raises(metaopt.CheckpointError, match=f"{store.url}.* {message}"):
                    call(*run)
        assert checkpoints.resume(*run) == "kept"


@pytest.mark.ranks(2)
def test_a_missing_bucket_is_neither_an_empty_root_nor_created(cluster, store):
    run, checkpoints = trained(cluster), metaopt.Checkpoints("s3://misspelt/run")
    with store.reached() as system:
        for call in (checkpoints.resume, checkpoints.save):
            with pytest.raises(metaopt.CheckpointError, match="bucket of s3://misspelt/run does"):
                call(*run)
        assert not system.exists("misspelt")


def test_the_commands_read_an_uploaded_folder_and_write_to_a_store(store, capsys):
    with store.reached() as system:
        system.put(str(RELEASED), f"{store.url}/checkpoint-000001", recursive=True)
        assert main(["inspect", store.url]) == 0
        assert main(["export", store.url, f"{store.url}/model.safetensors"]) == 0
        assert len(safetensors.torch.load(system.cat_file(f"{store.url}/model.safetensors"))) == 6
    assert "122 in 6 tensors" in capsys.readouterr().out


@pytest.mark.slow
def test_a_background_save_ends_before_the_process_and_frees_the_root(store, tmp_path):
    text = "metaopt.Checkpoints(sys.argv[1]).save(*run, blocking=False)"
    path = commands.script(tmp_path, SCRIPT + text)
    commands.output_of(sys.executable, *warm(path, store.url), **store.environment)
    with store.reached() as system:
        names = store.objects(system)
    assert (len(names), names[-1]) == (4, "checkpoint-000001/manifest.json")


@pytest.mark.ranks(3)
def test_a_store_that_the_ranks_do_not_share_is_an_error(cluster):
    run, root = trained(cluster), f"memory://{cluster.everyone.gather_objects(time.time())[0]}"
    with pytest.raises(metaopt.CheckpointError, match="Rank 0 can't see what rank 1 wrote"):
        metaopt.save(root, *run)
    for rank in (0, 2):
        if cluster.rank == rank:
            folder = f"{root}/{rank}/checkpoint-000001"
            fsspec.filesystem("memory").put(str(RELEASED), folder, recursive=True)
        with pytest.raises(metaopt.CheckpointError, match=f"Rank {rank} finds .* must share"):
            metaopt.Checkpoints(f"{root}/{rank}").resume(*run)


@pytest.mark.ranks(1)
def test_other_urls(cluster, tmp_path):
    run = trained(cluster)
    for root in (f"file://{tmp_path}", f"memory://{tmp_path}"):
        checkpoints = metaopt.Checkpoints(root, keep=1)
        for extra in (1, 2):
            checkpoints.save(*run, torch.tensor(extra))
        assert checkpoints.resume(*run) == 2
    assert os.listdir(tmp_path) == ["checkpoint-000002"]
    with pytest.raises(metaopt.CheckpointError, match=r"nowhere://\*\*\*@host needs an fsspec"):
        metaopt.save("nowhere://user:secret@host?signature=secret", *run)


class Remembering(MemoryFileSystem):
    """It is not asynchronous, keeps its listings, and refuses as gcsfs does."""

    protocol = "remembering"

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("remembering://").strip("/")

    def ls(self, path, **options):
        if path not in self.dircache:
            self.dircache[path] = super().ls(path, **options)
        return self.dircache[path]

    def info(self, path, **options):
        if "/" not in path:
            raise OSError(f"Forbidden: b/{path}\nNo access to the bucket itself.")
        return super().info(path, **options)


def test_keys_for_one_prefix_and_a_driver_that_remembers_listings():
    with mock.patch.dict(sys.modules["fsspec.registry"]._registry, remembering=Remembering):
        root = paths.locate(f"remembering://bucket/{secrets.token_hex(4)}")
        assert root.entries() == {}
        for count in (1, 2):
            (root / str(count)).write([b"."])
            assert len(root.entries()) == count
