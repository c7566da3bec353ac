"""The steps of `quantize`, in order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from qtool import kernels
from qtool.api.broken import require_unbroken
from qtool.api.observe import observe
from qtool.api.recipe import checked_options, recipe_of, recipe_of_options
from qtool.api.request import Request, make_request
from qtool.api.sample_workload import Observer, SampleWorkload
from qtool.api.workload import Workload
from qtool.formats.files import scratch_folder
from qtool.formats.output import PathLike, atomic_output
from qtool.model import Model
from qtool.progress import Progress, checked_progress
from qtool.reports.results.quantize import QuantizeReport


class Result(NamedTuple):
    model: Model
    report: QuantizeReport  # what --json prints
    recipe: dict[str, Any]  # the options, with the precisions that were found by measuring as rules


def quantize(
    model: Model | PathLike,
    calibration: Any = None,
    *,
    recipe: PathLike | Mapping[str, Any] | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Result:
    """Quantizes a float model, which is left as it is. The options are the flags, with underscores for hyphens.

    `calibration` is a path, arrays or an iterable of samples. With `output`, the result is also saved there.
    """
    request = make_request(model, recipe, checked_options(options) | {"calibration": calibration})
    return run_pipeline(request, checked_progress(progress))


def run_pipeline(request: Request, progress: Progress, observer: Observer = observe) -> Result:
    settings = request.settings
    if request.output:
        request.require_writable(request.output)
    if request.task_bundle:
        from qtool.api.task_bundle.quantize import quantize_bundle

        with _destination(request.output) as path:
            model, report = quantize_bundle(request, request.task_bundle, path, lambda m: run_pipeline(m, progress)[:2])
        return Result(model, report, recipe_of_options(request.options))
    with kernels.limit_threads(settings.threads):
        workload = _workload(request, progress, observer)
        quantized = workload.quantize()
        progress("Writing", 0, 1)
        with _destination(request.output) as path:
            verification = workload.write(quantized, path)
            require_unbroken(quantized.model, settings, verification.score, workload.evaluator)
            report = workload.report(quantized, verification, path)
    recipe = recipe_of(request.options, settings, quantized.plans[0], quantized.widened)
    if "effort" in recipe:
        recipe["effort"] = report["settings"]["effort"]
    if settings.chooses_arithmetic:
        recipe["arithmetic"] = report["settings"]["arithmetic"]
    return Result(quantized.model, report, recipe)


def _workload(request: Request, progress: Progress, observer: Observer) -> Workload:
    if request.package is None:
        return SampleWorkload(request, progress, observer)

    from qtool.api.text_workload import TextWorkload

    return TextWorkload(request, request.package, progress)


@contextmanager
def _destination(output: Path | None) -> Iterator[Path]:
    if output:
        with atomic_output(output) as path:
            yield path
    else:
        with scratch_folder() as folder:
            yield folder / "model"
