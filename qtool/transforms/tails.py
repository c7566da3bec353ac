"""How far beyond its calibrated extremes a tensor or a channel will reach, and how much room that is worth.

The model: the highest peaks in single samples thin out exponentially, with a scale called its tail. New data
passes the highest of n peaks once in n samples, so a margin m leaves a squared clipping error of
2 tail^2 exp(-m / tail) / n in each sample. Rounding costs (span / 255)^2 / 12 for each value.

Arrays are [2, channels]: the negative side as magnitudes, then the positive side.
"""

from __future__ import annotations

import numpy as np

from qtool.model import Array, Tensor
from qtool.model.dtypes import STEPS_OF_8_BITS
from qtool.transforms.statistics import Statistics

_ROUNDING = 1 / (12 * STEPS_OF_8_BITS**2)
# These two are for single channels, and were chosen by cross-validation. Whole tensors fare no better with them.
_THINNER = 0.6  # a channel's peaks thin out faster than exponentially
_NEIGHBOURS = 6  # in a feature map, a peak takes a few neighbouring values with it
_PULLS = np.array([0, 1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1])


def fit_tails(top_k_peaks: Array) -> Array:
    """`top_k_peaks` holds the highest peaks, falling along axis 0. The tail is their mean excess over the last."""
    return np.asarray((top_k_peaks[:-1] - top_k_peaks[-1]).mean(axis=0, dtype=np.float64))


def fit_channel_tails(top_k_peaks: Array) -> Array:
    """As `fit_tails`, but the channels of one tensor learn from each other."""
    tails, silent = _THINNER * fit_tails(top_k_peaks), (top_k_peaks <= 0).mean(axis=0)
    for side, peaks, share in zip(tails, top_k_peaks[0], silent, strict=True):
        if (busy := share == 0).any():
            # A few peaks give a rough estimate, so each channel moves halfway to the typical shape. One that hardly
            # ever fired says nothing about itself, and borrows the typical size.
            typical_shape, typical_size = np.median(side[busy] / peaks[busy]), np.median(side[busy])
            side[:] = np.where(
                busy, (side + typical_shape * peaks) / 2, np.maximum(side, np.sqrt(share) * typical_size)
            )
    return tails


def best_margins(peaks: Array, tails: Array, samples: int, values: Array | int, clipped: int = 1) -> Array:
    """The room beyond the peaks that makes clipping plus rounding least, for so many `values` in each sample.

    A peak loses `clipped` of them. The room is negative where so many share the range that clipping pays.
    """
    with np.errstate(all="ignore"):
        margins = tails * np.log(tails * clipped / (samples * values * _ROUNDING * (peaks + tails).sum(axis=0)))
    return np.asarray(np.nan_to_num(margins))


def channel_reach(tensor: Tensor, stats: Statistics) -> Array:
    """The range that would serve each channel best if it had one of its own."""
    lows, highs = stats.channels[tensor]
    peaks: Array = np.maximum(np.stack([-lows, highs]), 0).astype(np.float64)
    return _beyond(peaks, stats.top_k_peaks[tensor], tensor, stats) if tensor in stats.top_k_peaks else peaks


def cautious_reach(tensor: Tensor, stats: Statistics, importance: Array) -> Array:
    """For the results of a ReLU, where a channel that answers to a few classes looks small until one of them comes.

    All channels are drawn towards the largest, as far as would have served best had each one's highest peak been new.
    `importance` is what a squared error in each channel costs.
    """
    reach, top_k, strength = channel_reach(tensor, stats), stats.top_k_peaks[tensor], np.sqrt(importance) + 1e-30

    def drawn(highs: Array, share: Array) -> Array:
        """Towards the size at which it would have the effect of the strongest channel, within the range of all."""
        return np.asarray(highs + share * (np.minimum((highs * strength).max() / strength, highs.max()) - highs))

    values, clipped = _values_and_clipped(tensor)
    tried = drawn(_beyond(top_k[1], top_k[1:], tensor, stats)[1], _PULLS[:, None])
    errors = np.square(np.maximum(top_k[0, 1] - tried, 0)) * clipped / stats.samples + values * _ROUNDING * tried**2
    reach[1] = drawn(reach[1], _PULLS[(errors @ importance).argmin()])
    return reach


def _beyond(peaks: Array, top_k_peaks: Array, tensor: Tensor, stats: Statistics) -> Array:
    tails = fit_channel_tails(top_k_peaks)
    margins = best_margins(peaks, tails, stats.samples, *_values_and_clipped(tensor))
    return np.asarray(np.maximum(peaks + np.maximum(margins, -tails), 0))


def _values_and_clipped(tensor: Tensor) -> tuple[int, int]:
    """Of one channel in one sample, and how many of them a peak takes with it."""
    values = max(tensor.size // tensor.shape[-1], 1)
    return values, min(values, _NEIGHBOURS)
