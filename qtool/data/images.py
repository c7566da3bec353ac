"""Image files as a model's input: upright, resized, in its layout, and normalized as the user or the model says."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from qtool.data.frames import Frame, image_layout
from qtool.data.metadata import described_inputs
from qtool.data.options import DataOptions, per_channel
from qtool.data.ports import Entry, Port
from qtool.errors import FileError, UsageError
from qtool.model import Array

MAX_PIXELS = 1 << 27
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")  # none that runs another program to decode
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


class ImageReader:
    def __init__(self, entry: Entry, port: Port, options: DataOptions) -> None:
        layout = image_layout(port.single)
        if not layout:
            cause = f"{port} has shape {list(port.shape)}, which is not that of an image with 1, 3 or 4 channels"
            remedy = "Give the samples as arrays, or fix a dynamic shape with --input-shape."
            raise FileError(entry.model.path, cause, remedy)
        self.frame = Frame(layout, options.resize or "crop", options.bgr)
        self._order = [2, 1, 0, 3][: layout.channels] if options.bgr and layout.channels > 1 else slice(None)
        self._normalization = _normalization(entry, port, options, layout.channels)

    def read(self, path: str) -> Array:
        channels = self.frame.layout.channels
        pixels: Array = np.atleast_3d(np.asarray(framed(_decode(path, _MODES[channels]), self.frame)))
        if pixels.shape[2] < channels:  # measurements, which have no colours
            pixels = pixels.repeat(channels, 2)
        pixels = pixels[..., self._order]
        if self._normalization:
            mean, std = self._normalization
            pixels = (pixels - mean) / std
        return pixels.transpose(2, 0, 1) if self.frame.layout.channels_first else pixels


def framed(image: Image.Image, frame: Frame) -> Image.Image:
    size = frame.size_for(image.size)
    if size == image.size:
        return image
    if frame.resize == "crop":
        return ImageOps.fit(image, size, Image.Resampling.BICUBIC)
    left, top, width, height = map(int, frame.place(image.size))
    boxed = Image.new(image.mode, size)
    boxed.paste(image.resize((width, height), Image.Resampling.BICUBIC), (left, top))
    return boxed


def photo_size(path: str) -> tuple[int, int]:
    """Width and height when upright, without decoding it."""
    with opened(path, upright=False) as image:
        is_turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        # Pillow turns a TIFF as it opens it.
        return (image.height, image.width) if is_turned and image.format != "TIFF" else image.size


def _decode(path: str, mode: str) -> Image.Image:
    with opened(path) as image:
        # Float and 32-bit TIFFs hold measurements on no agreed scale, so they stay as they are.
        if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
            return image.convert("F")
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip instead of scaling
            return Image.fromarray(((np.asarray(image, np.int32) + 128) // 257).clip(0, 255).astype(np.uint8)).convert(
                mode
            )
        return (image.convert("RGBA") if "transparency" in image.info else image).convert(mode)


@contextmanager
def opened(path: str, upright: bool = True) -> Iterator[Image.Image]:
    """Whatever fails within is put down to the file."""
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if upright:
                ImageOps.exif_transpose(image, in_place=True)
            yield image
    except Image.DecompressionBombError:
        raise FileError(path, f"is over the limit of {MAX_PIXELS:,} pixels", "Scale it down.") from None
    except UnidentifiedImageError:
        raise FileError(path, "is not an image of a known format", "Save it as PNG or JPEG, or remove it.") from None
    except MemoryError:
        raise
    except Exception as error:  # each decoder fails in its own ways
        raise FileError(path, f"is a damaged image ({error})", "Replace or remove it.") from error


def _normalization(entry: Entry, port: Port, options: DataOptions, channels: int) -> tuple[Array, Array] | None:
    """Mean and standard deviation, in the model's order of channels. None where the input is plain pixels."""
    mean, std = options.mean, options.std
    if mean is None and std is None:
        if port.dtype.kind in "iu":
            return None
        described = described_inputs(entry).get(entry.ports.index(port))
        if not described or not described.mean:
            raise UsageError(
                f"{entry.model.path} does not say how images are normalized for {port}, and qtool never guesses."
                " Give what training used: --mean 127.5 --std 127.5 for -1..1, --mean 0 --std 255 for 0..1,"
                " or --mean 0 --std 1 for 0..255."
            )
        mean, std = described.mean, described.std
    means, stds = np.array(per_channel(mean, 0), np.float32), np.array(per_channel(std, 1), np.float32)
    if not {means.size, stds.size} <= {1, channels}:
        raise UsageError(f"--mean and --std need one number, or one for each of the {channels} channels of {port}.")
    return means, stds
