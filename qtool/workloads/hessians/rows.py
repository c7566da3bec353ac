"""Chooses the output positions of a layer that its statistics use. Each gives one row of patches."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qtool.model import Array

_IRRATIONALS = (5**0.5 - 1) / 2, 2**0.5


class RowChoice:
    """All is drawn ahead, so the samples may be asked about in any order."""

    def __init__(self, rows: int, samples: int, weights: Sequence[Array] | None) -> None:
        """`weights` says, for each sample, how much each position matters. Booleans only rule some out."""
        share = -(-rows // samples)
        self.rows, self._weights = rows, weights
        self._drawn = _by_weight(weights, rows) if weights and weights[0].dtype != bool else None
        self._fractions = _strata(samples, share) / share

    def positions(self, sample: int, count: int) -> Array:
        """Of a sample that has `count` of them."""
        if not self._weights or len(self._weights[sample]) != count:
            return self._thinned(sample, count)
        if self._drawn:
            return self._drawn[sample]
        live = np.flatnonzero(self._weights[sample])
        return live[self._thinned(sample, len(live))]

    def _thinned(self, sample: int, count: int) -> Array:
        fractions = self._fractions[sample]
        return (
            np.minimum((fractions * count).astype(np.intp), count - 1) if count > len(fractions) else np.arange(count)
        )


def _strata(*shape: int) -> Array:
    """Along the last axis, one number from each of 0..1, 1..2 and so on.

    Multiples of irrational numbers spread more evenly than random ones, along each axis.
    """
    offsets = sum(index * step for index, step in zip(np.indices(shape, sparse=True), _IRRATIONALS, strict=False))
    return np.asarray(np.arange(shape[-1]) + (0.5 + offsets) % 1)


def _by_weight(weights: Sequence[Array], rows: int) -> list[Array]:
    """Each row is drawn as often as its weight asks, which weights every sum that is taken over them."""
    totals = np.cumsum(np.concatenate(weights), dtype=np.float64)
    count = min(rows, len(totals))
    drawn = np.searchsorted(totals[:-1], _strata(count) * (totals[-1] / count))
    starts = np.cumsum([0, *map(len, weights)])
    shares = np.split(drawn, np.searchsorted(drawn, starts[1:-1]))
    return [positions - start for positions, start in zip(shares, starts, strict=False)]
