"""The planner's speed, and its bytes for the clusters to which the report projects.

launch/python.sh benchmarks/planning.py
"""

import time

import instruments
import tables
import torch
from torch import nn
from workloads import transformer

import metaopt
from metaopt.runtime.planner import forecast

RANKS, PER_NODE = (8, 64, 1024), 8
STRATEGIES = {
    "data parallel": {},
    "stage 1": {"sharding": True},
    "stage 3 inside nodes": {
        "sharding": True,
        "sharding_configs": {"stage": 3, "sharding_degree": PER_NODE},
    },
    "stage 1, `diloco` between nodes": {
        "sharding": True,
        "diloco": True,
        "diloco_configs": {"replica_size": "node"},
    },
}


def plan(model: nn.Module, fields: dict, ranks: int) -> dict:
    return forecast(
        model,
        [torch.optim.AdamW(model.parameters())],
        metaopt.DistributedStrategy(**fields),
        hosts=[str(rank // PER_NODE) for rank in range(ranks)],
        device_type="cpu",
    ).to_dict()


def sent(model: nn.Module, fields: dict, ranks: int) -> list[float]:
    """Megabytes that a rank sends for an update, inside its node and to others."""
    kinds = plan(model, fields, ranks)["sent_per_rank_and_update"].values()
    return [sum(each[side] for each in kinds) / 1e6 for side in ("inside_nodes", "between_nodes")]


def main() -> None:
    args = instruments.parser_for(__doc__).parse_args()
    with torch.device("meta"):
        model = transformer()
    traffic = {
        name: {ranks: sent(model, fields, ranks) for ranks in RANKS}
        for name, fields in STRATEGIES.items()
    }
    start = time.perf_counter()
    with torch.device("meta"):
        model = transformer(width=8192, inner=37000, depth=80)
    large = plan(model, {"sharding": True, "sharding_configs": {"stage": 3}}, RANKS[-1])
    figures = {"per_node": PER_NODE, "traffic": traffic, "seconds": time.perf_counter() - start}
    figures |= {"parameters": large["trainable_parameters"], "ranks": large["ranks"]}
    instruments.publish(args, figures, tables.planning)


if __name__ == "__main__":
    main()
