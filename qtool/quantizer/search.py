"""--min-sqnr: widens the fewest operators that reach the figure."""

from __future__ import annotations

from collections.abc import Collection

from qtool.errors import GateError
from qtool.quantizer.candidates import RANGES, Candidate, Workshop
from qtool.quantizer.judge import Judge
from qtool.quantizer.precision import weight_positions
from qtool.quantizer.sweep import Budget
from qtool.quantizer.walker import products
from qtool.quantizer.widen import may_widen, widened, wider_types

Region = tuple[int, ...]  # neighbouring operators, by position

_MAX_REGIONS = 48
_MAX_TAIL = 3  # a longer run of operators without weights is a region of its own
_MAX_RETRIED = 8
_QUICK = Budget(24, 4000, 8, 1536)


def reach(workshop: Workshop, start: Candidate, figure: float, second_judge: Judge) -> Candidate:
    """A candidate passes when both judges agree: the held-back samples are too few to rule out luck."""
    settings, regions = workshop.draft.settings, _regions(workshop, start)
    types = [] if settings.strict else wider_types(workshop) if settings.is_static else ["float32"]
    best = -float("inf")

    def passes(candidate: Candidate) -> bool:
        nonlocal best
        sqnr = min(candidate.score.sqnr, second_judge.score(candidate.model).sqnr)
        best = max(best, sqnr) if _quantizes_something(candidate) else best
        return sqnr >= figure and _quantizes_something(candidate)

    def build(wide: Collection[Region], precision: str, quick: bool = False) -> Candidate:
        positions = [position for region in wide for position in region]
        widening = {**start.widening, **widened(workshop, positions, precision, f"needed for --min-sqnr {figure:g}")}
        techniques = start.techniques - {RANGES} if quick else start.techniques
        return workshop.build(widening, techniques, start.style, _QUICK if quick else None)

    if passes(start):
        return start
    if types and len(regions) > 1:
        harm = {}
        for done, region in enumerate(regions):
            workshop.progress("Ranking regions", done, len(regions))
            others = [other for other in regions if other != region]
            harm[region] = 10 ** (-second_judge.score(build(others, types[-1], True).model).sqnr / 10)
        costs = _costs(workshop, regions)
        ranked = sorted(regions, key=lambda region: -harm[region] / costs[region])
        found, failing, passing = None, 0, len(ranked)
        while passing - failing > 1:
            middle = (failing + passing) // 2
            if passes(candidate := build(ranked[:middle], types[-1])):
                found, passing = candidate, middle
            else:
                failing = middle
        if found:
            wide = ranked[:passing]
            for region in sorted(wide[:-1], key=harm.__getitem__)[:_MAX_RETRIED]:
                if passes(candidate := build([other for other in wide if other != region], types[-1])):
                    found = candidate
                    wide.remove(region)
            return next(filter(passes, (build(wide, dtype) for dtype in types[:-1])), found)
    advice = "Leave out --strict" if settings.strict else "Lower the figure, or try --mode float16"
    raise GateError(f"--min-sqnr {figure:g} is out of reach: the best found is {best:.1f} dB. {advice}.")


def _quantizes_something(candidate: Candidate) -> bool:
    """A float model reaches any figure, but it is not what was asked for."""
    precisions = {decision.precision for decision in candidate.plan.decisions.values()}
    return precisions != {"float32"}


def _regions(workshop: Workshop, start: Candidate) -> list[Region]:
    """Each layer, with the few operators after it."""
    runs: list[list[int]] = []
    for position, op in enumerate(workshop.operators):
        if may_widen(workshop, op) and position not in start.widening:
            if not runs or weight_positions(op):
                runs.append([])
            runs[-1].append(position)
    regions = [part for run in runs for part in ([run[:1], run[1:]] if len(run) > _MAX_TAIL + 1 else [run])]
    size = -(-len(regions) // _MAX_REGIONS) or 1
    return [tuple(p for run in regions[start : start + size] for p in run) for start in range(0, len(regions), size)]


def _costs(workshop: Workshop, regions: list[Region]) -> dict[Region, float]:
    """What widening gives up: the region's share of the operators, plus its share of the multiplications."""
    work = {region: sum(products(workshop.operators[position]) for position in region) for region in regions}
    operators, total = sum(map(len, regions)), sum(work.values()) or 1
    return {region: len(region) / operators + work[region] / total for region in regions}
