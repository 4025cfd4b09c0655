"""Collects a window's gradients, and reduces them over the ranks of a replica."""
