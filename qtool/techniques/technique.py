"""What a technique is, and what it is given to work with."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from qtool.evaluation.saliency import OutputSaliency, Rows
from qtool.model import Tensor
from qtool.options.efforts import NORMAL, Effort, FitBudget
from qtool.plan.planner import Plan, Planner, Slot
from qtool.plan.prepared import Prepared
from qtool.progress import Progress
from qtool.runtime.subsets import Subset


class Context(NamedTuple):
    calibration: Sequence[Subset]  # ranges come from all samples, so that none is clipped unseen
    fitting: Sequence[Subset]  # those that are not held back, for anything that could overfit
    saliencies: Mapping[int, OutputSaliency]  # by graph, where a few rows of the outputs decide the result
    planner: Planner
    budget: FitBudget
    progress: Progress
    # Forms without integer activations share a fit. It is kept by their weights, and then by each operator's number.
    float_fits: dict[Hashable, dict[tuple[int, int], Tensor]]
    row_weights: Callable[[Sequence[Subset]], list[Rows]] | None = None  # of each sample, by those saliencies
    # Not where responses are rare, since that serves the many rows of background. A regression shrinks the strong
    # responses, and the mean error of values far below the threshold shifts them.
    corrects_earlier_layers: bool = True


class Technique(NamedTuple):
    """It has one or both of two hooks, which are called in this order.

    `edit` changes a copy of the float model, or chooses its ranges. It returns False if it found nothing to do.
    `fit` returns weights and biases to take the place of the plan's.
    """

    name: str  # in the report's steps
    applies: Callable[[Prepared], bool]
    edit: Callable[[Prepared, Context], bool] | None = None
    fit: Callable[[Prepared, Plan, Context], Mapping[Slot, Tensor]] | None = None
    effort: Effort = NORMAL  # the lowest that uses it
    needs: tuple[str, ...] = ()  # it is left out where one of these techniques is
    ignores_precisions: bool = False  # so it comes first, and one edit serves all candidates
    cheap: bool = False  # enough to be part of each draft in the search for precisions

    # How it is judged. By default it is used unless the held-back samples speak against it.
    judged: bool = True  # False if it prepares for other data, which they cannot speak for
    may_clip: bool = False  # on other data, so it is left out where all techniques together gain little
    on_trial: bool = False  # it is tried on top of all the others, since it loses too often to be taken on trust
    min_gain_db: float = 0  # that a trial must show, since it costs time on the device


def has_8_bit_activations(prepared: Prepared) -> bool:
    return prepared.has_integer_activations and prepared.settings.mode in ("int8", "uint8")


def has_integer_activations(prepared: Prepared) -> bool:
    return prepared.has_integer_activations


def may_widen_activations(prepared: Prepared) -> bool:
    return prepared.has_integer_activations and not prepared.settings.strict
