"""What is measured about one tensor. Values are in the quantized model's units, so after any equalization."""

from __future__ import annotations

import math

import numpy as np

from qtool.analysis.comparison.matching import Match, Wiring
from qtool.evaluation.metric import percent
from qtool.evaluation.sqnr import BEST_DB, energy, rounded_decibels
from qtool.model import Array, Operator
from qtool.model.dtypes import BITS, code_range
from qtool.operators import RECORDS, Trait, has_trait
from qtool.reports.results.compare import Distributions, TensorError
from qtool.transforms.legalize.quantized_layers import layer_behind

_BINS = 64
_HISTOGRAM_VALUES_PER_STEP = 1 << 13
_CHANNELS_SHOWN = 128
# Float kernels differ by this much among themselves.
_FLOAT_TOLERANCE = 1e-6


def has_weights(op: Operator) -> bool:
    return op.kind in RECORDS and RECORDS[op.kind].weights is not None


def _behind_moves(op: Operator | None, wiring: Wiring) -> Operator | None:
    """With channels last, what stood ahead of the float model's TRANSPOSE writes that one's result."""
    while op and has_trait(op, Trait.REORDERS) and (earlier := wiring.producer(op.operand(0))):
        op = earlier
    return op


def _of_text(shape: tuple[int, ...], tokens: Array) -> Array:
    """Which values belong to real tokens. Unless each has a row, any axis of their length may be theirs.

    Where one is that long by chance, some of its channels stand for all.
    """
    if math.prod(shape[:-1]) == tokens.size:
        return tokens.reshape(*shape[:-1], 1)
    real = np.ones([1] * len(shape), bool)
    if len(tokens) == 1:
        for axis in np.flatnonzero(np.equal(shape, tokens.size)):
            real = real & tokens.reshape(-1, *[1] * (len(shape) - 1 - axis))
    return real


class TensorMeter:
    """Give it every sample twice: first to `observe`, then to `add`."""

    def __init__(self, match: Match, original: Wiring, quantized: Wiring) -> None:
        self.match = match
        self.operator, last = original.producer(match.original), quantized.producer(match.quantized)
        self.quantized_operator = last and layer_behind(last, quantized.producers)
        if last and not (has_trait(last, Trait.REORDERS) or has_trait(last, Trait.CONVERTS)):
            self.operator = _behind_moves(self.operator, original)
        # Whether a MUL after the layer gives its channels their scales.
        self.is_rescaled = last is not None and last is not self.quantized_operator and last.kind != "RESHAPE"
        self.step, self.clip_range = self._grid()
        self.inherits_range = self._has_range_of_inputs(quantized)
        shape = match.original.shape
        is_fixed = len(shape) > 1 and match.original.declared_shape[-1] > 0
        self._lows = np.full(shape[-1] if is_fixed else 1, np.inf)
        self._highs = -self._lows
        self.signal = self.noise = self.own_noise = self.clipping_noise = self.rounding_noise = 0.0
        self.effect_db = BEST_DB
        self._count = self._clipped = self._nonzero = self._tiny = 0.0
        self._codes = np.zeros(1 << BITS[match.quantized.dtype] if self.clip_range else 0, bool)
        self._histograms = np.zeros((2, _BINS))

    @property
    def name(self) -> str:
        return self.match.original.name

    @property
    def channel_ranges(self) -> tuple[Array, Array]:
        """Of the finite float values."""
        return np.nan_to_num(self._lows, posinf=0), np.nan_to_num(self._highs, neginf=0)

    @property
    def range(self) -> tuple[float, float]:
        lows, highs = self.channel_ranges
        return float(lows.min()), float(highs.max())

    @property
    def span(self) -> float:
        """The part of the quantized range that the values need, which includes zero."""
        return float(np.ptp(self.kept(np.array([*self.range, 0]))))

    def kept(self, values: Array) -> Array:
        """What clipping leaves of them."""
        return values.clip(*self.clip_range) if self.clip_range else values

    def scaled(self, values: Array) -> Array:
        """From the float model's units."""
        return values if self.match.factors is None else values * self.match.factors

    def unscaled(self, values: Array) -> Array:
        return values if self.match.factors is None else values / self.match.factors

    def observe(self, exact: Array) -> None:
        rows = exact.reshape(-1, self._lows.size if exact.size % self._lows.size == 0 else 1)
        finite = np.isfinite(rows)
        where = True if finite.all() else finite
        self._lows = np.minimum(self._lows, rows.min(axis=0, initial=np.inf, where=where))
        self._highs = np.maximum(self._highs, rows.max(axis=0, initial=-np.inf, where=where))

    def add(self, exact: Array, actual: Array, ideal: Array, weight: float, tokens: Array | None) -> Array:
        """Returns the float values with this operator's error alone.

        `exact` is from the float model and `actual` from the quantized one. `ideal` is what the float operator
        makes of the quantized model's inputs. `weight` is the number of samples that this one stands for.
        `tokens` tells a text from its padding, which does not count.
        """
        alone = self._with_own_error(exact, actual, ideal)
        # A mask of minus infinity is no signal, and replacing it is no noise.
        counted = np.isfinite(exact) if tokens is None else np.isfinite(exact) & _of_text(exact.shape, tokens)
        exact, actual, own = (each if counted.all() else each[counted] for each in (exact, actual, alone))
        self.signal += weight * energy(exact)
        self.noise += weight * energy(actual - exact)
        self.own_noise += weight * energy(own - exact)
        self._count += weight * exact.size
        if self.clip_range:
            self._add_grid_figures(exact, actual, self.clip_range[0], weight)
        low, high = self._shown_range()
        for counts, values in zip(self._histograms, (exact, actual), strict=True):
            # Evenly spaced picks would keep meeting the same channels, unless the stride is odd.
            picked = values.reshape(-1)[:: values.size // _HISTOGRAM_VALUES_PER_STEP | 1].astype(np.float64)
            bins = np.nan_to_num((picked - low) / (high - low) * _BINS).clip(0, _BINS - 1).astype(np.intp)
            counts += np.bincount(bins, minlength=_BINS)
        return alone

    def report(self, signature: str | None, short_name: str) -> TensorError:
        return {
            "signature": signature,
            "name": self.name,
            "short_name": short_name,
            "quantized_name": self.match.quantized.name,
            "operator": self.operator.label if self.operator else "input",
            "dtype": self.match.quantized.dtype,
            "sqnr_db": rounded_decibels(self.signal, self.noise),
            "own_sqnr_db": rounded_decibels(self.signal, self.own_noise),
            "effect_db": self.effect_db,
            "clipped_percent": self.clipped_percent if self.clip_range else None,
            "codes_used_percent": percent(int(self._codes.sum()), self._codes.size) if self.clip_range else None,
            "range": list(self.range),
            "clip_range": list(self.clip_range) if self.clip_range else None,
        }

    @property
    def clipped_percent(self) -> float:
        return percent(self._clipped, self._count)

    @property
    def tiny_percent(self) -> float:
        """The share of the values other than zero that lie within two steps of it."""
        return percent(self._tiny, self._nonzero)

    def distributions(self) -> Distributions:
        lows, highs = self.channel_ranges
        groups = np.linspace(0, lows.size, min(lows.size, _CHANNELS_SHOWN), endpoint=False).astype(np.intp)
        exact, actual = self._histograms.astype(int).tolist()
        return {
            "histogram": {"range": list(self._shown_range()), "float": exact, "quantized": actual},
            "channels": {
                "count": lows.size,
                "low": np.minimum.reduceat(lows, groups).tolist(),
                "high": np.maximum.reduceat(highs, groups).tolist(),
            },
        }

    def _with_own_error(self, exact: Array, actual: Array, ideal: Array) -> Array:
        wanted = exact
        if not self.inherits_range:
            # What is clipped is judged on the float values, or errors from upstream would be charged here.
            wanted, ideal = self.kept(exact), self.kept(ideal)
        # In this order, a huge mask cancels before a small value is added to it.
        upstream = ideal - wanted
        if not np.isfinite(upstream).all():
            upstream = np.nan_to_num(upstream, posinf=0, neginf=0)
        alone = actual - upstream
        if self.operator and has_weights(self.operator) and (power := energy(upstream)):
            # Weights may have been refitted to undo error from upstream. What they undo is no error of theirs.
            undone = float(np.sum((ideal - actual) * upstream, dtype=np.float64)) / power
            alone += np.float32(min(undone, 1) if undone > 0 else 0) * upstream
        is_innocent = np.isclose(actual, ideal, rtol=_FLOAT_TOLERANCE, atol=0, equal_nan=True)
        alone = np.where(is_innocent, wanted, alone)
        low = self.range[0]
        if low >= 0:
            # An integer logarithm or root saturates at zero, where a float one would give infinity.
            alone = np.where(alone <= 0, np.minimum(exact, low), alone)
        return alone.astype(np.float32, copy=False)

    def _add_grid_figures(self, exact: Array, actual: Array, lowest: float, weight: float) -> None:
        inside = self.kept(exact)
        cut = exact - inside
        self._clipped += weight * np.count_nonzero(np.abs(cut) > self.step / 2)
        zeros = exact.size - np.count_nonzero(exact)
        self._nonzero += weight * (exact.size - zeros)
        self._tiny += weight * (np.count_nonzero(np.abs(exact) < 2 * self.step) - zeros)
        self.clipping_noise += weight * energy(cut)
        self.rounding_noise += weight * energy(np.rint(inside / self.step) * self.step - inside)
        codes = np.rint((actual - lowest) / self.step).astype(np.intp)
        self._codes[codes.clip(0, self._codes.size - 1)] = True

    def _grid(self) -> tuple[float, tuple[float, float] | None]:
        """The step and the real values of the end codes."""
        tensor = self.match.quantized
        if not tensor.quantization or tensor.dtype not in ("int8", "uint8", "int16"):
            return 0.0, None
        scale = tensor.quantization.scale
        low, high = tensor.quantization.dequantize(np.array(code_range(tensor.dtype))) if scale.size == 1 else (0, 0)
        return (float(scale[0]), (float(low), float(high))) if -np.inf < low < high < np.inf else (0.0, None)

    def _has_range_of_inputs(self, quantized: Wiring) -> bool:
        op, parameters = self.quantized_operator, self.match.quantized.quantization
        if not (op and parameters and op.kind in RECORDS and RECORDS[op.kind].scale_rule == "same"):
            return False
        inputs = [form for form in map(quantized.coarsest, quantized.activations(op)) if form.quantization]
        return bool(inputs) and all(parameters.equals(tensor.quantization) for tensor in inputs)

    def _shown_range(self) -> tuple[float, float]:
        """The clipping range and what lies near it; values further out fall in the end bins."""
        low, high = self.range
        if self.clip_range:
            first, last = self.clip_range
            width = last - first
            low, high = max(min(low, first), first - width), min(max(high, last), last + width)
        margin = (high - low or abs(high) or 1) / (2 * _BINS - 2)  # puts each end in the middle of a bin
        return low - margin, high + margin
