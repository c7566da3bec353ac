"""The names of a model's classes, to show beside its answers. Nothing is measured by them."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from qtool.data.classes import are_indices, class_lists
from qtool.data.files import is_clutter
from qtool.errors import FileError
from qtool.model import Model


def class_names(model: Model, labels: object, data: Iterable[str], count: int | None) -> list[str]:
    """Empty unless one list fits: a wrong name would mislead more than a number. `count` is None if unknown."""
    path = os.fspath(labels) if isinstance(labels, str | os.PathLike) else ""
    with suppress(FileError, OSError, ValueError, KeyError, TypeError):
        lists = list(class_lists(model, path, data, count).values()) or _exported(model) or _of_labels(path)
        fitting = {tuple(names) for names in lists if count in (None, len(names)) and not are_indices(names)}
        if len(fitting) == 1 and (count or _exported(model)):
            return list(fitting.pop())
    return []


def _exported(model: Model) -> list[list[str]]:
    """Ultralytics attaches them by their indices."""
    if "metadata.json" not in model.attachments:
        return []
    names = json.loads(model.attachments["metadata.json"])["names"]
    return [[str(names[str(index)]) for index in range(len(names))]]


def _of_labels(path: str) -> list[list[str]]:
    """Class folders or COCO's categories, in the order in which the labels are numbered."""
    if os.path.isdir(path):
        return [sorted(each.name for each in os.scandir(path) if each.is_dir() and not is_clutter(each.name))]
    if path.lower().endswith(".json"):
        categories = json.loads(Path(path).read_bytes())["categories"]
        return [[str(each["name"]) for each in sorted(categories, key=lambda each: int(each["id"]))]]
    return []
