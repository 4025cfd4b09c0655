"""Gives a model its final form under a plan, and makes the `Job` that a stack runs on."""

from __future__ import annotations

import functools
from typing import NoReturn

import torch

from metaopt.cluster import Cluster
from metaopt.comm.accelerator import is_accelerator
from metaopt.comm.agreement import together
from metaopt.comm.tensors import broadcast_tensors
from metaopt.errors import MetaoptError
from metaopt.model.blocks import find_blocks
from metaopt.model.names import names_in, shared_buffers
from metaopt.parameters import saved_shares
from metaopt.parameters.initial_values import InitialValues
from metaopt.parameters.link import Link
from metaopt.parameters.loading.files import WeightFiles
from metaopt.parameters.placement import is_dtensor
from metaopt.parameters.remote import drop_remote, give_homes
from metaopt.parameters.shard_set import ShardSet
from metaopt.parameters.table import ParameterTable, all_tensors
from metaopt.planning.plan import Plan
from metaopt.plugin.job import Job
from metaopt.reduce.create import create_reducer
from metaopt.reduce.graph_splitting import split_compiled_graphs
from metaopt.reduce.reducer import Reducer
from metaopt.reduce.settings import ReducerSettings
from metaopt.reduce.window import Window
from metaopt.runtime.composition import note_successors
from metaopt.topology import AXES, MODEL_AXES, Topology


def start(
    cluster: Cluster,
    plan: Plan,
    settings: ReducerSettings,
    table: ParameterTable,
    device: torch.device,
    files: WeightFiles | None = None,
) -> Job:
    """Collective. Give the model its values and its final form, and set up the window."""
    grid = plan.innermost().grid
    seat = cluster.seat if plan.innermost().is_elastic else None
    topology = Topology(
        grid, cluster.process_groups, device, seat and (seat.replica, seat.replicas)
    )
    initial = InitialValues(table, files, topology)
    stays_meta = settings.stage == 3 or grid.size("pipeline", "expert", "tensor") > 1
    tensors = all_tensors(table.model, table.optimizers).values()
    initial.fill([tensor for tensor in tensors if not (tensor.is_meta and stays_meta)])
    untransformed = names_in(table.model)
    _transform(plan, table, topology)
    if (pipeline := topology.collectives("pipeline")).size > 1:
        ranks = {p: rank for m, at in plan.stack for p, rank in m.place_parameters(at).items()}
        give_homes(table, ranks, pipeline)
    is_transformed = pipeline.size > 1 or untransformed.keys() != names_in(table.model).keys()

    reducer = create_reducer(
        plan.strategy.engine, settings, table, initial, cluster=cluster, grid=grid, device=device
    )
    if _gains_from_split_graphs(plan, reducer):
        split_compiled_graphs(table.model, owner=reducer)
    drop_remote(table, reducer.masters, device)
    note_successors(untransformed, table.model)
    link = Link(topology, dict, is_transformed)
    job = job_for(reducer, settings, link, cluster)
    if settings.half_weights:
        link.precise_weights = job.shards.precise_weights
    link.attach(table.model)
    saved_shares.watch(table.model, job.window.group.ranks)
    return job


def job_for(reducer: Reducer, settings: ReducerSettings, link: Link, cluster: Cluster) -> Job:
    """Collective. Lay out the shards of the reducer's parameters, and open the first window."""
    table, topology, device = reducer.table, link.topology, reducer.group.device
    table.watch_model()
    table.on_load = reducer.masters.note_load
    shards = ShardSet(
        table,
        reducer.masters,
        topology,
        reducer.peers.sharers if reducer.peers.sharers.size > 1 else None,
        reducer.expert_peers.sharers if reducer.expert_peers else None,
        keep_whole=settings.keep_whole,
        offload=settings.offload and is_accelerator(device),
    )
    is_only_axis = reducer.group.size == topology.grid.size(*AXES[1:])
    replica = reducer.group if is_only_axis else topology.collectives(*AXES[1:])
    window = Window(reducer, shards, topology, replica)
    job = Job(topology, table, shards, reducer, window, cluster.replay, link)
    job.refresh()
    job.window.accept_parameters()
    return job


def _gains_from_split_graphs(plan: Plan, reducer: Reducer) -> bool:
    """Whether buckets travel during backward, and nothing else parts the model's graph."""
    grid, group = plan.innermost().grid, reducer.group
    is_parted = (
        plan.reducer_settings().stage == 3
        or grid.size(*MODEL_AXES) * grid.size("expert") > 1
        or ("compile" in plan.applied and find_blocks(reducer.table.model))
    )
    return plan.strategy.engine == "native" and group.size > 1 and group.overlaps and not is_parted


def _transform(plan: Plan, table: ParameterTable, topology: Topology) -> None:
    """Collective. Let each member change the model, and have the optimizers follow."""
    for member, context in plan.stack:
        before, buffers = names_in(table.model), set(table.model.buffers())
        with together(topology.collectives(*AXES)), torch.no_grad():
            member.transform_model(table.model, topology, context)
        after = names_in(table.model)
        new = {name: tensor for tensor, name in after.items() if tensor not in before}
        gone = {tensor: name for tensor, name in before.items() if tensor not in after}
        added = [
            *new.values(),
            *(b for b in shared_buffers(table.model).values() if b not in buffers),
        ]
        plain = [tensor for tensor in added if not (tensor.is_meta or is_dtensor(tensor))]
        broadcast_tensors(topology.collectives(*AXES), plain)
        table.rebind({tensor: new.pop(name) for tensor, name in gone.items() if name in new})
        for tensor, name in gone.items():
            if tensor.requires_grad:
                tensor.register_hook(functools.partial(_refuse_gradient, name, member.name))
        for group in table.groups if gone else ():
            group["params"][:] = [tensor for tensor in group["params"] if tensor not in gone]
        for group in table.groups[:1]:
            group["params"] += [tensor for tensor in new.values() if tensor.requires_grad]


def _refuse_gradient(name: str, toggle: str, _: torch.Tensor) -> NoReturn:
    raise MetaoptError(
        f"The loss depends on the {name} from before compose, which {toggle} has replaced. Take "
        "parameters from the model after compose."
    )
