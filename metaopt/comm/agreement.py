"""Makes what one rank knows, an error or a difference, known to all."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

from metaopt.comm.group import Group
from metaopt.errors import ClusterError, MetaoptError

Facts = Mapping[str, str]


def agree(group: Group, facts: Facts, error: Exception | None = None) -> None:
    """Collective. Raise on every rank if the ranks' `facts` differ, or if any has an `error`.

    Unless something is wrong, it sends three numbers.
    """
    if group.size > 1:
        text = repr(sorted(facts.items())).encode(errors="backslashreplace")
        digest = int.from_bytes(hashlib.blake2b(text, digest_size=7).digest())
        largest, negated_smallest, failed = group.largest([digest, -digest, error is not None])
        if largest != -negated_smallest or failed:
            _explain(group, facts, error)
    if error is not None:
        raise error


@contextlib.contextmanager
def together(group: Group, facts: Facts | None = None) -> Iterator[None]:
    """Collective. A block that succeeds on all ranks or raises on all. It may add to `facts`."""
    facts = {} if facts is None else facts
    try:
        yield
    except Exception as error:
        agree(group, facts, error)
        raise
    agree(group, facts)


def _explain(group: Group, facts: Facts, error: Exception | None) -> None:
    # Only our own classes travel: another rank may be unable to unpickle any other.
    own_kind = type(error) if isinstance(error, MetaoptError) else ClusterError
    message = str(error) if isinstance(error, MetaoptError) else repr(error)
    reports = group.gather_objects((dict(facts), error and (own_kind, message)))
    failures = {
        rank: failure for rank, (_, failure) in zip(group.ranks, reports, strict=True) if failure
    }

    # A rank that failed may not have got to all of its facts. Then only the common ones count.
    first: dict[str, Any] = reports[0][0]
    for rank, (other, _) in zip(group.ranks, reports, strict=True):
        for field in {**first, **other}:
            if first.get(field) != other.get(field) and (
                not failures or (field in first and field in other)
            ):
                raise ClusterError(
                    f"The ranks differ in {field}: rank {group.ranks[0]} has "
                    f"{first.get(field, 'none')}, but rank {rank} has {other.get(field, 'none')}. "
                    "All must make the same calls, with the same model, optimizer and strategy."
                ) from error
    # All raise one class, since the caller may go on after one class and not after another.
    rank, (kind, message) = next(iter(failures.items()))
    if error is None or kind is not own_kind:
        raise kind(f"On rank {rank}: {message}") from error
