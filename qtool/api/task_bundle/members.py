"""Which model of a bundle gets which data, and which options."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from qtool.data import DataOptions, open_data
from qtool.data.options import split_data_options
from qtool.data.sources import is_array
from qtool.errors import FileError, QtoolError, UsageError
from qtool.formats.task_bundle import FORMAT, TaskBundle
from qtool.plan.prepare import require_something_to_quantize
from qtool.reports.diagnostics import Diagnostic
from qtool.targets.modes import STATIC
from qtool.text import Redacted

# They describe one model's tensors or file, and MediaPipe needs each model's inputs and outputs as they are.
_FOR_ONE_MODEL = ("ranges", "labels", "rules", "set_range", "cut_at", "split_outputs", "max_bytes", "baseline")
_GOALS = ("goal", "min_sqnr")
_FOR_INTEGERS = ("prefer", "strict", "keep_outliers", "input_type", "output_type")
_WITH_DATA = (*DataOptions._fields, *_FOR_INTEGERS, "input_shape", "task", "logits", "ignore_output")
_DETECTOR = re.compile(r"(?!.*landmark).*detect", re.IGNORECASE)


def short_name(name: str) -> str:
    return PurePosixPath(name).stem


def about(name: str, diagnostics: list[Diagnostic]) -> list[Diagnostic]:
    return [
        {**each, "message": Redacted(f"{name}: {each['message']}", f"{name}: {Redacted.whole(each['message'])}")}
        for each in diagnostics
    ]


def require_options_for_all(bundle: TaskBundle, options: Mapping[str, Any]) -> None:
    for name in _FOR_ONE_MODEL:
        if is_array(options.get(name)) or options.get(name):
            flag = "A recipe's rule" if name == "rules" else f"--{name.replace('_', '-')}"
            raise UsageError(f"{flag} is for a single model, and {bundle.path} is a bundle. Leave it out.")


def member_options(bundle: TaskBundle, options: Mapping[str, Any]) -> dict[str, dict[str, Any] | str]:
    """For each model, the options to quantize it with, or why it stays as it is."""
    require_options_for_all(bundle, options)
    if Path(output := options.get("output", "")).suffix.lower() not in (f".{FORMAT}", ""):
        raise UsageError(f"The result of a MediaPipe bundle is a bundle, so {output} needs the extension .{FORMAT}.")
    data = share_data(bundle, options["calibration"], options) if "calibration" in options else {}
    patterns = options.get("keep_float", ())
    kept = {
        name for each in ([patterns] if isinstance(patterns, str) else patterns) for name in _matching(bundle, each)
    }
    common = {name: value for name, value in options.items() if name not in ("output", "keep_float", "calibration")}
    without_data = common
    if data:
        without_data = {name: value for name, value in common.items() if name not in _WITH_DATA}
        if common.get("mode") in STATIC:
            del without_data["mode"]
    chosen: dict[str, dict[str, Any] | str] = {}
    for name, model in bundle.models.items():
        try:
            require_something_to_quantize(model, static=name in data)
        except FileError:
            chosen[name] = "it is already quantized"
            continue
        if name in kept:
            chosen[name] = "--keep-float names it"
        elif name in data:
            chosen[name] = common | {"calibration": data[name]}
        elif data and any(options.get(goal) is not None for goal in _GOALS):
            chosen[name] = "without data, it cannot be held to the goal"
        else:
            chosen[name] = without_data
    if all(isinstance(each, str) for each in chosen.values()):
        reasons = "; ".join(f"{name}: {reason}" for name, reason in chosen.items())
        raise FileError(bundle.path, f"no model in it is left to quantize ({reasons})", "Start from the float bundle.")
    return chosen


def _matching(bundle: TaskBundle, pattern: str) -> list[str]:
    found = [name for name in bundle.models if any(fnmatchcase(each, pattern) for each in _spellings(name))]
    if not found:
        raise UsageError(f"{bundle.path} holds no model {pattern!r}. It has: {', '.join(bundle.models)}.")
    return found


def _spellings(name: str) -> tuple[str, ...]:
    return name, PurePosixPath(name).name, short_name(name)


def share_data(bundle: TaskBundle, data: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """DATA for each model that gets any. It is named by "MODEL=DATA" or a dict, or goes where it fits."""
    known = {each for name in bundle.models for each in _spellings(name)}
    if isinstance(data, Mapping) and known.intersection(data):
        return {name: each for key, each in data.items() for name in _matching(bundle, key)}
    words = [data] if isinstance(data, str | os.PathLike) else data
    if not isinstance(words, list | tuple) or not all(isinstance(word, str | os.PathLike) for word in words):
        return dict.fromkeys(_fitting(bundle, list(bundle.models), data, options), data)
    shares, unnamed = defaultdict(list), []
    for word in map(os.fspath, words):
        key, sign, rest = word.partition("=")
        if sign and not os.path.exists(word) and (key in known or len(bundle.models) > 1):
            for name in _matching(bundle, key):
                shares[name].append(os.path.expanduser(rest))
        else:
            unnamed.append(word)
    others = [name for name in bundle.models if name not in shares] or list(bundle.models)
    for word in unnamed:
        for name in _fitting(bundle, others, word, options):
            shares[name].append(word)
    return dict(shares)


def _fitting(bundle: TaskBundle, names: list[str], data: Any, options: Mapping[str, Any]) -> list[str]:
    """Photos can be resized to fit any model, but those behind a detector see only the crops that it finds."""
    if len(bundle.models) == 1:
        return names
    if isinstance(data, Iterator):
        raise UsageError("The bundle has several models, so give an iterator as {model's name: iterator}.")
    data_options, fitting = split_data_options(options, allowed=options)[0], []
    detectors = [name for name in bundle.models if _DETECTOR.match(short_name(name))]
    refusals: list[QtoolError] = []
    for name in names:
        model = bundle.models[name]
        try:
            are_photos = bool(open_data(model, data, data_options)[0].frame)
        except (FileError, UsageError) as refusal:
            refusals.append(refusal)
            continue
        takes_images = any(len(tensor.shape) == 4 for tensor in model.graphs[0].inputs)
        if not are_photos or (name in detectors if detectors else takes_images):
            fitting.append(name)
    if not fitting:
        hint = f"Say which model the data is for, as in {short_name(names[0])}=DATA."
        raise refusals[0] if refusals else UsageError(hint)
    return fitting
