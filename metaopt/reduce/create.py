"""Chooses a reducer, and gives the model the form that it needs."""

from __future__ import annotations

import torch

from metaopt.cluster import Cluster
from metaopt.comm.backends.shm_buffer import LEAST_BYTES
from metaopt.model.blocks import find_units
from metaopt.parameters.initial_values import InitialValues
from metaopt.parameters.master_weights import MasterWeights
from metaopt.parameters.table import ParameterTable, all_tensors
from metaopt.reduce.data_parallel import DataParallelReducer
from metaopt.reduce.deepspeed import DeepSpeedReducer, PartitionedDeepSpeedReducer
from metaopt.reduce.local import LocalReducer
from metaopt.reduce.reducer import Reducer
from metaopt.reduce.settings import ReducerSettings
from metaopt.reduce.sharded import Stage1Reducer, Stage2Reducer
from metaopt.topology import Grid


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
    model, groups, data = table.model, cluster._groups, grid.partition("data")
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

    bulky = sum(p.nbytes for p in model.parameters()) > LEAST_BYTES
    group = groups.private(data, device, bulky)
    if group.size == 1:
        return LocalReducer(table, masters, group)
    if settings.stage == 0:
        return DataParallelReducer(table, masters, group, settings)

    runs, places = grid.subdivide_data(settings.degree)
    shard_group = group if settings.degree == group.size else groups.private(runs, device, bulky)
    arguments = (table, masters, group, settings, shard_group, groups.private(places, device))
    if settings.stage < 3:
        return (Stage1Reducer if settings.stage == 1 else Stage2Reducer)(*arguments)

    from metaopt.reduce.fully_sharded import Stage3Reducer  # Importing DTensor takes a second.

    reducer = Stage3Reducer(*arguments)
    reducer.shard_model(initial, groups, grid)
    return reducer
