"""The shape of an image input, and where a photo lands in it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

CHANNELS = (1, 3, 4)


class Layout(NamedTuple):
    height: int  # -1 takes any
    width: int
    channels: int
    channels_first: bool


def image_layout(shape: Sequence[int]) -> Layout | None:
    """None if this is not the shape of an image."""
    if len(shape) == 4 or (len(shape) == 3 and shape[0] == 1):
        shape = shape[1:]
    if len(shape) == 2 and 1 not in shape:
        return Layout(shape[0], shape[1], 1, False)
    if len(shape) == 3 and shape[2] in CHANNELS:
        return Layout(shape[0], shape[1], shape[2], False)
    if len(shape) == 3 and shape[0] in CHANNELS:
        return Layout(shape[1], shape[2], shape[0], True)
    return None


class Frame(NamedTuple):
    layout: Layout
    resize: str
    bgr: bool = False

    def size_for(self, photo: tuple[int, int]) -> tuple[int, int]:
        """Sizes are width and height."""
        width, height = self.layout.width, self.layout.height
        return photo[0] if width < 0 else width, photo[1] if height < 0 else height

    def place(self, photo: tuple[int, int]) -> tuple[float, float, float, float]:
        """The photo's left, top, width and height, in the input's pixels. A cropped photo reaches outside."""
        width, height = self.size_for(photo)
        if self.resize == "stretch":
            return 0, 0, width, height
        scales = width / photo[0], height / photo[1]
        if self.resize == "crop":
            across, down = (length * max(scales) for length in photo)
            return (width - across) / 2, (height - down) / 2, across, down
        across, down = (max(round(length * min(scales)), 1) for length in photo)
        return (width - across) // 2, (height - down) // 2, across, down
