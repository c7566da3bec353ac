"""The precision of one operator, and why."""

from typing import NamedTuple


class Decision(NamedTuple):
    precision: str  # a mode, or "float32"
    reason: str = ""
    forced: bool = False  # it could not have had the precision asked for
    measured: bool = False  # a search chose the precision
    for_speed: bool = False


def forced_float(reason: str) -> Decision:
    return Decision("float32", reason, forced=True)
