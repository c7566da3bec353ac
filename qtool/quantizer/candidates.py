"""Builds and scores quantized models with different techniques and precisions, for the searches to choose from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from qtool.evaluation.evaluator import Evaluator, Score
from qtool.model import Model, Tensor
from qtool.progress import Progress
from qtool.quantizer.margins import add_margins, measure_again, snap_to_input_grids
from qtool.quantizer.options.choices import STATIC
from qtool.quantizer.options.rules import Choice
from qtool.quantizer.plan.planner import Plan, Planner
from qtool.quantizer.plan.precision import decide
from qtool.quantizer.prepared import Prepared
from qtool.quantizer.rewrite import rewrite
from qtool.quantizer.techniques.clipping import clip_ranges
from qtool.quantizer.techniques.gptq.fit import BUDGETS, Budget
from qtool.quantizer.techniques.gptq.layerwise import fit_layers
from qtool.quantizer.techniques.logits import narrow_logits
from qtool.quantizer.techniques.tuning import tune_channels
from qtool.runtime.subsets import Subset
from qtool.transforms.channels.equalize import equalize
from qtool.transforms.channels.rotate import rotate
from qtool.transforms.channels.smooth import smooth
from qtool.transforms.layers import add_missing_biases, is_layer

Widening = Mapping[int, Choice]  # by the operator's position among all of the model's

EQUALIZATION, RANGES, ROTATION, SWEEP, TUNING = "equalization", "ranges", "rotation", "sweep", "tuning"


class Candidate(NamedTuple):
    plan: Plan
    model: Model
    score: Score
    widening: Widening
    techniques: frozenset[str]


class CandidateBuilder:
    def __init__(
        self,
        prepared: Prepared,
        planner: Planner,
        evaluator: Evaluator,
        fitting: Sequence[Subset],
        subsets: Sequence[Subset],
        progress: Progress,
    ) -> None:
        """Weights are fitted to `fitting` alone. Ranges come from all the `picks`, so that none is clipped unseen."""
        self.prepared, self.evaluator, self.subsets, self.progress = prepared, evaluator, subsets, progress
        self.operators = list(prepared.model.operators())
        self.decisions = decide(prepared)
        self._planner, self._fitting = planner, fitting
        self._equalized: Prepared | None = None
        if prepared.settings.mode in ("int8", "uint8") and prepared.settings.effort != "fast":
            snap_to_input_grids(prepared, subsets)

    def build(self, widening: Widening, techniques: Set[str], budget: Budget | None = None) -> Candidate:
        settings = self.prepared.settings
        prepared = (self._equalized_model() if EQUALIZATION in techniques else self.prepared).variant(widening)
        if EQUALIZATION in techniques and not settings.strict:
            _smooth(prepared)
        if ROTATION in techniques:
            _rotate(prepared)
        add_margins(prepared)
        if RANGES in techniques:
            clip_ranges(prepared, self.subsets, self.progress)
            if settings.effort == "best":
                narrow_logits(prepared, self.subsets)
        tuned = TUNING in techniques and tune_channels(
            prepared, self._planner.plan(prepared).encodings, self._fitting, self.progress
        )
        if SWEEP in techniques:
            add_missing_biases(prepared.model)
        plan = self._planner.plan(prepared)
        if SWEEP in techniques:
            fit_layers(prepared, plan, self._fitting, budget or BUDGETS[settings.effort], self.progress, saturate=tuned)
        model = rewrite(prepared.model, plan, settings.target, settings.format).model
        return Candidate(
            plan,
            model,
            self.evaluator.score(model),
            widening,
            frozenset(techniques if tuned else techniques - {TUNING}),
        )

    def _equalized_model(self) -> Prepared:
        if self._equalized is None:
            self._equalized = prepared = self.prepared.variant({})
            graphs, stats, per_tensor = (
                prepared.model.graphs,
                prepared.stats,
                prepared.settings.granularity == "per-tensor",
            )
            measure_again(prepared, _fused_across_moves(prepared), self.subsets)
            loose = [t for graph in graphs for t in equalize(graph, stats, prepared.given_ranges.keys(), per_tensor)]
            measure_again(prepared, loose, self.subsets)
        return self._equalized


def _fused_across_moves(prepared: Prepared) -> list[Tensor]:
    """A layer that took over an activation from beyond a TRANSPOSE or RESHAPE has lost its channels' extremes."""
    results = (op.outputs[0] for op in prepared.model.operators() if is_layer(op))
    return [tensor for tensor in results if tensor.origin is None and tensor not in prepared.stats.channels]


def _smooth(prepared: Prepared) -> None:
    decisions, settings = decide(prepared), prepared.settings
    wide = {op for op, decision in decisions.items() if decision.precision != settings.mode}
    if not wide:
        return
    for graph in prepared.model.graphs:
        for op, neighbour in smooth(graph, prepared.stats, wide.__contains__).items():
            precision = decisions[neighbour].precision
            reason = "it evens out the channels of an integer layer"
            prepared.choices[op.outputs[0]] = Choice(precision if precision in STATIC else "float32", reason)


def _rotate(prepared: Prepared) -> None:
    for graph in prepared.model.graphs:
        for op in rotate(graph, lambda layer: prepared.choice_for(layer).precision is None):
            prepared.choices[op.outputs[0]] = Choice("float32", "it turns a layer's input to spread outlier channels")
