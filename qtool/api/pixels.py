"""A uint8 image input gets the scale at which its codes are the pixels, since libraries copy those in as they are."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from qtool.data.metadata import described_inputs
from qtool.data.normalization import SLACK
from qtool.data.options import DataOptions, per_channel
from qtool.data.ports import entries
from qtool.errors import UsageError
from qtool.model import Model, Tensor
from qtool.model.dtypes import STEPS_OF_8_BITS
from qtool.operators import Range
from qtool.transforms.statistics import Statistics


class ImageInput(NamedTuple):
    tensor: Tensor
    means: tuple[float, ...]
    stds: tuple[float, ...]

    @property
    def pixel_range(self) -> Range | None:
        """None if no one scale and zero point stand for (pixel - mean) / std."""
        zero_point = int(self.means[0] + 0.5)
        if len({*self.means}) > 1 or len({*self.stds}) > 1 or not 0 <= self.means[0] <= STEPS_OF_8_BITS:
            return None
        return -zero_point / self.stds[0], (STEPS_OF_8_BITS - zero_point) / self.stds[0]


def image_inputs(model: Model, options: DataOptions) -> Iterator[ImageInput]:
    """Those whose mean and std are known, from the flags or else from the metadata."""
    for entry in entries(model, DataOptions()):
        described = described_inputs(entry)
        for position, port in enumerate(entry.ports):
            shape, about = port.tensor.shape, described.get(position)
            if len(shape) not in (3, 4) or {shape[-1], shape[-3]}.isdisjoint((1, 3, 4)):
                continue
            if options.normalizes:
                yield ImageInput(port.tensor, per_channel(options.mean, 0), per_channel(options.std, 1))
            elif about and about.mean and about.std:
                yield ImageInput(port.tensor, about.mean, about.std)


def pixel_ranges(model: Model, options: DataOptions, input_type: str) -> dict[Tensor, Range]:
    images = image_inputs(model, options) if input_type == "uint8" else ()
    return {image.tensor: image.pixel_range for image in images if image.pixel_range}


def require_pixels_in_range(model: Model, options: DataOptions, input_type: str, stats: Statistics) -> None:
    """A ranges file may have been made from data that was normalized in another way."""
    for tensor, (least, most) in pixel_ranges(model, options, input_type).items():
        (low, high), slack = stats.ranges.get(tensor, (least, most)), SLACK * (most - least)
        if low < least - slack or high > most + slack:
            raise UsageError(
                f"The data for {tensor.name} ranges from {low:.4g} to {high:.4g}, but by its mean and std a uint8 "
                f"input holds only {least:.4g} to {most:.4g}. Give --mean and --std as the data was normalized."
            )
