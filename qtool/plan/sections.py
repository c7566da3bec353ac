"""The plans of a bundle's models, seen as one list of weights that can be replaced."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qtool.errors import UsageError
from qtool.formats.bundle import Section, bundle_size
from qtool.formats.files import size_of
from qtool.model import LazyBuffer, Model, Tensor
from qtool.model.dtypes import stored_bytes
from qtool.model.names import short_names
from qtool.model.origins import store_origins
from qtool.options.efforts import FAST
from qtool.options.rules import Rule, match_rules
from qtool.options.settings import Settings
from qtool.plan.planner import Plan, Planner, Slot
from qtool.plan.prepare import plain_float, prepare
from qtool.plan.prepared import Prepared
from qtool.plan.rewrite import rewrite
from qtool.plan.weights import as_params, quantized_constant, trained_grid, weight_params
from qtool.targets.weight_schemes import WeightScheme
from qtool.transforms.statistics import Statistics

if TYPE_CHECKING:
    from qtool.workloads.language.language_model import LanguageModel


class SectionPlan(NamedTuple):
    prepared: Prepared
    plan: Plan


@dataclass(eq=False)
class Weights:
    """One matrix, with all that read it in any signature."""

    owner: SectionPlan
    users: list[Slot]

    @property
    def tensor(self) -> Tensor:
        """The float one."""
        op, position = self.users[0]
        return op.operand(position)

    @property
    def form(self) -> WeightScheme:
        return self.owner.plan.weight_schemes[self.users[0]]

    def lies_on_grid(self, form: WeightScheme) -> bool:
        return trained_grid(self.tensor, form, 0) is not None

    def store(self, tensor: Tensor, form: WeightScheme) -> None:
        for slot in self.users:
            self.owner.plan.constants[slot], self.owner.plan.weight_schemes[slot] = tensor, form

    def round_to_nearest(self, form: WeightScheme, *, search: bool) -> None:
        params = weight_params(self.tensor, form, 0, search and form.dtype == "int4")
        assert params is not None, "the plan has refused weights that are not finite"
        self.store(quantized_constant(self.tensor, form.dtype, params), form)

    def store_blank(self, form: WeightScheme, scale: float) -> None:
        """Zeros, which take as many bytes as the real codes. A file stores equal scales once, so give each its own."""
        tensor, size = self.tensor, stored_bytes(form.dtype, self.tensor.size)
        scales = np.full(tensor.size // (form.block_size or tensor.shape[1]), scale)
        params = as_params(scales, np.broadcast_to(np.int64(0), scales.shape), form, 0, tensor.shape)
        zeros = LazyBuffer(size, lambda: iter([np.zeros(size, np.uint8)]))
        blank = tensor.replace(dtype=form.dtype, data=zeros, quantization=params, recorded_range=None, origin=None)
        self.store(blank, form)


def can_fit(form: WeightScheme) -> bool:
    """The head is solved in slabs, which must share no scale."""
    return form.symmetric and bool(form.per_channel or form.block_size)


class ModelPlans:
    """If `will_fit`, no time goes into searching scales for the decoder, since the fit replaces them."""

    def __init__(self, lm: LanguageModel, settings: Settings, will_fit: bool) -> None:
        self.settings, self.is_fitted = settings, will_fit
        plain = {
            section: plain_float(model, settings)
            for section, model in lm.models.items()
            if model is lm.model or not is_quantized(model)
        }
        rules = [rule for rule in settings.rules if not rule.found]
        # A rule must match in one of the models, and need not in all.
        match_rules(Model([graph for model in plain.values() for graph in model.graphs], path=lm.path), rules)
        self.by_section: dict[Section, SectionPlan] = {}
        for section, model in plain.items():
            own = settings._replace(effort=FAST) if will_fit and not self.by_section else settings
            if not lm.is_decoder_or_embedder(section):  # int4 ruins an encoder, and no text would show it
                own = own._replace(weights="int8", block_size=0)
            prepared = prepare(model, own, Statistics(), match_rules(model, _matching(model, rules)))
            self.by_section[section] = SectionPlan(prepared, Planner().plan(prepared))
        self._take_stock(lm)
        # Results are measured against a copy that no later edit reaches.
        self.float_lm = lm.with_models(
            {section: each.prepared.model.copy() for section, each in self.by_section.items()}
        )

    def plan_again(self) -> None:
        """After an edit of the decoder's float weights."""
        prepared = self.main.prepared
        self.by_section[next(iter(self.by_section))] = SectionPlan(prepared, Planner().plan(prepared))
        self._take_stock(self.lm)

    def _take_stock(self, lm: LanguageModel) -> None:
        self.lm = lm.with_models({section: each.prepared.model for section, each in self.by_section.items()})
        owners = self.by_section.values()
        self.weights = [Weights(owner, users) for owner in owners for users in owner.plan.weight_users().values()]
        self.weights_of = {op: each for each in self.weights for op, position in each.users if position == 1}

    @property
    def main(self) -> SectionPlan:
        return next(iter(self.by_section.values()))

    def rewritten(self) -> dict[Section, Model]:
        """The quantized models. Another model with nothing to quantize is left out, and so keeps its bytes."""
        models = {
            section: rewrite(owner.prepared.model, owner.plan, self.settings.target, self.settings.format).model
            for section, owner in self.by_section.items()
            if owner.plan.constants or owner is self.main
        }
        for model in models.values():
            self.settings.target.finish(model)
            store_origins(model)
            if self.settings.max_bytes:
                _shorten_names(model)
        return models

    def size_of(self, rewritten: dict[Section, Model]) -> int:
        """Of the whole result."""
        sizes = {section: size_of(model) for section, model in rewritten.items()}
        return bundle_size(self.lm.bundle, sizes) if self.lm.bundle else sum(sizes.values())


def _shorten_names(model: Model) -> None:
    """litert-torch's take 70 kB for each block, which a size is better spent on weights. Callers know the ports'."""
    ports = {tensor for graph in model.entry_graphs() for tensor in (*graph.inputs, *graph.outputs)}
    for tensor, name in short_names(model).items():
        if tensor not in ports:
            tensor.name = min(tensor.name, name, key=len)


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
