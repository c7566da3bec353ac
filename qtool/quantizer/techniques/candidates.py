"""Builds and scores quantized models with different techniques and precisions, for the searches to choose from."""

from __future__ import annotations

import math
from collections.abc import Sequence, Set
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from qtool.evaluation.evaluator import Evaluator, Score
from qtool.model import Model
from qtool.quantizer.options.efforts import FitBudget
from qtool.quantizer.plan.planner import Plan
from qtool.quantizer.plan.precision import decide
from qtool.quantizer.prepared import Prepared, Widening
from qtool.quantizer.rewrite import rewrite
from qtool.quantizer.techniques.technique import Context, Technique
from qtool.runtime import RunError
from qtool.targets.costs import Kernel
from qtool.targets.xnnpack import XNNPACK


class Candidate(NamedTuple):
    plan: Plan
    model: Model
    score: Score
    widening: Widening
    techniques: frozenset[str]  # those that were asked for and found something to do


class CandidateBuilder:
    def __init__(
        self, prepared: Prepared, techniques: Sequence[Technique], context: Context, evaluator: Evaluator
    ) -> None:
        """`techniques` are those that apply, in their order."""
        self.prepared, self.techniques, self.context, self.evaluator = prepared, techniques, context, evaluator
        self.operators = list(prepared.model.operators())
        self.decisions = decide(prepared)
        self.usual_techniques = {each.name for each in techniques if each.judged and not each.on_trial}
        self._cheap = {technique.name for technique in techniques if technique.cheap}
        self._edited: dict[tuple[Technique, ...], tuple[Prepared, set[str]]] = {}

    @cached_property
    def seconds(self) -> float:
        """About what one sample takes on LiteRT, for bounding a search. It is counted, so every machine stops alike."""
        return 1e-9 * sum(
            XNNPACK.nanoseconds(Kernel(op, decision.precision)) for op, decision in self.decisions.items()
        )

    def build(
        self, widening: Widening, names: Set[str], budget: FitBudget | None = None, evaluator: Evaluator | None = None
    ) -> Candidate:
        """With the techniques that are named, and those that are never judged."""
        settings, context = self.prepared.settings, self.context._replace(budget=budget or self.context.budget)
        chosen = [t for t in self.techniques if (t.name in names or not t.judged) and names >= set(t.needs)]
        early = tuple(technique for technique in chosen if technique.ignores_precisions)
        if early not in self._edited:
            edited = self.prepared.variant({})
            self._edited[early] = edited, _edit(edited, early, context)
        edited, used = self._edited[early]
        prepared = edited.variant(widening)
        used = used | _edit(prepared, [technique for technique in chosen if technique not in early], context)
        plan = context.planner.plan(prepared)
        for technique in chosen:
            if technique.fit:
                plan = replace(plan, constants={**plan.constants, **technique.fit(prepared, plan, context)})
                used.add(technique.name)
        model = rewrite(prepared.model, plan, settings.target, settings.format).model
        return Candidate(plan, model, (evaluator or self.evaluator).score(model), widening, frozenset(used & names))

    def trial(self, widening: Widening, evaluator: Evaluator | None = None, done: int = 0, total: int = 1) -> float:
        """The objective with these precisions and only the cheap techniques; minus infinity if that does not run.

        A long search says how many of its trials are `done`.
        """
        self.context.progress("Testing precisions", done, total)
        try:
            return self.build(widening, self._cheap, evaluator=evaluator).score.objective
        except RunError:
            return -math.inf


def _edit(prepared: Prepared, techniques: Sequence[Technique], context: Context) -> set[str]:
    """Returns the names of those that changed something. What applied to the model may not to this variant of it."""
    return {each.name for each in techniques if each.edit and each.applies(prepared) and each.edit(prepared, context)}
