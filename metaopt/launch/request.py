"""Turns the arguments of `metaopt launch` into a `LaunchSpec`, or says what is wrong with them."""

from __future__ import annotations

import argparse
import os
import re
from dataclasses import replace
from pathlib import Path

from metaopt.errors import ClusterError
from metaopt.launch.hostfile import Host, read_hostfile
from metaopt.launch.job import LaunchSpec
from metaopt.launch.nesting import as_part_of_outer_job
from metaopt.options import job_key

_STRATEGY = "METAOPT_STRATEGY"

_ONLY_VIA = {
    "hostfile": ("torchrun", "mpirun"),
    "ssh": ("torchrun", "mpirun"),
    "node_rank": ("torchrun",),
    "master_addr": ("torchrun",),
    "master_port": ("torchrun", "kubernetes"),
    "max_restarts": ("torchrun", "kubernetes"),
    "cpus_per_proc": ("slurm", "kubernetes"),
    "gpus": ("slurm", "kubernetes"),
    "detach": ("slurm", "kubernetes"),
    "image": ("kubernetes",),
    "volume": ("kubernetes",),
}


def job_from(args: argparse.Namespace) -> LaunchSpec:
    for flag, vias in _ONLY_VIA.items():
        is_replicas = flag == "max_restarts" and args.via == "slurm" and args.replicas
        is_replicas = is_replicas and args.replica is None
        if getattr(args, flag) is not None and args.via not in vias and not is_replicas:
            raise ClusterError(
                f"--{flag.replace('_', '-')} is for --via {' or '.join(vias)}, not {args.via}."
            )
    script, *arguments = _command(args)
    hosts = _hosts(args) if args.hostfile else []
    nodes = len(hosts) or args.nodes or 1
    if args.node_rank is not None and (hosts or args.node_rank >= nodes):
        raise ClusterError(
            f"--node-rank goes with no --hostfile, and must be below --nodes, which is {nodes}."
        )
    job = LaunchSpec(
        script=script,
        arguments=arguments,
        is_module=args.module,
        name=_name(args.name, script if args.module else Path(script).stem),
        nodes=nodes,
        procs_per_node=1 if hosts else _procs_per_node(args),
        hosts=hosts,
        environment=_environment(args),
        options=args.option,
        max_restarts=args.max_restarts,
        node_rank=args.node_rank,
        master_addr=args.master_addr,
        master_port=args.master_port,
        ssh=args.ssh,
        cpus_per_proc=args.cpus_per_proc,
        gpus=bool(args.gpus),
        detach=bool(args.detach),
        image=args.image,
        volumes=args.volume or (),
    )
    if args.replicas or args.replica is not None or args.lighthouse:
        return _with_replicas(job, args)
    return as_part_of_outer_job(job, args)


def _with_replicas(job: LaunchSpec, args: argparse.Namespace) -> LaunchSpec:
    from metaopt.cluster.seat import checked_address

    lighthouse = args.lighthouse and checked_address("--lighthouse", args.lighthouse)
    job = replace(job, replicas=args.replicas, replica=args.replica, lighthouse=lighthouse)
    if args.replicas is None:
        raise ClusterError("--replica and --lighthouse need --replicas, the most there can be.")
    if lighthouse and not args.dry_run:
        job_key.key_in(os.environ)
    if args.replica is not None:
        if args.replica >= args.replicas or not lighthouse:
            raise ClusterError(
                f"--replica must be below --replicas, which is {args.replicas}, and needs the "
                "--lighthouse at which it meets the others."
            )
        job = replace(job, environment=job.replica_environment(args.replica, lighthouse))
        if args.via in ("slurm", "kubernetes"):  # To them it is a job like any other.
            return replace(job, replicas=None)
    elif args.via == "mpirun" or (args.via == "torchrun" and (job.hosts or job.nodes > 1)):
        raise ClusterError(
            "Between hosts, start metaopt lighthouse, and then each replica with a command of its "
            "own that has --replica and --lighthouse. Or use --via slurm or --via kubernetes."
        )
    elif args.via == "torchrun" and not args.procs_per_node:
        job = replace(job, procs_per_node=max(1, job.procs_per_node // args.replicas))
    return job


def _command(args: argparse.Namespace) -> list[str]:
    words: list[str] = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not words:
        raise ClusterError("Name the script to launch: metaopt launch [OPTION...] train.py ARGS")
    script = words[0]
    if args.module:
        if not all(part.isidentifier() for part in script.split(".")):
            raise ClusterError(f"{script!r} is not the name of a module.")
    # A pod has files of its own, and a dry run may be meant for another machine.
    elif args.via != "kubernetes" and not args.dry_run and not os.path.exists(script):
        raise ClusterError(f"{script!r}: no such script.")
    return [f"./{script}" if script.startswith("-") else script, *words[1:]]


def _hosts(args: argparse.Namespace) -> list[Host]:
    hosts = read_hostfile(args.hostfile)
    if args.nodes and args.nodes > len(hosts):
        raise ClusterError(f"--nodes is {args.nodes}, but {args.hostfile} names {len(hosts)}.")
    hosts, wanted = hosts[: args.nodes], args.procs_per_node
    for host in hosts:
        if wanted and host.slots and wanted > host.slots:
            raise ClusterError(
                f"--procs-per-node is {wanted}, but {args.hostfile} gives {host.name} only "
                f"{host.slots}."
            )
    return [replace(host, slots=wanted or host.slots or _procs_per_node(args)) for host in hosts]


def _procs_per_node(args: argparse.Namespace) -> int:
    if args.procs_per_node or args.via in ("slurm", "kubernetes"):
        return int(args.procs_per_node or 1)
    import torch

    return max(1, torch.cuda.device_count())


def _name(given: str | None, stem: str) -> str:
    if given is None:
        return (
            re.sub(r"^[^a-z]+", "", re.sub(r"[^a-z0-9]+", "-", stem.lower()))[:40].strip("-")
            or "job"
        )
    if not re.fullmatch(r"\w[\w.-]{0,127}", given, re.ASCII):
        raise ClusterError(
            f"--name takes up to 128 letters, digits, dots, dashes and underscores, but got "
            f"{given!r:.80}."
        )
    return given


def _environment(args: argparse.Namespace) -> dict[str, str]:
    environment = {}
    for setting in args.env:
        name, equals, value = setting.partition("=")
        if not (name.isascii() and name.isidentifier() and (equals or name in os.environ)):
            raise ClusterError(
                f"--env takes NAME=VALUE, or the name of a variable that is set, but got {name!r}."
            )
        if name == job_key.VARIABLE:
            raise ClusterError(
                f"--env would show {name} in a command line or a script. Set it in your "
                "environment, from where it reaches the replicas unseen."
            )
        if name == _STRATEGY:
            raise ClusterError(f"Give the strategy with --strategy, not with --env {name}.")
        environment[name] = value if equals else os.environ[name]
    if args.strategy is not None or args.set or os.environ.get(_STRATEGY, "").strip():
        from metaopt.launch.handover import strategy_text

        environment[_STRATEGY] = strategy_text(args.strategy, args.set)
    return environment
