"""`metaopt launch`."""

import argparse
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

from metaopt.cli import Commands


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser(
        "launch",
        help="start a script on one machine or on a cluster",
        usage="%(prog)s [OPTION...] SCRIPT [ARGUMENT...]",
        description="Check a strategy, then start a script that reads it with "
        "DistributedStrategy.from_env(). What follows the script's name is the script's.",
        allow_abbrev=False,
    )
    parser.set_defaults(run=_launch)
    add = parser.add_argument
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    add("--strategy", metavar="FILE_OR_PRESET")
    add(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="change the strategy: sharding=true, sharding.stage=2",
    )
    add("--via", choices=["torchrun", "mpirun", "slurm", "kubernetes"], default="torchrun")
    add("--nodes", type=_number(1), metavar="N", help="default: the hostfile's hosts, or 1")
    add(
        "--procs-per-node",
        type=_number(1),
        metavar="N",
        help="default: the hostfile's slots, or this machine's GPUs, or 1",
    )
    add("--dry-run", action="store_true", help="print the command, batch script or manifest")
    add("-m", "--module", action="store_true", help="SCRIPT is a module, as for python -m")
    add("--name", help="the job's name. Default: the script's")
    add("--env", action="append", default=[], metavar="NAME[=VALUE]", help="for every rank")
    add(
        "--option",
        action="append",
        default=[],
        metavar="WORD",
        help="for torchrun, mpirun, sbatch or kubectl, such as --option=--time=60",
    )
    add("--max-restarts", type=_number(0), metavar="N", help="default: 0, and 3 on Kubernetes")

    add = parser.add_argument_group("hosts that you can log in to").add_argument
    add("--hostfile", type=Path, metavar="FILE", help="as for Open MPI, MPICH or DeepSpeed")
    add("--ssh", metavar="PROGRAM", help="what starts a command on another host. Default: ssh")
    add("--node-rank", type=_number(0), metavar="N", help="with no hostfile: this node's number")
    add("--master-addr", metavar="HOST", help="node 0, as the other nodes know it")
    add("--master-port", type=_number(1, 65535), metavar="PORT")
    add("--signals-from-stdin", action="store_true", help=argparse.SUPPRESS)

    add = parser.add_argument_group("elastic jobs").add_argument
    add("--replicas", type=_number(1, 1024), metavar="N", help="each of --nodes × --procs-per-node")
    add("--replica", type=_number(0), metavar="I", help="start only this one")
    add("--lighthouse", metavar="HOST:PORT", help="one that is running. Default: start one")

    add = parser.add_argument_group("Slurm and Kubernetes").add_argument
    add("--cpus-per-proc", type=_number(1), metavar="N", help="default: 1, and 3 with --gpus")
    add("--gpus", action="store_true", default=None, help="ask for a GPU for each rank")
    add("--detach", action="store_true", default=None, help="submit the job and return")
    add("--image", help="the pods' image, which holds metaopt and the script")
    add("--volume", action="append", metavar="CLAIM:PATH", help="a volume that all pods mount")


def _number(low: int, high: int = 1 << 20) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}, but is {text}")
        return int(text)

    return number


def _launch(args: argparse.Namespace) -> int:
    from metaopt.launch import request, ssh

    if args.signals_from_stdin:
        ssh.take_signals_from_stdin()
    job = request.job_from(args)
    name = "ssh" if args.via == "torchrun" and job.hosts else args.via
    if name == "torchrun" and job.replicas and job.nodes == 1:
        name = "replicas"
    via = importlib.import_module(f"metaopt.launch.{'nesting' if job.is_one_rank else name}")
    if not args.dry_run:
        return int(via.run(job))
    sys.stdout.buffer.write(os.fsencode(via.describe(job) + "\n"))
    return 0
