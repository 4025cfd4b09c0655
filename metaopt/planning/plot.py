"""`metaopt plan --plot`: a bar for the time and a bar for the memory of each layout."""

from __future__ import annotations

import importlib.util
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from metaopt.errors import MetaoptError
from metaopt.planning.forecast import Forecast
from metaopt.planning.ranking import Ranking
from metaopt.planning.timing import PARTS, Timing

FORMATS = (".png", ".svg", ".pdf")


class _Row(NamedTuple):
    label: str
    seconds: Mapping[str, float]
    gigabytes: Mapping[str, float]


def check_target(path: Path) -> None:
    """Raise now what `plot` would raise after the work."""
    if path.suffix.lower() not in FORMATS:
        raise MetaoptError(f"--plot writes {', '.join(FORMATS)}, but got {str(path)!r}.")
    if not path.parent.is_dir():
        raise MetaoptError(f"--plot can't write {path}, since {path.parent} is no folder.")
    if importlib.util.find_spec("matplotlib") is None:
        raise MetaoptError("--plot needs matplotlib. Run pip install 'torch-metaopt[plot]'.")


def plot(result: Forecast | Ranking, path: Path) -> None:
    from matplotlib.figure import Figure

    if isinstance(result, Ranking):
        rows, limit = _rows_of_ranking(result), result.memory
    else:
        rows, limit = _rows_of_forecast(result), result.plan.innermost().memory
    has_time = any(row.seconds for row in rows)
    figure = Figure(figsize=(13, 2.2 + 0.8 * len(rows)), layout="constrained")
    *time, memory = figure.subplots(1, 1 + has_time, sharey=True, squeeze=False)[0]
    for axes in time:
        _stack(axes, [row.seconds for row in rows], "Seconds for an update")
    if limit:
        memory.axvline(limit / 1e9, color="black", linestyle="--", label="limit")
    _stack(memory, [row.gigabytes for row in rows], "GB on the fullest rank")
    memory.set_yticks(range(len(rows)), [textwrap.fill(row.label, 50) for row in rows])
    figure.axes[0].tick_params(axis="y", labelsize=8)
    memory.set_ylim(len(rows) - 0.4, -0.6)
    try:
        figure.savefig(path)
    except OSError as error:
        raise MetaoptError(f"--plot can't write {path}: {error.strerror}.") from error


def _stack(axes: Any, bars: Sequence[Mapping[str, float]], title: str) -> None:
    ends = [0.0] * len(bars)
    for part in bars[0]:
        if any(widths := [bar[part] for bar in bars]):
            axes.barh(range(len(bars)), widths, 0.6, ends, label=part)
            ends = [end + width for end, width in zip(ends, widths, strict=True)]
    axes.set_title(title)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=2.5, ncols=3, fontsize=8)


def _rows_of_ranking(ranking: Ranking) -> list[_Row]:
    shown = [ranking.smallest] if ranking.smallest else ranking.fastest
    return [
        _Row(
            each.options.replace("--set ", ""),
            _seconds(each.timing),
            {
                "activations": each.peak.activations / 1e9,
                "the rest of the peak": (each.peak.total - each.peak.activations) / 1e9,
            },
        )
        for each in shown
    ]


def _rows_of_forecast(forecast: Forecast) -> list[_Row]:
    sizes = dict(forecast.to_dict()["memory_per_rank"])
    if (peak := forecast.peak) is not None:
        # Gradients and buffers are not all there yet when the activations are at their most.
        sizes = {part: sizes[part] for part in ("weights", "state")}
        sizes["activations"] = peak.activations
        sizes["gradients and temporaries"] = max(peak.total - sum(sizes.values()), 0)
    gigabytes = {part: size / 1e9 for part, size in sizes.items()}
    return [_Row(", ".join(forecast.plan.applied), _seconds(forecast.timing), gigabytes)]


def _seconds(timing: Timing | None) -> dict[str, float]:
    return {PARTS[part]: seconds for part, seconds in timing.seconds_in.items()} if timing else {}
