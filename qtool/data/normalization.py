"""The mean and standard deviation that turn pixels into a model's input, for photos and for arrays."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from qtool.data.frames import image_layout
from qtool.data.metadata import described_inputs
from qtool.data.options import DataOptions, per_channel
from qtool.data.ports import Entry, Port
from qtool.data.sources import Row, Source, scattered
from qtool.errors import FileError, UsageError
from qtool.model import Array

WHITE = 255
SLACK = 0.1  # of the range; resizing overshoots a little
_ROWS_LOOKED_AT = 16  # to tell pixels from values that are normalized already


class Normalization(NamedTuple):
    """In the model's order of channels."""

    mean: Array
    std: Array

    def apply(self, pixels: Array) -> Array:
        """Channels are the last axis."""
        # A whole row at a time, since NumPy is slow to repeat three numbers.
        row = np.broadcast_shapes(pixels.shape[-2:], self.mean.shape, self.std.shape)
        mean, std = (np.broadcast_to(values, row).copy() for values in self)
        return np.asarray((pixels.astype(np.float32, order="C") - mean) / std)

    @property
    def is_for_16_bits(self) -> bool:
        return bool(self.mean.max() > WHITE or self.std.max() > WHITE + 1)

    def require_for_8_bits(self, source: str) -> None:
        if self.std.max() < 1 or 0 < np.abs(self.mean).max() < 1:
            mean, std = (",".join(f"{WHITE * value:.6g}" for value in values) for values in self)
            raise UsageError(
                f"The pixels of {source} run from 0 to 255, but the mean or std is for pixels of 0..1."
                f" If both are, as torchvision's are, give --mean {mean} --std {std}."
            )
        if self.mean.max() > WHITE:
            raise UsageError(f"The pixels of {source} run from 0 to 255, so --mean cannot be {self.mean.max():g}.")


def normalization_of(entry: Entry, port: Port, options: DataOptions, channels: int) -> Normalization | None:
    """From the flags, or else from the metadata. An integer input without a scale takes plain pixels."""
    mean, std = options.mean, options.std
    if not options.normalizes:
        described = described_inputs(entry).get(entry.ports.index(port))
        if port.dtype.kind in "iu" or not described or not described.mean:
            return None
        mean, std = described.mean, described.std
    means, stds = np.array(per_channel(mean, 0), np.float32), np.array(per_channel(std, 1), np.float32)
    if not {means.size, stds.size} <= {1, channels}:
        raise UsageError(f"--mean and --std need one number, or one for each of the {channels} channels of {port}.")
    return Normalization(means, stds)


def image_ports(entry: Entry) -> list[Port]:
    """The inputs that are most like a photo, since a mask or a matrix beside one has the shape of an image too."""
    layouts = {port: image_layout(port.single) for port in entry.ports if port.dtype.kind == "f" and not port.is_state}
    likeness = {port: (len(port.single), layout.channels == 3) for port, layout in layouts.items() if layout}
    return [port for port in likeness if likeness[port] == max(likeness.values())]


def normalized(entry: Entry, source: Source, options: DataOptions) -> Source:
    """Arrays of pixels are treated as photos are. Those that are normalized already stay as they are."""
    for port in image_ports(entry) if source.rows and not source.frame else ():
        if port in entry.needed:
            source = _normalized_input(entry, port, source, options)
    return source


def _normalized_input(entry: Entry, port: Port, source: Source, options: DataOptions) -> Source:
    layout = image_layout(port.single)
    assert layout
    normalization = normalization_of(entry, port, options, layout.channels)
    if not normalization or not _holds_pixels(source, port, normalization, options):
        return source
    if layout.channels_first:
        normalization = Normalization(*(values.reshape(-1, 1, 1) for values in normalization))

    def read(index: int) -> Row:
        row = source.read(index)
        shape = port.fit(row[port].shape) or port.fit_row(row[port].shape)
        return row | {port: normalization.apply(row[port].reshape(shape))} if shape else row

    return source._replace(read=read)


def _holds_pixels(source: Source, port: Port, normalization: Normalization, options: DataOptions) -> bool:
    low, high, is_whole = np.inf, -np.inf, True
    for index in scattered(source.rows, _ROWS_LOOKED_AT):
        values = source.read(index)[port]
        is_codes = port.is_quantized and values.dtype.name == port.tensor.dtype
        if is_codes and (values.dtype.kind == "i" or not options.normalizes):
            return False
        if values.dtype.kind not in "iuf" or not values.size or not np.isfinite(values).all():
            return False  # it is refused where it is read
        low, high = min(low, float(values.min())), max(high, float(values.max()))
        is_whole = is_whole and bool((values == values.round()).all())
    if not normalization.mean.any() and (normalization.std == 1).all():
        return False
    white = 0xFFFF if normalization.is_for_16_bits else WHITE
    if not normalization.is_for_16_bits:
        normalization.require_for_8_bits(source.label)
    least, most = normalization.apply(np.zeros(1)).min(), normalization.apply(np.full(1, white)).max()
    slack = SLACK * (most - least)
    is_within = least - slack <= low and high <= most + slack
    # A few units, with fractions, are values that were normalized in another way.
    is_like_pixels = (is_whole and low >= 0) or (not is_within and high > SLACK * WHITE)
    if is_like_pixels and low >= -SLACK * white and 1 < high <= (1 + SLACK) * white:
        return True
    # Values of 0..1 lie within -1..1 too, but real photos have dark pixels.
    if is_within and not (least < -slack and 0 <= low < high <= 1):
        return False
    cause = (
        f"holds {low:.4g} to {high:.4g} for {port}, which is neither pixels of 0 to {white} nor the {least:.4g} to"
        f" {most:.4g} that {'--mean and --std make' if options.normalizes else 'the metadata makes'} of them"
    )
    raise FileError(source.label, cause, "Give the pixels or, to feed these values as they are, --mean 0 --std 1.")
