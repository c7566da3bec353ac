"""What the results of several commands share."""

from __future__ import annotations

from typing import TypedDict

from qtool.reports.diagnostics import Diagnosed


class Report(Diagnosed):
    schema: str
    version: int
    ok: bool


class ModelIdentity(TypedDict):
    path: str
    bytes: int
    sha256: str
