"""The bytes that cross the link between two hosts in an update, beside those of DDP's ring.

python benchmarks/run.py crossing
"""

from functools import partial

import contenders
import instruments
import tables
import torch
from torch import nn

import metaopt

WIDTH, DEPTH = 512, 8
NAMES = ["DDP", *map(contenders.our_name, range(4)), "FSDP2 stage 3"]
BUILDERS = {name: contenders.EVERYONE[name] for name in NAMES} | {
    "metaopt localsgd, a meeting": partial(contenders.ours, localsgd=True)
}


def megabytes(build: contenders.Builder) -> float:
    device = metaopt.init().device
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, device=device) for _ in range(DEPTH)))
    batch = torch.ones(2, WIDTH, device=device), torch.zeros(2, dtype=torch.long, device=device)
    step = partial(build(model).step, [batch])
    for _ in range(instruments.WARM_UP):
        step()
    return instruments.bytes_sent(step) / 1e6


def main() -> None:
    args = instruments.parser_for(__doc__).parse_args()
    figures = {name: megabytes(build) for name, build in BUILDERS.items()}
    instruments.publish(args, figures, tables.crossing)


if __name__ == "__main__":
    main()
