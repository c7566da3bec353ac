"""Recipes: a run's options as a file. ONE's qconf files are read as recipes too."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from qtool.api.documents import VERSIONS, Document, first_fault, read_json, require_valid
from qtool.errors import FileError, UsageError
from qtool.formats.output import PathLike
from qtool.options.settings import Settings
from qtool.plan.planner import Plan
from qtool.plan.sections import Weights
from qtool.targets.cpus import resolve_cpu

_QCONF_GRANULARITY = {"layer": "per-tensor", "channel": "per-channel"}
_PROGRAMS = ("runner", "converter")
_NOT_SAVED = ("calibration", "ranges", "labels", "tokenizer", "output", "threads", "min_sqnr", "goal", *_PROGRAMS)


def read_recipe(recipe: PathLike | Mapping[str, Any]) -> dict[str, Any]:
    """The options, named as `qtool.quantize` takes them. Paths in a file count from the file's own folder."""
    source = "<recipe>" if isinstance(recipe, Mapping) else recipe
    document = _as_json(recipe if isinstance(recipe, Mapping) else read_json(recipe))
    if isinstance(document, dict) and "version" not in document and ("layers" in document or "model_path" in document):
        document = _from_qconf(document, source)
    options = require_valid(document, "recipe", source)
    for name in ("schema", "version"):
        options.pop(name, None)
    folder = Path(source).parent
    for name in ("calibration", "ranges"):
        if name in options:
            entries = [options[name]] if isinstance(options[name], str) else options[name]
            options[name] = [_beside(folder, entry) for entry in entries]
    for name in ("output", "labels", "tokenizer"):
        if name in options:
            options[name] = folder / options[name]
    return options


def checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Keyword arguments, held to the schema of a recipe since no command line has checked them."""
    given = {name: value for name, value in options.items() if value is not None}
    # Ranges and labels need not be paths, and no recipe may name a program to run.
    unchecked = {name: given.pop(name) for name in ("ranges", "labels", *_PROGRAMS) if name in given}
    plain: dict[str, Any] = _as_json(given)
    if plain and (fault := first_fault(plain | {"version": VERSIONS["recipe"]}, "recipe")):
        raise UsageError(f"An option is wrong: {fault}. The options are the flags, with underscores for hyphens.")
    return plain | unchecked


def _as_json(value: Any) -> Any:
    """Tuples, arrays, paths and NumPy's types become lists and strings, and whole numbers become integers."""
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, np.dtype):
        return value.name
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): _as_json(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _beside(folder: Path, entry: str) -> str:
    signature, sign, path = ("", "", entry) if (folder / entry).exists() else entry.rpartition("=")
    return f"{signature}{sign}{folder / path}"


def _from_qconf(qconf: Document, source: PathLike) -> Document:
    def granularity(word: str | None) -> dict[str, str]:
        return {"granularity": _QCONF_GRANULARITY[word.lower()]} if word else {}

    try:
        recipe: Document = {"version": VERSIONS["recipe"], **granularity(qconf.get("default_granularity"))}
        if dtype := qconf.get("default_quantization_dtype"):
            recipe["mode"] = dtype.lower()
        recipe["rules"] = [
            {"tensor": glob.escape(name), "precision": layer["dtype"].lower(), **granularity(layer.get("granularity"))}
            for layer in qconf.get("layers", [])
            for name in layer.get("names") or [layer["name"]]
        ]
    except (AttributeError, KeyError, TypeError) as error:
        remedy = "Each of its layers needs a name or names, a dtype, and a granularity of layer or channel."
        raise FileError(source, f"this qconf file cannot be read at {error}", remedy) from None
    return recipe


def recipe_of_options(options: Mapping[str, Any]) -> Document:
    saved = {name: value for name, value in options.items() if name not in _NOT_SAVED}
    return {"schema": "recipe", "version": VERSIONS["recipe"], **saved}


def recipe_of(options: Mapping[str, Any], settings: Settings, plan: Plan, widened: Iterable[Weights]) -> Document:
    """The options that were given, with a rule for each operator and each matrix that a search widened."""
    recipe = recipe_of_options({})
    if not (settings.is_static and settings.costs):  # there, naming the mode would keep every layer in it
        recipe["mode"] = settings.mode
    recipe |= recipe_of_options(options)
    if "cpu" in options:
        recipe["cpu"] = resolve_cpu(options["cpu"])
    with_int8 = {op for (op, _), form in plan.weight_schemes.items() if form.dtype == "int8"}
    measured = [op for op, decision in plan.decisions.items() if decision.measured]
    if settings.goals and settings.may_widen_layers and not measured:  # without a rule, the margin would apply
        measured = [op for op, decision in plan.decisions.items() if op.outputs and not decision.forced][:1]
    found = [
        {"tensor": glob.escape(op.name), "precision": plan.precision_of(op), "found": True}
        | ({"weights": "int8"} if settings.weights == "int4" and op in with_int8 else {})
        for op in measured
    ]
    # Each signature has a name of its own for the same weights.
    types = {op.operand(position).name: each.form.dtype for each in widened for op, position in each.users}
    found += [{"tensor": glob.escape(name), "weights": dtype} for name, dtype in types.items()]
    return recipe | {"rules": [*options.get("rules", ()), *found]}
