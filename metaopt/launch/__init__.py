"""What `metaopt launch` and `metaopt doctor` do. None of it is for a training script to import.

Each way of starting a job is a module with `describe(job)`, the text of a dry run, and `run(job)`,
which returns the exit status.
"""
