"""Keeps a model's metadata true of its inputs and outputs, and tells its callers what has changed for them."""

from __future__ import annotations

import math
from collections.abc import Iterator

from qtool.api.pixels import image_inputs
from qtool.api.request import Request
from qtool.formats import metadata
from qtool.formats.metadata_writer import updated_metadata
from qtool.model import Model
from qtool.transforms.canonicalize.tensor_lists import has_tensor_lists
from qtool.transforms.editing import has_fixed_shape


def update_metadata(original: Model, model: Model) -> None:
    if metadata.KEY in original.metadata and (content := updated_metadata(original, model)):
        model.metadata[metadata.KEY] = content


def interface_warnings(request: Request, model: Model) -> list[str]:
    return [
        *_stale_metadata(request.model, model),
        *_pixels(request, model),
        *_tensor_lists(request, model),
        *_narrowed_ids(request.model, model),
    ]


def _stale_metadata(original: Model, model: Model) -> Iterator[str]:
    if metadata.KEY in original.metadata and updated_metadata(original, model) is None:
        yield "The model's metadata cannot be read, so it still describes the original inputs and outputs."


def _pixels(request: Request, model: Model) -> Iterator[str]:
    if request.settings.input_type != "uint8":
        return
    for image in image_inputs(model, request.data_options):
        params = image.tensor.quantization
        if params and not (
            image.pixel_range
            and math.isclose(params.scale[0] * image.stds[0], 1, rel_tol=1e-4)
            and abs(params.zero_point[0] - image.means[0]) <= 0.5
        ):
            yield (
                f"The codes of {image.tensor.name} are not raw pixels: its scale and zero point do not follow from its "
                "mean and std. Normalize and quantize each image, or use --input-type float32 with a library that "
                "copies pixels in."
            )


def _tensor_lists(request: Request, model: Model) -> Iterator[str]:
    is_expected = request.data_options.input_shapes or request.settings.target.static_memory
    was_fixed = all(map(has_fixed_shape, request.model.graphs[0].inputs))
    if has_tensor_lists(model):
        yield (
            "The model keeps its TensorList operators, so it needs TensorFlow's Flex delegate. "
            "They can be replaced once --input-shape gives each input a fixed shape."
        )
    elif has_tensor_lists(request.model) and not is_expected and not was_fixed:
        yield "The batch is fixed at 1, so that builtins can replace the TensorLists. --input-shape sets another."


def _narrowed_ids(original: Model, model: Model) -> Iterator[str]:
    for before, after in zip(original.graphs[0].inputs, model.graphs[0].inputs, strict=True):
        if (before.dtype, after.dtype) == ("int64", "int32"):
            yield f"The input {after.name} is int32, not int64, because the target can neither look up nor cast int64."
