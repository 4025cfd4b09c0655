"""Hugging Face's trainers, with a composed optimizer in the place of Accelerate's DDP."""

try:
    import accelerate  # type: ignore[import-untyped]  # noqa: F401
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{__name__} needs {error.name}. Install metaopt with its extra [huggingface].",
        name=error.name,
    ) from error

from metaopt.integrations.huggingface.subclass import with_metaopt
from metaopt.integrations.huggingface.trainer import Trainer

__all__ = ["Trainer", "with_metaopt"]
