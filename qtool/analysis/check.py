"""Finds what a target refuses or computes wrongly in a model, whichever tool wrote it."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qtool import formats
from qtool.analysis import arena, file_rules
from qtool.errors import MissingExtraError, UsageError
from qtool.model import Model
from qtool.runtime import RunError
from qtool.runtime.litert import Session
from qtool.targets import TARGETS, Finding, Target, findings


def check(model: Model | str | os.PathLike[str], target: str | None = None, strict: bool = False) -> dict[str, Any]:
    """Applies the target's rules, then loads the model on the target's runtime if that is installed.

    The target is `litert` for a TFLite model and `one` for a Circle model unless given. The report is ok if no
    finding is an error; with `strict`, if there is no finding at all.
    """
    if target is not None and target not in TARGETS:
        raise UsageError(f"--target must be one of {', '.join(TARGETS)}, not {target!r}.")
    path = None if isinstance(model, Model) else os.fspath(model)
    loaded = model if isinstance(model, Model) else formats.load(model)
    chosen = TARGETS[target or ("one" if loaded.format == "circle" else "litert")]

    found = [*file_rules.findings(loaded, chosen, path), *findings(loaded, chosen)]
    loaded_on: list[str] = []
    warnings: list[str] = []
    if not _errors(found):  # a runtime may abort the process on what the rules have found already
        try:
            loaded_on.extend(_load(loaded, chosen, path))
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
        "arena": _arena(loaded) if chosen.name == "tflite-micro" else None,
    }


def _errors(found: list[Finding]) -> int:
    return sum(finding.severity == "error" for finding in found)


def _load(model: Model, target: Target, path: str | None) -> Iterator[str]:
    """Yields the name of each runtime that has loaded the model and allocated its tensors."""
    if target.name == "litert":
        yield from _load_on_litert(model, path)
    elif target.name == "tflite-micro":
        from qtool.runtime.micro import MicroSession

        MicroSession(model)
        yield target.title
    elif target.name == "onert":
        from qtool.runtime.onert import OnertSession

        OnertSession(model)
        yield target.title


def _load_on_litert(model: Model, path: str | None) -> Iterator[str]:
    """Not through `Program`, which would first replace the operators that LiteRT lacks."""
    with tempfile.TemporaryDirectory(prefix="qtool-", ignore_cleanup_errors=True) as scratch:
        file = Path(path) if path else Path(scratch, "model.tflite")
        if not path:
            formats.save(model, file)
        for kernels, name in (("builtin", "LiteRT"), ("default", "LiteRT with XNNPACK")):
            Session(file, model.graphs[0], kernels, False, model.path)
            yield name


def _arena(model: Model) -> dict[str, Any]:
    estimate = arena.estimate_arena(model)
    return {"bytes": estimate.total_bytes, **estimate._asdict(), "method": arena.METHOD}
