"""Under a random strategy, a random script equals one process, or gets an error on every rank.

`RANDOM_SCRIPTS=3000 pytest tests/scripts/test_random_scripts.py` is the long form: it runs that
many at each number of ranks. `random_scripts.draw(seed)` gives back a script that failed.
"""

import math
import os
import warnings

import pytest

import metaopt
from tests.scripts import plain, random_scripts
from tests.scripts.random_scripts import InOneProcess, OnTheRanks, draw
from tests.support import jobs

IN_A_ROUND = 40
ROUNDS = math.ceil(int(os.environ.get("RANDOM_SCRIPTS", IN_A_ROUND)) / IN_A_ROUND)


def refusal_of(script, cluster, folder):
    """Returns the message of the error that the script got, or `None` if it equals one process."""
    refusal = None
    try:
        with warnings.catch_warnings(action="ignore", category=metaopt.StrategyWarning):
            ending = OnTheRanks(script, cluster, folder).play()
    except metaopt.MetaoptError as error:
        refusal = str(error)
    refusals = plain.from_all_ranks(refusal)
    assert None not in refusals or set(refusals) == {None}, f"Only some were refused: {refusals}"
    if refusal is None:
        jobs.assert_close(ending, InOneProcess(script, cluster).play())
    return refusal


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("number", range(ROUNDS))
def test_random_scripts_equal_one_process_or_are_refused(cluster, number, tmp_path):
    first = 1_000_000 * cluster.world_size + number * IN_A_ROUND
    refused, trained = {}, set()
    for script in map(draw, range(first, first + IN_A_ROUND)):
        try:
            error = refusal_of(script, cluster, tmp_path / str(script.seed))
        except Exception as failure:
            failure.add_note(f"In {script}")
            raise
        if error is None:
            trained |= script.features()
        elif not script.mistake:
            refused[script.seed] = error

    assert len(refused) <= IN_A_ROUND / 20, f"Too many sound scripts were refused: {refused}"
    tables = ("OPTIMIZERS", "SCHEDULERS", "HABITS", "EVENTS")
    features = {feature for table in tables for feature in getattr(random_scripts, table)}
    assert trained == features, f"No script with these ever trained: {features - trained}"


@pytest.mark.parametrize(("size", "seed"), [(3, 3000058)], ids=["a new group and a missed pass"])
def test_scripts_that_the_long_form_has_found(on_ranks, size, seed, tmp_path):
    def play(cluster):
        assert refusal_of(draw(seed), cluster, tmp_path) is None

    on_ranks(size, play)
