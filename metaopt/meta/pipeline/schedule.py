"""The order in which a rank runs forward and backward for its stages' micro-batches.

Stage s is on rank s mod `degree`. Any number of micro-batches will do, also fewer than stages.
"""

from __future__ import annotations

import collections
from typing import Literal, NamedTuple

Mode = Literal["1F1B", "GPipe", "Interleaved1F1B", "ZeroBubble"]

INTERLEAVED = ("Interleaved1F1B", "ZeroBubble")


class Action(NamedTuple):
    kind: Literal["forward", "backward", "inputs", "weights"]
    """`"inputs"` and `"weights"` are the two halves of `"backward"`."""
    stage: int
    part: int
    """Which of the micro-batches."""


def actions_of(mode: Mode, rank: int, degree: int, stages: int, parts: int) -> list[Action]:
    own = range(rank, stages, degree)
    # A round of micro-batches goes through each of a rank's stages in turn, and fills the ring.
    size = min(degree + parts % degree, parts)
    rounds = [range(size), *(range(i, i + degree) for i in range(size, parts, degree))]
    forwards = [Action("forward", s, part) for each in rounds for s in own for part in each]
    backwards = [Action("backward", s, part) for each in rounds for s in own[::-1] for part in each]

    ahead = degree - 1 - rank
    if mode == "GPipe":
        ahead = len(forwards)
    elif len(own) > 1:
        ahead = 2 * ahead + (len(own) - 1) * size
    actions = forwards[:ahead]
    for index, backward in enumerate(backwards):
        actions += [*forwards[ahead + index :][:1], backward]
    return _with_late_weights(actions, delay=rank) if mode == "ZeroBubble" else actions


def _with_late_weights(actions: list[Action], delay: int) -> list[Action]:
    """No other rank waits for weight gradients, so they can fill the time at the end."""
    result, waiting = [], collections.deque[Action]()
    for action in actions:
        if action.kind == "forward":
            result.append(action)
            continue
        result.append(action._replace(kind="inputs"))
        waiting.append(action._replace(kind="weights"))
        if len(waiting) > delay:
            result.append(waiting.popleft())
    return [*result, *waiting]
