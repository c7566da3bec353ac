"""Applies the techniques. Each is kept only if the held-back samples do not speak against it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import NotRequired, TypedDict

from qtool.evaluation.latency import Timed, time_in_turns
from qtool.plan.prepared import Overrides
from qtool.search.candidates import Candidate, CandidateBuilder
from qtool.search.constraints import CLEARLY, margin_loss
from qtool.techniques import TECHNIQUES
from qtool.techniques.technique import Technique


class Step(TypedDict):
    """A technique, as the report lists it."""

    name: str
    kept: bool
    latency_ratio: NotRequired[float]


_SAMPLES_FOR_A_CLEAR_GAIN = 16
_SLOW_SECONDS = 2e-3  # for a sample, where a fit takes several seconds


class Fitter:
    """Finishes candidates. One error can drown a technique's gain, so each judges them anew where that pays."""

    def __init__(self, builder: CandidateBuilder) -> None:
        self._builder, settings = builder, builder.settings
        # Where the margin is all that is asked for, or a fit is slow, a result within the margin is taken as it is.
        trades = builder.is_worth_timing and settings.may_widen_layers and not (settings.goals or settings.max_bytes)
        self._judges_once = trades or builder.seconds > _SLOW_SECONDS
        self._fitted: dict[frozenset[object], Candidate] = {}
        self._steps: dict[Candidate, list[Step]] = {}
        self._dropped: dict[bool, frozenset[str]] = {}  # with and without integer activations
        self._for_weights: dict[Technique, bool] = {}
        self._early: dict[Technique, Step | None] = {}

    def judge_early_edits(self) -> set[str]:
        """The names of those that help. They may make integers good enough, so call it before widening any operator."""
        early = filter(_is_early, self._builder.techniques_for({}))
        self._early = {each: self._judge_on_drafts(each, {}) for each in early}
        return {step["name"] for step in self._early.values() if step and step["kept"]}

    def fit(self, overrides: Overrides) -> Candidate:
        if (key := frozenset(overrides.items())) not in self._fitted:
            self._fitted[key] = self._with_what_helps(overrides)
        return self._fitted[key]

    def steps_of(self, candidate: Candidate) -> list[Step]:
        return self._steps[candidate]

    def _with_what_helps(self, overrides: Overrides) -> Candidate:
        builder = self._builder
        techniques, has_integers = builder.techniques_for(overrides), builder.has_integer_activations(overrides)
        plain = cache(lambda: builder.build(overrides, set()))
        usual = [each for each in techniques if each.judged and not each.on_trial]
        names = {each.name for each in usual if has_integers or not each.may_clip}
        early = [step for each in filter(_is_early, techniques) if (step := self._early_step(each, overrides))]
        dropped = self._dropped.get(has_integers) if self._judges_once else None
        wanted = names | {step["name"] for step in early if step["kept"]}
        best = builder.build(overrides, wanted - (dropped or set()))
        steps = [*(Step(name=name, kept=True) for name in sorted(best.techniques.union(dropped or ()) & names)), *early]
        if dropped is None:
            used, best = best.techniques, self._without_what_harms(best, plain)
            self._dropped[has_integers] = used - best.techniques
        for technique in (each for each in usual if each.name not in names):
            if margin_loss(best.score) > 1 and self._helps_weights(technique, plain):
                helped = builder.build(overrides, best.techniques | {technique.name})
                steps.append(Step(name=technique.name, kept=_is_worse(best, helped)))
                best = helped if steps[-1]["kept"] else best
        for technique in techniques:
            if technique.on_trial and not _is_early(technique) and (tried := self._with(technique, best)):
                steps.append(self._judge(technique, tried, best))
                best = tried if steps[-1]["kept"] else best
        self._steps[best] = [step | {"kept": step["name"] in best.techniques} for step in steps]
        return best

    def _early_step(self, technique: Technique, overrides: Overrides) -> Step | None:
        """An error that these overrides take away may have drowned its gain."""
        if (step := self._early.get(technique)) and not step["kept"] and self._builder.differs(overrides):
            return self._judge_on_drafts(technique, overrides)
        return step

    def _without_what_harms(self, best: Candidate, build_plain: Callable[[], Candidate]) -> Candidate:
        """The techniques depend on each other, so each is judged by leaving it out of the whole."""
        if not best.techniques or (self._judges_once and margin_loss(best.score) <= 1):
            return best
        plain = build_plain()
        risky = {technique.name for technique in TECHNIQUES if technique.may_clip} & best.techniques
        if not _is_worse(best, plain):
            if not (risky and best.score.hardly_beats(plain.score)):
                return best
            safer = self._builder.build(best.overrides, best.techniques - risky)
            return best if _is_worse(safer, best) else safer
        # GPTQ comes first, since without it the other trials are quick.
        used = [technique.name for technique in reversed(TECHNIQUES) if technique.name in best.techniques]
        for name in used if len(used) > 1 else ():
            without = self._builder.build(best.overrides, best.techniques - {name})
            best = without if _is_worse(best, without) else best
        return plain if _is_worse(best, plain) else best

    def _judge_on_drafts(self, technique: Technique, overrides: Overrides) -> Step | None:
        """An edit that comes first shows its gain without a fit. None if it has nothing to do."""
        builder = self._builder
        if not (technique.edit and technique.edit(builder.prepared.variant({}), builder.context)):
            return None
        tried, plain = (builder.build(overrides, {*technique.needs, *own}) for own in ([technique.name], []))
        if builder.seconds > _SLOW_SECONDS and builder.evaluator:
            tried.evaluator = plain.evaluator = builder.evaluator.thinned(_SAMPLES_FOR_A_CLEAR_GAIN)
        return self._judge(technique, tried, plain)

    def _helps_weights(self, technique: Technique, plain: Callable[[], Candidate]) -> bool:
        """Without integer activations, a fit mostly gains as much without it. So it must clearly help ahead of one."""
        if technique not in self._for_weights:
            alone = self._builder.build(plain().overrides, {technique.name})
            self._for_weights[technique] = CLEARLY * margin_loss(alone.score) < margin_loss(plain().score)
        return self._for_weights[technique]

    def _with(self, technique: Technique, best: Candidate) -> Candidate | None:
        """None if the technique has nothing to do."""
        if not best.techniques >= set(technique.needs):
            return None
        tried = self._builder.build(best.overrides, best.techniques | {technique.name})
        return tried if technique.name in tried.techniques else None

    def _judge(self, technique: Technique, tried: Candidate, best: Candidate) -> Step:
        step = Step(name=technique.name, kept=tried.score.objective >= best.score.objective + technique.min_gain_db)
        if step["kept"] and self._builder.settings.target.costs and self._builder.evaluator:
            samples, index = self._builder.evaluator.samples[0]
            after, before = time_in_turns([Timed(c.model, samples.graph_index) for c in (tried, best)], samples[index])
            step["latency_ratio"] = round(after / before, 2)
        return step


def _is_early(technique: Technique) -> bool:
    return technique.on_trial and technique.ignores_precisions


def _is_worse(first: Candidate, second: Candidate) -> bool:
    """A clear difference in the task outweighs the SQNR, which a fit can raise while it spoils the task."""
    ours, theirs = margin_loss(first.score), margin_loss(second.score)
    if first.score.task and max(ours, theirs) > max(1, CLEARLY * min(ours, theirs)):
        return ours > theirs
    return first.score.is_worse_than(second.score)
