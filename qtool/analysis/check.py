"""Finds what a target refuses or computes wrongly in a model, whichever tool wrote it."""

from __future__ import annotations

import os
from typing import Any

from qtool import formats
from qtool.analysis import second_reader
from qtool.errors import MissingExtraError
from qtool.model import Model
from qtool.runtime import RunError
from qtool.targets import file_rules, target_for
from qtool.targets.finding import Finding
from qtool.targets.rules import findings


def check(model: Model | str | os.PathLike[str], target: str | None = None, strict: bool = False) -> dict[str, Any]:
    """Applies the target's rules, then loads the model on the target's runtime if that is installed.

    The target is `litert` for a TFLite model and `one` for a Circle model unless given. The report is ok if no
    finding is an error; with `strict`, if there is no finding at all.
    """
    path = None if isinstance(model, Model) else os.fspath(model)
    loaded = model if isinstance(model, Model) else formats.load(model)
    chosen = target_for(target, loaded.format)

    found = [
        *file_rules.findings(loaded, chosen, is_file=bool(path)),
        *(second_reader.findings(loaded, path) if path else ()),
        *findings(loaded, chosen),
    ]
    loaded_on: list[str] = []
    warnings: list[str] = []
    if not _errors(found):  # a runtime may abort the process on what the rules have found already
        try:
            loaded_on.extend(chosen.load(loaded, path))
        except RunError as error:
            remedy = "Export the model without what the runtime refuses. --debug shows all that it printed."
            found.append(Finding("error", None, "load", f"{error.cause.rstrip('.')}.", remedy, "run"))
        except MissingExtraError as error:
            warnings.append(f"Only the rules were applied. {error}")
    found.sort(key=lambda finding: finding.severity != "error")
    return {
        "schema": "check",
        "version": 1,
        "ok": not (found if strict else _errors(found)),
        "warnings": warnings,
        "model": loaded.path,
        "target": chosen.name,
        "strict": strict,
        "counts": {"error": _errors(found), "warning": len(found) - _errors(found)},
        "findings": [finding._asdict() for finding in found],
        "loaded_on": loaded_on,
        "arena": chosen.arena(loaded),
    }


def _errors(found: list[Finding]) -> int:
    return sum(finding.severity == "error" for finding in found)
