"""Factors for a dense layer's columns that share the rounding error well between its weights and its input.

A column's weights are multiplied by its factor, and its input divided. The weights then err less for the size of that
input, and it takes less of the range on which each token is quantized. But they may widen the step of their block.
"""

from __future__ import annotations

import numpy as np

from qtool.model import Array
from qtool.solvers.scales import weight_bounds
from qtool.targets.weight_schemes import WeightScheme

_POWER = 8  # this norm stands in for a maximum, and has a gradient
_ROUNDS = 8  # more only fit the sample
_MAX_FACTOR = 32.0
# The steps that this norm spans: for each code of the weights above zero, and for an input on an asymmetric int8 grid.
_WEIGHT_STEPS, _INPUT_STEPS = 1.2, 150
_TINY = 1e-30


def column_factors(weights: Array, inputs: Array, importance: Array, form: WeightScheme, rounds_inputs: bool) -> Array:
    """`weights` is [outputs, columns], `inputs` is [tokens, columns], and `importance` weighs each token's error.

    The expected squared error is a sum of terms that grow with a factor, and of terms that shrink with it. Each round
    moves every factor towards where both slopes are equal.
    """
    columns, block_size = weights.shape[1], form.block_size or weights.shape[1]
    squares = np.square(weights, dtype=np.float64) + _TINY
    squares /= squares.mean(axis=1, keepdims=True)
    blocks, lengths = _raised(squares).reshape(len(squares), -1, block_size), squares.sum(axis=0)
    energies, importance = np.square(inputs, dtype=np.float64) + _TINY, importance / importance.sum()
    costs = _costs(importance @ energies) / (_WEIGHT_STEPS * weight_bounds(form.dtype)[1]) ** 2
    tokens, token_costs = _raised(energies), rounds_inputs * importance / _INPUT_STEPS**2
    factors = np.ones(columns)
    for _ in range(_ROUNDS):
        powers, own_costs = factors**_POWER, (costs / factors**2).reshape(-1, block_size)
        sums = np.einsum("obc,bc->ob", blocks, powers.reshape(-1, block_size))
        steps = sums ** (2 / _POWER)
        growing = (np.einsum("ob,obc->bc", steps / sums, blocks) * own_costs.sum(axis=1)[:, None]).reshape(-1) * powers
        shrinking = (own_costs * steps.sum(axis=0)[:, None]).reshape(-1)
        sums = tokens @ (1 / powers)
        noises, gains = token_costs * sums ** (2 / _POWER), lengths * factors**2
        growing += noises.sum() * gains
        shrinking += gains.sum() * ((noises / sums) @ tokens) / powers
        factors *= (shrinking / growing) ** (1 / _POWER)
        factors = np.clip(factors / np.median(factors), 1 / _MAX_FACTOR, _MAX_FACTOR)
    return factors.astype(np.float32)


def _raised(squares: Array) -> Array:
    return np.square(np.square(squares))


def _costs(variances: Array) -> Array:
    """Of a squared error in each column. GPTQ makes up for half of it in a typical column, and for most in a large one.

    This is about what the Hessian's factor tells, which would take far more tokens and time.
    """
    typical = np.median(variances)
    return np.asarray(typical / 2 * (variances / typical + 0.05) ** 0.25)
