"""Every registered meta-optimizer as plain data, for `metaopt list` and the manual."""

from __future__ import annotations

from typing import Any

from metaopt.options.typed import options_of
from metaopt.planning.plan import clash
from metaopt.plugin import registry


def catalogue() -> list[dict[str, Any]]:
    """Outermost first."""
    members, entries = registry.members(), []
    for member in members:
        others = {
            other.name: clash(*sorted((member, other), key=members.index))
            for other in members
            if other is not member
        }
        options = {
            key: {
                "default": getattr(member.Config(), key),
                "values": option.expected,
                "meaning": option.doc,
            }
            for key, option in options_of(member.Config).items()
        }
        entries.append(
            {
                "name": member.name,
                "aliases": list(member.aliases),
                "tier": member.tier,
                "summary": (member.__doc__ or "").strip().partition("\n")[0],
                "on_by_default": member.on_by_default,
                "options": options,
                "stacks_with": [name for name, reason in others.items() if not reason],
                "clashes_with": {name: reason for name, reason in others.items() if reason},
            }
        )
    return entries
