"""Warning and exception types that callers handle by type."""


class TrainingStoppedWarning(UserWarning):
    """Training stopped before the end of its schedule."""


class NothingTestedError(ValueError):
    """The design is valid, but no group has enough cells or replicates for a test."""
