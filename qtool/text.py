"""Users' text, such as tensor names and paths, on its way into a message or a report."""

from collections.abc import Sequence
from typing import Self


class Redacted(str):
    """Text that is safe to commit or send. Only the terminal shows the original, which names the user's data."""

    _original: str

    def __new__(cls, safe: str, original: str | None = None) -> Self:
        text = super().__new__(cls, safe)
        text._original = safe if original is None else original
        return text

    @staticmethod
    def whole(text: str) -> str:
        return text._original if isinstance(text, Redacted) else text


def printable(text: str) -> str:
    """Spells out control characters, which would steer a terminal and which XML cannot hold."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def either(choices: Sequence[str]) -> str:
    return " or ".join(filter(None, (", ".join(choices[:-1]), choices[-1])))
