"""What a rule reports."""

from __future__ import annotations

from typing import Literal, NamedTuple

Severity = Literal["error", "warning"]


class Finding(NamedTuple):
    severity: Severity  # an error is something that the target refuses or computes wrongly
    tensor: str | None  # None where the whole file is concerned
    rule: str
    message: str
    remedy: str
    evidence: str  # "run" if the rule was seen on the real runtime, "read" if it comes from source or documents
