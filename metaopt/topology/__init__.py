"""The axes of a job, and the ranks along each."""

from metaopt.topology.grid import AXES, DATA_AXES, MODEL_AXES, STAGE_AXES, Grid
from metaopt.topology.topology import Topology

__all__ = ["AXES", "DATA_AXES", "MODEL_AXES", "STAGE_AXES", "Grid", "Topology"]
