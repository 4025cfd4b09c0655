"""Chooses a reducer, and gives the model the form that it needs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import torch

from metaopt.cluster import Cluster
from metaopt.comm.backends.shm_buffer import LEAST_BYTES
from metaopt.comm.process_groups import ProcessGroups
from metaopt.model.blocks import find_units
from metaopt.parameters.initial_values import InitialValues
from metaopt.parameters.master_weights import MasterWeights
from metaopt.parameters.table import ParameterTable, all_tensors
from metaopt.reduce.data_parallel import DataParallelReducer
from metaopt.reduce.deepspeed import DeepSpeedReducer, PartitionedDeepSpeedReducer
from metaopt.reduce.local import LocalReducer
from metaopt.reduce.reducer import Peers, Reducer
from metaopt.reduce.settings import ReducerSettings
from metaopt.reduce.sharded import Stage1Reducer, Stage2Reducer
from metaopt.topology import DATA_AXES, Grid


def create_reducer(
    engine: str,
    settings: ReducerSettings,
    table: ParameterTable,
    initial: InitialValues,
    *,
    cluster: Cluster,
    grid: Grid,
    device: torch.device,
) -> Reducer:
    """Collective. Tensors that are still on the meta device get their values from `initial`."""
    model, groups, data = table.model, cluster.process_groups, grid.partition("data")
    masters = MasterWeights(model, settings.half_weights)
    if settings.stage < 3 or engine == "deepspeed":
        for tensors in [unit.parameters for unit in find_units(model)]:
            initial.fill_meta(tensors)
        initial.fill_meta(all_tensors(model, table.optimizers).values())
        masters.cast(model.parameters())

    if engine == "deepspeed":
        # It does the sending on groups of its own, and at stage 3 never lets go of a model.
        kind = DeepSpeedReducer if settings.stage < 2 else PartitionedDeepSpeedReducer
        return kind(table, masters, groups.shared(data, device), settings, cluster.local_rank)

    reducer = native_reducer(settings, table, masters, groups, grid, device)
    if reducer.gathers_in_backward:
        cast(Any, reducer).shard_model(initial, groups, grid)
    return reducer


def native_reducer(
    settings: ReducerSettings,
    table: ParameterTable,
    masters: MasterWeights,
    groups: ProcessGroups,
    grid: Grid,
    device: torch.device,
    gatherer: Any = None,
) -> Reducer:
    """Collective. It leaves the model as it is. With a `gatherer`, that is sharded already."""
    bulky = sum(p.nbytes for p in table.model.parameters()) > LEAST_BYTES
    peers = _make_peers(groups, grid, DATA_AXES, settings.degree, device, bulky)
    if peers.group.size == 1:
        return LocalReducer(table, masters, peers.group)
    expert_peers = None
    if grid.size("expert") > 1:
        degree = grid.expert_degree(settings.degree)
        expert_peers = _make_peers(groups, grid, ["expert_data"], degree, device, bulky)
    arguments = (table, masters, settings, peers, expert_peers)
    if settings.stage < 3:
        return (DataParallelReducer, Stage1Reducer, Stage2Reducer)[settings.stage](*arguments)

    from metaopt.reduce.fully_sharded import Stage3Reducer  # Importing DTensor takes a second.

    reducer = Stage3Reducer(*arguments)
    if gatherer is not None:
        reducer.use_gatherer(gatherer)
    return reducer


def _make_peers(
    groups: ProcessGroups,
    grid: Grid,
    axes: Sequence[str],
    degree: int,
    device: torch.device,
    bulky: bool,
) -> Peers:
    group = groups.private(grid.partition(*axes), device, bulky)
    if degree == 1:
        return Peers.unsharded(group)
    runs, places = grid.subdivide(degree, axes)
    sharers = group if degree == group.size else groups.private(runs, device, bulky)
    return Peers(group, sharers, groups.private(places, device))
