"""A Lightning strategy with composed optimizers in the place of DDP."""

try:
    import lightning.pytorch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{__name__} needs {error.name}. Install metaopt with its extra [lightning].",
        name=error.name,
    ) from error

from metaopt.integrations.lightning.strategy import MetaoptStrategy

__all__ = ["MetaoptStrategy"]
