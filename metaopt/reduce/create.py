"""Chooses an engine, and starts it on a model whose ranks all hold the same values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from metaopt.cluster import Cluster
from metaopt.comm.backends.shm_buffer import LEAST_BYTES
from metaopt.comm.order_check import RollCall
from metaopt.comm.process_groups import subdivide
from metaopt.model.blocks import find_units
from metaopt.parameters.initial_values import FirstValues, WeightFiles
from metaopt.parameters.master_weights import HalfPrecision, Halving, link
from metaopt.parameters.table import Parameters
from metaopt.reduce.base import Engine
from metaopt.reduce.data_parallel import DataParallelEngine
from metaopt.reduce.deepspeed import DeepSpeedEngine, PartitionedDeepSpeedEngine
from metaopt.reduce.local import LocalEngine
from metaopt.reduce.sharded import ShardedEngine, ShardedGradientEngine

BUCKET_MB = 16.0


@dataclass(frozen=True, kw_only=True)
class Parallelism:
    """What a stack asks of an engine."""

    stage: int = 0
    degree: int = 1
    """Ranks that share out one copy."""
    bucket_mb: float = BUCKET_MB
    keep_whole: bool = False
    offload: bool = False
    wrap: Sequence[str] = ()
    reshard_after_forward: bool = True
    wire: torch.dtype | None = None
    """A half-precision dtype in which all gradients travel."""
    half: HalfPrecision | None = None

    def zero_config(self) -> dict[str, object]:
        """The same, in DeepSpeed's words. It counts buckets in elements."""
        elements = max(int(self.bucket_mb * 2**20) // 8 * 2, 2)
        return {"stage": self.stage, "reduce_bucket_size": elements}


def create_engine(
    name: str,
    wanted: Parallelism,
    *,
    cluster: Cluster,
    replicas: Sequence[Sequence[int]],
    device: torch.device,
    parameters: Parameters,
    files: WeightFiles | None,
) -> Engine:
    """Collective."""
    first = FirstValues(
        parameters.model, files, cluster._groups.shared([range(cluster.world_size)], device)
    )
    halving = Halving(parameters.model, wanted.half)
    if wanted.stage < 3 or name == "deepspeed":
        first.fill(list(parameters.all_tensors().values()))
        halving.cast(parameters.model.parameters())
    bulky = sum(p.nbytes for p in parameters.model.parameters()) > LEAST_BYTES
    # DeepSpeed does the sending on groups of its own, and at stage 3 never lets go of a model.
    if name == "deepspeed":
        group = cluster._groups.shared(replicas, device)
    else:
        group = cluster._groups.private(replicas, device, bulky)

    engine: Engine
    if name == "deepspeed" and wanted.stage < 2:
        engine = DeepSpeedEngine(parameters, group, cluster, wanted.zero_config())
    elif name == "deepspeed":
        engine = PartitionedDeepSpeedEngine(parameters, group, cluster, wanted.zero_config())
        engine.call_the_roll(group)
    elif group.size == 1:
        engine = LocalEngine(parameters, group, halving)
    elif wanted.stage == 0:
        engine = DataParallelEngine(parameters, group, halving, wanted.bucket_mb, wanted.wire)
    else:
        sharers, copies = subdivide(replicas, wanted.degree)
        sharing = (
            group
            if wanted.degree == group.size
            else cluster._groups.private(sharers, device, bulky)
        )
        groups = sharing, cluster._groups.private(copies, device)
        arguments = (parameters, group, halving, wanted.bucket_mb, wanted.wire, *groups)
        if wanted.stage < 3:
            kind = ShardedEngine if wanted.stage == 1 else ShardedGradientEngine
            engine = kind(*arguments, keep_whole=wanted.keep_whole)
        else:
            from metaopt.reduce import fully_sharded  # Importing FSDP takes a second.

            engine = fully_sharded.FullyShardedEngine(*arguments)
            engine.scatter(
                find_units(parameters.model, wanted.wrap),
                first,
                RollCall(cluster._groups.private(replicas, device), fully_sharded.REMEDY),
                cluster._groups.shared(sharers, device),
                wanted.reshard_after_forward,
            )
    engine.offloads = wanted.offload and device.type != "cpu"
    engine.refresh()
    engine.accept_layout()
    if wanted.half is not None:
        link(parameters.model, engine.precise_weights)
    return engine
