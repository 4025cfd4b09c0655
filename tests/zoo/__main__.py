"""`make zoo`: runs every trial, and writes the manual's table of models.

With patterns of names as arguments, it runs only those models, and writes nothing.
"""

import fnmatch
import sys

import tests.conftest  # noqa: F401  It turns off the libraries' usage pings.
from tests.support import pool
from tests.support.commands import ROOT
from tests.zoo import catalogue, table, trials


def main(patterns):
    names = [n for n in catalogue.names() if any(fnmatch.fnmatch(n, p) for p in patterns or "*")]
    results = {}
    for index, name in enumerate(names, 1):
        results[name] = {layout: trials.run(name, layout) for layout in trials.LAYOUTS}
        cells = ", ".join(f"{key} {table.cell(key, each)}" for key, each in results[name].items())
        print(f"{index}/{len(names)} {name}: {cells}", flush=True)
    pool.close_all()
    faults = [
        f"{name} under {layout}: {result.verdict}\n{result.detail}"
        for name, row in results.items()
        for layout, result in row.items()
        if result.verdict not in ("right", "refused", "absent")
    ]
    if not patterns:
        (ROOT / "docs/models.md").write_text(table.page(results), encoding="utf-8")
    return "\n".join(faults) or None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
