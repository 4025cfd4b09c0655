# Plain data parallel: the baseline that every other strategy is measured against.
version: 1
