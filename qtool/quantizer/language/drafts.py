"""The plans of a package's models, seen as one list of weights that can be replaced."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from qtool.errors import UsageError
from qtool.formats.bundle import Section
from qtool.language.package import Package
from qtool.model import Buffer, Model, Operator, Tensor
from qtool.quantizer.options.efforts import FAST
from qtool.quantizer.options.rules import Rule, match_rules
from qtool.quantizer.options.settings import Settings
from qtool.quantizer.plan.planner import Plan, Planner, Slot
from qtool.quantizer.prepare import plain_float, prepare
from qtool.quantizer.prepared import Prepared
from qtool.quantizer.rewrite import rewrite
from qtool.targets.weight_forms import WeightForm
from qtool.transforms.statistics import Statistics


class Draft(NamedTuple):
    prepared: Prepared
    plan: Plan


class Weights(NamedTuple):
    """One buffer, with all that read it in any signature."""

    tensor: Tensor  # the float one
    draft: Draft
    users: list[Slot]

    @property
    def form(self) -> WeightForm:
        return self.draft.plan.weight_forms[self.users[0]]

    @property
    def stored(self) -> Tensor:
        return self.draft.plan.constants[self.users[0]]

    def store(self, tensor: Tensor, form: WeightForm) -> None:
        for slot in self.users:
            self.draft.plan.constants[slot], self.draft.plan.weight_forms[slot] = tensor, form


class Drafts:
    """If `will_fit`, no time goes into searching scales for the decoder, since the fit replaces them."""

    def __init__(self, package: Package, settings: Settings, will_fit: bool) -> None:
        self.settings, self.is_fitted = settings, will_fit
        plain = {
            section: plain_float(model, settings)
            for section, model in package.models.items()
            if model is package.model or not is_quantized(model)
        }
        rules = [rule for rule in settings.rules if not rule.found]
        # A rule must match in one of the models, and need not in all.
        match_rules(Model([graph for model in plain.values() for graph in model.graphs], path=package.path), rules)
        self.by_section: dict[Section, Draft] = {}
        for section, model in plain.items():
            own = settings._replace(effort=FAST) if will_fit and not self.by_section else settings
            if not package.is_decoder_or_embedder(section):  # int4 ruins an encoder, and no text would show it
                own = own._replace(weights="int8", block_size=0)
            prepared = prepare(model, own, Statistics(), match_rules(model, _matching(model, rules)))
            self.by_section[section] = Draft(prepared, Planner().plan(prepared))
        self.package = package.with_models({section: each.prepared.model for section, each in self.by_section.items()})
        self.weights: dict[Buffer | None, Weights] = {}
        for draft in self.by_section.values():
            users: defaultdict[Buffer | None, list[Slot]] = defaultdict(list)
            for op, position in draft.plan.weight_forms:
                users[op.operand(position).data].append((op, position))
            for buffer, slots in users.items():
                if len({(draft.plan.weight_forms[op, at], op.operand(at).shape) for op, at in slots}) == 1:
                    self.weights[buffer] = Weights(slots[0][0].operand(slots[0][1]), draft, slots)

    @property
    def main(self) -> Draft:
        return next(iter(self.by_section.values()))

    def weights_of(self, op: Operator) -> Weights | None:
        """None if they stay float, or if a rule gives their users different forms."""
        weights = self.weights.get(op.operand(1).data)
        return weights if weights and (op, 1) in weights.users else None

    def rewritten(self) -> dict[Section, Model]:
        """The quantized models. Another model with nothing to quantize is left out, and so keeps its bytes."""
        return {
            section: rewrite(draft.prepared.model, draft.plan, self.settings.target, self.settings.format).model
            for section, draft in self.by_section.items()
            if draft.plan.constants or draft is self.main
        }


def is_quantized(model: Model) -> bool:
    return any(tensor.quantization for tensor in model.tensors())


def _matching(model: Model, rules: list[Rule]) -> list[Rule]:
    def matches(rule: Rule) -> bool:
        try:
            match_rules(model, [rule])
        except UsageError:
            return False
        return True

    return list(filter(matches, rules))
