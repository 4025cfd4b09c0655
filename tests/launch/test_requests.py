"""What `metaopt launch` makes of its arguments, seen through dry runs."""

import contextlib
import io
import json
import os
import re
import shlex
import signal
import sys
from unittest import mock

import kubernetes_validate
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from metaopt import DistributedStrategy, StrategyError
from metaopt.cli import main
from metaopt.launch import slurm
from tests.launch.awkward import WORDS
from tests.support.commands import ROOT, output_of, run, script, start
from tests.support.warm import warm

KUBERNETES = ["--via=kubernetes", "--image=metaopt:latest"]


@pytest.fixture(autouse=True)
def _no_strategy(monkeypatch):
    monkeypatch.delenv("METAOPT_STRATEGY", raising=False)


def dry_run(*words):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())) as out:
        assert main(["launch", "--dry-run", *map(str, words)]) == 0
    return os.fsdecode(out.buffer.getvalue())


def handed_over(*options):
    name, _, text = shlex.split(dry_run(*options, "train.py"))[1].partition("=")
    assert name == "METAOPT_STRATEGY"
    return text


def in_pod(manifest, index):
    """A pod's command and variables, after the expansion that Kubernetes' API reference defines."""

    def expand(text):
        return re.sub(r"\$\$|\$\((\w+)\)", lambda m: known.get(m[1], m[0]) if m[1] else "$", text)

    (container,) = list(yaml.safe_load_all(manifest))[1]["spec"]["template"]["spec"]["containers"]
    known = {}
    for variable in container["env"]:
        known[variable["name"]] = expand(variable["value"]) if "value" in variable else str(index)
    return [expand(word) for word in container["command"] + container["args"]], known


class TestStrategy:
    def test_from_env_takes_json_a_path_or_a_preset(self, monkeypatch, tmp_path):
        expected = DistributedStrategy.load("sharded")
        assert DistributedStrategy.from_env() == DistributedStrategy() != expected
        assert DistributedStrategy.from_env("sharded") == expected
        expected.save(tmp_path / "mine.yaml")
        for text in (json.dumps(expected.to_dict()), str(tmp_path / "mine.yaml"), " sharded\n"):
            monkeypatch.setenv("METAOPT_STRATEGY", text)
            assert DistributedStrategy.from_env("lars") == expected

    def test_from_env_names_the_variable(self, monkeypatch):
        monkeypatch.setenv("METAOPT_STRATEGY", '{"lar": true}')
        with pytest.raises(StrategyError, match=r"METAOPT_STRATEGY:1: .* Did you mean 'lars'"):
            DistributedStrategy.from_env()

    def test_settings_change_it_and_it_arrives_whole(self, monkeypatch):
        names = ["bias", "it's $(é) 😀", "1e-5", "no"]
        changes = ["bmuf=No", "LARS.lars-coeff=1e-5", "sharding_configs.stage=2", "strict=true"]
        changes.append(f"lars.exclude_from_weight_decay={json.dumps(names, ensure_ascii=False)}")
        text = handed_over("--strategy=all_five", *(f"--set={change}" for change in changes))
        expected = DistributedStrategy.load("all_five")
        expected.bmuf, expected.strict, expected.sharding_configs = False, True, {"stage": 2}
        expected.lars_configs = {"lars_coeff": 1e-5, "exclude_from_weight_decay": names}
        monkeypatch.setenv("METAOPT_STRATEGY", text)
        assert DistributedStrategy.from_env() == expected
        assert handed_over() == text

    def test_with_none_the_script_keeps_its_default(self):
        assert "METAOPT_STRATEGY" not in dry_run("train.py")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--strategy=all_fife"], "Did you mean 'all_five'"),
        (["--set=lar=true"], "Did you mean 'lars'"),
        (["--set=lars"], "--set takes NAME=VALUE"),
        (["--set=sharding=true", "--set=sharding.stage=4"], "stage'] must be"),
        (["--set=sharding.stage=2"], "Add: --set sharding=true"),
        (["--nodes=2"], "needs a --hostfile"),
        (["--nodes=2", "--via=mpirun"], "needs a --hostfile"),
        (["--nodes=2", "--node-rank=2"], "must be below --nodes"),
        (["--nodes=3", "--hostfile=hosts"], "--nodes is 3, but hosts names 2"),
        (["--procs-per-node=3", "--hostfile=hosts"], "gives localhost only 2"),
        (["--via=slurm", "--hostfile=hosts"], "--hostfile is for --via torchrun or mpirun"),
        (["--env=A B=1"], "--env takes"),
        (["--env=NEVER_SET"], "--env takes"),
        (["absent.py"], "'absent.py': no such script"),
        *[(["--name", name], "--name takes") for name in ("a b", "a'", "$(id)", "a\n")],
        (["--dry-run", "--via=slurm", "--option=--time=1\nid"], "can't hold quotes"),
        (["--dry-run", "--via=kubernetes"], "needs the --image"),
        (["--dry-run", *KUBERNETES, "--name=My_Job"], "Kubernetes can't take the name"),
        (["--dry-run", *KUBERNETES, "--volume=data"], "--volume takes CLAIM:/PATH"),
        (["--dry-run", *KUBERNETES, "--env=A=\udcff"], "only Unicode text"),
    ],
    ids=ascii,
)
def test_a_bad_request_starts_nothing(tmp_path, monkeypatch, capsys, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hosts").write_text("localhost slots=2\n127.0.0.1 slots=2")
    assert main(["launch", *options, str(script(tmp_path, "open('started', 'w')"))]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "started").exists()


def test_a_hostfile_gives_each_host_its_slots(tmp_path):
    (tmp_path / "hosts").write_text("me@a slots=3\nb:1\nc\n")
    lines = dry_run("--hostfile", tmp_path / "hosts", "--nodes=2", "train.py").splitlines()
    assert [shlex.split(line)[-3] for line in lines[:-1]] == ["me@a", "b"]
    assert "--node-rank=0 --procs-per-node=3" in lines[0]
    assert "--node-rank=1 --procs-per-node=1" in lines[1]
    assert len({re.search(r"--name=.* --nodes=2 --master-addr=a .*", x)[0] for x in lines[:2]}) == 1


def test_mpichs_mpirun_gets_mpichs_options(tmp_path, monkeypatch):
    (tmp_path / "mpirun").write_text("#!/bin/sh\necho HYDRA build details:")
    (tmp_path / "mpirun").chmod(0o755)
    (tmp_path / "hosts").write_text("a slots=3\nb:1\n")
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    command = shlex.split(dry_run("--via=mpirun", "--hostfile", tmp_path / "hosts", "train.py"))
    assert command[:-1] == [str(tmp_path / "mpirun"), "-hosts", "a:3,b:1", "-n", "4", "sh", "-c"]


@settings(max_examples=25)
@given(st.lists(st.sampled_from(WORDS) | st.text(st.characters(codec="utf-8", min_codepoint=1))))
def test_any_words_survive_a_batch_script_and_a_manifest(words):
    lines = dry_run("--via=slurm", "train.py", *words).split("\n")
    (array,) = (line for line in lines if line.startswith("command=("))
    listing = output_of("bash", "-c", f'{array}; printf "%s\\0" "${{command[@]:3}}" | od -An -vtx1')
    assert bytes.fromhex(listing).decode() == "\0".join(words) + "\0"

    command, variables = in_pod(dry_run(*KUBERNETES, f"--env=A={words}", "train.py", *words), 0)
    assert (command[command.index("train.py") + 1 :], variables["A"]) == (words, str(words))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], ["task=1"]),
        (["--gpus"], ["task=3"]),
        (["--cpus-per-proc=6"], ["task=6"]),
        (["--gpus", "--option=--cpus-per-gpu=8"], ["gpu=8"]),  # Slurm refuses the two together.
    ],
)
def test_a_batch_script_asks_for_cpus(options, expected):
    batch = dry_run("--via=slurm", *options, "train.py")
    assert re.findall("#SBATCH --cpus-per-(.*)", batch) == expected


SRUN = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "1",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_STEP_NODELIST": "n[3-4]",
}
KUBEFLOW = {
    "PET_NNODES": "2",
    "PET_NODE_RANK": "1",
    "PET_NPROC_PER_NODE": "4",
    "PET_MASTER_ADDR": "n3",
    "PET_MASTER_PORT": "23456",
}
MPIRUN = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}


class TestInsideAnotherLauncher:
    @pytest.mark.parametrize(
        ("variables", "options"),
        [
            (SRUN, ["--procs-per-node=4"]),
            (SRUN | {"WORLD_SIZE": "8"}, ["--procs-per-node=4", "--nodes=2"]),
            (KUBEFLOW, []),
            (KUBEFLOW | {"RANK": "1", "WORLD_SIZE": "8"}, []),
            (MPIRUN, ["--procs-per-node=4", "--master-addr=n3"]),
        ],
    )
    def test_each_copy_is_a_node(self, variables, options):
        with mock.patch.dict(os.environ, variables):
            words = set(dry_run(*options, "train.py").split())
        assert {"--nnodes=2", "--node-rank=1", "--master-addr=n3", "--nproc-per-node=4"} <= words

    def test_an_elastic_job_of_kubeflows_keeps_its_rendezvous(self):
        elastic = {"PET_NNODES": "1:4", "PET_RDZV_ENDPOINT": "n3:23456", "PET_MAX_RESTARTS": "5"}
        with mock.patch.dict(os.environ, elastic):
            command = dry_run("train.py")
        assert not re.search("--standalone|--nnodes|--rdzv|--master|--max-restarts", command)

    def test_a_sweep_can_ask_for_separate_jobs(self):
        with mock.patch.dict(os.environ, SRUN | KUBEFLOW):
            assert "--nnodes=1 --rdzv-backend=c10d" in dry_run(
                "--nodes=1", "--node-rank=0", "train.py"
            )

    @pytest.mark.parametrize(
        ("variables", "option", "message"),
        [
            (SRUN, "--nodes=3", "srun started 2 copies of this command, but --nodes is 3"),
            (SRUN, "--via=mpirun", "each would start a whole job"),
            (MPIRUN, "--procs-per-node=2", "Name its host with --master-addr"),
        ],
    )
    def test_copies_that_cannot_meet_start_nothing(self, capsys, variables, option, message):
        with mock.patch.dict(os.environ, variables):
            assert main(["launch", "--dry-run", option, "train.py"]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.slow
def test_output_into_a_closed_pipe_ends_quietly():
    job = start(sys.executable, *warm("-m", "metaopt", "list"))
    job.stdout.close()
    assert (job.stderr.read(), job.wait()) == ("", 128 + signal.SIGPIPE)


class TestKubernetes:
    def test_manifests_pass_the_schema(self):
        everything = ["--nodes=3", "--gpus", "--set=lars=true", "--volume=a:/a", "--env=N=1"]
        texts = [dry_run(*KUBERNETES, *everything, "2 Fast!.py", *WORDS)]
        texts.append((ROOT / "launch/kubernetes.yaml").read_text())
        newest = kubernetes_validate.latest_version()
        for each in (each for text in texts for each in yaml.safe_load_all(text)):
            kubernetes_validate.validate(each, newest, strict=True)
        each["spec"]["completionsMode"] = "Indexed"
        with pytest.raises(kubernetes_validate.ValidationError, match="completionsMode"):
            kubernetes_validate.validate(each, newest, strict=True)

    def test_a_pod_requests_its_share_and_can_write_to_a_new_volume(self):
        manifest = dry_run(*KUBERNETES, "--procs-per-node=2", "--cpus-per-proc=4", "train.py")
        pod = list(yaml.safe_load_all(manifest))[1]["spec"]["template"]["spec"]
        assert pod["containers"][0]["resources"] == {"requests": {"cpu": "8", "memory": "2Gi"}}
        group = pod["securityContext"]["fsGroup"]
        assert f"USER 1001:{group}\n" in (ROOT / "docker/Dockerfile").read_text()

    def test_words_that_other_yaml_readers_take_for_values_are_quoted(self):
        lines = dry_run(*KUBERNETES, "train.py", "1e-5", "y", "0o17").splitlines()
        assert {'- "1e-5"', '- "y"', '- "0o17"'} <= {line.strip() for line in lines}

    def test_a_pods_command_starts_its_node(self):
        manifest = dry_run(*KUBERNETES, "--nodes=3", "--procs-per-node=2", "My Net.py", "--lr", 1)
        command = shlex.split(dry_run(*in_pod(manifest, index=2)[0][2:]))
        expected = {"--nnodes=3", "--node-rank=2", "--master-addr=my-net-0.my-net"}
        assert expected | {"--nproc-per-node=2"} <= set(command)
        assert command[-3:] == ["My Net.py", "--lr", "1"]

    @pytest.mark.parametrize(
        ("condition", "status"), [("Complete", 0), ("Failed", 1), (None, 128 + signal.SIGTERM)]
    )
    def test_it_waits_for_the_job_and_a_signal_deletes_it(self, tmp_path, condition, status):
        record = {"status": {"conditions": [{"type": condition, "status": "True"}]}}
        stand_in = f"""#!/bin/sh
            echo "$2" >> calls
            case $2 in
              create) cat > created ;;
              get) echo '{json.dumps(record)}'; {":" if condition else "kill $PPID"} ;;
            esac"""
        (tmp_path / "kubectl").write_text(stand_in)
        (tmp_path / "kubectl").chmod(0o755)
        words = [*KUBERNETES, "--option=--namespace=mine", "train.py"]
        path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
        ended = run(sys.executable, "-m", "metaopt", "launch", *words, cwd=tmp_path, PATH=path)
        assert ended.returncode == status
        assert (tmp_path / "created").read_text() == dry_run(*words).rstrip()
        calls = (tmp_path / "calls").read_text().split()
        assert calls == ["create", "get", *["delete"] * (condition is None)]


class TestReadyFiles:
    def test_the_manifest_is_what_its_header_says(self):
        lines = (ROOT / "launch/kubernetes.yaml").read_text().splitlines(keepends=True)
        command = shlex.split("".join(line[1:] for line in lines[2:4]))
        assert "".join(lines[4:]) == dry_run(*command[2:])

    def test_the_batch_script_requeues_as_the_generated_one_does(self):
        text = (ROOT / "launch/slurm.sh").read_text()
        assert text.endswith(slurm._BODY)
        assert re.findall("#SBATCH (.*)", text) == ["--cpus-per-task=1", *slurm._REQUEUE_OPTIONS]

    @pytest.mark.parametrize(
        ("words", "expected"),
        [
            (["torchrun-nodes.sh", "a", 2, 1, 4], "--nnodes=2 --node-rank=1 --master-addr=a "),
            (["mpirun-hosts.sh", "hosts"], " a:3,b:1 "),
        ],
    )
    def test_the_scripts_for_several_hosts(self, tmp_path, words, expected):
        (tmp_path / "hosts").write_text("a slots=3\nb:1\n")
        dry = tmp_path / "dry"
        dry.write_text(
            f'#!/bin/sh\nshift 3; exec "{sys.executable}" -m metaopt launch --dry-run "$@"'
        )
        dry.chmod(0o755)
        command = [ROOT / "launch" / words[0], *words[1:], "train.py", "a b"]
        assert expected in output_of(*command, cwd=tmp_path, PYTHON=str(dry))

    def test_the_compose_file_starts_both_nodes(self):
        services = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]
        for rank, service in enumerate(services.values()):
            assert service["entrypoint"][:4] == ["tini", "--", "metaopt", "launch"]
            command = dry_run(*service["entrypoint"][4:], *service["command"])
            assert f"--nnodes=2 --node-rank={rank} --master-addr={next(iter(services))} " in command

    def test_scripts_pass_shellcheck(self, tmp_path):
        batch = tmp_path / "batch.sh"
        batch.write_text(dry_run("--via=slurm", "--gpus", "--set=lars=true", "train.py", "a\nb"))
        scripts = [batch, *ROOT.glob("launch/*.sh"), *ROOT.glob("docker/*.sh")]
        ended = run(os.path.join(os.path.dirname(sys.executable), "shellcheck"), *scripts)
        assert (ended.returncode, ended.stdout) == (0, "")
