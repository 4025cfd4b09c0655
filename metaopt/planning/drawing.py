"""Draws where the ranks lie on the axes."""

from __future__ import annotations

from collections.abc import Sequence

from metaopt.topology import AXES, MODEL_AXES, STAGE_AXES, Grid

_MOST = 8
"""Of rows, and of brackets in a row."""


def draw_layout(grid: Grid) -> list[str]:
    """A row for each rank of the pipeline axis in each replica. Nothing, if the model is whole."""
    if grid.size(*MODEL_AXES) * grid.size("expert") == 1:
        return []
    sizes = " × ".join(f"{axis} {grid.size(axis)}" for axis in AXES if grid.size(axis) > 1)
    experts = f", with experts over {grid.size('expert')}" * (grid.size("expert") > 1)
    rows = []
    for index, ranks in enumerate(grid.array.reshape(-1, grid.size(*STAGE_AXES))):
        places = zip(AXES, divmod(index, grid.size("pipeline")), strict=False)
        label = ", ".join(f"{axis} {place}" for axis, place in places if grid.size(axis) > 1)
        runs = [f"[{_run(run)}]" for run in ranks.reshape(grid.size("data"), -1).tolist()]
        rows.append(f"{label or 'ranks'}: {' '.join(_shortened(runs))}")
    return [
        f"Layout: {sizes}{experts}. The brackets of one column read one batch in each replica.",
        *(f"  {row}" for row in _shortened(rows)),
    ]


def _run(ranks: Sequence[int]) -> str:
    return " ".join(map(str, ranks)) if len(ranks) <= 4 else f"{ranks[0]} ... {ranks[-1]}"


def _shortened(items: Sequence[str]) -> list[str]:
    return list(items) if len(items) <= _MOST else [*items[:3], "...", items[-1]]
