import contextlib

import metaopt
from metaopt import registry


@contextlib.contextmanager
def registered(*classes):
    """Register plugins for one test only."""
    try:
        for cls in classes:
            metaopt.register(cls)
        yield
    finally:
        for cls in classes:
            if registry._members.get(getattr(cls, "name", None)) is cls:
                del registry._members[cls.name]


def plugin(name, tier="gradient", **attributes):
    attributes = {"name": name, "tier": tier, "needs": "elementwise", **attributes}
    return type(name.title(), (metaopt.MetaOptimizer,), attributes)
