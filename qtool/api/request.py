"""Everything that a user asked for, from flags, keyword arguments and a recipe."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from qtool import formats
from qtool.api.language_options import LANGUAGE_OPTIONS, for_language
from qtool.api.onnx import converted
from qtool.api.recipe import read_recipe
from qtool.data.options import DataOptions, split_data_options
from qtool.errors import UsageError
from qtool.formats.bundle import is_bundle
from qtool.formats.output import PathLike, require_distinct, require_writable
from qtool.formats.task_bundle import TaskBundle, is_task_bundle, read_task_bundle
from qtool.model import Model
from qtool.options.settings import OPTION_NAMES, Settings, resolve
from qtool.plan.prepare import require_something_to_quantize
from qtool.plan.weights import trained_block_size
from qtool.workloads.calibration.collect import has_recorded_ranges

if TYPE_CHECKING:
    from qtool.data import SampleSet
    from qtool.workloads.language.language_model import LanguageModel

_FILE_OPTIONS = ("calibration", "ranges", "output", "labels")


class Request(NamedTuple):
    model: Model
    file: Path | None  # that holds exactly the model; one that a caller loaded may have been edited since
    settings: Settings
    calibration: Any
    data_options: DataOptions
    ranges: list[PathLike | Mapping[str, Any]]
    output: Path | None
    options: dict[str, Any]  # as given
    labels: Any = None
    package: LanguageModel | None = None  # of a language model
    task_bundle: TaskBundle | None = None
    members: Mapping[str, Request | str] = {}  # for each model of that, its own request or why it stays as it is
    # The calibration data and its warnings, if it has been read, since an iterator gives it only once.
    opened: tuple[list[SampleSet], list[str]] | None = None

    @property
    def extension(self) -> str:
        """That the result should have."""
        if self.task_bundle:
            return "task"
        return "litertlm" if self.package and self.package.bundle else self.settings.format

    @property
    def input_files(self) -> list[str]:
        sources = self.calibration if isinstance(self.calibration, list | tuple) else [self.calibration]
        paths = [
            os.fspath(path)
            for path in (*sources, self.options.get("tokenizer"), *self.ranges, self.labels)
            if isinstance(path, str | os.PathLike)
        ]
        return [self.model.path, *paths, *(path.rpartition("=")[2] for path in paths)]

    def require_writable(self, path: PathLike) -> None:
        require_writable(path, *self.input_files)


def as_model(model: Model | PathLike) -> Model:
    if not isinstance(model, Model | str | os.PathLike):
        raise UsageError(f"The model must be a path or a Model, not {type(model).__name__}.")
    return model if isinstance(model, Model) else formats.load(model)


def make_request(
    model: Model | PathLike, recipe: PathLike | Mapping[str, Any] | None, given: Mapping[str, Any]
) -> Request:
    """An option that is given replaces the recipe's; None counts as not given."""
    options = {name: value for name, value in given.items() if value is not None}
    if not isinstance(recipe, str | os.PathLike | Mapping | None):
        raise UsageError(f"The recipe must be a path or a dictionary, not {type(recipe).__name__}.")
    if recipe is not None:
        options = read_recipe(recipe) | options
    if is_task_bundle(model):
        return _for_task_bundle(read_task_bundle(model), options)
    model, remaining = converted(model, options)
    data_options, rest = split_data_options(remaining, allowed={*OPTION_NAMES, *_FILE_OPTIONS, *LANGUAGE_OPTIONS})
    rest |= {"tokenizer": data_options.tokenizer} if data_options.tokenizer else {}
    bundled = _bundled(model, rest.get("tokenizer")) if is_bundle(model) else None
    given_model, model = model, bundled.model if bundled else as_model(model)
    package, rest = for_language(bundled, model, rest)
    file = None if model is given_model else Path(model.path)
    calibration, ranges = rest.get("calibration"), rest.get("ranges", [])
    ranges = list(ranges) if isinstance(ranges, list | tuple) else [ranges]
    if not all(isinstance(source, str | os.PathLike | Mapping) for source in ranges):
        raise UsageError("The option ranges takes paths, or what qtool.calibrate returns.")
    output = Path(rest["output"]) if "output" in rest else None
    if output and isinstance(recipe, str | os.PathLike):
        require_distinct(output, recipe)
    has_data = calibration is not None or bool(rest.get("self_calibrate"))
    require_something_to_quantize(model, static=(has_data or bool(ranges)) and not package, can_be_static=not package)
    settings = resolve(rest, model, None if bundled else output, has_data, bool(ranges) or has_recorded_ranges(model))
    leaves_layout_open = not rest.keys() & {"block_size", "granularity", "max_bytes"}
    if settings.weights == "int4" and leaves_layout_open and settings.mode in settings.target.block_modes:
        settings = settings._replace(block_size=trained_block_size(model))
    if not has_data and (data_options.state or data_options.sequence or data_options.mentions_images) and not ranges:
        raise UsageError("--state, --sequence and the image flags describe samples. Add --calibration DATA.")
    if not has_data and "labels" in rest:
        raise UsageError("--labels are those of the samples. Add --calibration DATA.")
    if ranges and not settings.is_static:
        raise UsageError(f"--mode {settings.mode} quantizes no activations, so it has no use for --ranges.")
    return Request(
        model, file, settings, calibration, data_options, ranges, output, options, rest.get("labels"), package
    )


def _bundled(path: PathLike, tokenizer: PathLike | None) -> LanguageModel:
    from qtool.workloads.language.language_model import LanguageModel

    return LanguageModel.of_bundle(path, tokenizer)


def _for_task_bundle(bundle: TaskBundle, options: dict[str, Any]) -> Request:
    """Its settings are those of the first model that has data, or else of the first."""
    from qtool.api.task_bundle.members import member_options

    members = {
        name: own if isinstance(own, str) else make_request(bundle.models[name], None, own)
        for name, own in member_options(bundle, options).items()
    }
    requests = [member for member in members.values() if not isinstance(member, str)]
    first = min(requests, key=lambda member: member.calibration is None)
    if (first.settings.format, first.settings.input_type, first.settings.output_type) != ("tflite", *["float32"] * 2):
        raise UsageError(
            "MediaPipe refuses integer inputs, and can crash on integer outputs. "
            "Leave out --input-type and --output-type, and any --target but litert or gpu."
        )
    whole = first.model.copy()
    whole.path = bundle.path
    output = Path(options["output"]) if "output" in options else None
    return first._replace(model=whole, output=output, options=options, task_bundle=bundle, members=members)
