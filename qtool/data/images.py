"""Image files as a model's input: upright, resized, in its layout, and normalized as the user or the model says."""

from __future__ import annotations

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from qtool.data.metadata import described_inputs
from qtool.data.options import DataOptions, per_channel
from qtool.data.ports import Entry, Port
from qtool.errors import FileError, UsageError
from qtool.model import Array

MAX_PIXELS = 1 << 27
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")  # none that runs another program to decode
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


class ImageReader:
    def __init__(self, entry: Entry, port: Port, options: DataOptions) -> None:
        self._height, self._width, self._channels, self._channels_first = _layout(port, entry.model.path)
        self._resize = options.resize or "crop"
        self._order = [2, 1, 0, 3][: self._channels] if options.bgr and self._channels > 1 else slice(None)
        self._normalization = _normalization(entry, port, options, self._channels)

    def read(self, path: str) -> Array:
        image = self._resized(_decode(path, _MODES[self._channels]))
        pixels: Array = np.atleast_3d(np.asarray(image))[..., self._order]
        if self._normalization:
            mean, std = self._normalization
            pixels = (pixels - mean) / std
        return pixels.transpose(2, 0, 1) if self._channels_first else pixels

    def _resized(self, image: Image.Image) -> Image.Image:
        size = (image.width if self._width < 0 else self._width, image.height if self._height < 0 else self._height)
        if size == image.size:
            return image
        if self._resize == "crop":
            return ImageOps.fit(image, size, Image.Resampling.BICUBIC)
        if self._resize == "stretch":
            return image.resize(size, Image.Resampling.BICUBIC)
        scale = min(size[0] / image.width, size[1] / image.height)
        width, height = (max(round(length * scale), 1) for length in image.size)
        boxed = Image.new(image.mode, size)
        corner = ((size[0] - width) // 2, (size[1] - height) // 2)
        boxed.paste(image.resize((width, height), Image.Resampling.BICUBIC), corner)
        return boxed


def _decode(path: str, mode: str) -> Image.Image:
    try:
        with Image.open(path, formats=_FORMATS) as file:
            if file.width * file.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image: Image.Image = file
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip instead of scaling
                image = Image.fromarray(((np.asarray(image, np.int32) + 128) // 257).clip(0, 255).astype(np.uint8))
            return (image.convert("RGBA") if "transparency" in image.info else image).convert(mode)
    except Image.DecompressionBombError:
        raise FileError(path, f"is over the limit of {MAX_PIXELS:,} pixels", "Scale it down.") from None
    except UnidentifiedImageError:
        raise FileError(path, "is not an image of a known format", "Save it as PNG or JPEG, or remove it.") from None
    except MemoryError:
        raise
    except Exception as error:  # each decoder fails in its own ways
        raise FileError(path, f"is a damaged image ({error})", "Replace or remove it.") from error


def _layout(port: Port, model_path: str) -> tuple[int, int, int, bool]:
    """Height, width, channels, and whether the channels come first."""
    shape = port.single
    if len(shape) == 4 or (len(shape) == 3 and shape[0] == 1):
        shape = shape[1:]
    if len(shape) == 2 and 1 not in shape:
        return shape[0], shape[1], 1, False
    if len(shape) == 3 and shape[2] in _MODES:
        return shape[0], shape[1], shape[2], False
    if len(shape) == 3 and shape[0] in _MODES:
        return shape[1], shape[2], shape[0], True
    cause = f"{port} has shape {list(port.shape)}, which is not that of an image with 1, 3 or 4 channels"
    raise FileError(model_path, cause, "Give the samples as arrays, or fix a dynamic shape with --input-shape.")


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
