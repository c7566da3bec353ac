"""Tells a language model from other models, and gives it its defaults."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qtool import formats
from qtool.data.sources import is_array
from qtool.data.token_inputs import takes_sentences
from qtool.errors import UsageError
from qtool.formats.bundle import FORMAT
from qtool.model import Model
from qtool.targets import target_for
from qtool.targets.modes import STATIC

if TYPE_CHECKING:
    from qtool.workloads.language.language_model import LanguageModel

LANGUAGE_OPTIONS = ("tokenizer", "self_calibrate")

_MODE = "dynamic"
# They describe arrays, ranges or single outputs, none of which a run on text has. Its layers suit every CPU.
_NOT_FOR_TEXT = (
    "ranges",
    "cut_at",
    "labels",
    "logits",
    "ignore_output",
    "keep_outliers",
    "runner",
    "cpu",
    "arithmetic",
)


def for_language(
    bundled: LanguageModel | None, model: Model, options: Mapping[str, Any]
) -> tuple[LanguageModel | None, dict[str, Any]]:
    """The language model if this is a run on one, and the options with the defaults that suit the model.

    A bare decoder with arrays for its ports is calibrated as any other model is, but not to full integer by default.
    """
    data, asked = options.get("calibration"), bundled or any(map(options.get, LANGUAGE_OPTIONS))
    if not asked and all(len(signature.outputs) < 2 for signature in model.signatures):  # logits and a cache
        return None, dict(options)

    from qtool.workloads.language.language_model import LanguageModel
    from qtool.workloads.language.text import is_text

    lm = bundled or LanguageModel.of_model(model, options.get("tokenizer"))
    is_encoder = not bundled and not options.get("self_calibrate") and takes_sentences(model)
    if lm.fault and (is_encoder or not asked):
        return None, dict(options)
    file_format = formats.format_for(options.get("output", ""), model.format)
    target = target_for(options.get("target"), file_format)
    is_usual = target.mode_without_data == _MODE and file_format == "tflite"
    if not asked and not is_text(data):
        if not is_usual or options.get("ranges") or options.get("mode") in STATIC:
            return None, dict(options)
        if data is not None or options.get("cut_at"):
            return None, {"mode": _MODE, **options}
    if not is_usual:
        raise UsageError(f"{model.path} is a language model, which qtool writes only as TFLite, for --target litert.")
    _validate(lm, options)
    return lm, {"mode": _MODE, "task": "language", **options}


def _validate(lm: LanguageModel, options: Mapping[str, Any]) -> None:
    subject = f"{lm.path} is a language model"
    if (mode := options.get("mode")) in STATIC:
        raise UsageError(f"{subject}, and with --mode {mode} it would write gibberish. Leave out --mode.")
    if (task := options.get("task", "language")) != "language":
        raise UsageError(f"{subject}, so --task {task} does not fit. Leave out --task.")
    for name in _NOT_FOR_TEXT:
        if is_array(options.get(name)) or options.get(name):
            raise UsageError(f"{subject}, so --{name.replace('_', '-')} does not apply. Leave it out.")
    has_text, writes_text = options.get("calibration") is not None, options.get("self_calibrate")
    if has_text and writes_text:
        raise UsageError("--self-calibrate stands in for --calibration. Give one of them.")
    for name in () if has_text or writes_text else filter(options.get, ("max_bytes", "goal", "min_sqnr")):
        flag = name.replace("_", "-")
        raise UsageError(f"--{flag} needs text to measure on. Add --calibration TEXT or --self-calibrate.")
    output = Path(options.get("output", ""))
    if lm.bundle and output.suffix.lower() not in (f".{FORMAT}", ""):
        raise UsageError(f"The result of a bundle is a bundle, so {output} needs the extension .{FORMAT}.")
