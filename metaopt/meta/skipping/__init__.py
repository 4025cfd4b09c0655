"""`remove_padding` and `shared_prefix`, which have layers skip positions in the same way."""

from metaopt.meta.skipping import members  # noqa: F401
