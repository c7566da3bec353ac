"""Users' text, such as tensor names and paths, on its way into a message or a report."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Spells out control characters, which would steer a terminal and which XML cannot hold."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def either(choices: Sequence[str]) -> str:
    return " or ".join(filter(None, (", ".join(choices[:-1]), choices[-1])))
