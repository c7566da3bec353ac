"""Applies the techniques. Each is kept only if the held-back samples do not speak against it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NotRequired, TypedDict

from qtool.evaluation.latency import Timed, time_in_turns
from qtool.model import Model
from qtool.plan.planner import Plan
from qtool.plan.prepared import Overrides
from qtool.search.candidates import Candidate, CandidateBuilder
from qtool.search.climb import SAME
from qtool.search.constraints import margin_loss
from qtool.techniques import TECHNIQUES
from qtool.techniques.technique import Technique

Finish = Callable[[Plan, Model], Plan]  # makes the last edits to a model, which may change its size


class Step(TypedDict):
    """A technique, as the report lists it."""

    name: str
    kept: bool
    latency_ratio: NotRequired[float]


_CLEARLY = 2.0  # in mean squares; a task's loss on a few dozen samples is known to about a third
_SLOW_SECONDS = 2e-3  # for a sample, where a fit takes several seconds


class Fitter:
    """Finishes candidates. One error can drown a technique's gain, so each judges them anew unless that takes long."""

    def __init__(self, builder: CandidateBuilder, finish: Finish) -> None:
        self._builder, self._finish = builder, finish
        self._is_slow = builder.seconds > _SLOW_SECONDS
        self._fitted: dict[frozenset[object], Candidate] = {}
        self._steps: dict[Candidate, list[Step]] = {}
        self._dropped: dict[bool, frozenset[str]] = {}  # with and without integer activations

    def fit(self, overrides: Overrides) -> Candidate:
        if (key := frozenset(overrides.items())) not in self._fitted:
            candidate = self._fitted[key] = self._with_what_helps(overrides)
            candidate.plan = self._finish(candidate.plan, candidate.model)
        return self._fitted[key]

    def steps_of(self, candidate: Candidate) -> list[Step]:
        return self._steps[candidate]

    def _with_what_helps(self, overrides: Overrides) -> Candidate:
        techniques = self._builder.techniques_for(overrides)
        has_integers = self._builder.has_integer_activations(overrides)
        usual = [each for each in techniques if each.judged and not each.on_trial]
        # Without integer activations, these cost the weights of one model what they gain those of another.
        last_resorts = [each for each in usual if each.may_clip and not has_integers]
        names = {each.name for each in usual if each not in last_resorts}
        early = [each for each in techniques if each.on_trial and each.ignores_precisions and names >= set(each.needs)]
        drafted = list(filter(None, (self._judge_on_drafts(each, overrides) for each in early)))
        dropped = self._dropped.get(has_integers) if self._is_slow else None
        wanted = names | {step["name"] for step in drafted if step["kept"]}
        best = self._builder.build(overrides, wanted - (dropped or set()))
        steps = [
            *(Step(name=name, kept=True) for name in sorted(best.techniques.union(dropped or ()) & names)),
            *drafted,
        ]
        if dropped is None:
            used, best = best.techniques, self._without_what_harms(best)
            self._dropped[has_integers] = used - best.techniques
        for technique in techniques:
            is_worth_trying = technique.on_trial or (technique in last_resorts and self._may_help(technique, best))
            if is_worth_trying and technique not in early and (tried := self._with(technique, best)):
                steps.append(self._judge(technique, tried, best))
                best = tried if steps[-1]["kept"] else best
        self._steps[best] = [step | {"kept": step["name"] in best.techniques} for step in steps]
        return best

    def _without_what_harms(self, best: Candidate) -> Candidate:
        """The techniques depend on each other, so each is judged by leaving it out of the whole."""
        if not best.techniques or (self._is_slow and margin_loss(best.score) <= 1):
            return best
        plain = self._builder.build(best.overrides, set())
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
        return self._judge(technique, tried, plain)

    def _may_help(self, technique: Technique, best: Candidate) -> bool:
        """Whether the margin is missed, and the technique gains clearly without a fit."""
        if margin_loss(best.score) <= 1:
            return False
        tried, plain = (self._builder.build(best.overrides, names) for names in ({technique.name}, set()))
        return margin_loss(tried.score) < (1 - SAME) * margin_loss(plain.score)

    def _with(self, technique: Technique, best: Candidate) -> Candidate | None:
        """None if the technique has nothing to do."""
        if not best.techniques >= set(technique.needs):
            return None
        tried = self._builder.build(best.overrides, best.techniques | {technique.name})
        return tried if technique.name in tried.techniques else None

    def _judge(self, technique: Technique, tried: Candidate, best: Candidate) -> Step:
        if technique.min_gain_db is None:
            return Step(name=technique.name, kept=margin_loss(tried.score) < margin_loss(best.score))
        step = Step(name=technique.name, kept=tried.score.objective >= best.score.objective + technique.min_gain_db)
        if step["kept"] and self._builder.settings.target.costs and self._builder.evaluator:
            samples, index = self._builder.evaluator.samples[0]
            after, before = time_in_turns([Timed(c.model, samples.graph_index) for c in (tried, best)], samples[index])
            step["latency_ratio"] = round(after / before, 2)
        return step


def _is_worse(first: Candidate, second: Candidate) -> bool:
    """A clear difference in the task outweighs the SQNR, which a fit can raise while it spoils the task."""
    ours, theirs = margin_loss(first.score), margin_loss(second.score)
    if first.score.task and max(ours, theirs) > max(1, _CLEARLY * min(ours, theirs)):
        return ours > theirs
    return first.score.is_worse_than(second.score)
