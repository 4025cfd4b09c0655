from metaopt.meta.context_parallel.member import ContextParallel

__all__ = ["ContextParallel"]
