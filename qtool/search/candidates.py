"""Builds quantized models with different techniques and precisions, for the search to choose from."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property

from qtool.evaluation.evaluator import Evaluator, Score
from qtool.formats.files import size_of
from qtool.model import Model
from qtool.operators import record_of
from qtool.options.rules import Choice
from qtool.plan import speed
from qtool.plan.planner import Plan
from qtool.plan.precision import decide
from qtool.plan.prepared import Overrides, Prepared
from qtool.plan.rewrite import rewrite
from qtool.targets.modes import STATIC
from qtool.techniques import TECHNIQUES
from qtool.techniques.rotation import NORMALIZED_ROTATION
from qtool.techniques.technique import Context, Technique

Finish = Callable[[Plan, Model], Plan]  # makes the last edits to a model, which change its size, time and rounding


@dataclass(eq=False, repr=False)
class Candidate:
    plan: Plan
    model: Model
    overrides: Overrides
    techniques: frozenset[str]  # those that were asked for and found something to do
    evaluator: Evaluator | None

    @cached_property
    def score(self) -> Score:
        """On the held-back samples."""
        assert self.evaluator is not None
        return self.evaluator.score(self.model)

    @property
    def size(self) -> int:
        return size_of(self.model)

    @property
    def is_float(self) -> bool:
        """In all its layers, if it has any. A few integer operators between them save nothing."""
        decisions = self.plan.decisions
        judged = [op for op in decisions if record_of(op).weight_positions or speed.reads_table(op)] or decisions
        return bool(self.overrides) and all(decisions[op].precision == "float32" for op in judged)


class CandidateBuilder:
    def __init__(self, prepared: Prepared, context: Context, evaluator: Evaluator | None, finish: Finish) -> None:
        self.prepared, self.context, self.evaluator, self._finish = prepared, context, evaluator, finish
        self.settings, self.operators = prepared.settings, list(prepared.model.operators())
        self.decisions = decide(prepared)
        self.seconds = speed.seconds_on_litert(self.decisions)
        self.is_worth_timing = speed.is_worth_timing(prepared, self.seconds)
        self.adopted: set[str] = set()  # techniques on trial that have shown their gain, and so are part of each draft
        self._edited: dict[tuple[Technique, ...], tuple[Prepared, set[str]]] = {(): (prepared, set())}

    @property
    def has_hazards(self) -> bool:
        """Whether it has an operator that 8 bits are known to fail, such as a logarithm."""
        return any(record_of(op).hazard for op in self.operators)

    def differs(self, overrides: Overrides, start: Overrides | None = None) -> bool:
        """Whether they do more than pin what the planner decides anyway, or what `start` holds."""

        def form(position: int, choice: Choice) -> tuple[object, ...]:
            decision = self.decisions.get(self.operators[position])
            return choice.precision or (decision and decision.precision), choice.weights, choice.block_size

        return any(form(at, each) != form(at, (start or {}).get(at, Choice())) for at, each in overrides.items())

    def without_pins(self, overrides: Overrides) -> Overrides:
        """Leaves the planner free to widen, for speed, the few integer operators between wider ones."""
        mode = self.settings.mode
        unpinned = {
            at: each._replace(precision=None) if each.precision == mode else each for at, each in overrides.items()
        }
        return {at: choice for at, choice in unpinned.items() if choice.precision or choice.weights}

    def has_integer_activations(self, overrides: Overrides) -> bool:
        return any(
            (overrides.get(position, Choice()).precision or self.decisions[op].precision) in STATIC
            for position, op in enumerate(self.operators)
            if op in self.decisions
        )

    def techniques_for(self, overrides: Overrides) -> list[Technique]:
        """Those of the effort that apply with these precisions, in their order."""
        prepared = replace(self.prepared, has_integer_activations=self.has_integer_activations(overrides))
        offered = TECHNIQUES if self.evaluator else [NORMALIZED_ROTATION]
        return [each for each in offered if each.effort.level <= self.settings.effort.level and each.applies(prepared)]

    def build(self, overrides: Overrides, names: Set[str]) -> Candidate:
        """With the techniques that are named, and those that are never judged."""
        applying = self.techniques_for(overrides)
        chosen = [each for each in applying if (each.name in names or not each.judged) and names >= set(each.needs)]
        prepared, plan, used = self._plan(overrides, chosen, self.context, not any(each.fit for each in chosen))
        model = self._rewritten(prepared, plan)
        return Candidate(self._finish(plan, model), model, overrides, frozenset(used & names), self.evaluator)

    def draft(self, overrides: Overrides, for_integers: bool) -> Model:
        """Without a fit. `for_integers` adds the cheap techniques, which most fits with float activations leave out."""
        model = self._rewritten(*self._plan(overrides, self._cheap(overrides, for_integers), self.context)[:2])
        self.settings.target.finish(model)
        return model

    def fitted_apart(self, overrides: Overrides) -> tuple[Prepared, Plan]:
        """Each layer makes up only for its own rounding, so its weights can be tried alone in the float model."""
        cheap = self._cheap(overrides, self.has_integer_activations(overrides))
        fits = [each for each in self.techniques_for(overrides) if each.fit]
        context = self.context._replace(corrects_earlier_layers=False, float_fits={})
        return self._plan(overrides, [*cheap, *fits], context)[:2]

    def _cheap(self, overrides: Overrides, for_integers: bool) -> list[Technique]:
        if not for_integers:
            return [each for each in self.techniques_for(overrides) if not each.judged]
        return [each for each in self.techniques_for({}) if each.cheap or not each.judged or each.name in self.adopted]

    def _plan(
        self, overrides: Overrides, techniques: Sequence[Technique], context: Context, is_final: bool = False
    ) -> tuple[Prepared, Plan, set[str]]:
        """With the float model that the plan is for, and the techniques that found something to do."""
        early = tuple(technique for technique in techniques if technique.ignores_precisions)
        edited, used = self._with_edits(early)
        prepared = edited.variant(overrides)
        used = used | self._edit(prepared, [technique for technique in techniques if technique not in early])
        plan = context.planner.plan(prepared, is_final=is_final)
        for technique in techniques:
            if technique.fit:
                plan = replace(plan, constants={**plan.constants, **technique.fit(prepared, plan, context)})
                used.add(technique.name)
        return prepared, plan, used

    def _rewritten(self, prepared: Prepared, plan: Plan) -> Model:
        return rewrite(prepared.model, plan, self.settings.target, self.settings.format).model

    def _with_edits(self, techniques: tuple[Technique, ...]) -> tuple[Prepared, set[str]]:
        """Each step is kept, since forms differ in their later ones."""
        if techniques not in self._edited:
            earlier, used = self._with_edits(techniques[:-1])
            edited = earlier.variant({})
            self._edited[techniques] = edited, used | self._edit(edited, techniques[-1:])
        return self._edited[techniques]

    def _edit(self, prepared: Prepared, techniques: Sequence[Technique]) -> set[str]:
        """Returns the names of those that changed something."""
        return {each.name for each in techniques if each.edit and each.edit(prepared, self.context)}
