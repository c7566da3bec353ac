"""The forms of a language model: int4 or int8 for each matrix. Probes tell what each loses, without any draft."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from qtool.evaluation.evaluator import Score
from qtool.evaluation.goals import with_sqnr
from qtool.evaluation.sqnr import BEST_DB
from qtool.formats.bundle import Section
from qtool.model import Array, Model
from qtool.options.rules import Choice
from qtool.plan.prepared import Overrides, merged
from qtool.plan.sections import ModelPlans, Weights, can_fit
from qtool.progress import Progress
from qtool.search.ladders import Ladder, Rung, common_form, weight_bytes
from qtool.search.probes import layer_sensitivity
from qtool.search.sensitivity import KnownSensitivity, Sensitivity
from qtool.search.space import Loss
from qtool.targets.weight_schemes import WeightScheme
from qtool.techniques.gptq.decoder import DecoderFit
from qtool.workloads.language.products import is_dense, is_lookup
from qtool.workloads.language.scoring import Reference, score

_BLOCK_SIZES = (128, 64, 32)  # XNNPACK takes multiples of 32


@dataclass(eq=False)
class FittedText:
    """It holds no weights, since several of those would not fit in memory."""

    overrides: Overrides
    score: Score
    size: int  # 0 unless there is a limit
    is_float: bool = False


class TextSpace:
    """Overrides count the matrices that have a choice. The plans hold the form that was built last."""

    is_worth_timing = False  # smaller weights are also read faster

    def __init__(self, plans: ModelPlans, fitting: Array, judging: Array, progress: Progress) -> None:
        self.settings, self.path = plans.settings, plans.lm.path
        self._plans, self._fitting, self._judging, self._progress = plans, fitting, judging, progress
        self._forms = {weights: forms for weights in plans.weights if len(forms := _forms(plans, weights)) > 1}
        self._asked = {weights: weights.form for weights in self._forms}
        self._fitted: dict[tuple[WeightScheme, ...], FittedText] = {}
        self._latest: tuple[FittedText, dict[Section, Model]] | None = None

    def weight_ladder(self, start: Overrides) -> Ladder:
        return [
            [Rung({at: _as_choice(form)}, weight_bytes(weights.users, form)) for form in self._padded(weights)]
            for at, weights in enumerate(self._forms)
        ]

    def goal_ladders(self, start: Overrides, reason: str) -> Iterator[tuple[Overrides, Ladder]]:
        """None within a size, where the start is already the most accurate."""
        ladder = [] if self.settings.max_bytes else self.weight_ladder(start)
        total = sum(rungs[0].cost for rungs in ladder)
        shares = [
            [rung._replace(cost=(rung.cost - rungs[0].cost) / total, stores_more=rung != rungs[0]) for rung in rungs]
            for rungs in ladder
        ]
        if shares:
            yield start, shares

    def weight_sensitivity(self, start: Overrides, ladder: Ladder) -> Sensitivity:
        return KnownSensitivity(ladder, self._divergences)

    def sensitivity(self, start: Overrides, ladder: Ladder, loss: Loss) -> Sensitivity:
        """The probes share out what the start was measured to lose."""
        scale = loss(self.fit(start).score) / (sum(errors[0] for errors in self._divergences) or 1)
        return KnownSensitivity(ladder, [[scale * error for error in errors] for errors in self._divergences])

    def draft_size(self, overrides: Overrides) -> int:
        for number, (weights, form) in enumerate(self._chosen(overrides).items(), 1):
            weights.store_blank(form, scale=float(number))
        return self._plans.size_of(self._plans.rewritten())

    def time(self, overrides: Overrides) -> float:
        return 0.0

    def widened(self, start: Overrides, overrides: Overrides) -> Overrides:
        return merged(start, overrides)

    def fit(self, overrides: Overrides) -> FittedText:
        if (key := tuple((self._asked | self._chosen(overrides)).values())) not in self._fitted:
            sections = self._build(overrides)
            measured = score(self._plans.lm.with_models(sections), self._reference, self._progress)
            size = self._plans.size_of(sections) if self.settings.max_bytes else 0
            self._fitted[key] = FittedText(overrides, measured, size)
            self._latest = self._fitted[key], sections
        return self._fitted[key]

    def sections_of(self, fitted: FittedText) -> dict[Section, Model]:
        """The quantized models. A form that was not the last to be fitted is fitted again, to the same bytes."""
        return self._latest[1] if self._latest and self._latest[0] is fitted else self._build(fitted.overrides)

    def confirm(self, overrides: Overrides) -> Score:
        """A thousand held-back tokens are enough to count on."""
        return self.fit(overrides).score

    def float_figures(self) -> dict[str, float]:
        task = next(iter(self._fitted.values())).score.task
        assert task
        return with_sqnr(task.summarize(task.float_records), BEST_DB)

    def _build(self, overrides: Overrides) -> dict[Section, Model]:
        self._latest = None
        for weights, form in self._chosen(overrides).items():
            weights.round_to_nearest(form, search=False)
        if self._plans.is_fitted:
            DecoderFit(self._plans, self._fitting).run(self._progress)
        return self._plans.rewritten()

    def _chosen(self, overrides: Overrides) -> dict[Weights, WeightScheme]:
        return {
            weights: next(form for form in forms if _as_choice(form) == overrides[at])
            for at, (weights, forms) in enumerate(self._forms.items())
            if at in overrides
        }

    def _padded(self, weights: Weights) -> list[WeightScheme]:
        forms = self._forms[weights]
        return forms + forms[-1:] * (max(map(len, self._forms.values())) - len(forms))

    @cached_property
    def _divergences(self) -> list[list[float]]:
        """Of each matrix on each rung, beyond what its widest form leaves."""
        found = layer_sensitivity(self._plans, self._forms, self._fitting, self._progress)
        return [
            [float(found[weights][forms.index(form)] - found[weights][-1]) for form in self._padded(weights)]
            for weights, forms in self._forms.items()
        ]

    @cached_property
    def _reference(self) -> Reference:
        return Reference(self._plans.float_lm, self._judging, self.settings.threads, self._progress)


def _as_choice(form: WeightScheme) -> Choice:
    return Choice(weights=form.dtype, block_size=form.block_size)


def _forms(plans: ModelPlans, weights: Weights) -> list[WeightScheme]:
    """Those that the target runs for every user, smallest first. Weights that a rule has set keep their form."""
    settings, (prepared, plan) = plans.settings, weights.owner
    is_driven = prepared.model in (plans.lm.model, *plans.lm.embedders.values())
    if not is_driven or not all(is_dense(op) or is_lookup(op) for op, _ in weights.users):
        return []
    if any(prepared.choice_for(op).weights or prepared.choice_for(op).granularity for op, _ in weights.users):
        return []
    blocks = [settings.block_size] if settings.block_size else [0, *_BLOCK_SIZES]
    blocks = [size for size in blocks if not size or settings.mode in settings.target.block_modes]
    asked = [("int8", 0), *(("int4", size) for size in blocks if settings.max_bytes)]
    precisions = {op: plan.precision_of(op) for op, _ in weights.users}
    found = {form for each in asked if (form := common_form(settings, precisions, *each)) and can_fit(form)}
    return sorted({*found, weights.form}, key=lambda form: (weight_bytes(weights.users, form), form)) if found else []
