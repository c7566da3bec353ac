"""Image files as a model's input: upright, resized, in its layout, and normalized as the user or the model says."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from qtool.data.frames import Frame, image_layout
from qtool.data.mapping import ArrayCache
from qtool.data.normalization import normalization_of
from qtool.data.options import DataOptions
from qtool.data.ports import Entry, Port
from qtool.errors import FileError, UsageError
from qtool.model import Array

MAX_PIXELS = 1 << 27
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")  # none that runs another program to decode
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_LEVELS_A_STEP = 257  # 65535 / 255


class ImageReader:
    def __init__(self, entry: Entry, port: Port, options: DataOptions) -> None:
        layout = image_layout(port.single)
        if not layout:
            cause = f"{port} has shape {list(port.shape)}, which is not that of an image with 1, 3 or 4 channels"
            remedy = "Give the samples as arrays, or fix a dynamic shape with --input-shape."
            raise FileError(entry.model.path, cause, remedy)
        self.frame = Frame(layout, options.resize or "crop", options.bgr)
        self._order = [2, 1, 0, 3][: layout.channels] if options.bgr and layout.channels > 1 else slice(None)
        self._port, self._framed = port, ArrayCache()
        self._normalization = normalization_of(entry, port, options, layout.channels)
        if not self._normalization and port.dtype.kind not in "iu":
            raise UsageError(
                f"{entry.model.path} does not say how images are normalized for {port}, and qtool never guesses."
                " Give what training used: --mean 127.5 --std 127.5 for -1..1, --mean 0 --std 255 for 0..1,"
                " or --mean 0 --std 1 for 0..255."
            )

    def read(self, path: str) -> Array:
        pixels, channels = self._framed.get(path, lambda: self._pixels(path)), self.frame.layout.channels
        if pixels.shape[2] < channels:  # measurements, which have no colours
            pixels = pixels.repeat(channels, 2)
        pixels = pixels[..., self._order]
        if self._normalization:
            pixels = self._normalization.apply(pixels)
        return pixels.transpose(2, 0, 1) if self.frame.layout.channels_first else pixels

    def _pixels(self, path: str) -> Array:
        """At the input's size, and in the units of the mean and std."""
        with opened(path) as image:
            # Float and 32-bit TIFFs hold measurements on no agreed scale, so they stay as they are.
            is_measured = image.mode == "F" or (image.mode == "I" and image.format == "TIFF")
            is_16_bits = image.mode.startswith("I") and not is_measured
            mode = "F" if is_measured or is_16_bits else _MODES[self.frame.layout.channels]
            coloured = image.convert("RGBA") if "transparency" in image.info and mode != "F" else image
            pixels = np.atleast_3d(np.asarray(framed(coloured.convert(mode), self.frame)))
        if is_16_bits:
            return self._from_16_bits(pixels.clip(0, 0xFFFF))
        if self._normalization and not is_measured:
            self._normalization.require_for_8_bits(path)
        return pixels

    def _from_16_bits(self, levels: Array) -> Array:
        """0..255 with fractions, unless the mean and std or the input's type are made for 16 bits."""
        if self._normalization:
            return levels if self._normalization.is_for_16_bits else levels / _LEVELS_A_STEP
        return (levels if self._port.dtype.itemsize > 1 else levels / _LEVELS_A_STEP).round()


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
