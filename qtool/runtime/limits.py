"""How long a runtime may take, and how to say that it died."""

from __future__ import annotations

import math
import os
import signal

from qtool.errors import UsageError

VARIABLE = "QTOOL_TIME_LIMIT"
_LONGEST = 1e6  # seconds; timers overflow not far beyond
_SHOWN_CHARACTERS = 600


def time_limit(usual: float) -> float:
    """In seconds: the user's, or else the `usual` one."""
    if not (text := os.environ.get(VARIABLE)):
        return usual
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise UsageError(f"{VARIABLE} must be a number of seconds above 0, not {text!r}.")
    return min(seconds, _LONGEST)


def overdue(seconds: float) -> str:
    return f"gave no answer in {seconds:g} seconds ({VARIABLE} sets that limit)"


def ending(status: int) -> str:
    """`status` is an exit code, or minus a signal."""
    if -signal.NSIG < status < 0:
        return f"crashed ({signal.strsignal(-status)})"
    return f"exited with code {status}"


def with_last_words(cause: str, printed: bytes) -> str:
    """A long log keeps both ends: a sanitizer gives its reason first, and a script last."""
    words = " ".join(printed.decode(errors="replace").split())
    if len(words) > _SHOWN_CHARACTERS:
        words = f"{words[: _SHOWN_CHARACTERS // 2]} ... {words[-_SHOWN_CHARACTERS // 2 :]}"
    return f"{cause}: {words}" if words else cause
