"""What a search has found: the fastest layouts that fit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from metaopt.planning.peak import Peak
from metaopt.planning.timing import Timing


class Candidate(NamedTuple):
    settings: Sequence[str]
    """As `--set` takes them."""
    peak: Peak
    timing: Timing

    def to_dict(self) -> dict[str, Any]:
        return {
            "set": list(self.settings),
            "batch_size": self.peak.batch.size,
            "peak_memory_per_rank": round(self.peak.total),
            "activations_per_rank": round(self.peak.activations),
            **self.timing.to_dict(),
        }

    @property
    def options(self) -> str:
        sets = [f"--set {setting}" for setting in self.settings]
        return " ".join([f"--batch-size {self.peak.batch.size}", *sets])


@dataclass(frozen=True)
class Ranking:
    fastest: Sequence[Candidate]
    """In order."""
    memory: float
    """The bytes in which they fit."""
    considered: int
    rehearsed: int
    smallest: Candidate | None = None
    """If none fits, the one that comes nearest."""

    def after(self, settings: Sequence[str]) -> Ranking:
        """The same, with these `--set` options before each layout's own."""

        def completed(each: Candidate) -> Candidate:
            return each._replace(settings=[*settings, *each.settings])

        fastest, smallest = list(map(completed, self.fastest)), self.smallest
        return replace(self, fastest=fastest, smallest=smallest and completed(smallest))

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": 1,
            "layouts": [each.to_dict() for each in self.fastest],
            "considered": self.considered,
            "rehearsed": self.rehearsed,
            "smallest": self.smallest and self.smallest.to_dict(),
        }

    def __str__(self) -> str:
        count = f"{self.considered:,} layouts keep the batch, and {self.rehearsed} were rehearsed."
        limit = f"{self.memory / 1e9:.3g} GB"
        if self.smallest is not None:
            return (
                f"{count} None fits in {limit}. The smallest takes "
                f"{self.smallest.peak.total / 1e9:.3g} GB:\n  {self.smallest.options}\n"
                "Run metaopt plan with those options, and without --search, for what else helps."
            )
        lines = [f"{count} The fastest that fit in {limit} on {self.fastest[0].timing.hardware}:"]
        for place, each in enumerate(self.fastest, 1):
            timing = each.timing
            lines += [
                "",
                f"{place}. {timing.seconds_per_update:.4g} s for an update, "
                f"{timing.tokens_per_second:,.0f} tokens a second, an MFU of {timing.mfu:.1%}, "
                f"and {each.peak.total / 1e9:.3g} GB at the peak",
                f"   {each.options}",
            ]
        return "\n".join(lines)
