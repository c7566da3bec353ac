"""A result that has lost most of its task is a failure, and not a file with a warning."""

from __future__ import annotations

from qtool.errors import GateError
from qtool.evaluation.evaluator import Evaluator, Score
from qtool.model import Model, Operator
from qtool.options.settings import Settings
from qtool.reports.advice import finding_of, remedies_for

_BROKEN_DB = 3.0  # half as much noise as signal


def require_unbroken(model: Model, settings: Settings, score: Score | None, evaluator: Evaluator | None) -> None:
    """A goal of the user's takes the place of this one."""
    if score and not (settings.allow_broken or settings.goals) and _is_broken(score, evaluator):
        remedies = remedies_for(model, settings, score, evaluator.reference if evaluator else model)
        raise GateError(
            f"The result of {model.path} is broken, so nothing was written: {finding_of(score)}. Try {remedies}. "
            "--allow-broken writes it all the same."
        )


def _is_broken(score: Score, evaluator: Evaluator | None) -> bool:
    if score.task:
        return score.task.is_broken()
    assert evaluator, "text always has a task"
    # Raw values say nothing where they are logits of an unknown function, or where the model picks among its rows.
    is_readable = not evaluator.suggestions() and not any(map(_picks_rows, evaluator.reference.operators()))
    return is_readable and any(error.sqnr < _BROKEN_DB and any(error.signals) for error in score.errors)


def _picks_rows(op: Operator) -> bool:
    """As a top-k, an argmax and a suppression do, which find indices by the values."""
    reads_values = any(tensor.dtype in ("float32", "bool") and not tensor.is_constant for tensor in op.operands)
    finds_indices = any(tensor.dtype in ("int32", "int64") for tensor in op.outputs)
    return reads_values and finds_indices and not op.subgraphs and op.kind not in ("CAST", "SHAPE")
