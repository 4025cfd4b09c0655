"""The time of a token at stage 3, inside and outside `generating`, beside a plain model's.

    launch/torchrun.sh 2 benchmarks/generation.py

Every rank generates from prompts of its own, greedily and with its cache. A token's time is that of
a whole call of `generate` over its new tokens. Entering and leaving the block is timed by itself.
"""

import contextlib
from functools import partial

import instruments
import tables
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import metaopt

MODELS = {
    "small": {"vocab_size": 1024, "hidden_size": 64, "num_hidden_layers": 4},
    "larger": {"vocab_size": 8192, "hidden_size": 512, "num_hidden_layers": 8},
}
PLAIN, INSIDE, OUTSIDE, ENTERING = "plain", "inside generating", "outside", "entering and leaving"


def llama(sizes: dict[str, int]) -> LlamaForCausalLM:
    torch.manual_seed(0)
    config = LlamaConfig(
        **sizes,
        intermediate_size=3 * sizes["hidden_size"],
        num_attention_heads=max(sizes["hidden_size"] // 64, 4),
        eos_token_id=None,
    )
    return LlamaForCausalLM(config).to(metaopt.init().device).eval()


def race(sizes: dict[str, int], rows: int, tokens: int, rounds: int) -> dict[str, object]:
    """Collective. Milliseconds in each round, in which the contenders take turns to go first."""
    cluster, plain, model = metaopt.init(), llama(sizes), llama(sizes)
    strategy = metaopt.DistributedStrategy(sharding=True, sharding_configs={"stage": 3})
    model, _ = metaopt.compose(model, torch.optim.AdamW(model.parameters()), strategy)
    generator = torch.Generator().manual_seed(cluster.rank)
    ids = torch.randint(sizes["vocab_size"], (rows, 16), generator=generator).to(cluster.device)
    settings = {"attention_mask": torch.ones_like(ids), "max_new_tokens": tokens, "pad_token_id": 0}
    expected = plain.generate(ids, **settings)

    def token(each: LlamaForCausalLM, block: object = contextlib.nullcontext) -> float:
        found = []
        with block(each):
            ms = instruments.timed(lambda: found.append(each.generate(ids, **settings)))
        if not found[0].equal(expected):
            raise SystemExit("The sharded model has generated other tokens than the plain one.")
        return ms / tokens

    def enter_and_leave() -> None:
        with metaopt.generating(model):
            pass

    calls = {
        PLAIN: partial(token, plain),
        INSIDE: partial(token, model, metaopt.generating),
        OUTSIDE: partial(token, model),
        ENTERING: partial(instruments.timed, enter_and_leave),
    }
    times: dict[str, list[float]] = {name: [] for name in calls}
    for number in range(instruments.WARM_UP + rounds):
        for name in list(calls)[:: 1 if number % 2 else -1]:
            times[name].append(round(calls[name](), 3))
    return {
        "parameters": plain.num_parameters(),
        "ms": {name: each[instruments.WARM_UP :] for name, each in times.items()},
    }


def main() -> None:
    parser = instruments.parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    args = parser.parse_args()
    figures = {
        name: race(MODELS[name], args.rows, args.tokens, args.rounds) for name in args.models
    }
    instruments.publish(args, figures, tables.generation)


if __name__ == "__main__":
    main()
