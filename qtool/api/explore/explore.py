"""Quantizes a model in each form, and measures them alike."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import qtool
from qtool.analysis.model_file import ModelSource, identity_of
from qtool.api.compare import compare
from qtool.api.explore import forms, ranking
from qtool.api.explore.sharing import SharedCalibration
from qtool.api.onnx import converted
from qtool.api.quantize import run_pipeline
from qtool.api.recipe import checked_options
from qtool.api.request import Request, make_request
from qtool.arguments import checked
from qtool.data.options import split_data_options
from qtool.errors import FileError, GateError, UsageError
from qtool.formats.files import scratch_folder
from qtool.formats.output import atomic_output
from qtool.progress import Progress, checked_progress
from qtool.reports.diagnostics import Diagnostic, coded, diagnosed, without_data_paths
from qtool.reports.results.compare import CompareReport
from qtool.reports.results.explore import Candidate, ExploreReport, JudgedSamples
from qtool.reports.results.quantize import QuantizeReport
from qtool.runtime import RUNTIMES, RunError
from qtool.targets.cpus import resolve_cpu
from qtool.transforms.cut import has_opaque_operators

_TASK_OPTIONS = ("task", "logits", "ignore_output")
_FEW_SAMPLES = 30

_Made = tuple[Candidate, QuantizeReport]


@checked()
def explore(
    model: ModelSource,
    calibration: Any = None,
    *,
    test: Any = None,
    labels: Any = None,
    output: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> ExploreReport:
    """Returns the report that `qtool explore --json` prints. With `output`, the models are kept in that folder.

    The options are `target`, `cpu`, `threads`, `converter`, the task flags and the DATA flags, with underscores
    for hyphens.
    """
    given = checked_options(options)
    if "cpu" in given:
        given["cpu"] = resolve_cpu(given["cpu"])
    split_data_options(given, allowed=("target", "cpu", "threads", "converter", *_TASK_OPTIONS))
    if labels is not None and test is None:
        raise UsageError("--labels describe the samples of --test. Add --test DATA.")
    if isinstance(calibration, Iterator) or isinstance(test, Iterator):
        raise UsageError("explore reads the data once for each form, so give a list or a function, not an iterator.")
    model = converted(model, given)[0]  # once, for all the forms
    with scratch_folder() as scratch:
        explorer = _Explorer(model, calibration, test, labels, given, scratch, checked_progress(progress))
        if output is not None:
            _make_folder(Path(output))
        candidates = explorer.run()
        for candidate in candidates:
            candidate["dominated"] = ranking.is_beaten(candidate, candidates)
            candidate["path"] = None if output is None else explorer.keep(candidate, Path(output))
    best, reason = ranking.recommend(candidates)
    return {
        "schema": "explore",
        "version": 1,
        "ok": True,
        "qtool": qtool.__version__,
        "model": identity_of(model),
        "target": explorer.settings.target.name,
        "samples": explorer.samples,
        "candidates": candidates,
        "recommended": best["name"],
        "reason": reason,
        **diagnosed(without_data_paths(explorer.diagnostics, calibration, test, labels)),
    }


class _Explorer:
    def __init__(
        self,
        model: ModelSource,
        calibration: Any,
        test: Any,
        labels: Any,
        given: dict[str, Any],
        scratch: Path,
        progress: Progress,
    ) -> None:
        self._model, self._calibration, self._test, self._labels = model, calibration, test, labels
        self._given, self._scratch, self._progress = given, scratch, progress
        self._data_options, self._quantizing = split_data_options(given, allowed=given)
        if calibration is not None:  # otherwise the DATA flags are for the test data alone
            self._quantizing = given
        self._shared = SharedCalibration()
        self._plain = self._request({})
        self.settings = self._plain.settings
        self._few = 1 if self._plain.package else _FEW_SAMPLES  # a passage is hundreds of predictions
        if test is not None:  # so that faulty test data or labels are refused ahead of the long work
            self._compare(model, samples=min(self._data_options.samples or self._few, self._few))
        self.diagnostics: list[Diagnostic] = []
        self.samples: JudgedSamples = {"source": None, "count": 0}

    def run(self) -> list[Candidate]:
        target, has_data = self.settings.target, self._calibration is not None and not self._plain.package
        default = forms.default_form(target, has_data)
        made = [self._candidate(default, self._plain)]
        first, report = made[0]
        if forms.is_mixed(report):
            first["name"] = "mixed"
            if forms.has_wide_layers(report):
                made += self._try(forms.Form(default.name, {"mode": default.name}), report)
            if forms.is_mixed(made[-1][1]):
                made += self._try(forms.Form("integer", {"prefer": "integer"}), report)
        for form in forms.other_forms(self._plain.model, target, default, report, has_data):
            made += self._try(form, report)
        if self._test is not None and target.runtime and target.runtime.is_gpu and not target.runtime.is_installed():
            self.diagnostics += coded(
                "runtime", "LiteRT finds no GPU, so the test samples ran on the CPU, where dynamic range loses more."
            )
        if 0 < self.samples["count"] < self._few:
            self.diagnostics += coded(
                "few-samples",
                f"The figures rest on {self.samples['count']} samples, so small differences are chance. "
                "Give a hundred or more as --test DATA.",
            )
        return [candidate for candidate, _ in made]

    def _try(self, form: forms.Form, default: QuantizeReport) -> list[_Made]:
        """Nothing if the default came to just that form, or if it is left out with a warning."""
        try:
            if forms.repeats_default(request := self._request(form.options), default):
                return []
            if not forms.takes_too_long(request):
                return [self._candidate(form, request)]
            why = f", since it would take long to make. `qtool quantize {shlex.join(_flags(form.options))}` makes it."
        except (GateError, RunError, UsageError) as error:
            why = f". {' '.join(str(error).split())}"
        self.diagnostics += coded("form-left-out", f"The form {form.name} is left out{why}")
        return []

    def keep(self, candidate: Candidate, folder: Path) -> str:
        source = Path(candidate["path"] or "")
        path = folder / f"{Path(self._plain.model.path).stem.strip('<>')}.{candidate['name']}{source.suffix}"
        self._plain.require_writable(path)
        with atomic_output(path) as temporary:
            shutil.copyfile(source, temporary)
        return str(path)

    def _request(self, options: dict[str, Any]) -> Request:
        given = {"calibration": self._calibration, "allow_broken": True}  # such a form is listed, as poor
        return make_request(self._model, None, self._quantizing | options | given)

    def _candidate(self, form: forms.Form, request: Request) -> _Made:
        def progress(step: str, done: int, total: int) -> None:
            self._progress(f"Trying {shlex.join(_flags(form.options)) or 'the default'} ({step.lower()})", done, total)

        path = self._scratch / f"{len(os.listdir(self._scratch))}.{self._plain.extension}"
        report = run_pipeline(request._replace(output=path), progress, self._shared).report
        measured: QuantizeReport | CompareReport = report
        if self._test is not None:
            # Only LiteRT is sure to have a custom operator, such as an SSD's last.
            runtime = None if has_opaque_operators(request.model) else report["proved_on"]
            measured = self._compare(path, progress=progress, runtime=runtime if runtime in RUNTIMES else "litert")
            self.samples = {"source": "test", "count": measured["samples"]}
        elif report["sqnr_db"] is not None and not form.options:
            source = "held-back" if report["samples"]["held_back"] else "calibration"
            self.samples = {"source": source, "count": report["samples"]["judged"]}
        if not form.options:  # what concerns the data holds for every form; what concerns a form is in the table
            notes = (*report["diagnostics"], *measured["diagnostics"])
            self.diagnostics += [note for note in notes if note["code"] not in ("poor", "outside-margin", "slower")]
        shared = {name: value for name, value in self._given.items() if name in ("target", "cpu", *_TASK_OPTIONS)}
        candidate: Candidate = {
            "name": form.name,
            "mode": report["settings"]["mode"],
            "bytes": report["output"]["bytes"],
            "latency": (measured if self.settings.target.costs else report)["latency"],
            "sqnr_db": measured["sqnr_db"],
            "task": measured["task"],
            "operators": report["operators"],
            "flags": _flags(form.options | shared),
            "command": self._command(form),
            "path": str(path),
            "dominated": False,
            "poor": measured["verdict"]["grade"] == "poor",
            "verdict": measured["verdict"],
        }
        return candidate, report

    def _compare(self, quantized: ModelSource, **more: Any) -> CompareReport:
        options = {name: value for name, value in self._given.items() if name != "target"}
        return compare(self._model, quantized, self._test, labels=self._labels, tensor_samples=0, **options | more)

    def _command(self, form: forms.Form) -> str:
        """Data in memory has no name, so it appears as DATA."""
        sources = self._calibration if isinstance(self._calibration, list | tuple) else [self._calibration]
        named = [os.fspath(source) for source in sources if isinstance(source, str | os.PathLike)]
        data = {} if self._calibration is None else {"calibration": named or ["DATA"]}
        options = {name: value for name, value in self._quantizing.items() if name != "threads"}
        return shlex.join(["qtool", "quantize", self._plain.model.path, *_flags(data | options | form.options)])


def _flags(options: Mapping[str, Any]) -> list[str]:
    """The words of a command line that give these options."""
    words = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-").replace("input-shapes", "input-shape")
        if isinstance(value, bool):
            words += [flag] * value
        elif isinstance(value, Mapping):
            words += [word for key, each in value.items() for word in (flag, f"{key}={_joined(each)}")]
        elif isinstance(value, list) and name not in ("mean", "std"):
            words += [word for each in value for word in (flag, str(each))]
        else:
            words += [flag, _joined(value)]
    return words


def _joined(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(folder, f"cannot be made a folder: {error.strerror}", "Give -o another path.") from error
