"""Fine-tune a language model from the Hugging Face hub on the lines of a text file.

    launch/torchrun.sh 2 examples/finetune.py notes.txt --output tuned
    launch/torchrun.sh 2 examples/finetune.py notes.txt --lora 8 --lr 1e-3 --output adapter

No rank ever holds the whole model. docs/large-models.md walks through it.
"""

import argparse
from pathlib import Path

import peft
import resuming
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import metaopt

PADDING = -100  # The label that cross_entropy leaves out.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="UTF-8 text, one example to a line")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--output", type=Path, help="where to export the result")
    parser.add_argument("--lora", type=int, default=0, metavar="RANK", help="0 trains all weights")
    parser.add_argument("--prompt", action="append", help="to continue at the end; may repeat")
    parser.add_argument("--stage", type=int, choices=range(4), default=3, help="0 does not shard")
    parser.add_argument("--engine", choices=["native", "deepspeed"], default="native")
    parser.add_argument("--bfloat16", action="store_true", help="keep the weights in bfloat16")
    parser.add_argument("--recompute", action="store_true", help="keep fewer activations")
    parser.add_argument("--batch", type=int, default=4, help="lines in one rank's micro-batch")
    parser.add_argument("--k-steps", type=int, default=2, help="micro-batches in an update")
    parser.add_argument("--max-tokens", type=int, default=128, help="longer lines are split")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--dropout", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--save-every", type=int, default=100, metavar="UPDATES")
    resuming.add_argument(parser)
    args = parser.parse_args()
    if min(args.batch, args.k_steps, args.epochs, args.save_every, args.max_tokens - 1) < 1:
        parser.error("counts must be 1 or more, and --max-tokens 2 or more")
    if args.lora < 0 or "" in (args.prompt or ()):
        parser.error("--lora must be 0 or more, and a --prompt must have some text")
    return args


def read_examples(path: Path, tokenizer, max_tokens: int) -> list[torch.Tensor]:
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"error: {path} can't be read as UTF-8 text: {error}") from None
    if not (lines := [line for line in map(str.strip, text.splitlines()) if line]):
        raise SystemExit(f"error: {path} has no text.")
    rows = [torch.tensor([*ids, tokenizer.eos_token_id]) for ids in tokenizer(lines).input_ids]
    return [piece for row in rows for piece in row.split(max_tokens) if len(piece) > 1]


def pad(rows: list[torch.Tensor]) -> torch.Tensor:
    return pad_sequence(rows, batch_first=True, padding_value=PADDING)


def blank_model(args: argparse.Namespace) -> torch.nn.Module:
    """On the meta device, so it takes no memory until `compose` loads each rank's part."""
    config = AutoConfig.from_pretrained(args.model)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    if args.lora:
        lora = peft.LoraConfig(r=args.lora, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, lora)
    return model.train(args.dropout)


def strategy_for(args: argparse.Namespace, ranks: int) -> metaopt.DistributedStrategy:
    return metaopt.DistributedStrategy(
        engine=args.engine,
        sharding=args.stage > 0 and ranks > 1,
        sharding_configs={"stage": max(args.stage, 1)},
        amp=args.bfloat16,
        amp_configs={"dtype": "bfloat16", "mode": "master"},
        recompute=args.recompute,
        gradient_accumulation=True,
        gradient_accumulation_configs={"k_steps": args.k_steps},
        gradient_clip=True,
    )


def continued(model, tokenizer, prompt: str) -> str:
    """Collective at stage 3, where the ranks gather each block's weights together."""
    inputs = tokenizer(prompt, return_tensors="pt").to(metaopt.init().device)
    settings = {"max_new_tokens": 20, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    tokens = model.eval().generate(**inputs, **settings)
    return tokenizer.decode(tokens[0], skip_special_tokens=True)


def main() -> None:
    args = parse_arguments()
    checkpoints = resuming.checkpoints_in(args.checkpoints, frozen=False)
    cluster = metaopt.init(handle_signals=checkpoints is not None)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    examples = read_examples(args.text, tokenizer, args.max_tokens)

    model = blank_model(args)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=args.lr, fused=True)
    strategy = strategy_for(args, cluster.world_size)
    model, optimizer = metaopt.compose(model, optimizer, strategy, weights=args.model)
    cluster.print(optimizer.plan)

    window = []  # (sum of losses, tokens) for each of this rank's micro-batches

    def report() -> None:
        total, tokens = map(sum, zip(*window, strict=True))
        loss = cluster.mean(total / max(tokens, 1), weight=tokens)
        cluster.print(f"update {optimizer.updates}: loss {loss:.5f}")
        window.clear()

    sampler = cluster.sampler(examples)
    loader = DataLoader(examples, args.batch, sampler=sampler, collate_fn=pad)
    if checkpoints:
        checkpoints.resume(model, optimizer)
    for _ in range(sampler.epoch, args.epochs):
        for rows in cluster.iterate(loader):
            rows = rows.to(cluster.device)
            inputs, labels = rows[:, :-1].clamp(min=0), rows[:, 1:]
            logits = model(inputs, use_cache=False).logits
            loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=PADDING)
            # Lines differ in length, so a micro-batch counts by its tokens.
            tokens = 0 if cluster.replaying else int((labels != PADDING).sum())
            window.append((loss.item() * tokens, tokens))
            if optimizer.minimize(loss, weight=tokens).reason == "accumulating":
                continue
            report()
            if checkpoints and (optimizer.should_stop or optimizer.windows % args.save_every == 0):
                checkpoints.save(model, optimizer)
            if optimizer.should_stop:
                return
        optimizer.flush()
        if window:
            report()
        if checkpoints:
            checkpoints.save(model, optimizer)

    if args.output:
        metaopt.save_pretrained(model, args.output)
        if cluster.is_main:
            tokenizer.save_pretrained(args.output)
            print(f"exported to {args.output}")
    for prompt in args.prompt or ():
        cluster.print(continued(model, tokenizer, prompt))


if __name__ == "__main__":
    main()
