"""Files of version 3, from stage 3, with an open window and with frozen layers left out."""

import pytest

import metaopt
from tests.checkpoint.test_damage import trained
from tests.checkpoint.test_frozen import partly_frozen
from tests.checkpoint.test_resize import job_of, resume_and_check
from tests.support.commands import ROOT
from tests.support.jobs import ENGINES, accumulate

FIXTURE = ROOT / "tests/fixtures/checkpoint-v3"
JOB = job_of(ENGINES["stage3"] | accumulate(2), partly_frozen)


def write_fixture(cluster):
    """This made the files, on 2 ranks."""
    metaopt.save(FIXTURE, *trained(cluster, 3, JOB), {"step": 3}, frozen=False)


@pytest.mark.ranks(2)
def test_a_checkpoint_goes_on(cluster):
    resume_and_check(cluster, JOB, FIXTURE)
