"""Everything that metaopt raises or warns with."""


class MetaoptError(Exception):
    """The base of metaopt's errors. Raised as it is for a misuse of the training loop."""


class StrategyError(MetaoptError):
    """A strategy, or the file that holds it, is invalid or does not suit the job."""


class ClusterError(MetaoptError):
    """The ranks could not meet, lost each other or disagree."""


class CheckpointError(MetaoptError):
    """Saved state is damaged or does not fit this job."""


class NonFiniteError(MetaoptError):
    """Too many updates in a row were skipped because their gradient held inf or NaN."""


class StrategyWarning(UserWarning):
    """Training goes on, but not quite as it was asked to."""
