"""Fits the GPUs' constants on some published runs, and gives the planner's error on the others.

    python benchmarks/published_runs.py

It needs no GPU, and times nothing. Copy the constants to `FITTED` in metaopt/planning/devices.py.
"""

import collections
import tempfile
from pathlib import Path

import instruments
import numpy as np
from published import fit
from published.rehearsals import kept_rehearsal
from published.runs import all_runs
from published.table import published_runs
from tqdm import tqdm


def summary(ratios: np.ndarray) -> dict:
    errors = ratios - 1
    return {
        "runs": len(errors),
        "median": round(float(np.median(abs(errors))), 4),
        "within_25": round(float(np.mean(abs(errors) <= 0.25)), 4),
        "bias": round(float(np.median(errors)), 4),
    }


def figures_of(cases: list[fit.Case]) -> dict:
    is_fitted = np.array([run.is_fitted for run, _ in cases])
    systems = np.array([run.row["system"] for run, _ in cases])
    constants = fit.fit([case for case in cases if case[0].is_fitted])
    tangent, weights = fit.tangent(cases, constants), fit.weights_of(cases)
    ratios, held_out_of, unseen = np.exp(tangent.errors), {}, {}
    for system in dict.fromkeys(systems.tolist()):
        if (held_out := ratios[(systems == system) & ~is_fitted]).size:
            held_out_of[system] = summary(held_out)
        without = fit.best_along(tangent, weights * (systems != system))
        own = [case for case in cases if case[0].row["system"] == system]
        unseen[system] = summary(fit.ratios(own, without))
    return {
        "constants": constants._asdict(),
        "fitted": summary(ratios[is_fitted]),
        "held_out": summary(ratios[~is_fitted]),
        "held_out_of": held_out_of,
        "unseen": unseen,
    }


def main() -> None:
    parser = instruments.parser_for(__doc__)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep and reuse rehearsals")
    args, runs = parser.parse_args(), all_runs()
    with tempfile.TemporaryDirectory() as temporary:
        (folder := args.keep or Path(temporary)).mkdir(exist_ok=True)
        modelled = tqdm([run for run in runs if not run.why_left_out], "Rehearsing", disable=None)
        cases = [(run, kept_rehearsal(run, folder)) for run in modelled]
    left_out = collections.Counter(run.why_left_out for run in runs if run.why_left_out)
    instruments.publish(args, figures_of(cases) | {"left_out": left_out}, published_runs)


if __name__ == "__main__":
    main()
