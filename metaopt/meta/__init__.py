"""The base class, and one file for each meta-optimizer. Importing a file registers its class."""

from metaopt.meta import (  # noqa: F401
    amp,
    bmuf,
    data_parallel,
    gradient_accumulation,
    gradient_clip,
    lamb,
    lars,
    sharding,
    skip_nonfinite,
)
