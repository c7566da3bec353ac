"""How long steps tell their caller how far they are."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]  # step, done, total


def no_progress(step: str, done: int, total: int) -> None:
    """For callers that show none."""
