"""The base class, and one file for each meta-optimizer. Importing a file registers its class."""

from metaopt.meta import (  # noqa: F401
    adaptive_localsgd,
    amp,
    bmuf,
    data_parallel,
    dgc,
    diloco,
    ema,
    fp16_allreduce,
    gradient_accumulation,
    gradient_clip,
    lamb,
    lars,
    localsgd,
    powersgd,
    recompute,
    sharding,
    skip_nonfinite,
)
