"""The manual's plots."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure
from tables import JOBS

OURS, OURS_OVER_TCP, PEER = "#1f6fb2", "#9cc3e4", "#a6a6a6"


def steps(figures: dict, path: Path) -> None:
    times = dict(figures["ms"]["loopback"])
    limit = statistics.median(times.pop("no communication"))
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes, place, places = figure.subplots(), 0.0, []
    for name, values in times.items():
        ours, over_tcp = name.startswith("metaopt"), name.endswith("TCP")
        place += 1.6 if ours and not over_tcp else 1.0
        places.append(place)
        low, middle, high = statistics.quantiles(values, n=4, method="inclusive")
        colour = OURS_OVER_TCP if over_tcp else OURS if ours else PEER
        axes.barh(place, middle, color=colour, xerr=[[middle - low], [high - middle]], ecolor="0.3")
        axes.text(8, place, f"{middle:.0f}", va="center", color="white" if colour == OURS else "k")
    axes.axvline(limit, color="0.2", linestyle="--", linewidth=1, label="no communication")
    axes.set_yticks(places, list(times))
    axes.invert_yaxis()
    axes.set_xlabel("Milliseconds for a step: median and quartiles")
    _finish(figure, f"{figures['model']} parameters, 2 ranks on one machine", path)


def fine_tuning(figures: dict, path: Path) -> None:
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes, place, labels = figure.subplots(), 0.0, {}
    for job, race in figures.items():
        shown = {name: each for name, each in race.items() if "batch_sampler" not in name}
        for name, each in shown.items() if job != "dense" else ():
            is_ours, seconds = name == "metaopt", statistics.mean(each["ms"]) / 1000
            place += 1.7 if is_ours else 1.0
            labels[place] = JOBS[job].replace("`", "") * is_ours
            axes.barh(place, seconds, color=OURS if is_ours else PEER)
            axes.text(seconds, place, f" {name}: {seconds:.1f}", va="center", fontsize=8)
    axes.set_yticks([p for p in labels if labels[p]], [text for text in labels.values() if text])
    axes.invert_yaxis()
    axes.set(xlabel="Seconds for an update", xlim=(0, 1.3 * axes.get_xlim()[1]))
    _finish(figure, "Fine-tuning SmolLM2-135M on two CPU ranks", path)


def convergence(figures: dict, path: Path) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for name, points in figures["runs"][0].items():
        _, seconds, losses = zip(*points, strict=True)
        axes.plot(seconds, losses, "o-" if "metaopt" in name else "o--", markersize=3, label=name)
    axes.axhline(figures["target"], color="0.2", linewidth=1)
    axes.set(xscale="log", xlabel="Seconds of training", ylabel="Held-out loss, nats for a byte")
    _finish(figure, "Two hosts at 100 Mbit/s, first seed", path)


def _finish(figure: Figure, title: str, path: Path) -> None:
    (axes,) = figure.axes
    axes.set_title(title)
    axes.spines[["top", "right"]].set_visible(False)
    if any(axes.get_legend_handles_labels()):
        axes.legend(frameon=False, loc="upper right")
    figure.savefig(path, dpi=100, metadata={"Software": None})
