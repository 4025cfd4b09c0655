"""Tensor parallel: the toggle, its plan, and the layers that run on a part of their weights."""

from metaopt.meta.tensor_parallel import member  # noqa: F401
