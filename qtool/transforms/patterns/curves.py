"""Activation functions, however they are spelled, and the forms in which targets take them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from qtool.model import Array, Operator, Tensor
from qtool.model.dtypes import BITS
from qtool.transforms.layers import is_float_constant
from qtool.transforms.patterns.formulas import computed, is_pointwise, written
from qtool.transforms.patterns.matcher import Approximation, Context, Part, Pattern, Spelling
from qtool.transforms.useful_ranges import depth_at


class Curve(NamedTuple):
    name: str
    parameters: Callable[[Callable[[float], Array]], dict[str, Array]]  # from its values
    forms: tuple[str, ...]  # the cheapest first. The last defines it; the others hold for some parameters
    approximations: tuple[str, ...] = ()  # the cheapest first; their numbers minimize the largest error


_FAR = 1e30
_GELU = ("x * LOGISTIC(1.773 * x)", "x * LOGISTIC(x * (0.0694 * MINIMUM(x * x, 12) + 1.6))")

CURVES = (
    Curve(
        "clamp",
        lambda f: {"low": f(-_FAR), "high": f(_FAR)},
        (
            "RELU(x)",
            "RELU6(x)",
            "MAXIMUM(x, low)",
            "MINIMUM(x, high)",
            "MINIMUM(RELU(x), high)",
            "MINIMUM(MAXIMUM(x, low), high)",
        ),
    ),
    Curve(
        "PReLU",
        lambda f: {"slope": -f(-1)},
        ("LEAKY_RELU(x, alpha=RELU_0_TO_1(slope))", "PRELU(x, slope)", "RELU(x) + slope * MINIMUM(x, 0)"),
    ),
    Curve(
        "ELU",  # with SELU and CELU
        lambda f: {"gain": f(1), "depth": -f(-_FAR), "rate": -np.log1p(-f(-1) / f(-_FAR))},
        (
            "ELU(x)",
            "gain * RELU(x) + depth * ELU(rate * MINIMUM(x, 0))",
            "gain * RELU(x) + depth * (EXP(rate * MINIMUM(x, 0)) - 1)",
        ),
        (
            "gain * RELU(x) + (0.2525 * depth * TANH(1.922 * rate * (low := MINIMUM(x, 0)))"
            " + 0.7475 * depth * TANH(0.576 * rate * low))",
        ),
    ),
    Curve(
        "softplus",  # with a beta of -1 it is the logarithm of a sigmoid
        lambda f: {"beta": math.log(2) / f(0)},
        ("1 / beta * (RELU(z := beta * x) + LOG(EXP(-ABS(z)) + 1))",),
        ("1 / beta * (RELU(z := beta * x) + 2.511 * LOGISTIC(-0.9843 * ABS(z) - 0.965))",),
    ),
    Curve(
        "Mish",
        lambda f: {},
        ("x * TANH(RELU(x) + LOG(EXP(-ABS(x)) + 1))",),
        ("x * TANH(RELU(x) + 2.511 * LOGISTIC(-0.9843 * ABS(x) - 0.965))",),
    ),
    Curve("hard-swish", lambda f: {}, ("HARD_SWISH(x)",)),
    Curve("GELU", lambda f: {}, ("GELU(x)",), _GELU),
    Curve("GELU", lambda f: {}, ("GELU(x, approximate=True)",), _GELU),
)

_MAGNITUDES = np.concatenate([np.geomspace(1 / _FAR, _FAR, 121), np.linspace(0, 8, 65)])
_EVERYWHERE = np.concatenate([-_MAGNITUDES[::-1], _MAGNITUDES])
_LANDMARKS = (-_FAR, -2.5, -1, 0, 1, 2.5, _FAR)  # parameters are fitted at some of these
_TOLERANCE = 2e-5  # wider than an exporter's polynomial for erf needs, and narrower than the two GELUs differ
_OVERFLOW = 80  # beyond this, float32 may not hold an exponential
_EPSILON = 1e-3
_UNSEEN_RANGE = (-8.0, 8.0)


def _spellings(part: Part, context: Context) -> Iterator[Spelling]:
    is_taken = all(map(context.takes, part.operators))
    if (is_taken and len(part.operators) == 1) or _adds_epsilon(part.operators[-1]):
        return
    can_be_float = all(map(context.takes_float, part.operators))
    may_overflow = context.fears_overflow and any(op.kind == "EXP" for op in part.operators)
    may_grow = may_overflow or (not is_taken and (context.wants_integers or not can_be_float))

    landmarks = _values(part, part.operators, np.array(_LANDMARKS))
    for curve in _curves_through(tuple(landmarks.reshape(len(_LANDMARKS), -1)[:, 0].tolist())):
        parameters = _fitted(curve, landmarks)
        if not _computes_the_same(part, written(curve.forms[-1], parameters, part.source, part.result)):
            continue
        if may_grow and part.owns_source and not parameters:
            _note_flat_end(part, context)
        for formula in curve.forms:
            operators = written(formula, parameters, part.source, part.result)
            if (may_grow or len(operators) < len(part.operators)) and _computes_the_same(part, operators):
                _measure(part, operators, context)
                yield Spelling(operators)
        if may_grow:
            yield from _approximations(part, curve, parameters, context, can_be_float and len(part.operators) == 1)
        return


@functools.lru_cache(maxsize=64)
def _curves_through(landmarks: tuple[float, ...]) -> list[Curve]:
    """A first sieve, by one channel's values. A model repeats its few activations many times."""
    x, y, points, wanted = Tensor("x", ()), Tensor("y", ()), np.array(_LANDMARKS), np.array(landmarks)
    definitions = ((curve, written(curve.forms[-1], _fitted(curve, wanted), x, y)) for curve in CURVES)
    return [curve for curve, operators in definitions if _agree(points, wanted, computed(operators, x, points)[y])]


def _fitted(curve: Curve, landmarks: Array) -> dict[str, Array]:
    with np.errstate(all="ignore"):
        return curve.parameters(lambda point: landmarks[_LANDMARKS.index(point)])


def _approximations(
    part: Part, curve: Curve, parameters: dict[str, Array], context: Context, may_stay: bool
) -> Iterator[Spelling]:
    """The cheapest that errs no more than rounding will. Failing that the closest, unless it may stay float."""
    low, high = context.stats.range_of(part.result) or (0.0, 0.0)
    rounding = (high - low) / 2 ** BITS[context.precision] / math.sqrt(12)  # its root mean square
    for formula in curve.approximations:
        operators = written(formula, parameters, part.source, part.result)
        error = _measure(part, operators, context)
        if error <= rounding or (formula == curve.approximations[-1] and not may_stay):
            yield Spelling(operators, Approximation(curve.name, formula, error))


def _note_flat_end(part: Part, context: Context) -> None:
    """A product with a gate is zero far below zero, which none of its operators shows alone."""
    points = np.linspace(-32, 0, 129)
    matters = np.abs(_values(part, part.operators, points)).ravel() > math.exp(-depth_at(context.precision))
    context.stats.flat_below[part.source] = np.array([points[matters][0] - 1], np.float32)


def _adds_epsilon(op: Operator) -> bool:
    """It is too small to tell from a tolerance, yet keeps a logarithm or a division finite."""
    constants = filter(is_float_constant, op.operands) if op.kind != "MUL" else ()
    return any(0 < np.abs(tensor.array()).max() < _EPSILON for tensor in constants)


def _values(part: Part, operators: list[Operator], points: Array) -> Array:
    return computed(operators, part.source, points)[part.result]


def _computes_the_same(part: Part, operators: list[Operator]) -> bool:
    values = computed(part.operators, part.source, _EVERYWHERE)
    return _agree(values[part.source], values[part.result], _values(part, operators, _EVERYWHERE))


def _agree(x: Array, wanted: Array, found: Array) -> bool:
    """The points are symmetric about zero. A tail that vanishes is judged by the size of the other side."""
    with np.errstate(all="ignore"):
        size = np.abs(wanted) + np.fmin(np.abs(wanted[::-1]), np.abs(x))
        is_close = np.abs(found - wanted) <= _TOLERANCE * size + 8 * np.finfo(float).eps
    return bool(np.where(np.isfinite(wanted), is_close, np.abs(x) > _OVERFLOW).all())


def _measure(part: Part, operators: list[Operator], context: Context) -> float:
    """Gives the new tensors their ranges, and returns the largest error over the source's."""
    seen = context.stats.range_of(part.source)
    seen = seen if seen and np.isfinite(seen).all() else None
    low, high = seen or _UNSEEN_RANGE
    points = np.concatenate([np.linspace(low, high, 257), _EVERYWHERE.clip(low, high)])
    values = computed(operators, part.source, points)
    for result in (op.outputs[0] for op in operators[:-1] if seen):
        context.stats.set_range(result, (float(values[result].min()), float(values[result].max())))
    errors = np.abs(values[part.result] - _values(part, part.operators, points))
    return float(errors.max(initial=0, where=np.isfinite(errors)))


ACTIVATIONS = Pattern(is_pointwise, is_pointwise, _spellings)
