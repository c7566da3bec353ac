"""Which candidates are beaten by another, and which one to recommend."""

from __future__ import annotations

from collections.abc import Sequence

from qtool.evaluation.tasks import TASKS
from qtool.reports.results.explore import Candidate
from qtool.targets.modes import STATIC

# From here on, more accuracy rarely shows in any task, so it is not worth size or time.
_AMPLE_DB = 30.0
# The default is the best tested form, so another must save more than an estimate may be off by.
_CLEAR_SAVING = 0.85
_AS_FAST = 1.1


def beats(first: Candidate, second: Candidate) -> bool:
    """No worse in size, time and accuracy, and better in one. On a tie, fewer flags win."""
    if first["latency"]["estimated_ratio"] is None and second["mode"] in STATIC and first["mode"] not in STATIC:
        return False  # on a target that is not timed, float activations may be far slower
    ours, theirs = (_merits(each) for each in (first, second))
    is_no_worse = all(a >= b for a, b in zip(ours, theirs, strict=True))
    return is_no_worse and (ours != theirs or len(first["flags"]) < len(second["flags"]))


def is_beaten(candidate: Candidate, others: Sequence[Candidate]) -> bool:
    """Never where accuracy was not measured, since that may be what it has over a smaller one."""
    return candidate["sqnr_db"] is not None and any(beats(other, candidate) for other in others)


def recommend(candidates: Sequence[Candidate]) -> tuple[Candidate, str]:
    """With the reason. The first candidate is the default form, or the next that worked."""
    default = candidates[0]
    if default["sqnr_db"] is None:
        return default, "Accuracy was not measured, so this is just the default. Add --calibration or --test DATA."
    if default["latency"]["estimated_ratio"] is None and default["mode"] in STATIC:
        # Such a target was chosen for its integer arithmetic, and nothing here shows what float would cost on it.
        candidates = [each for each in candidates if each["mode"] in STATIC]
    unbeaten = [each for each in candidates if not is_beaten(each, candidates)]
    unbeaten = [each for each in unbeaten if not any(_nearly_beats(other, each) for other in unbeaten)]
    if not (sound := [each for each in unbeaten if not each["poor"]]):
        return max(unbeaten, key=_accuracy), "Every form is poor, and this is the most accurate."
    quick = [each for each in sound if not each["latency"]["slower"]] or sound
    safe = [each for each in quick if (each["sqnr_db"] or 0) >= _AMPLE_DB or _is_as_accurate(each, default)] or quick
    best = min(safe, key=lambda each: _cost(each) * (_CLEAR_SAVING if each is default else 1))
    good = [each for each in quick if each["verdict"]["grade"] == "good" and _CLEAR_SAVING * _cost(each) <= _cost(best)]
    if good and best["verdict"]["grade"] == "fair":
        is_timed = best["latency"]["estimated_ratio"] is not None
        doubt = "" if is_timed else f" This target is not timed, and {best['name']} may be faster on it."
        reason = f"It stays within the margin, which {best['name']} does not, at little cost.{doubt}"
        return min(good, key=_cost), reason
    if best is default:
        return best, "It is the default, and no form that is as accurate is clearly smaller or faster."
    return best, "Of the forms that keep their accuracy, it is the best in size and time together."


def _nearly_beats(first: Candidate, second: Candidate) -> bool:
    """The costs cannot decide between forms that are about equally fast."""
    is_as_fast = (first["latency"]["estimated_ratio"] or 0) <= _AS_FAST * (second["latency"]["estimated_ratio"] or 0)
    return is_as_fast and first["bytes"] < second["bytes"] and _is_as_accurate(first, second)


def _accuracy(candidate: Candidate) -> tuple[float, float]:
    """The task's headline, signed so that higher is better, and the SQNR. What was not measured counts as 0."""
    task, headline = candidate["task"], 0.0
    if task and task["headline"] in task["figures"]:
        is_upward = TASKS[task["name"]].figures[task["headline"]].higher_is_better
        headline = task["figures"][task["headline"]] * (1 if is_upward else -1)
    return headline, candidate["sqnr_db"] or 0.0


def _is_as_accurate(first: Candidate, second: Candidate) -> bool:
    """A headline from few samples moves by chance, so SQNR must agree."""
    return all(a >= b for a, b in zip(_accuracy(first), _accuracy(second), strict=True))


def _merits(candidate: Candidate) -> tuple[float, ...]:
    return -candidate["bytes"], -(candidate["latency"]["estimated_ratio"] or 0), *_accuracy(candidate)


def _cost(candidate: Candidate) -> float:
    return float(candidate["bytes"] * (candidate["latency"]["estimated_ratio"] or 1))
