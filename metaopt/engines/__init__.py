"""Engines gather a window's gradients, reduce them over a replica, and share out the update."""
