"""The goals for speed, memory and traffic, and how the benchmarks' figures stand against them."""

import contextlib
from collections.abc import Iterator
from statistics import median

import tables

MODELS = ("transformer", "large", "resnet", "tensors")
OURS = ["metaopt data parallel", *(f"metaopt stage {stage}" for stage in (1, 2, 3))]
PEERS = [
    ["DDP", "Accelerate"],
    ["ZeroRedundancyOptimizer", "DeepSpeed ZeRO-1"],
    ["FSDP2 stage 2", "DeepSpeed ZeRO-2"],
    ["FSDP2 stage 3", "DeepSpeed ZeRO-3"],
]
TENSOR_PARTS = {"tensor": "Tensor parallel", "tensor_sharded": "Tensor parallel and stage 3"}
AXES = {
    "their_tensor": ("Tensor parallel, step", "transformers' own"),
    "experts": ("Expert parallel and stage 3, step over TCP", "transformers' own"),
    "pipeline": ("Pipeline, step", "`torch.distributed.pipelining` by hand"),
}
LARGE_PARTS = {"large_on_3": 3, "large_on_4": 4}

Goal = tuple[str, str, list[float], list[float], float]
"""Ours, the peer, each one's figures by round, and the most that their ratio should be."""


def short(name: str) -> str:
    return name.removeprefix("metaopt ").capitalize()


def races_with_ddp(results: dict) -> list[dict]:
    names = [f"{model}-{place}" for model in MODELS for place in ("loopback", "apart")]
    return [results[name] for name in names if name in results]


def goals(results: dict) -> Iterator[Goal]:
    """Those whose parts have been run."""
    yield from goals_of_less_work(results)
    yield from goals_of_generation(results)
    with contextlib.suppress(KeyError):
        times, facts = results["peers"]["ms"]["loopback"], results["peers"]["facts"]
        fastest = min(PEERS[3], key=lambda name: median(times[name]))
        for stage, peer, limit in [
            (1, "DeepSpeed ZeRO-1", 0.7),
            (2, "DeepSpeed ZeRO-2", 0.7),
            (2, "FSDP2 stage 2", 0.7),
            (3, fastest, 0.8),
            (1, "DDP", 1.0),
            (1, "no communication", 1.12),
        ]:
            yield f"Stage {stage}, step", peer, times[OURS[stage]], times[peer], limit
        for stage, peer, limit in [
            (0, "DDP", 1.0),
            (1, "DDP", 0.93),
            (1, "DeepSpeed ZeRO-1", 0.65),
            (2, "FSDP2 stage 2", 0.7),
            (3, "FSDP2 stage 3", 0.75),
        ]:
            own = times[f"{OURS[stage]} over TCP"]
            yield f"{short(OURS[stage])}, step over TCP", peer, own, times[peer], limit
        for stage in (1, 2):
            sizes = ([facts[name]["sent"]] for name in (f"{OURS[stage]} over TCP", "DDP"))
            yield f"Stage {stage}, bytes over TCP", "DDP", *sizes, 1.02
    with contextlib.suppress(KeyError):
        times = results["plain"]["ms"]["loopback"]
        peers = [("DDP", 1.0), ("DDP", 1.0), ("FSDP2 stage 2", 0.85), ("FSDP2 stage 3", 0.85)]
        for name, (peer, limit) in zip(OURS, peers, strict=True):
            yield f"{short(name)}, plain loop over TCP", peer, times[name], times[peer], limit
    if races := [(r["model"], *each) for r in races_with_ddp(results) for each in r["ms"].items()]:
        model, link, times = max(races, key=lambda race: tables.ratio(*race[2].values()))
        yield f"Data parallel, step at its worst ({model}, {link})", "DDP", *times.values(), 1.03
    with contextlib.suppress(KeyError):
        overlapped, _, ddp, sharded, fsdp = results["hosts"]["ms"]["1gbit"].values()
        yield "Stage 1 with `overlap_gather`, step at 1 Gbit/s", "DDP", overlapped, ddp, 0.85
        yield "Stage 3, step at 1 Gbit/s", "FSDP2 stage 3", sharded, fsdp, 0.6
    for part, name in TENSOR_PARTS.items():
        with contextlib.suppress(KeyError):
            shared, over_tcp, theirs = results[part]["ms"]["loopback"].values()
            yield f"{name}, step", "the same by hand", shared, theirs, 1.0
            yield f"{name}, step over TCP", "the same by hand", over_tcp, theirs, 1.0
    for part, names in AXES.items():
        with contextlib.suppress(KeyError):
            yield *names, *results[part]["ms"]["loopback"].values(), 1.0
    with contextlib.suppress(KeyError):
        for name, own, theirs in tables.revision_pairs(results["release"]):
            yield f"{short(name)}, step", "the last release", own, theirs, 1.0
    with contextlib.suppress(KeyError):
        pairs = [(name, each["check"], each["step"]) for name, each in results["drift"].items()]
        name, check, step = max(pairs, key=lambda pair: tables.ratio(*pair[1:]))
        yield f"Drift check at its worst ({short(name).lower()})", "the step", check, step, 0.005
    with contextlib.suppress(KeyError):
        own, theirs, *_ = results["alone"]["ms"]["loopback"].values()
        yield "One process with no toggle, step", "a plain loop", own, theirs, 1.03
    with contextlib.suppress(KeyError):
        own, theirs, _ = results["recipe"]["ms"]["loopback"].values()
        yield "`lars`, `amp`, accumulation and stage 1", "the same by hand", own, theirs, 0.95
    with contextlib.suppress(KeyError):
        times = results["updates"]
        for rule, limit in [("LARS", 0.75), ("LAMB", 0.75), ("Lion", 1.0)]:
            yield f"{rule} update", "timm", times[f"metaopt {rule}"], times[f"timm {rule}"], limit
    with contextlib.suppress(KeyError):
        peaks = {name: each["peak"] for name, each in results["memory"].items()}
        for stage, peers in enumerate(PEERS):
            best = min(peers, key=peaks.__getitem__)
            sizes = [peaks[OURS[stage]]], [peaks[best]]
            yield f"{short(OURS[stage])}, peak memory", best, *sizes, 1.05
    with contextlib.suppress(KeyError):
        counts = results["counts"]
        for stages, peer in [(OURS[:3], "DDP"), (OURS[3:], "FSDP2")]:
            names = [name + way for name in stages for way in ("", ", master weights")]
            worst = max(names, key=lambda name: counts[name]["operations"])
            sizes = ([counts[name]["operations"]] for name in (worst, peer))
            yield f"Extra operations at their worst ({short(worst).lower()})", peer, *sizes, 2.0
        sizes = [counts[OURS[3]]["collectives"]], [counts["FSDP2"]["collectives"] + 4]
        yield "Stage 3, collectives", "FSDP2's and four more", *sizes, 1.0
        growth = {name: counts[name]["ms"][1] / counts[name]["ms"][0] for name in [*OURS, "FSDP2"]}
        worst = max(growth[name] for name in OURS[:3])
        yield "Up to stage 2, host time on 1,024 ranks at its worst", "on 8", [worst], [1], 1.5
        sizes = [growth[OURS[3]]], [growth["FSDP2"]]
        yield "Stage 3, growth of host time to 1,024 ranks", "FSDP2's growth", *sizes, 1.5
    with contextlib.suppress(KeyError):
        ours = [size for name, size in results["crossing"].items() if name.startswith("metaopt")]
        sizes = [max(ours)], [results["crossing"]["DDP"]]
        yield "Bytes between two hosts of four ranks, at their worst", "DDP's ring", *sizes, 1.1
    with contextlib.suppress(KeyError):
        runs = [results[name] for name in LARGE_PARTS]
        pairs = [(peak, run["bounds"][k]) for run in runs for k, peak in run["peaks"].items()]
        peak, bound = max(pairs, key=lambda pair: pair[0] / pair[1])
        yield "A model of 1 GB, peak memory at its worst", "its bound", [peak], [bound], 1.0
        read = max(run["read"] * run["ranks"] / run["weights"] for run in runs)
        yield "A model of 1 GB, bytes that a rank reads", "its share", [read], [1], 1.1
    with contextlib.suppress(KeyError):
        times = results["loading"].values()
        yield "A model of 1 GB, time to load", "`from_pretrained` and a copy", *times, 1.2
    with contextlib.suppress(KeyError):
        for toggle in ("bmuf", "diloco"):
            names = (f"metaopt {toggle}", "DDP")
            seconds = [tables.arrivals(results["convergence"], name) for name in names]
            yield f"`{toggle}` at 100 Mbit/s, time to a held-out loss", "DDP", *seconds, 0.2
    yield from goals_of_replicas(results)
    yield from goals_of_layers(results)


def fine_tuning_races(figures: dict) -> Iterator[tuple[str, str, float, float, float]]:
    """Each job, its peer, the milliseconds of both over all timed updates, and the goal."""
    for job, race in figures.items():
        total = {name: sum(each["ms"]) for name, each in race.items()}
        peers = [name for name in total if not name.startswith("metaopt")]
        best, is_sft = min(peers, key=total.__getitem__), job.startswith("sft")
        goal = {"chats": 0.45, "answers": 0.45, "dense": 1.02}.get(job, 0.9 if is_sft else 0.5)
        for peer, limit in [("TRL, defaults", 0.4)] * is_sft + [(best, goal)]:
            yield job, peer, total["metaopt"], total[peer], limit


def goals_of_less_work(results: dict) -> Iterator[Goal]:
    with contextlib.suppress(KeyError):
        figures = results["fine_tuning"]
        for job, peer, own, theirs, limit in fine_tuning_races(figures):
            yield tables.JOBS[job], peer, [own], [theirs], limit
        worst = max(race["metaopt"].get("operations", 0) for race in figures.values())
        yield (
            "Operations of the trainers' linear layers, at their worst",
            "needed",
            [worst],
            [1],
            1.1,
        )
    with contextlib.suppress(KeyError):
        figures = results["within_memory"]
        for name, (own, theirs) in figures["windows"].items():
            what = "Stage 3, 8 micro-batches at 1 Gbit/s"
            yield what, f"FSDP2 that {name}", own["ms"], theirs["ms"], 0.25
        yield "Peak of a head and its loss", "whole logits", *([p] for p in figures["head"]), 0.2
        yield (
            "Peak over batches that vary tenfold",
            "`memory_gb`",
            [max(figures["growing"])],
            [1],
            1.0,
        )
        what = "Fullest of 64 ranks under `batch_sampler`"
        yield what, "the mean or the costliest item", figures["fullest"][:1], [1], 1.05


def goals_of_generation(results: dict) -> Iterator[Goal]:
    for size, each in results.get("generation", {}).items():
        plain, inside, *_ = each["ms"].values()
        yield f"A token inside `generating`, {size} model", "a plain model", inside, plain, 1.1
    with contextlib.suppress(KeyError):
        totals = {name: sum(each["ms"]) for name, each in results["rollouts"].items()}
        own, best = totals.pop("metaopt"), min(totals, key=totals.__getitem__)
        yield "GRPO at stage 3, step with its rollout", f"TRL, {best}", [own], [totals[best]], 0.7


def goals_of_replicas(results: dict) -> Iterator[Goal]:
    with contextlib.suppress(KeyError):
        figures = results["tuned_replicas"]
        seconds = (tables.arrivals(figures, name) for name in figures["runs"][0])
        yield "Streaming DiLoCo, time to a held-out loss", "post-local SGD", *seconds, 1.0
    with contextlib.suppress(KeyError):
        times, sent = results["streaming"]["ms"].values(), results["streaming"]["bytes"]
        yield "Streaming DiLoCo at 10 Mbit/s, step", "no communication", *times, 1.05
        yield "Streaming DiLoCo, bytes", "1/750 of DDP's", [sent["ours"]], [sent["DDP"] / 750], 1.0
    with contextlib.suppress(KeyError):
        fixed, calm, killed = ([1 / each["rate"]] for each in results["survivors"].values())
        yield "`elastic` with no fault, step", "replicas in one job", calm, fixed, 1.02
        yield "`elastic` with a kill each minute, a survivor's step", "no fault", killed, calm, 1.11


def goals_of_layers(results: dict) -> Iterator[Goal]:
    with contextlib.suppress(KeyError):
        whole, sharded, ddp, fsdp = results["compiled"]["ms"]["loopback"].values()
        yield "`compile`, step over TCP", "compiled DDP", whole, ddp, 1.0
        yield "`compile` at stage 3, step over TCP", "compiled FSDP2", sharded, fsdp, 1.0
    with contextlib.suppress(KeyError):
        for key, what, limit in [("bytes", "memory", 0.27), ("loss", "held-out loss", 1.01)]:
            pair = ([run[key] for run in runs] for runs in results["eight_bit"].values())
            yield f"8-bit state, {what}", "float32", *pair, limit


def goals_table(results: dict) -> str:
    rows = []
    for ours, peer, own, theirs, limit in goals(results):
        ratio, more_digits = tables.ratio(own, theirs), limit < 0.01
        spread = tables.spread(own, theirs, 4 if more_digits else 2) * (len(own) > 1)
        rows.append(
            [
                ours,
                peer,
                f"{ratio:.{4 if more_digits else 3}f}",
                spread,
                limit,
                "**missed**" * (ratio > limit),
            ]
        )
    return tables.table(["Ours", "Against", "Ratio", "Spread", "Goal", ""], rows, 2)
