"""The true boxes of photos, from COCO JSON or YOLO text files, moved to where --resize puts them."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from qtool.data.classes import class_indices, class_key, class_lists, packed_lists
from qtool.data.frames import Frame
from qtool.data.naming import match_files, require_all
from qtool.data.text import excerpt, reading
from qtool.data.yolo import Box, read_yolo
from qtool.errors import FileError
from qtool.model import Array, Model

# COCO's 80 classes have ids up to 90.
_COCO_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})


class TrueBoxes(NamedTuple):
    corners: Array  # left, top, right and bottom, as shares of the input's width and height
    classes: Array
    crowds: Array  # regions in which a detection is neither right nor wrong


def read_boxes(
    path: str, photos: Sequence[str], frame: Frame, model: Model, classes: int | None
) -> tuple[list[TrueBoxes], list[str]]:
    """Those of each photo, and warnings. `classes` is how many the model has, if that is known."""
    from qtool.data.images import photo_size

    boxes, warnings = _yolo(path, photos) if os.path.isdir(path) else (_coco(path, photos, model, classes), [])
    if classes and os.path.isdir(path):
        boxes = _in_models_order(boxes, path, model, classes)
    highest = max((box[4] for photo in boxes for box in photo), default=0)
    if classes and highest >= classes:
        cause = f"has a box of class {highest}, but the model has {classes} classes"
        raise FileError(path, cause, "Give this model's labels, counted from 0.")
    return [_placed(each, photo_size(photo), frame) for photo, each in zip(photos, boxes, strict=True)], warnings


def _placed(boxes: list[Box], size: tuple[int, int], frame: Frame) -> TrueBoxes:
    """Where a crop takes most of an object, the model is not blamed for missing the rest, nor for finding it."""
    table = np.array(boxes, np.float64).reshape(-1, 6)
    left, top, width, height = frame.place(size)
    whole = (table[:, :4] * ((width, height) * 2) + (left, top) * 2) / (frame.size_for(size) * 2)
    seen = whole.clip(0, 1)
    whole_area, seen_area = ((corners[:, 2:] - corners[:, :2]).prod(1) for corners in (whole, seen))
    kept, crowds = seen_area > 0, (table[:, 5] > 0) | (seen_area < whole_area / 2)
    return TrueBoxes(seen[kept], table[kept, 4].astype(np.int64), crowds[kept])


def _yolo(folder: str, photos: Sequence[str]) -> tuple[list[list[Box]], list[str]]:
    from qtool.data.files import files_under

    files = [path for path in files_under(folder) if path.lower().endswith(".txt")]
    positions = match_files(photos, (os.path.relpath(path, folder)[:-4] for path in files), folder)
    if (missing := positions.count(None)) == len(photos):
        example = os.path.splitext(os.path.basename(photos[0]))[0]
        raise FileError(folder, f"holds no text file for any photo, such as {example}.txt", "Check the folder.")
    note = f"{folder} has no text file for {missing} of {len(photos)} photos, so they count as showing no object."
    return read_yolo([None if at is None else files[at] for at in positions], folder), [note] * bool(missing)


def _in_models_order(boxes: list[list[Box]], folder: str, model: Model, classes: int) -> list[list[Box]]:
    """Labelling tools count the classes by the list that they leave in the folder."""
    packed = {origin: names for origin, names in packed_lists(model, classes).items() if len(names) == classes}
    own = [names for origin, names in class_lists(model, folder, (), None).items() if os.path.isfile(origin)]
    if not packed or not own:
        return boxes
    indices = class_indices(own[0], packed, folder, classes)
    places = {place: indices[name] for place, name in enumerate(own[0])}
    return [[(*box[:4], places.get(box[4], box[4]), box[5]) for box in photo] for photo in boxes]


def _coco(path: str, photos: Sequence[str], model: Model, classes: int | None) -> list[list[Box]]:
    from qtool.data.images import photo_size

    remedy = "Give COCO JSON, with images and annotations, or a folder of YOLO text files."
    try:
        with reading(path), open(path, "rb") as file:
            document = json.load(file)
        images, annotations = document["images"], defaultdict(list)
        for annotation in document["annotations"]:
            annotations[_id(annotation["image_id"])].append(annotation)
        names = {_id(category["id"]): category.get("name", "") for category in document.get("categories", ())}
        used = {_id(annotation["category_id"]) for annotation in document["annotations"]}
        indices = _class_indices(
            dict.fromkeys(used, "") | names, used, class_lists(model, path, (), classes), path, classes
        )
        positions = match_files(photos, (image["file_name"] for image in images), path)
        boxes = []
        for photo, position in zip(photos, require_all(photos, positions, path, "image"), strict=True):
            image = images[position]
            # The photos may have been scaled since they were labelled.
            size = (
                (image["width"], image["height"]) if image.get("width") and image.get("height") else photo_size(photo)
            )
            boxes.append([_coco_box(annotation, size, indices) for annotation in annotations[_id(image["id"])]])
        return boxes
    except KeyError as error:
        raise FileError(path, f"lacks the key {error}", remedy) from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise FileError(path, f"is not COCO JSON: {error}", remedy) from None


def _id(value: Any) -> Any:
    """Some tools write numbers as strings, and not in every place."""
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def _coco_box(annotation: Any, size: tuple[int, int], indices: dict[int, int]) -> Box:
    if len(annotation["bbox"]) != 4:
        raise ValueError(f"an annotation of image {annotation['image_id']} has the bbox {annotation['bbox']}")
    left, top, width, height = map(float, annotation["bbox"])
    corners = left / size[0], top / size[1], (left + width) / size[0], (top + height) / size[1]
    return *corners, indices[_id(annotation["category_id"])], bool(int(annotation.get("iscrowd") or 0))


def _class_indices(
    names: dict[int, str], used: set[int], lists: dict[str, list[str]], path: str, classes: int | None
) -> dict[int, int]:
    """From category ids: by name if there is a list of classes, else as the usual training scripts count."""
    keys = {each: class_key(names[each]) for each in used}
    for listed in lists.values():
        listed = listed[1:] if classes and len(listed) == classes + 1 else listed  # the background
        if {*keys.values()} <= {*listed}:
            return {each: listed.index(key) for each, key in keys.items()}
    for origin, listed in lists.items():
        unknown = [key for key in keys.values() if key and key not in listed]
        if unknown and (os.path.isfile(origin) or len(listed) == classes or len(unknown) < len(keys)):
            cause = f"the category {excerpt(unknown[0])} is not among the class names of {origin}"
            raise FileError(path, cause, "Spell it as they do, or put a classes.txt with it in the model's order.")
    ids = sorted(names)
    if classes == len(_COCO_IDS) != len(ids) and set(ids) <= set(_COCO_IDS):
        ids = _COCO_IDS
    elif classes and len(ids) != classes:
        return {each: each - (0 not in used) for each in ids}
    return {each: index for index, each in enumerate(ids)}
