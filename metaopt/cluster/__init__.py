"""Joins the job that a launcher started, and helps its ranks work together."""

from metaopt.cluster.cluster import Cluster
from metaopt.cluster.join import init

__all__ = ["Cluster", "init"]
