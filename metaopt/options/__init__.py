"""Typed options, and the files that hold them."""
