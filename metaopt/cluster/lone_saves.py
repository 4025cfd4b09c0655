"""Notices that only some ranks have saved a `state_dict()`, where each has only its share.

No rank can know that as it saves, since every rank may save its own. So the ranks compare notes as
the next window closes, and as the job ends.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence

from metaopt.cluster.exit_status import exit_with
from metaopt.comm import faults

PROBLEM = (
    "Only some ranks have saved the state_dict() of the model or of its optimizer, which on each "
    "holds only that rank's share, so the file lacks the rest. On all ranks, call metaopt.save or "
    "metaopt.save_pretrained. Or call metaopt.full_state_dict(model) and "
    "optimizer.full_state_dict() on all, and save those on one."
)

_SAVED = "saved its share"
_replica: Sequence[int] = ()


def divide_among(replica: Sequence[int]) -> None:
    """These ranks divide the model that was composed last."""
    global _replica
    _replica = replica


def note_save(replica: Sequence[int] = ()) -> None:
    """This rank is pickling a share of what those ranks divide, or else of the watched model."""
    if faults.heartbeat is not None:
        faults.heartbeat.leave_with(_SAVED, asking=replica or _replica)
        _check_at_exit()


def take_note() -> bool:
    """Whether this rank has pickled a share since the last call."""
    heartbeat = faults.heartbeat
    if heartbeat is None or not heartbeat.farewell:
        return False
    heartbeat.leave_with("", asking=())
    return True


@functools.cache
def _check_at_exit() -> None:
    exit_with(1, when=_report_if_alone)


def _report_if_alone() -> bool:
    heartbeat = faults.heartbeat
    if heartbeat is None or not heartbeat.farewell or hasattr(sys, "last_value"):
        return False
    heartbeat.stop()
    if is_alone := any(farewell != _SAVED for farewell in heartbeat.farewells):
        print(f"error: {PROBLEM}", file=sys.stderr)
    return is_alone
