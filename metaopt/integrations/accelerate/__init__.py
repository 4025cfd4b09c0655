"""Accelerate's `Accelerator`, with `compose` in the place of DDP, FSDP and DeepSpeed."""

try:
    import accelerate  # type: ignore[import-untyped]  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{__name__} needs {error.name}. Install metaopt with its extra [accelerate].",
        name=error.name,
    ) from error

from metaopt.integrations.accelerate.accelerator import Accelerator

__all__ = ["Accelerator"]
