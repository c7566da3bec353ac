"""The true class of each pixel, from image files that are named as the photos are."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qtool.data.files import files_under
from qtool.data.frames import Frame
from qtool.data.images import opened, photo_size
from qtool.data.kinds import kind_by_name
from qtool.data.naming import match_files, require_all
from qtool.errors import FileError
from qtool.model import Array

_VOID = 255  # Pascal VOC and Cityscapes mark the pixels that do not count so
_HALF = 127
_SUFFIX = re.compile(r"(?i)[_.-]mask(?=\.\w+$)")


class Mask(NamedTuple):
    path: str
    photo: str
    frame: Frame

    def read(self, size: tuple[int, int], classes: int | None) -> Array:
        """At the width and height of the model's output. It is -1 where no class is known, as in a letterbox's bars."""
        photo = photo_size(self.photo)
        left, top, width, height = self.frame.place(photo)
        stored, (input_width, input_height) = self._classes(classes), self.frame.size_for(photo)
        across = ((np.arange(size[0]) + 0.5) / size[0] * input_width - left) / width
        down = ((np.arange(size[1]) + 0.5) / size[1] * input_height - top) / height
        rows, columns = (
            (shares * length).astype(int).clip(0, length - 1)
            for shares, length in zip((down, across), stored.shape, strict=True)
        )
        inside = ((down >= 0) & (down < 1))[:, None] & (across >= 0) & (across < 1)
        return np.where(inside, stored[np.ix_(rows, columns)], -1)

    def _classes(self, classes: int | None) -> Array:
        with opened(self.path) as image:
            pixels = np.asarray(image.convert("RGBA")).astype(np.int32)
            stored = None if image.mode in ("RGB", "RGBA", "LA") else np.asarray(image).astype(np.int32)
            colours, opacity, has_palette = pixels[..., :3], pixels[..., 3], image.mode == "P"
        is_grey = bool((colours == colours[..., :1]).all())
        if classes == 2 and stored is None and not opacity.all():  # a cut-out
            return (opacity > _HALF).astype(np.int32)
        if classes == 2 and stored is not None and has_palette and _is_picture(stored, colours, is_grey):
            stored = None
        if stored is None and not is_grey and classes != 2:
            raise FileError(self.path, "is in colour", "Save masks as PNG with each pixel's class index as its value.")
        values = colours.max(-1) if stored is None else stored
        if classes == 2 and not _has_two_indices(values):
            if values.max() > _HALF and is_grey and (stored is None or not has_palette):  # perhaps with soft edges
                return (colours[..., 0] > _HALF).astype(np.int32)
            if 0 < values.min() < values.max():
                cause = f"holds {values.min()} to {values.max()}, so none of it is background"
                raise FileError(self.path, cause, "Give the background the value 0, and the object 1.")
            return (values > 0).astype(np.int32)
        values[(values == _VOID) & ((classes or 0) <= _VOID)] = -1
        if classes and values.max() >= classes:
            cause = f"holds the class {values.max()}, but the model has {classes}"
            raise FileError(self.path, cause, f"Count the classes from 0, and mark pixels to leave out with {_VOID}.")
        return values


def _has_two_indices(values: Array) -> bool:
    return bool(((values <= 1) | (values == _VOID)).all() and (values == 1).any())


def _is_picture(indices: Array, colours: Array, is_grey: bool) -> bool:
    """Of an image with a palette: whether it shows an object on black, with indices in any order that saving chose."""
    is_black: Array = colours.max(-1) == 0
    if _has_two_indices(indices) and is_black[indices == 0].all():
        return False
    return is_grey or bool(is_black.any())


def find_masks(folder: str, photos: Sequence[str], frame: Frame) -> list[Mask]:
    if not os.path.isdir(folder):
        raise FileError(folder, "is not a folder", "Give a folder with a mask for each photo, under the photo's name.")
    own = set(map(os.path.realpath, photos))
    files = [
        path for path in files_under(folder) if kind_by_name(path) == "image" and os.path.realpath(path) not in own
    ]
    names = [os.path.relpath(path, folder) for path in files]
    positions = match_files(photos, names, folder)
    if None in positions:
        positions = match_files(photos, (_SUFFIX.sub("", name) for name in names), folder)
    if None in positions and (mask := next(filter(_SUFFIX.search, photos), None)):
        raise FileError(mask, "is a mask, but lies among the photos", "Move the masks to a folder of their own.")
    found = require_all(photos, positions, folder, "mask")
    return [Mask(files[position], photo, frame) for position, photo in zip(found, photos, strict=True)]
