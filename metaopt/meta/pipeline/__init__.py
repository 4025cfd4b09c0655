from metaopt.meta.pipeline.member import Pipeline

__all__ = ["Pipeline"]
