"""Groups of ranks, the layout of tensors in flat buckets, and collectives for each backend."""
