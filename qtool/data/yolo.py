"""YOLO's text files, whose lines are a class and a box, a box with keypoints, or an outline."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qtool.data.delimited import find_table, split_rows
from qtool.data.numbers import row_numbers, with_decimal_points
from qtool.data.text import read_lines
from qtool.errors import FileError
from qtool.model import Array

Box = tuple[float, float, float, float, int, bool]  # corners as shares of the photo, the class, and whether a crowd

_REMEDY = "Each line is a class index, then the box's centre x and y, width and height, as shares of the photo."
_SLACK = 0.05  # of the photo, by which a box may leave it, or a keypoint its box


class _Line(NamedTuple):
    kind: int
    values: Array


def read_yolo(paths: Sequence[str | None], folder: str) -> list[list[Box]]:
    files = [_read_file(path) if path else [] for path in paths]
    has_outlines = _are_outlines([line.values for lines in files for line in lines if _has_pairs(line.values)], folder)
    return [[_box(line, has_outlines and _has_pairs(line.values)) for line in lines] for lines in files]


def _read_file(path: str) -> list[_Line]:
    lines = []
    text = (line if ";" in line or "," in line else " ".join(line.split()) for line in read_lines(path))
    for row in find_table(with_decimal_points(split_rows(text, path), path)).rows:
        kind, *values = row_numbers(row, path)
        if len(values) < 4 or kind < 0 or kind % 1 or not np.isfinite(values).all():
            raise FileError(path, f"line {row.line} is not a class and a box", _REMEDY)
        if max(values[:4]) > 1.5 or min(values[:4]) < -0.5:
            raise FileError(path, f"line {row.line} has a value far outside 0 to 1, as pixels would be", _REMEDY)
        lines.append(_Line(int(kind), np.array(values, np.float64)))
    return lines


def _box(line: _Line, is_outline: bool) -> Box:
    if is_outline:
        points = line.values.reshape(-1, 2)
        (left, top), (right, bottom) = points.min(0), points.max(0)
    else:
        centre, size = line.values[:2], line.values[2:4]
        (left, top), (right, bottom) = centre - size / 2, centre + size / 2
    return left, top, right, bottom, line.kind, False


def _has_pairs(values: Array) -> bool:
    return len(values) > 5 and len(values) % 2 == 0


def _are_outlines(lines: list[Array], folder: str) -> bool:
    """The files do not say which they hold. But every object has as many keypoints, and they lie in its box."""
    if len(set(map(len, lines))) != 1:
        return True
    table = np.array(lines)
    flags = table[:, 6::3]  # 0, 1 or 2 for how visible a keypoint is
    has_flags = table.shape[1] % 3 == 1 and np.isin(flags, (0, 1, 2)).all()
    if has_flags and (flags.size > 2 or flags.max() == 2):
        return False
    points = table.reshape(len(table), -1, 2)
    centres, sizes, keypoints = points[:, :1], points[:, 1:2], points[:, 2:]
    in_photo = (np.abs(centres - 0.5) + sizes / 2 <= 0.5 + _SLACK).all((1, 2))
    in_box = (np.abs(keypoints - centres) <= sizes / 2 + _SLACK).all(2) | (keypoints <= 0).all(2)  # or not labelled
    if (in_photo & in_box.all(1)).mean() < 0.75:
        return True
    if np.mean(list(map(_crosses_itself, points))) > 0.25:
        return False
    # The second point of an outline lies near its others. A width and a height can be anywhere.
    others = np.delete(points, 1, axis=1)
    if (np.abs(sizes - others.mean(1, keepdims=True)) <= np.ptp(others, axis=1, keepdims=True)).all():
        return True
    cause = "its lines could be outlines, or boxes with keypoints"
    raise FileError(folder, cause, "Keep only the class and the box on each line.")


def _crosses_itself(points: Array) -> bool:
    edges, offsets = np.roll(points, -1, 0) - points, points[None] - points[:, None]
    sides = edges[:, None, 0] * offsets[..., 1] - edges[:, None, 1] * offsets[..., 0]  # of each point, from each edge
    straddles = sides * np.roll(sides, -1, 1) < -1e-12
    return bool((straddles & straddles.T).any())
