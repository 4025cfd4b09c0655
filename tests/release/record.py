"""What the tests of the first release run, and the program that recorded the release's answers.

With commit 48a0b28 checked out in RELEASE, this writes `interface.json` and `runs.tar.xz`:

    PYTHONPATH=RELEASE torchrun --nproc-per-node 2 tests/release/record.py tests/fixtures/release-1

The files stand for what users hold, so they are never recorded again with a later version.
"""

import contextlib
import copy
import inspect
import io
import json
import pkgutil
import re
import sys
import tarfile
import warnings
from pathlib import Path

import torch
from torch import nn

import metaopt
from metaopt import cli

STEPS = 12


def toggle(name, **configs):
    return {name: True, f"{name}_configs": configs}


def stage(number):
    buckets = {"bucket_mb": 200 / 2**20}
    if number == 0:
        return {"data_parallel_configs": buckets}
    return toggle("sharding", stage=number, **buckets)


WINDOW = toggle("gradient_accumulation", k_steps=3)
MASTER = toggle("amp", mode="master")
POWERSGD = toggle("powersgd", start_step=1)
RUNS = {
    # The strategy, and the micro-batches that came before the save.
    **{f"stage{n}": (stage(n), 4) for n in range(4)},
    **{f"stage{n}-in-a-window": (stage(n) | WINDOW, 5) for n in range(4)},
    "stage0-master": (stage(0) | MASTER, 4),
    "stage2-master-in-a-window": (stage(2) | MASTER | WINDOW, 5),
    "stage3-master": (stage(3) | MASTER, 4),
    "bmuf-ema": (toggle("bmuf", global_sync_iter=3) | toggle("ema", decay=0.8), 4),
    "powersgd": (stage(0) | POWERSGD, 4),
    "stage1-powersgd-in-a-window": (stage(1) | POWERSGD | WINDOW, 8),
}


def network():
    return nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 3, bias=False))


def loss_of(model, step, rank):
    generator = torch.Generator().manual_seed(100 * step + rank)
    rows = torch.randn(2 + (step + 2 * rank) % 4, 9, generator=generator, dtype=torch.float64)
    x, y = rows.to(next(model.parameters()).dtype).split([6, 3], dim=1)
    return (model(x) - y).square().mean(), len(y)


def start(name, seed=0):
    torch.manual_seed(seed)
    model = network() if "master" in name else network().double()
    # With a large eps, a rounding error in a small gradient does not turn into a whole step.
    adamw = torch.optim.AdamW(model.parameters(), lr=0.05, eps=0.1)
    model, optimizer = metaopt.compose(model, adamw, metaopt.DistributedStrategy(**RUNS[name][0]))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * STEPS)
    return model, optimizer, optimizer.wrap_scheduler(scheduler)


def train(model, optimizer, scheduler, steps):
    for step in steps:
        optimizer.minimize(*loss_of(model, step, metaopt.init().rank))
        scheduler.step()


def observe(model, optimizer, scheduler):
    """All that a user can read of a run."""
    seen = {
        "weights": metaopt.full_state_dict(model),
        "counts": [optimizer.updates, optimizer.windows, scheduler.last_epoch],
        "rate": optimizer.param_groups[0]["lr"],
        "state": copy.deepcopy(optimizer.state_dict()["state"]),
    }
    if "ema" in optimizer.plan.applied:
        with optimizer.averaged_weights():
            seen["averages"] = metaopt.full_state_dict(model)
    return seen


def record_run(name, folder):
    model, optimizer, scheduler = run = start(name)
    train(*run, range(RUNS[name][1]))
    metaopt.save(folder / "checkpoint", model, optimizer, extra={"name": name})
    weights = metaopt.full_state_dict(model) if "stage3" in name else model.state_dict()
    dicts = copy.deepcopy([weights, optimizer.state_dict(), scheduler.state_dict()])
    saved = observe(*run)
    train(*run, range(RUNS[name][1], STEPS))
    record = {"state dicts": dicts, "saved": saved, "ending": observe(*run)}
    torch.save(record, folder / f"rank-{metaopt.init().rank}.pt")


def meaning_of_recipe(source):
    """Its plan, and each group's settings after three updates."""
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore", category=metaopt.StrategyWarning):
        model, optimizer, scheduler = metaopt.from_config(network(), source)
    train(model, optimizer, scheduler, range(3))
    keys = ("lr", "weight_decay", "momentum", "betas", "eps")
    groups = [
        {"parameters": len(group["params"])} | {key: group[key] for key in keys if key in group}
        for group in optimizer.param_groups
    ]
    meaning = {"applied": optimizer.plan.applied, "groups": groups, "updates": optimizer.updates}
    return json.loads(json.dumps(meaning))


def options_of(strategy):
    """Every toggle and option, those that were left at their defaults too."""
    options = {name: getattr(strategy, name) for name in ("strict", "engine", "auto")}
    for name in (name for name in dir(strategy) if name.endswith("_configs")):
        toggle_name = name.removesuffix("_configs")
        options[toggle_name] = getattr(strategy, toggle_name)
        options |= {f"{toggle_name}.{k}": v for k, v in getattr(strategy, name).items()}
    return json.loads(json.dumps(options))


def output_of(*words):
    """Of the `metaopt` command, which must succeed."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        try:
            status = cli.main(list(map(str, words)))
        except SystemExit as stop:
            status = stop.code
    assert status == 0, words
    return out.getvalue()


def flags_of(command):
    lines = re.findall(r"^  (-.*?)(?:  |$)", output_of(command, "--help"), re.MULTILINE)
    return sorted(re.findall(r"(?<!\S)--?[a-z][a-z-]*", " ".join(lines)))


def parameters_of(path):
    """Each as `name`, `name=default` or `**name`, after a `*` if it must be given by name."""
    thing = pkgutil.resolve_name(path)
    if not callable(thing) or (isinstance(thing, type) and issubclass(thing, Exception)):
        return None
    words = []
    for p in inspect.signature(thing).parameters.values():
        words += ["*"] if p.kind is p.KEYWORD_ONLY and "*" not in words else []
        words.append(str(p.replace(annotation=p.empty)))
    return words


COMMANDS = ["launch", "doctor", "plan", "list", "convert", "inspect", "export"]
DOCUMENTED = {
    "metaopt": "init compose full_state_dict save load Checkpoints DistributedStrategy from_config "
    "verify declare register Refusal MetaoptError StrategyError ClusterError CheckpointError "
    "NonFiniteError StrategyWarning",
    "metaopt.Checkpoints": "save resume",
    "metaopt.Cluster": "is_main replaying print barrier mean gather sampler iterate",
    "metaopt.ComposedOptimizer": "backward step zero_grad minimize flush synchronize stats windows "
    "add_param_group averaged_weights last_step updates should_stop wrap_scheduler layer_norms "
    "state_dict load_state_dict",
    "metaopt.Context": "optimizer_class world_size replica_size",
    "metaopt.DistributedStrategy": "load save to_dict from_dict from_env to_deepspeed",
    "metaopt.MetaOptimizer": "can_apply advice enable disable notes to_deepspeed setup step stats "
    "loss_scale weights_loaded state_dict load_state_dict shards sum_per_tensor publish "
    "gradient_norm gradient_is_finite report_trust_ratios scale_gradient",
    "metaopt.optim": "SGDW Adafactor Adam AdamW Lamb Lars Lion RMSpropTF Schedule",
    "metaopt.integrations.huggingface": "Trainer",
    "metaopt.integrations.lightning": "MetaoptStrategy",
}


def main(folder):
    cluster = metaopt.init()
    for name in RUNS:
        record_run(name, folder / "runs" / name)
    recipes = sorted((folder / "strategies/recipes").iterdir())
    interface = {"recipes": {path.stem: meaning_of_recipe(path) for path in recipes}}
    cluster.barrier()
    if not cluster.is_main:
        return
    with tarfile.open(folder / "runs.tar.xz", "w:xz") as archive:
        for path in sorted((folder / "runs").rglob("*"), reverse=True):
            if path.is_file():
                entry = tarfile.TarInfo(str(path.relative_to(folder / "runs")))
                entry.size = len(data := path.read_bytes())
                archive.addfile(entry, io.BytesIO(data))
            (path.unlink if path.is_file() else path.rmdir)()
    (folder / "runs").rmdir()

    paths = [f"{home}.{name}" for home, names in DOCUMENTED.items() for name in names.split()]
    defaults = options_of(metaopt.DistributedStrategy())
    interface |= {
        "signatures": {path: parameters_of(path) for path in paths},
        "flags": {command: flags_of(command) for command in COMMANDS},
        "defaults": defaults,
        "strategies": {
            path.stem: {
                key: value
                for key, value in options_of(metaopt.DistributedStrategy.load(path)).items()
                if value != defaults[key]
            }
            for path in sorted((folder / "strategies").glob("*.yaml"))
        },
    }
    sections = [
        f'"{title}": {{\n'
        + ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
        for title, table in interface.items()
    ]
    (folder / "interface.json").write_text("{" + "\n},\n".join(sections) + "\n}}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
