"""The base class of each tier."""
