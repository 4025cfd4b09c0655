"""The digits example's held-out accuracy under each toggle.

launch/torchrun.sh 2 benchmarks/accuracy.py
"""

import sys
from pathlib import Path

import instruments
import tables

import metaopt

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import digits

# The run has 660 updates and 9,610 parameters, so with their defaults several would never act.
TOGGLES = {
    "data_parallel": {},
    "lamb": {},
    "recompute": {},
    "localsgd": {"k_steps": 8},
    "adaptive_localsgd": {"init_k_steps": 8},
    "diloco": {"inner_steps": 20},
    "fp16_allreduce": {},
    "powersgd": {"start_step": 10},
    "dgc": {"min_numel": 1000, "sparsity": [0.75, 0.9375, 0.984, 0.999], "rampup_step": 44},
    "ema": {"decay": 0.99},
    "asp": {},
    "qat": {},
}


def accuracy(name: str, configs: dict) -> float:
    fields = {name: True, f"{name}_configs": configs}
    return digits.fit(
        metaopt.DistributedStrategy(strict=True, **fields), digits.parse_arguments([])
    )


def main() -> None:
    args = instruments.parser_for(__doc__).parse_args()
    figures = {name: {"configs": c, "accuracy": accuracy(name, c)} for name, c in TOGGLES.items()}
    instruments.publish(args, figures, tables.accuracy)


if __name__ == "__main__":
    main()
