"""What the values of one tensor look like, and what quantizing them would cost, in flat memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from qtool import numerics
from qtool.evaluation.sqnr import decibels
from qtool.model import Array, Tensor
from qtool.model.dtypes import BITS, code_range, decode, stored_bytes
from qtool.reports.results.inspect import Distribution, Forecast, RoundingError, ValueSummary

# Yields all of the values in flat runs, anew on each call.
Pieces = Callable[[], Iterator[Array]]

BINS = 16
_PIECE_ELEMENTS = 1 << 16


class Channels(NamedTuple):
    axis: int
    total: int
    run: int  # so many neighbouring elements belong to one channel

    @classmethod
    def along(cls, shape: tuple[int, ...], axis: int) -> Channels:
        return cls(axis, shape[axis], math.prod(shape[axis + 1 :]))

    def of(self, pieces: Pieces) -> Iterator[tuple[Array, Array | int]]:
        """Each piece, with the channel of each of its elements."""
        start = 0
        for piece in pieces():
            yield piece, self._indices(start, start + piece.size) if self.total > 1 else 0
            start += piece.size

    def _indices(self, start: int, end: int) -> Array:
        runs = np.arange(start // self.run, -(-end // self.run) + 1)
        return np.repeat(runs[:-1] % self.total, np.diff((runs * self.run).clip(start, end)))


_WHOLE = Channels(0, 1, 1)


def stored_pieces(tensor: Tensor) -> Iterator[Array]:
    """The stored values of a dense constant: its codes, if it is quantized."""
    assert tensor.data is not None
    pieces = tensor.data.pieces(stored_bytes(tensor.dtype, _PIECE_ELEMENTS))
    for start, piece in zip(range(0, tensor.size, _PIECE_ELEMENTS), pieces, strict=False):
        values = decode(piece, tensor.dtype, min(_PIECE_ELEMENTS, tensor.size - start))
        yield _float8_values(tensor.dtype)[values] if tensor.dtype.startswith("float8") else values


def _float8_values(dtype: str) -> Array:
    """The value of each of the 256 codes, by way of float16, whose bits they are a part of."""
    codes = np.arange(256, dtype=np.uint16)
    if dtype == "float8_e5m2":
        return (codes << 8).view(np.float16)
    values = ((codes & 128) << 8 | (codes & 127) << 7).view(np.float16) * np.float32(256)
    return np.where(codes & 127 == 127, np.nan, values)


def real_pieces(tensor: Tensor) -> Iterator[Array]:
    parameters = tensor.quantization
    if parameters is None:
        yield from stored_pieces(tensor)
        return
    scales = parameters.scale.reshape(-1).astype(np.float64)
    zero_points = np.broadcast_to(parameters.zero_point.reshape(-1), scales.shape)
    channels = Channels(0, scales.size, parameters.block_size)
    if parameters.per_channel:
        channels = Channels.along(tensor.shape, parameters.axis)
    for codes, channel in channels.of(lambda: stored_pieces(tensor)):
        yield (codes - zero_points[channel]) * scales[channel]


def _finite(piece: Array) -> Array:
    """As float64; of complex numbers, the magnitudes."""
    values = np.abs(piece.astype(np.complex128)) if piece.dtype.kind == "c" else piece.astype(np.float64)
    finite = np.isfinite(values)
    return values if finite.all() else values[finite]


@np.errstate(all="ignore")
def summarize(pieces: Pieces) -> ValueSummary:
    """Counts of all values; extremes, moments and a histogram of the finite ones, or None if there are none."""
    count = finite = nans = zeros = 0
    low, high, whole = math.inf, -math.inf, True
    for piece in pieces():
        values = _finite(piece)
        count, finite, whole = count + piece.size, finite + values.size, piece.dtype.kind in "biu"
        nans, zeros = nans + int(np.isnan(piece).sum()), zeros + int((values == 0).sum())
        if values.size:
            # Integers are read from the piece, because float64 cannot hold every one.
            ends = (int(piece.min()), int(piece.max())) if whole else (float(values.min()), float(values.max()))
            low, high = min(low, ends[0]), max(high, ends[1])
    nothing = Distribution(mean=None, std=None, histogram=None)
    return {
        "count": count,
        "zeros": zeros,
        "nan": nans,
        "infinite": count - finite - nans,
        "min": low if finite else None,
        "max": high if finite else None,
        **(_distribution(pieces, finite, low, high, whole) if finite else nothing),
    }


def _distribution(pieces: Pieces, count: int, low: float, high: float, whole: bool) -> Distribution:
    if whole:
        width = -((low - high - 1) // BINS)  # each bin holds the same number of integers
        edges = [low + width * step for step in range(int((high - low) // width) + 2)]
    else:
        bins = BINS if low < high else 1
        edges = [low * (1 - step / bins) + high * (step / bins) for step in range(bins + 1)]
    # Scaled by a power of two, which is exact, so that sums cannot overflow; and centred, so that they do not cancel.
    unit = 2.0 ** (math.frexp(max(-low, high))[1] - 1)
    start, span = low / unit, high / unit - low / unit
    counts, total, squares = np.zeros(len(edges) - 1, np.int64), 0.0, 0.0
    for values in map(_finite, pieces()):
        offsets = values / unit - start
        places = (values - low) // width if whole else offsets * (counts.size / (span or 1))
        counts += np.bincount(places.clip(0, counts.size - 1).astype(np.intp), minlength=counts.size)
        total, squares = total + float(offsets.sum()), squares + float(np.square(offsets - span / 2).sum())
    variance = squares / count - (total / count - span / 2) ** 2
    return {
        "mean": (start + total / count) * unit,
        "std": math.sqrt(max(variance, 0)) * unit,
        "histogram": {"edges": edges, "counts": counts.tolist()},
    }


def code_usage(tensor: Tensor) -> dict[str, int] | None:
    """How well a quantized constant fills its type. None for wide types, such as a bias has."""
    if "int" not in tensor.dtype or BITS[tensor.dtype] > 16 or not tensor.size:
        return None
    first, last = code_range(tensor.dtype)
    counts = np.zeros(last - first + 1, np.int64)
    for codes in stored_pieces(tensor):
        counts += np.bincount(codes.astype(np.intp) - first, minlength=counts.size)
    used = np.flatnonzero(counts) + first
    return {"min": int(used[0]), "max": int(used[-1]), "used": used.size, "available": counts.size}


@np.errstate(all="ignore")
def forecast(pieces: Pieces, channels: Channels | None) -> list[Forecast]:
    """The parameters that each common scheme would give float values, and the error of rounding to nearest."""

    def cleaned() -> Iterator[Array]:
        for piece in pieces():
            values = piece.astype(np.float32, copy=False)
            finite = np.isfinite(values)
            yield values if finite.all() else np.where(finite, values, np.float32(0))

    lows, highs = _extremes(cleaned, channels or _WHOLE)
    schemes = [("int8", False, _WHOLE), ("int8", True, _WHOLE), ("int16", True, _WHOLE)]
    schemes += [("int8", True, channels), ("int4", True, channels)] if channels else []
    results: list[Forecast] = []
    for dtype, symmetric, split in schemes:
        low, high = (lows.min(keepdims=True), highs.max(keepdims=True)) if split is _WHOLE else (lows, highs)
        params = numerics.choose_params(low, high, dtype, symmetric=symmetric)
        results.append(
            {
                "dtype": dtype,
                "symmetric": symmetric,
                "granularity": "per-tensor" if split is _WHOLE else "per-channel",
                "axis": None if split is _WHOLE else split.axis,
                "scale": params.scale.tolist(),
                "zero_point": params.zero_point.tolist(),
                **_rounding_error(cleaned, params, split),
            }
        )
    return results


def _extremes(pieces: Pieces, channels: Channels) -> tuple[Array, Array]:
    lows, highs = np.zeros((2, channels.total), np.float32)
    for piece, channel in channels.of(pieces):
        np.minimum.at(lows, np.broadcast_to(channel, piece.shape), piece)
        np.maximum.at(highs, np.broadcast_to(channel, piece.shape), piece)
    return lows, highs


def _rounding_error(pieces: Pieces, params: numerics.QuantParams, channels: Channels) -> RoundingError:
    signal = noise = worst = 0.0
    for piece, channel in channels.of(pieces):
        local = numerics.QuantParams(params.scale[channel], params.zero_point[channel], params.dtype)
        exact = piece.astype(np.float64)
        error = exact - (numerics.quantize(piece, local) - local.zero_point) * local.scale.astype(np.float64)
        signal, noise = signal + float(exact @ exact), noise + float(error @ error)
        worst = max(worst, float(np.abs(error).max()))
    return {"sqnr_db": round(decibels(signal, noise), 2), "max_error": worst}
