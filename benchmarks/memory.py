"""Memory that a rank holds between updates and at its peak, beside the peers'.

    launch/torchrun.sh 2 benchmarks/memory.py

On a CPU it needs Linux and glibc, and also counts Python's objects and what a backend holds.
"""

import contenders
import instruments
import tables
import torch
from workloads import TRANSFORMER

import metaopt

UPDATES = 5
"""DDP makes its buckets anew in the third, and they are not resident until it fills them."""


def measure(build: contenders.Builder, alive: list) -> dict[str, float]:
    """Megabytes held after the last update, and the most held during it.

    All that is built stays `alive`, since memory that is freed late would flatter the next one.
    """
    device = metaopt.init().device
    window = [TRANSFORMER.batch(torch.Generator(), device)]
    for updates in (1, UPDATES):  # The first one pays for imports and caches.
        before, _ = instruments.held_and_peak()
        alive.append(build(TRANSFORMER.model(device)))
        for _ in range(updates):
            alive[-1].step(window)
            instruments.settle()
            held, peak = instruments.held_and_peak()
    held, peak = instruments.most_of_any_rank(held - before, peak - before)
    return {"held": held, "peak": peak}


def main() -> None:
    parser = instruments.parser_for(__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of contenders' names")
    args = parser.parse_args()
    instruments.return_freed_memory_at_once()

    alive = []
    figures = {
        name: measure(build, alive)
        for name, build in contenders.EVERYONE.items()
        if any(part in name for part in args.only)
    }
    instruments.publish(args, figures, tables.memory)


if __name__ == "__main__":
    main()
