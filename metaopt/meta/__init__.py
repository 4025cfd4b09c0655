"""The built-in meta-optimizers, which use only `metaopt.plugin`. Importing one registers it."""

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
    tensor_parallel,
)
