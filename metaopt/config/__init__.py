"""Recipes: optimizer, schedule, parameter groups and strategy from one config."""

from metaopt.config.build import from_config

__all__ = ["from_config"]
