"""A float model on its way to a plan, with everything known about it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from qtool.model import Model, Operator, Tensor
from qtool.operators import Range
from qtool.quantizer.options.rules import Choice, anchor
from qtool.quantizer.options.settings import Settings
from qtool.transforms.statistics import Statistics


@dataclass(eq=False, repr=False)
class Prepared:
    """The prepared model, what calibration saw, and the user's wishes for single tensors."""

    model: Model
    settings: Settings
    stats: Statistics
    choices: dict[Tensor, Choice]
    given_ranges: dict[Tensor, Range]

    def choice_for(self, op: Operator) -> Choice:
        key = anchor(op)
        return self.choices.get(key, Choice()) if key else Choice()

    def variant(self, widened: Mapping[int, Choice]) -> Prepared:
        """A copy to edit, in which the operators at these positions get another precision."""
        choices, operators = dict(self.choices), list(self.model.operators())
        for position, choice in widened.items():
            own = self.choice_for(operators[position])
            choices[operators[position].outputs[0]] = choice._replace(weights=own.weights, granularity=own.granularity)
        model, twins = self.model.copy_with_twins()
        return Prepared(
            model,
            self.settings,
            self.stats.for_twins(twins),
            {twins[tensor]: choice for tensor, choice in choices.items() if tensor in twins},
            {twins[tensor]: extremes for tensor, extremes in self.given_ranges.items() if tensor in twins},
        )
