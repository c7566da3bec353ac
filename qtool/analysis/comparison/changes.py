"""The samples whose answers changed most, and pictures of both models' answers."""

from __future__ import annotations

import base64
import colorsys
import io
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qtool.data import SampleSet
from qtool.data.frames import image_layout
from qtool.evaluation.metric import Outputs
from qtool.evaluation.tasks.task import Answer, Task
from qtool.model import Array
from qtool.reports.results.compare import ChangedSample
from qtool.text import Redacted, printable

if TYPE_CHECKING:
    from PIL.Image import Image

_SHOWN = 6
_SIDE = 320  # pixels; the page shows them at up to this size
_SMALLEST_PICTURE = 8


class _Change(NamedTuple):
    amount: tuple[float, float]  # by the task, and then by the outputs' error
    samples: SampleSet
    position: int
    reference: Outputs
    actual: Outputs


class Changes:
    def __init__(self, task: Task | None) -> None:
        self._task = task
        self._most: list[_Change] = []

    def add(self, samples: SampleSet, index: int, reference: Outputs, actual: Outputs, noise: float) -> None:
        amount = self._task.change(reference, actual) if self._task else 0.0
        if noise > 0:
            self._most.append(
                _Change((-math.inf if math.isnan(amount) else amount, noise), samples, index, reference, actual)
            )
            self._most = sorted(self._most, key=lambda change: change.amount, reverse=True)[:_SHOWN]

    def report(self, with_pictures: bool, classes: Sequence[str] = ()) -> list[ChangedSample]:
        """The names of classes come from the user's data, so like the photos they appear only with pictures."""
        entries = []
        for _, samples, index, reference, actual in self._most:
            answers = [self._task.answer(each, reference) if self._task else Answer() for each in (reference, actual)]
            place = samples.position(index)
            name = Redacted(f"sample {place}", samples.name(index) if all(samples.files()) else None)
            entry: ChangedSample = {
                "index": place,
                "name": name,
                "float": answers[0].caption,
                "quantized": answers[1].caption,
            }
            if with_pictures and (photo := _photo(samples, index)):
                entry["pictures"] = list(dict.fromkeys(_address(_drawn(photo, answer, classes)) for answer in answers))
                entry["captions"] = [_caption(answer, classes) for answer in answers]
            entries.append(entry)
        return entries


def _name_of(kind: int, classes: Sequence[str]) -> str:
    return printable(classes[kind]) if 0 <= kind < len(classes) else f"class {kind}"


def _caption(answer: Answer, classes: Sequence[str]) -> str:
    return f"{_name_of(answer.choice[0], classes)} ({answer.choice[1]:.2f})" if answer.choice else answer.caption


def _photo(samples: SampleSet, index: int) -> Image | None:
    """What the model saw, with the normalization undone as far as a stretch to 0..255 does that."""
    pictures = (_picture(values, stretch=True) for values in samples[index])
    photo = next(filter(None, pictures), None)
    if photo and samples.frame and samples.frame.bgr:
        return _picture(np.asarray(photo)[..., ::-1] / 255, stretch=False)
    return photo


def _picture(values: Array, stretch: bool) -> Image | None:
    from PIL import Image

    layout = image_layout(values.shape) if values.ndim > 2 and values.dtype.kind in "fiu" else None
    if not layout or min(layout.height, layout.width) < _SMALLEST_PICTURE:
        return None
    first = np.nan_to_num(values.ravel()[: math.prod(layout[:3])].astype(np.float64))
    if layout.channels_first:
        first = first.reshape(layout.channels, -1).T
    pixels = first.reshape(layout[:3])[..., [0, 0, 0] if layout.channels == 1 else [0, 1, 2]]
    if stretch:
        pixels = (pixels - pixels.min()) / (np.ptp(pixels) or 1)
    image = Image.fromarray((pixels.clip(0, 1) * 255).round().astype(np.uint8))
    scale = _SIDE / max(image.size)
    size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    return image.resize(size, Image.Resampling.NEAREST if scale > 4 else Image.Resampling.BICUBIC)


def _drawn(photo: Image, answer: Answer, classes: Sequence[str]) -> Image:
    from PIL import Image, ImageDraw, ImageFont

    if answer.picture is not None:
        return _picture(answer.picture, stretch=False) or photo
    image = photo.copy()
    if answer.mask is not None:
        palette = np.array([(0, 0, 0, 0), *((*_colour(kind), 140) for kind in range(answer.mask.max()))], np.uint8)
        tint = Image.fromarray(palette[answer.mask]).resize(image.size, Image.Resampling.NEAREST)
        image.paste(tint, mask=tint)
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(15)
    for corners, kind, score in answer.boxes:
        (left, top), (right, bottom) = np.sort(np.reshape(corners, (2, 2)).clip(0, 1) * image.size, 0).tolist()
        tag = f"{_name_of(kind, classes)}: {score:.2f}"
        pen.rectangle((left, top, right, bottom), outline=_colour(kind), width=2)
        pen.rectangle(pen.textbbox((left + 2, top), tag, font), fill=_colour(kind))
        pen.text((left + 2, top), tag, "black", font)
    if answer.points is not None and answer.points.shape[1] == 2:
        for x, y in (np.nan_to_num(answer.points).clip(-1, 2) * image.size).tolist():
            pen.ellipse((x - 2, y - 2, x + 2, y + 2), fill=_colour(0))
    return image


def _colour(kind: int) -> tuple[int, ...]:
    """Steps of the golden ratio keep neighbouring classes far apart in hue."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb((0.3 + 0.618 * kind) % 1, 0.75, 1))


def _address(image: Image) -> str:
    stream = io.BytesIO()
    image.save(stream, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(stream.getvalue()).decode()
