"""Calibrates once for all the forms."""

from __future__ import annotations

from qtool.api.observe import observe
from qtool.api.request import Request
from qtool.evaluation.evaluator import Evaluator
from qtool.model import Model, Tensor
from qtool.progress import Progress
from qtool.runtime.subsets import sample_ids
from qtool.workloads.samples import Observed


class SharedCalibration:
    """Stands in for `observe`, for requests that differ only in their form. Each gets what it would get alone."""

    def __init__(self) -> None:
        self._first: tuple[list[Tensor], Observed] | None = None

    def __call__(self, request: Request, model: Model, progress: Progress) -> Observed:
        if not request.settings.is_static:
            return observe(request, model, progress)
        tensors = [tensor for graph in model.graphs for tensor in (*graph.tensors, *graph.used_tensors())]
        if self._first is None:
            observed = observe(request, model, progress)
            if observed.stats.samples == len(sample_ids(observed.samples.all)):  # else it stopped early
                self._first = tensors, observed
            return observed
        earlier, observed = self._first
        if observed.warnings:  # as of a corrupt sample, which one precision can bear and another cannot
            return observe(request, model, progress)
        return observed._replace(stats=observed.stats.for_twins(dict(zip(earlier, tensors, strict=True))).read_only())

    @property
    def evaluator(self) -> Evaluator | None:
        """That of the full-integer forms, whose samples include those on which a rare output fires."""
        return self._first[1].evaluator if self._first else None
