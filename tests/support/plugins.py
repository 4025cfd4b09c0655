import contextlib

import metaopt.meta
from metaopt.plugin import registry


@contextlib.contextmanager
def registered(*classes):
    """Register plugins for one test only."""
    registry.members()
    before = dict(registry._members)
    try:
        for cls in classes:
            metaopt.register(cls)
        yield
    finally:
        registry._members.clear()
        registry._members.update(before)


def plugin(name, tier="gradient", **attributes):
    attributes = {"name": name, "tier": tier, "needs": "elementwise", **attributes}
    return type(name.title(), (metaopt.MetaOptimizer,), attributes)
