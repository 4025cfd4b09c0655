from metaopt.meta.expert_parallel.member import ExpertParallel

__all__ = ["ExpertParallel"]
