"""Chooses the form of each layer's weights, for the least divergence within a size."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np

from qtool import formats
from qtool.errors import GateError
from qtool.formats.bundle import bundle_size
from qtool.language.products import is_dense, is_lookup
from qtool.model import Array, LazyBuffer, Tensor
from qtool.model.dtypes import stored_bytes
from qtool.progress import Progress
from qtool.quantizer.language.plans import ModelPlans, Weights, can_fit
from qtool.quantizer.language.sensitivity import layer_sensitivity
from qtool.quantizer.plan.weights import as_params
from qtool.targets.weight_forms import WeightForm

Allocation = Mapping[Weights, WeightForm]

_BLOCK_SIZES = (128, 64, 32)  # XNNPACK takes multiples of 32
_SIZE_STEPS = 8192  # between the smallest and the largest result


class Allocator:
    """With `may_shrink`, weights can also get a smaller form than the one that was asked for."""

    def __init__(self, plans: ModelPlans, passages: Array, may_shrink: bool, progress: Progress) -> None:
        self._plans, self._passages, self._progress = plans, passages, progress
        choices = {weights: _forms(plans, weights, may_shrink) for weights in plans.weights}
        self._forms = {buffer: forms for buffer, forms in choices.items() if len(forms) > 1}
        self.asked = {buffer: buffer.form for buffer in self._forms}
        self.smallest = {buffer: forms[0] for buffer, forms in self._forms.items()}
        self.largest = {buffer: forms[-1] for buffer, forms in self._forms.items()}

    def within(self, max_bytes: int) -> Allocation:
        if self._size(self.largest) <= max_bytes:
            return self.largest
        if (least := self._size(self.smallest)) > max_bytes:
            raise GateError(
                f"--max-bytes {max_bytes} cannot be met: with the smallest weights, {self._plans.package.path} "
                f"takes {least:,} bytes. Nothing was written."
            )
        spare = max_bytes - least
        # The bytes of each form are known but for padding and names, so the file has the last word.
        while (excess := self._size(chosen := self._best(max(spare, 0) // self._step)) - max_bytes) > 0:
            spare -= max(excess, self._step)
        return chosen

    def improving(self, current: Allocation, share: float) -> Allocation:
        """The smallest that is expected to leave at most this share of the divergence that `current` has."""
        now = sum(self._losses[buffer][self._forms[buffer].index(form)] for buffer, form in current.items())
        reaching = np.flatnonzero(self._table[0] <= share * now)
        return self._best(int(reaching[0])) if reaching.size else self.largest

    @cached_property
    def _losses(self) -> dict[Weights, Array]:
        return layer_sensitivity(self._plans, self._forms, self._passages, self._progress)

    @cached_property
    def _extra_bytes(self) -> dict[Weights, Array]:
        sizes = {key: np.array([_bytes(key, f) for f in forms]) for key, forms in self._forms.items()}
        return {buffer: each - each[0] for buffer, each in sizes.items()}

    @cached_property
    def _step(self) -> int:
        return sum(int(extra[-1]) for extra in self._extra_bytes.values()) // _SIZE_STEPS + 1

    def _steps(self, buffer: Weights) -> Array:
        return np.asarray(-(-self._extra_bytes[buffer] // self._step))

    @cached_property
    def _table(self) -> tuple[Array, dict[Weights, Array]]:
        """A knapsack: for each size, the least divergence, and each buffer's choice given those before it."""
        least, choices = np.zeros(_SIZE_STEPS + len(self._forms) + 1), {}
        for buffer, losses in self._losses.items():
            totals = np.full((len(losses), len(least)), np.inf)
            for row, loss, steps in zip(totals, losses, self._steps(buffer), strict=True):
                row[steps:] = least[: len(least) - steps] + loss
            least, choices[buffer] = totals.min(axis=0), totals.argmin(axis=0)
        return least, choices

    def _best(self, steps: int) -> Allocation:
        least, choices = self._table
        chosen, steps = {}, min(steps, len(least) - 1)
        for buffer, by_size in reversed(choices.items()):
            chosen[buffer] = self._forms[buffer][by_size[steps]]
            steps -= self._steps(buffer)[by_size[steps]]
        return chosen

    def _size(self, allocation: Allocation) -> int:
        """Of the whole result. It leaves the plans with blank weights, until `apply` is called."""
        for weights, form in allocation.items():
            weights.store(_blank(weights, form), form)
        with open(os.devnull, "wb") as sink:
            sizes = {
                section: formats.write(model, sink, model.format) for section, model in self._plans.rewritten().items()
            }
        bundle = self._plans.package.bundle
        return bundle_size(bundle, sizes) if bundle else sum(sizes.values())

    def apply(self, allocation: Allocation) -> None:
        """Puts these forms in the plans, with plain rounding for the fit to improve on."""
        for weights, form in allocation.items():
            weights.round_to_nearest(form, search=False)


def _forms(plans: ModelPlans, weights: Weights, may_shrink: bool) -> list[WeightForm]:
    """Those that the target runs for every user, smallest first. Weights that a rule has set keep their form."""
    settings, (prepared, plan) = plans.settings, weights.owner
    is_driven = prepared.model in (plans.package.model, plans.package.embedder)
    if not is_driven or not all(is_dense(op) or is_lookup(op) for op, _ in weights.users):
        return []
    if any(prepared.choice_for(op).weights or prepared.choice_for(op).granularity for op, _ in weights.users):
        return []
    blocks = [settings.block_size] if settings.block_size else [0, *_BLOCK_SIZES]
    blocks = [size for size in blocks if not size or settings.mode in settings.target.block_modes]
    found = set()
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
