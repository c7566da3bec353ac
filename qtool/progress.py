"""How long steps tell their caller how far they are."""

from collections.abc import Callable

from qtool.errors import UsageError

Progress = Callable[[str, int, int], None]  # step, done, total


def no_progress(step: str, done: int, total: int) -> None:
    """For callers that show none."""


def checked_progress(progress: Progress | None) -> Progress:
    """What a caller of the Python interface gave."""
    if progress is not None and not callable(progress):
        raise UsageError(f"progress must be None or a function of (step, done, total), not {type(progress).__name__}.")
    return progress or no_progress
