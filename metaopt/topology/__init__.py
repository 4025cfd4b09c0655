"""The axes of a job, and the ranks along each."""

from metaopt.topology.grid import AXES, MODEL_AXES, Grid
from metaopt.topology.topology import Topology

__all__ = ["AXES", "MODEL_AXES", "Grid", "Topology"]
