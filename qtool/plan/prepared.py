"""A float model on its way to a plan: what is known about it, and what has been chosen for it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from qtool.model import Model, Operator, Tensor
from qtool.operators import Range
from qtool.options.rules import Choice, anchor
from qtool.options.settings import Settings
from qtool.plan.weights import trained_grid
from qtool.targets.weight_schemes import WeightScheme
from qtool.transforms import layers
from qtool.transforms.patterns.matcher import Approximation
from qtool.transforms.statistics import Statistics
from qtool.transforms.weight_groups import weight_groups

Overrides = Mapping[int, Choice]  # of the precisions and weights, by the operator's position among all of the model's

_UNPACKING_BYTES = 550  # for each dense layer that is weight-only: a DEQUANTIZE, two RESHAPEs and their results


def merged(earlier: Overrides, later: Overrides) -> Overrides:
    return {at: earlier.get(at, Choice()).updated(later.get(at, Choice())) for at in sorted({*earlier, *later})}


@dataclass(eq=False, repr=False)
class Prepared:
    model: Model
    settings: Settings
    stats: Statistics
    choices: dict[Tensor, Choice]  # by the operator's anchor
    given_ranges: dict[Tensor, Range]  # the user's, which nothing may change
    chosen_ranges: dict[Tensor, Range] = field(default_factory=dict)  # by techniques, in place of the observed ones
    has_integer_activations: bool = True  # False where the mode, or the choice for speed, leaves none
    # Each operator's anchor, by the positions that overrides use. It outlasts edits that add operators.
    anchors: list[Tensor | None] = field(default_factory=list)
    approximations: list[Approximation] = field(default_factory=list)  # where the model is not quite the user's
    split: list[Tensor] = field(default_factory=list)  # joined outputs, whose parts the result returns instead

    def __post_init__(self) -> None:
        self.anchors = self.anchors or list(map(anchor, self.model.operators()))

    def choice_for(self, op: Operator) -> Choice:
        key = anchor(op)
        return self.choices.get(key, Choice()) if key else Choice()

    def weight_scheme(self, op: Operator, precision: str) -> WeightScheme | None:
        """The closest to what was asked for that the target runs."""
        settings, choice = self.settings, self.choice_for(op)
        weights, granularity = choice.weights or settings.weights, choice.granularity or settings.granularity
        block_size = settings.block_size if choice.block_size is None else choice.block_size
        return settings.target.weight_scheme(
            op, precision, weights, granularity, block_size if weights == "int4" else 0
        )

    def layers_on_grid(self) -> dict[Operator, WeightScheme]:
        """Those whose weights this form holds exactly as they are."""
        forms = {
            op: self.weight_scheme(op, self.choice_for(op).precision or self.settings.mode)
            for op in filter(layers.is_layer, self.model.operators())
        }
        return {
            op: form
            for op, form in forms.items()
            if form and trained_grid(layers.weights_of(op), form, layers.role_of(op).axis(op)) is not None
        }

    @cached_property
    def layers_too_small_to_unpack(self) -> set[Operator]:
        """The steps of an unrolled loop share few weights. As weight-only, they would take more bytes than in float."""
        shared = (group.layers for group in weight_groups(self.model) if len(group.layers) > 1)
        dense = (ops for ops in shared if ops[0].kind == "FULLY_CONNECTED")
        return {op for ops in dense if 3 * layers.weights_of(ops[0]).size < _UNPACKING_BYTES * len(ops) for op in ops}

    def range_of(self, tensor: Tensor) -> Range | None:
        return self.chosen_ranges.get(tensor) or self.stats.range_of(tensor)

    def as_chosen(self) -> Statistics:
        """The statistics, as if the chosen ranges had been observed."""
        return replace(self.stats, ranges=self.stats.ranges | self.chosen_ranges)

    def variant(self, overrides: Overrides) -> Prepared:
        """A copy to edit, in which some operators get another precision."""
        choices = dict(self.choices)
        for position, choice in overrides.items():
            if key := self.anchors[position]:
                choices[key] = choices.get(key, Choice()).updated(choice)
        model, tensor_map = self.model.copy_with_tensor_map()
        given, chosen = (
            {tensor_map[tensor]: extremes for tensor, extremes in ranges.items() if tensor in tensor_map}
            for ranges in (self.given_ranges, self.chosen_ranges)
        )
        choices = {tensor_map[tensor]: choice for tensor, choice in choices.items() if tensor in tensor_map}
        stats, anchors = self.stats.remapped(tensor_map), [key and tensor_map.get(key) for key in self.anchors]
        copy = replace(self, model=model, stats=stats, choices=choices, given_ranges=given, chosen_ranges=chosen)
        return replace(copy, anchors=anchors, split=[tensor_map[tensor] for tensor in self.split])
