"""Replicas that are jobs of their own, and that may die and join while the others train on."""
