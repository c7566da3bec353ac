"""--goal and --min-sqnr: widens the fewest operators that reach the figures."""

from __future__ import annotations

import math
from collections.abc import Collection, Set

from qtool.errors import GateError
from qtool.evaluation.goals import SQNR
from qtool.quantizer.options.efforts import FAST, NORMAL, FitBudget
from qtool.quantizer.plan.precision import weight_positions
from qtool.quantizer.techniques.candidates import Candidate, CandidateBuilder
from qtool.quantizer.techniques.clipping import CLIPPING
from qtool.quantizer.techniques.mixed_precision.hazards import may_widen, widened, wider_types
from qtool.runtime.subsets import at_most
from qtool.transforms.layers import macs

Region = tuple[int, ...]  # neighbouring operators, by position

# Each region is ranked by a trial of its own. More regions widen less, and take longer.
_MIN_REGIONS, _MAX_REGIONS, _RANKING_SECONDS = 4, 32, 120.0
_MAX_TAIL = 3  # a longer run of operators without weights is a region of its own
_MAX_FAILURES = 3  # in trying to do without a region; each is a full trial, and later ones seldom succeed
_MOSTLY_WIDE = 0.8  # beyond this share, the integer operators that are left save under a fifth
_CONFIRMING_SAMPLES = 128
# A search stops at the first candidate that passes, which favours a lucky one, and luck is about this much. A result
# that close to its goal would miss it on other data about as often as not, so the most harmful region that is
# left is widened too.
_CLOSE_DB = 0.5


def reach_goals(builder: CandidateBuilder, start: Candidate, dropped: Set[str]) -> Candidate:
    """`dropped` names the techniques that did not help `start`."""
    search, settings = _Search(builder, start), builder.prepared.settings
    if search.passes(start):
        return start
    search.require_float_to_pass()
    types = [] if settings.strict else wider_types(builder) if settings.is_static else ["float32"]
    regions = _regions(builder, start)
    if types and regions and (found := search.fewest(regions, types[-1])):
        wide, candidate = found
        # The search used the widest type and a short fit. Cheaper types and the full fit get their turn now.
        last_tries = types if settings.effort.refits_for_goals else types[:-1]
        tries = ((dtype, search.build(wide, dtype, None)) for dtype in last_tries)
        precision, candidate = next((each for each in tries if search.passes(each[1])), (types[-1], candidate))
        candidate = search.with_margin(candidate, wide, precision)
        return search.with_dropped_techniques(candidate, dropped & builder.usual_techniques)
    goal = min(settings.goals, key=search.best_margins.__getitem__)
    best = goal.value + search.best_margins[goal] * (1 if goal.figure.higher_is_better else -1)
    advice = "Leave out --strict" if settings.strict and not settings.target.integer_only else "Ask for less"
    if not settings.strict and settings.mode != "float16" and "float16" in settings.target.modes:
        advice += ", or try --mode float16"
    raise GateError(f"{goal} is out of reach: the best found is {f'{best:.4g} {goal.figure.unit}'.strip()}. {advice}.")


class _Search:
    def __init__(self, builder: CandidateBuilder, start: Candidate) -> None:
        self._builder, self._start, self._goals = builder, start, builder.prepared.settings.goals
        self._confirming = builder.evaluator.on(at_most(builder.context.calibration, _CONFIRMING_SAMPLES))
        self._is_for_task = any(goal.name != SQNR for goal in self._goals)
        self._harm: dict[Region, float] = {}  # the noise that each causes alone, once they are ranked
        self.best_margins = dict.fromkeys(self._goals, -math.inf)

    def passes(self, candidate: Candidate) -> bool:
        """Two sets must agree: the held-back samples are too few to rule out luck, and the others were fitted."""
        if not _quantizes_something(candidate) and candidate is not self._start:
            return False
        figures = [candidate.score.figures]
        if any(goal.margin(figures[0]) >= min(best, 0) for goal, best in self.best_margins.items()):
            figures.append(self._confirming.score(candidate.model).figures)
        margins = {goal: min(map(goal.margin, figures)) for goal in self._goals}
        self.best_margins = {goal: max(best, margins[goal]) for goal, best in self.best_margins.items()}
        return min(margins.values()) >= 0

    def require_float_to_pass(self) -> None:
        """Against labels the float model errs too, and widening only comes closer to it."""
        if not (self._start.score.task and self._start.score.task.float_records):
            return
        for evaluator in (self._builder.evaluator, self._confirming):
            exact = evaluator.score_rounded({}).figures
            for goal in (goal for goal in self._goals if goal.margin(exact) < 0):
                raise GateError(
                    f"{goal} is out of reach: the float model itself has {exact[goal.name]:.4g}{goal.figure.unit} on "
                    f"{len(evaluator.samples)} of the samples that judge it. Ask for less, or leave out --labels "
                    "to set the goal against the float model."
                )

    def build(self, wide: Collection[Region], precision: str, budget: FitBudget | None = NORMAL.fit) -> Candidate:
        builder, start = self._builder, self._start
        positions = [position for region in wide for position in region]
        added = widened(builder, positions, precision, f"needed for {' '.join(map(str, self._goals))}")
        techniques = start.techniques - {CLIPPING.name} if budget is FAST.fit else start.techniques
        return builder.build({**start.widening, **added}, techniques, budget)

    def with_dropped_techniques(self, found: Candidate, dropped: Set[str]) -> Candidate:
        """They were judged before anything was widened, where errors that are gone now may have drowned their gain."""
        if not dropped:
            return found
        tried = self._builder.build(found.widening, found.techniques | dropped)
        return tried if found.score.is_worse_than(tried.score) and self.passes(tried) else found

    def with_margin(self, found: Candidate, wide: list[Region], precision: str) -> Candidate:
        left = [region for region in self._harm if region not in wide]
        if not (left and any(g.name == SQNR and g.margin(found.score.figures) < _CLOSE_DB for g in self._goals)):
            return found
        safer = self.build([*wide, max(left, key=self._harm.__getitem__)], precision, None)
        return safer if self.passes(safer) else found

    def fewest(self, regions: list[Region], precision: str) -> tuple[list[Region], Candidate] | None:
        """Bisects the regions, ranked by the harm that each does alone, then tries to do without the mildest."""
        harm = self._harm
        for done, region in enumerate(regions):
            self._builder.context.progress("Ranking regions", done, len(regions))
            alone = self.build([other for other in regions if other != region], precision, FAST.fit)
            harm[region] = 10 ** (-(alone.score.objective if self._is_for_task else alone.score.sqnr) / 10)
        costs = _costs(self._builder, regions)
        ranked = sorted(regions, key=lambda region: -harm[region] / costs[region])
        found, failing, passing = None, 0, len(ranked) + 1
        while passing - failing > 1:
            middle = (failing + passing) // 2
            if self.passes(candidate := self.build(ranked[:middle], precision)):
                found, passing = candidate, middle
            else:
                failing = middle
        if found is None:
            return None
        wide, failures = ranked[:passing], 0
        for region in sorted(wide[:-1], key=harm.__getitem__):
            if self.passes(candidate := self.build([other for other in wide if other != region], precision)):
                found = candidate
                wide.remove(region)
            elif (failures := failures + 1) == _MAX_FAILURES:
                break
        # Scraps of integers between wide regions save little, and their few ranges are what other data upsets.
        front = regions[: max(map(regions.index, wide)) + 1]
        if _MOSTLY_WIDE * sum(map(len, front)) <= sum(map(len, wide)) and len(front) > len(wide):
            whole = self.build(front, precision)
            return (front, whole) if self.passes(whole) else (wide, found)
        return wide, found


def _quantizes_something(candidate: Candidate) -> bool:
    """A float model reaches any figure, but it is not what was asked for."""
    precisions = {decision.precision for decision in candidate.plan.decisions.values()}
    return precisions != {"float32"}


def _regions(builder: CandidateBuilder, start: Candidate) -> list[Region]:
    """Each layer, with the few operators after it."""
    runs: list[list[int]] = []
    for position, op in enumerate(builder.operators):
        earlier = start.widening.get(position)
        if may_widen(builder, op) and (earlier is None or (earlier.for_speed and earlier.precision != "float32")):
            if not runs or weight_positions(op):
                runs.append([])
            runs[-1].append(position)
    parts = (part for run in runs for part in ([run[:1], run[1:]] if len(run) > _MAX_TAIL + 1 else [run]))
    regions = list(map(tuple, parts))
    costs = list(_costs(builder, regions).values())
    trial = builder.seconds * (len(builder.evaluator.samples) + 2 * FAST.fit.samples)  # the fit runs both models
    most = min(max(int(_RANKING_SECONDS / (trial + 1e-9)), _MIN_REGIONS), _MAX_REGIONS)
    while len(regions) > most:  # the cheapest neighbours merge, so a large layer is never widened by the way
        first = min(range(len(regions) - 1), key=lambda index: costs[index] + costs[index + 1])
        regions[first : first + 2] = [regions[first] + regions[first + 1]]
        costs[first : first + 2] = [costs[first] + costs[first + 1]]
    return regions


def _costs(builder: CandidateBuilder, regions: list[Region]) -> dict[Region, float]:
    """What widening gives up: the region's share of the operators, plus its share of the multiplications."""
    work = {region: sum(macs(builder.operators[position]) for position in region) for region in regions}
    operators, total = sum(map(len, regions)), sum(work.values()) or 1
    return {region: len(region) / operators + work[region] / total for region in regions}
