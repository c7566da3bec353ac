"""Chooses the form of each layer's weights, for the least divergence within a size, or the least size for a goal."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np

from qtool import formats
from qtool.errors import GateError
from qtool.formats.bundle import bundle_size
from qtool.model import Array, LazyBuffer, Tensor
from qtool.model.dtypes import stored_bytes
from qtool.plan.sections import ModelPlans, Weights, can_fit
from qtool.plan.weights import as_params
from qtool.progress import Progress
from qtool.search.allocator import Allocator, Option
from qtool.search.probes import layer_sensitivity
from qtool.targets.weight_forms import WeightForm
from qtool.workloads.language.products import is_dense, is_lookup

_BLOCK_SIZES = (128, 64, 32)  # XNNPACK takes multiples of 32


class FormChooser:
    """Puts its choices in the plans, with plain rounding for the fit to improve on."""

    def __init__(self, plans: ModelPlans, passages: Array, progress: Progress) -> None:
        self._plans, self._passages, self._progress = plans, passages, progress
        self._forms = {weights: forms for weights in plans.weights if len(forms := _forms(plans, weights)) > 1}

    @property
    def is_widest(self) -> bool:
        return all(weights.form == forms[-1] for weights, forms in self._forms.items())

    def fill(self, max_bytes: int) -> None:
        if self._size(chosen := dict.fromkeys(self._forms, -1)) > max_bytes:
            if (least := self._size(smallest := dict.fromkeys(self._forms, 0))) > max_bytes:
                raise GateError(
                    f"--max-bytes {max_bytes} cannot be met: with the smallest weights, {self._plans.lm.path} "
                    f"takes {least:,} bytes. Nothing was written."
                )
            allocator = Allocator(self._options)
            floor = allocator.within_cost(0).cost
            best = allocator.within_cost(floor + max_bytes - least)
            # The bytes of each form are known but for padding and names, so the file has the last word.
            while (excess := self._size(chosen := best.chosen if best.cost > floor else smallest) - max_bytes) > 0:
                best = allocator.within_cost(best.cost - excess)
        self._apply(chosen)

    def widen(self, share: float) -> None:
        """To the smallest forms that are expected to leave this share of the present divergence, or to the widest."""
        now = sum(options[self._forms[each].index(each.form)].error for each, options in self._options.items())
        self._apply(
            Allocator(self._options).within_error(share * now).chosen if share else dict.fromkeys(self._forms, -1)
        )

    @cached_property
    def _options(self) -> dict[Weights, list[Option]]:
        errors = layer_sensitivity(self._plans, self._forms, self._passages, self._progress)
        return {
            weights: [Option(_bytes(weights, form), error) for form, error in zip(forms, errors[weights], strict=True)]
            for weights, forms in self._forms.items()
        }

    def _size(self, chosen: Mapping[Weights, int]) -> int:
        """Of the whole result. It leaves the plans with blank weights."""
        for weights, position in chosen.items():
            weights.store(_blank(weights, form := self._forms[weights][position]), form)
        with open(os.devnull, "wb") as sink:
            sizes = {key: formats.write(model, sink, model.format) for key, model in self._plans.rewritten().items()}
        bundle = self._plans.lm.bundle
        return bundle_size(bundle, sizes) if bundle else sum(sizes.values())

    def _apply(self, chosen: Mapping[Weights, int]) -> None:
        for weights, position in chosen.items():
            weights.round_to_nearest(self._forms[weights][position], search=False)


def _forms(plans: ModelPlans, weights: Weights) -> list[WeightForm]:
    """Those that the target runs for every user, smallest first. Weights that a rule has set keep their form."""
    settings, (prepared, plan) = plans.settings, weights.owner
    is_driven = prepared.model in (plans.lm.model, *plans.lm.embedders.values())
    if not is_driven or not all(is_dense(op) or is_lookup(op) for op, _ in weights.users):
        return []
    if any(prepared.choice_for(op).weights or prepared.choice_for(op).granularity for op, _ in weights.users):
        return []
    blocks = [settings.block_size] if settings.block_size else [0, *_BLOCK_SIZES]
    blocks = [size for size in blocks if not size or settings.mode in settings.target.block_modes]
    found, may_shrink = set(), settings.max_bytes is not None
    for dtype, size in [("int8", 0), *(("int4", size) for size in blocks if may_shrink)]:
        forms = {
            settings.target.weight_form(op, plan.precision_of(op), dtype, settings.granularity, size)
            for op, _ in weights.users
        }
        if len(forms) == 1:
            found |= {form for form in forms if form and can_fit(form)}
    return sorted({*found, weights.form}, key=lambda form: (_bytes(weights, form), form)) if found else []


def _bytes(weights: Weights, form: WeightForm) -> int:
    """Block scales are float16 and stored once. Each signature holds a float32 and an int64 for each channel."""
    tensor, holders = weights.tensor, len({op.operand(position) for op, position in weights.users})
    scales = 2 * tensor.size // form.block_size if form.block_size else 12 * holders * tensor.shape[0]
    return stored_bytes(form.dtype, tensor.size) + scales


def _blank(weights: Weights, form: WeightForm) -> Tensor:
    tensor = weights.tensor
    size, (rows, columns) = stored_bytes(form.dtype, tensor.size), tensor.shape

    def zeros() -> Iterator[Array]:
        yield np.zeros(size, np.uint8)

    scales = np.ones(rows * columns // (form.block_size or columns))
    params = as_params(scales, np.broadcast_to(np.int64(0), scales.shape), form, 0, tensor.shape)
    return tensor.replace(
        dtype=form.dtype, data=LazyBuffer(size, zeros), quantization=params, recorded_range=None, origin=None
    )
