"""Streaming DiLoCo in 4 bits on a very slow link, beside no communication and DDP's bytes.

python benchmarks/run.py streaming
"""

import contenders
import instruments
import step_time
import tables
import torch
from workloads import TRANSFORMER

import metaopt

CONFIGS = {"inner_steps": 100, "fragments": 6, "delay": 12, "comm_dtype": "int4"}


def main() -> None:
    parser = instruments.parser_for(__doc__)
    parser.add_argument("--link", default="10mbit")
    parser.add_argument("--blocks", type=int, default=4)
    args = parser.parse_args()
    torch.set_num_threads(1)
    device, steps = metaopt.init().device, CONFIGS["inner_steps"]
    window = [TRANSFORMER.batch(torch.Generator().manual_seed(metaopt.init().rank), device)]
    ddp, alone = (each(TRANSFORMER.model(device)) for each in (contenders.ddp, contenders.plain))
    ours = contenders.ours(TRANSFORMER.model(device), diloco=True, diloco_configs=CONFIGS)
    for _ in range(instruments.WARM_UP):
        for contender in (ddp, alone, ours):
            contender.step(window)
    ddps = instruments.bytes_sent(lambda: ddp.step(window))
    while (
        ours.optimizer.windows < 2 * steps - 1
    ):  # Empty ones, until every fragment has had a turn.
        ours.optimizer.step()
    ours.optimizer.state_dict()  # It waits for what those have sent.
    step_time.wait_for_link(args.link)

    def block(contender: contenders.Contender, times: list[float]) -> None:
        """All that it sends is applied before it ends."""
        times.append(instruments.timed(lambda: [contender.step(window) for _ in range(steps)]))

    times, sent, waits = {"ours": [], "alone": []}, 0, []
    for _ in range(args.blocks):
        ours.optimizer.stats()
        sent += instruments.bytes_sent(lambda: block(ours, times["ours"]))
        waits.append(1000 * ours.optimizer.stats()["seconds_waiting"] / steps)
        block(alone, times["alone"])
    figures = {
        "ms": {name: [round(ms / steps, 1) for ms in each] for name, each in times.items()},
        "waits": waits,
        "bytes": {"ours": sent / args.blocks / steps, "DDP": ddps},
    }
    instruments.publish(args, figures, tables.streaming)


if __name__ == "__main__":
    main()
